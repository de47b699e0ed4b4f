"""`--column ROLE=NAME`: the user's own word on which column, or which nested field, plays which part."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from lumos_mi.core.errors import InputError, require_choice, some, suggestion
from lumos_mi.facts.bad_rows import each
from lumos_mi.facts.columns import COLUMNS, DATE, TRUTH
from lumos_mi.facts.grids import Header
from lumos_mi.facts.literals import structure
from lumos_mi.facts.quizzes import ANSWER, LISTED, QUESTION, SETTLED, TOPIC
from lumos_mi.facts.records import Record, column_key, keys_of

Columns: TypeAlias = Mapping[str, str | int | Sequence[str | int]]
# Each role's key, which readers look for before any other, and then the other keys that they would take for it.
_ROLES: dict[str, Sequence[str]] = {
    **{role: COLUMNS[role] for role in ("subject", "object", "aliases", "subject_aliases", "prompt", "count")},
    **dict.fromkeys(("template", "templates"), COLUMNS["templates"]),
    **dict.fromkeys(("relation", "topic"), (*COLUMNS["relation"], *TOPIC[1:-1])),
    **dict.fromkeys(("options", "answers"), (*LISTED, *COLUMNS["answers"])),
    **{role: (role, *ANSWER) for role in ("answer", *SETTLED)},
    "question": QUESTION,
    "entity": ("entity",),
    "stratum": ("stratum",),
    "date": DATE,
    "truth": TRUTH,
}
_SEVERAL = ("options", "answers", "aliases", "subject_aliases", "template", "templates", "prompt")
_ABSENT = object()


class Roles:
    """The names of each role's columns. An empty name says that no column has the role."""

    def __init__(self, columns: Columns | None) -> None:
        if not isinstance(columns, Mapping | None):
            raise InputError('columns must give each role its column, as in {"subject": "name"}.')
        self._names: dict[str, list[str]] = {}
        for role, given in (columns or {}).items():
            require_choice("role for a column", role := column_key(role), _ROLES)
            names = list(given) if isinstance(given, list | tuple) else [given]
            if not all(isinstance(name, str | int) for name in names) or (len(names) > 1 and role not in _SEVERAL):
                raise InputError(f"The {role} is in one column, whose name is a text, not {str(given)[:60]}.")
            self._names[role] = [str(name).strip() for name in names if str(name).strip()]
        self._all = [name for names in self._names.values() for name in names]

    def __bool__(self) -> bool:
        return bool(self._names)

    def header(self, usual: Header) -> Header:
        """Columns that are all given by number need no header."""
        if not self._all:
            return usual

        def fits(keys: Sequence[str]) -> bool:
            return len(keys) > 1 and all(_source(name, keys) for name in self._all)

        def guess(rows: Sequence[Sequence[str]]) -> list[str] | None:
            is_numbered = all(name.isdecimal() for name in self._all)
            return [str(number) for number in range(1, max(map(len, rows)) + 1)] if is_numbered else None

        # A row of data may hold the very numbers that name the columns.
        is_named = not all(name.isdecimal() for name in self._all)
        return Header(fits if is_named else lambda _: False, f"the columns {some(self._all)} (--column)", guess)

    def among(self, keys: Sequence[str]) -> "Roles":
        """Those of the subject, the relation and the object whose columns are among the keys."""
        named = {role: names for role, names in self._names.items() if role in ("subject", "relation", "object")}
        return Roles({role: names for role, names in named.items() if names and _source(names[0], keys)})

    def applied(self, records: Sequence[Record]) -> list[Record]:
        keys = keys_of(records)
        for name in self._all if records else ():
            if all(_find(record, name) is _ABSENT for record in records):
                raise InputError(
                    f"{records[0].place}: there is no column or field {name!r}. The columns are {some(keys, 20)}."
                    f"{suggestion(name, keys)}"
                )
        return each(self._renamed, records) if self._names else list(records)

    def _renamed(self, record: Record) -> Record:
        """A column that would be taken for a role in place of the named one is kept, with "_given" after its name."""
        taken = {_source(name, record.values) for name in self._all}
        rivals = {key for role in self._names for key in _ROLES[role]}
        if "question" in self._names and "subject" not in self._names:
            rivals |= {"object"}
        values = {f"{k}_given" if k in rivals else k: v for k, v in record.values.items() if k not in taken}
        for role, names in self._names.items():
            found = [None if (value := _find(record, name)) is _ABSENT else value for name in names]
            if found:
                values[_ROLES[role][0]] = found[0] if len(found) == 1 else found
        return Record(values, record.place)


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
