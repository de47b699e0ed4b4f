"""A checked, ordered set of facts."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from numbers import Real
from operator import attrgetter
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd

from lumos_mi.core.errors import InputError, counted, require_at_least, require_choice, some, warn
from lumos_mi.core.names import UNKNOWN, Decimal
from lumos_mi.core.text import as_typed
from lumos_mi.facts.fact import SUBJECT_IDS, ExposureSource, Fact, changed
from lumos_mi.facts.readers.records import MOST_CHARACTERS, column_key, each, is_skipping, reject, too_long
from lumos_mi.facts.spellings import look, warn_of_lookalikes
from lumos_mi.facts.templates import parse_template, with_columns

_LISTS = ("aliases", "subject_aliases", "templates")
# Enough to reach every option of a question. A relation's whole answer set would be read once for each fact.
_LETTERS = 26
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


@dataclass(frozen=True, repr=False)
class FactSet:
    """Facts, as `load_facts` returns them. Subsets keep their strata and answer sets.

    Attributes:
        strata_within: What the strata were cut within: "relation", "object" or "global"; "" if not cut.
        credit: Whose data this is, for the report.
        bins: How the strata were cut, as `parse_bins` writes it; "dose" for planted facts; "" if not cut.
        questions: Whether these are questions: each subject a question, and its answers its options, if it has any.
        files: What the facts and their counts were read from. It is not stored.
        skipped: The place and the problem of each row that `skip_bad` left out. It is not stored either.
        decimal: The mark before decimals, if the user stated it. Answers stay as typed, and are read by it as numbers.
    """

    facts: tuple[Fact, ...]
    name: str
    source: ExposureSource = field(default_factory=ExposureSource)
    strata_within: str = ""
    credit: str = ""
    bins: str = ""
    questions: bool = False
    files: tuple[Path, ...] = field(default=(), compare=False)
    skipped: tuple[tuple[str, str], ...] = field(default=(), compare=False)
    decimal: Decimal | None = None

    @property
    def is_open(self) -> bool:
        """Whether these are questions without options, whose replies can only be graded."""
        return self.questions and all(len(fact.answers) < 2 for fact in self)

    def __len__(self) -> int:
        return len(self.facts)

    def __iter__(self) -> Iterator[Fact]:
        return iter(self.facts)

    def __getitem__(self, index: int) -> Fact:
        return self.facts[index]

    def __repr__(self) -> str:
        relations = len({fact.relation for fact in self})
        kind = "questions" if self.questions else "facts"
        return f"FactSet({self.name!r}: {len(self)} {kind}, {counted(relations, 'relation')})"

    def _repr_html_(self) -> str:
        shown = self.to_frame().drop(columns=["answers", "templates"])
        return as_typed(shown.to_html(max_rows=10, show_dimensions=True))

    def to_frame(self) -> pd.DataFrame:
        """One row per fact, with the file's other columns last."""
        rows = []
        for fact in self:
            row = {key: value for key, value in vars(fact).items() if key not in ("extra", "place")}
            rows.append(row | {key: value for key, value in fact.extra.items() if key not in row})
        return pd.DataFrame(rows).astype({"exposure": float})

    def filter(self, keep: Callable[[Fact], bool] | None = None, **columns: object) -> "FactSet":
        """The facts that pass `keep` and match every column, as in `filter(relation=["P19", "P20"])`."""
        frame = self.to_frame()
        mask = np.array([keep is None or bool(keep(fact)) for fact in self])
        for column, wanted in columns.items():
            require_choice("column", column, frame.columns)
            values = list(wanted) if isinstance(wanted, Iterable) and not isinstance(wanted, str) else [wanted]
            found = frame[column].isin(values).to_numpy()
            if absent := set(values) - set(frame[column]):
                raise InputError(
                    f"No fact in {self.name} has {column} {some([repr(value) for value in absent])}. "
                    f"There are: {some(frame[column].unique())}."
                )
            mask &= found
        if not mask.any():
            raise InputError(f"The filter leaves none of the {len(self)} facts in {self.name}.")
        return self._take(np.flatnonzero(mask))

    def sample(self, n: int, *, seed: int = 0) -> "FactSet":
        """A seeded sample of at most n facts that keeps the mix of relations, objects and strata."""
        require_at_least("The number of facts", n, 1)
        require_at_least("The seed", seed, 0)
        if n >= len(self):
            return self
        rng = np.random.default_rng(seed)
        frame = self.to_frame().assign(shuffle=rng.random(len(self)))
        # Strata in a fresh order for each object, or an even stride could land on one stratum every time.
        cells = frame.groupby(["relation", "object", "stratum"])["shuffle"].transform("first")
        order = frame.assign(cell=cells).sort_values(["relation", "object", "cell", "shuffle"]).index
        stride = ((np.arange(n) + rng.random()) * len(self) / n).astype(int)
        return self._take(np.sort(order[stride]))

    def _take(self, indices: Iterable[int]) -> "FactSet":
        return replace(self, facts=tuple(self.facts[index] for index in indices))


def columns_of(facts: Iterable[Fact], *names: str) -> pd.DataFrame:
    """Two or more of `to_frame`'s own columns, which is far quicker than all of them."""
    frame = pd.DataFrame(list(map(attrgetter(*names), facts)), columns=list(names))
    return frame.astype({"exposure": float}) if "exposure" in names else frame


def to_plain(facts: FactSet) -> dict[str, Any]:
    """The set in JSON's types, with each answer set written once and referred to by number."""
    sets: dict[tuple[str, ...], int] = {}
    numbers: dict[int, int] = {}
    rows = []
    for fact in facts:
        if id(fact.answers) not in numbers:
            numbers[id(fact.answers)] = sets.setdefault(fact.answers, len(sets))
        row = vars(fact) | {"answers": numbers[id(fact.answers)]}
        rows.append({key: value for key, value in row.items() if key != "place"})
    stored = {key: value for key, value in vars(facts).items() if key not in ("files", "skipped") and value is not None}
    return stored | {"facts": rows, "source": asdict(facts.source), "answer_sets": list(sets)}


def from_plain(data: dict[str, Any]) -> FactSet:
    sets = [tuple(answers) for answers in data["answer_sets"]]
    facts = tuple(
        Fact(**row | {key: tuple(row[key]) for key in _LISTS} | {"answers": sets[row["answers"]]})
        for row in data["facts"]
    )
    source = ExposureSource(**data["source"])
    about = {key: data[key] for key in ("strata_within", "credit", "bins", "questions")}
    return FactSet(facts, data["name"], source, **about, decimal=data.get("decimal"))


def identity(fact: Fact, questions: bool) -> tuple[Hashable, ...]:
    """What makes two facts the same, with the object last. One question may be asked with several sets of options."""
    return (
        normalize("NFC", fact.subject),
        frozenset(fact.answers) if questions else look(str(fact.relation)),
        fact.object,
    )


def checked(facts: Sequence[Fact], name: str, *, questions: bool = False) -> list[Fact]:
    """Check the facts, merge repeats, and give each its templates and answer set in their final form."""
    facts = [fact if fact.place else changed(fact, place=f"fact {number}") for number, fact in enumerate(facts)]
    facts = each(_complete, _filled(facts))
    if questions and len(kinds := {len(fact.answers) < 2: fact.place for fact in facts}) > 1:
        raise InputError(
            f"{name} mixes questions that have options ({kinds[False]}) with questions that have none "
            f"({kinds[True]}). Keep them apart."
        )
    unique = _merge_repeats(_without_clashes(facts, questions), questions)
    if not unique:
        raise InputError(f"{name} holds no facts{' that can be read' if is_skipping() else ''}.")
    objects: dict[str, dict[str, None]] = defaultdict(dict)
    for fact in unique:
        objects[fact.relation][fact.object] = None
    warn_of_lookalikes([] if questions else unique)
    sets = {relation: tuple(sorted(names)) for relation, names in objects.items()}
    return [fact if fact.answers else replace(fact, answers=sets[fact.relation]) for fact in unique]


def _filled(facts: Sequence[Fact]) -> list[Fact]:
    faults = {
        id(fact): (fact.place, f"{fact.place}: the {key} {'must be text' if value else 'is empty'}")
        for fact in facts
        for key in ("object", "relation", "subject")
        if not isinstance(value := getattr(fact, key), str) or not value.strip()
    }
    reject(dict(faults.values()), some([problem for _, problem in faults.values()], 10, "; ") + ".")
    return [fact for fact in facts if id(fact) not in faults]


def _without_clashes(facts: Sequence[Fact], questions: bool) -> list[Fact]:
    """Where rows contradict each other there is no telling which is right, so all of them are rejected."""
    claims: dict[Hashable, list[Fact]] = defaultdict(list)
    for fact in facts:
        claims[identity(fact, questions)[:-1]].append(fact)
    several: list[str] = []
    clashes: dict[int, tuple[str, str]] = {}
    for group in (group for group in claims.values() if len(group) > 1):
        if len(firsts := {fact.object: fact for fact in reversed(group)}) > 1:
            several.append(" and ".join(f"{name!r} for {fact.describe()}" for name, fact in reversed(firsts.items())))
            if questions:
                problem = f"The same question and options have different answers: {several[-1]}."
                clashes |= {id(fact): (fact.place, problem) for fact in group}
        for name in firsts:
            repeats = [fact for fact in group if fact.object == name and fact.stratum != UNKNOWN]
            if other := next((fact for fact in repeats if fact.stratum != repeats[0].stratum), None):
                first = repeats[0]
                problem = f"{other.describe()} is {other.stratum}, but is {first.stratum} at {first.place}. Keep one."
                clashes |= {id(fact): (fact.place, problem) for fact in group if fact.object == name}
            if problem := _two_counts([fact for fact in group if fact.object == name]):
                clashes |= {id(fact): (fact.place, problem) for fact in group if fact.object == name}
    reject(dict(clashes.values()), some({problem: None for _, problem in clashes.values()}, 3, " "))
    if several and not questions:
        warn(f"Subjects with more than one answer (all are taken as true): {some(several, 3)}.")
    return [fact for fact in facts if id(fact) not in clashes]


def _two_counts(repeats: Sequence[Fact]) -> str:
    """Namesakes, which their ids tell apart, may well have different counts. One subject may not."""
    firsts: dict[tuple[str, ...], Fact] = {}
    for fact in (fact for fact in repeats if fact.exposure is not None):
        first = firsts.setdefault(tuple(fact.extra.get(key, "") for key in SUBJECT_IDS), fact)
        if first.exposure != fact.exposure:
            return (
                f"{fact.describe()} has the count {fact.exposure:g}, but {first.exposure:g} at {first.place}. Keep one."
            )
    return ""


def _complete(fact: Fact) -> Fact:
    place = fact.place
    for key in (*_LISTS, "answers"):
        if isinstance(getattr(fact, key), str):
            raise InputError(f"{place}: {key} must be a list of texts, not one text.")
    listed = (*fact.aliases, *fact.subject_aliases, *fact.templates, *fact.answers[:_LETTERS])
    for text in (fact.subject, fact.relation, fact.object, fact.stratum, *listed):
        if not isinstance(text, str):
            raise InputError(f"{place}: {str(text)[:60]} stands where one text is expected.")
        if len(text) > MOST_CHARACTERS:
            raise InputError(too_long(place, "a value", len(text)))
        if _NOT_TEXT.search(text):
            raise InputError(f"{place}: {text!r} is not valid text. It holds a NUL or half a surrogate pair.")
    if fact.exposure is not None and not (isinstance(fact.exposure, Real) and 0 <= fact.exposure < np.inf):
        raise InputError(f"{place}: the count must be a number from 0 up, not {fact.exposure}.")
    answers = tuple(fact.answers)

    def value_of(slot: str) -> str | None:
        value = fact.relation if slot == "relation" else fact.extra.get(slot) or fact.extra.get(column_key(slot))
        return None if value in (None, fact.object) else str(value)

    templates = (with_columns(parse_template(own, place, fact.object), value_of, place) for own in fact.templates)
    return replace(
        fact,
        aliases=tuple(dict.fromkeys(alias for alias in fact.aliases if alias != fact.object)),
        subject_aliases=tuple(fact.subject_aliases),
        templates=tuple(dict.fromkeys(templates)),
        answers=answers if not answers or fact.object in answers else (*answers, fact.object),
        stratum=fact.stratum or UNKNOWN,
    )


def _merge_repeats(facts: Sequence[Fact], questions: bool) -> list[Fact]:
    """One fact per subject, relation and object. A repeat in other words adds its wordings."""
    kept: dict[Hashable, Fact] = {}
    repeats = []
    namesakes: dict[Hashable, str] = {}
    for fact in facts:
        key = identity(fact, questions)
        first = kept.setdefault(key, fact)
        if first is fact:
            continue
        if None not in (first.exposure, fact.exposure) and first.exposure != fact.exposure:
            namesakes[key] = f"{fact.describe()} and {first.place}"
        elif set(fact.templates) <= set(first.templates):
            repeats.append(f"{fact.describe()} repeats {first.place}")
        merged: dict[str, Any] = {
            name: tuple(dict.fromkeys(getattr(first, name) + getattr(fact, name))) for name in _LISTS
        }
        kept[key] = replace(first, **merged, exposure=fact.exposure if first.exposure is None else first.exposure)
    if repeats:
        warn(f"Duplicate facts are counted once: {some(repeats, 3)}.")
    if namesakes:
        warn(f"Namesakes with different counts make one fact, which has no count: {some(namesakes.values(), 3)}.")
    return [changed(fact, exposure=None) if key in namesakes else fact for key, fact in kept.items()]
