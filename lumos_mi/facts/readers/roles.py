"""`--column ROLE=NAME`: the user's own word on which column, or which nested field, plays which part."""

from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from typing import Any, TypeAlias

from lumos_mi.core.errors import InputError, require_choice, some, suggestion
from lumos_mi.facts.fact import QUESTION_ALONE, SUBJECT_IDS
from lumos_mi.facts.readers.columns import COLUMNS, DATE, TRUTH
from lumos_mi.facts.readers.grids import Header
from lumos_mi.facts.readers.quizzes import ANSWER, LISTED, PASSAGE, QUESTION, SETTLED, TOPIC, option_keys
from lumos_mi.facts.readers.records import Record, column_key, each, keys_of, prose, structure

Columns: TypeAlias = Mapping[str, str | int | Sequence[str | int]]
# A label may say which rows are true, and never outranks a named answer.
_ANSWERS = (*(key for key in ANSWER if key not in TRUTH), *COLUMNS["object"])
# Each role's key, which readers look for before any other, and then the other keys that they would take for it.
_ROLES: dict[str, Sequence[str]] = {
    **{role: COLUMNS[role] for role in ("subject", "object", "aliases", "subject_aliases", "count")},
    "prompt": (*COLUMNS["prompt"], *COLUMNS["templates"]),
    **dict.fromkeys(("template", "templates"), COLUMNS["templates"]),
    **dict.fromkeys(("relation", "topic"), (*COLUMNS["relation"], *TOPIC[1:-1])),
    **dict.fromkeys(("options", "answers"), (*LISTED, *COLUMNS["answers"])),
    **{role: (role, *_ANSWERS) for role in ("answer", *SETTLED)},
    "question": (*QUESTION, *COLUMNS["prompt"], *COLUMNS["templates"]),
    "passage": PASSAGE,
    "entity": ("entity",),
    "stratum": ("stratum",),
    "date": DATE,
    "truth": TRUTH,
}
_SEVERAL = ("options", "answers", "aliases", "subject_aliases", "template", "templates", "prompt")
_JOINED = ("question", "passage")
# With no name, these say nothing of the columns that could stand in for them.
_OWN = {"prompt": COLUMNS["prompt"], "question": QUESTION}
_ABSENT = object()


class Roles:
    """The names of each role's columns. An empty name says that no column has the role.

    Attributes:
        keys: The roles that have a column, by the keys that their columns get.
        given: Those keys, and those of the roles that no column has.
        served: The keys of the roles that some table was read by. Any other role would have been ignored.
    """

    def __init__(self, columns: Columns | None) -> None:
        if not isinstance(columns, Mapping | None):
            raise InputError('columns must give each role its column, as in {"subject": "name"}.')
        self._names: dict[str, list[str]] = {}
        for role, given in (columns or {}).items():
            require_choice("role for a column", role := column_key(role), _ROLES)
            names = list(given) if isinstance(given, list | tuple) else [given]
            are_too_many = len(names) > 1 and role not in (*_SEVERAL, *_JOINED)
            if are_too_many or not all(isinstance(name, str | int) for name in names):
                raise InputError(f"The {role} is in one column, whose name is a text, not {str(given)[:60]}.")
            if twin := next((other for other in self._names if _ROLES[other][0] == _ROLES[role][0]), None):
                raise InputError(f"The roles {twin} and {role} are one. Give only one of them.")
            self._names[role] = [str(name).strip() for name in names if str(name).strip()]
        self._all = [name for names in self._names.values() for name in names]
        self.keys = {_ROLES[role][0]: role for role, names in self._names.items() if names}
        self.given = {_ROLES[role][0] for role in self._names}
        self.served: set[str | None] = set()

    def __bool__(self) -> bool:
        return bool(self._names)

    def header(self, usual: Header) -> Header:
        """Columns that are all given by number need no header."""
        if not self._all:
            return usual
        is_numbered = all(name.isdecimal() for name in self._all)

        def fits(keys: Sequence[str]) -> bool:
            # A row of data may hold the very numbers that name the columns.
            return not is_numbered and len(keys) > 1 and all(_source(name, keys) for name in self._all)

        def guess(rows: Sequence[Sequence[str]]) -> list[str] | None:
            return [str(number) for number in range(1, max(map(len, rows)) + 1)] if is_numbered else None

        def lacks_subject(keys: Sequence[str]) -> bool:
            taken = {_source(name, keys) for name in self._all}
            return not usual.fits([*self.keys, *(key for key in keys if key not in taken)])

        return Header(fits, f"the columns {some(self._all)} (--column)", guess, lacks_subject)

    def require_served(self, served: Collection[str | None], why: str) -> None:
        """Refuse any role that had no effect. `why` says how the table was read."""
        for role in (role for key, role in self.keys.items() if key not in served):
            raise InputError(f"--column {role}={self._names[role][0]} would have no effect: {why}.")

    def among(self, keys: Sequence[str]) -> "Roles":
        """Those of the subject, the relation and the object whose columns are among the keys."""
        named = {role: names for role, names in self._names.items() if role in ("subject", "relation", "object")}
        return Roles({role: names for role, names in named.items() if names and _source(names[0], keys)})

    def applied(self, records: Sequence[Record], opened: Sequence[Record] | None = None) -> list[Record]:
        """`opened` has the same records with their published layout undone. A name may be that of a field of either."""
        rows = list(records if opened is None else opened)
        if not self._names:
            return rows
        given = {record.place: record for record in records}
        keys = keys_of([*records, *rows])
        for name in self._all if rows else ():
            if all(_find(record, name) is _ABSENT for record in (*records, *rows)):
                raise InputError(
                    f"{records[0].place}: there is no column or field {name!r}. The columns are {some(keys, 20)}."
                    f"{suggestion(name, keys)}"
                )
        by_role = (_OWN[role] if role in _OWN and not names else _ROLES[role] for role, names in self._names.items())
        rivals = set(chain.from_iterable(by_role))
        if "options" in rivals:
            rivals.update(option_keys(keys))
        # What is left of an answer may still be read when a field is taken from it, and an id stays an id.
        sources = {(_source(name, keys), column_key(name)) for name in self._all}
        taken = {key for key, name in sources if key not in SUBJECT_IDS and (key == name or key not in ANSWER)}
        return each(lambda row: self._renamed(row, given.get(row.place, row), taken, rivals), rows)

    def _renamed(self, row: Record, given: Record, taken: Collection[str], rivals: Collection[str]) -> Record:
        """A column that would be taken for a role in place of the named one is kept, with "_given" after its name."""
        values = {f"{key}_given" if key in rivals else key: own for key, own in row.values.items() if key not in taken}
        for key, role in self.keys.items():
            found = [_first_found(name, given, row) for name in self._names[role]]
            if len(found) == 1:
                values[key] = found[0]
            elif role in _JOINED:
                values[key] = prose(found)
                values |= {QUESTION_ALONE: prose(found[-1])} if role == "question" else {}
            else:
                parts = map(structure, found)
                values[key] = [item for part in parts for item in (part if isinstance(part, list) else [part])]
        return Record(values, row.place)


def _first_found(name: str, *records: Record) -> Any:
    return next((value for record in records if (value := _find(record, name)) is not _ABSENT), None)


def _source(name: str, keys: Sequence[str] | Mapping[str, Any]) -> str:
    """The key of the column that holds a field; or "". A column's own name may have a dot in it."""
    return next((key for key in map(column_key, (name, name.partition(".")[0])) if key in keys), "")


def _find(record: Record, name: str) -> Any:
    if not (key := _source(name, record.values)):
        return _ABSENT
    return record.values[key] if key == column_key(name) else _within(record.values[key], name.split(".")[1:])


def _within(value: Any, steps: Sequence[str]) -> Any:
    """A number picks from a list, counting from 0. A name picks from an object, or from each object of a list."""
    if not steps:
        return value
    value, (step, *rest) = structure(value), steps
    if isinstance(value, dict):
        return _within({column_key(key): item for key, item in value.items()}.get(column_key(step), _ABSENT), rest)
    if not isinstance(value, list):
        return _ABSENT
    if step.isdecimal():
        return _within(value[int(step)], rest) if int(step) < len(value) else _ABSENT
    return [found for item in value if (found := _within(item, steps)) is not _ABSENT] or _ABSENT
