"""A checked, ordered set of facts."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lumos_mi.core.calls import remembered
from lumos_mi.core.errors import InputError, counted, require_at_least, require_choice, some
from lumos_mi.core.names import Decimal
from lumos_mi.core.text import as_typed
from lumos_mi.facts.fact import ExposureSource, Fact

LIST_FIELDS = ("aliases", "subject_aliases", "templates")
_UNSTORED = ("files", "skipped", "_made_by")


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

    @remembered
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

    @remembered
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


def answer_sets(facts: Sequence[Fact]) -> tuple[list[tuple[str, ...]], list[int]]:
    """The distinct answer sets, and the number of each fact's. A set that facts share is hashed only once."""
    sets: dict[tuple[str, ...], int] = {}
    shared = {id(fact.answers): fact.answers for fact in facts}
    numbers = {key: sets.setdefault(answers, len(sets)) for key, answers in shared.items()}
    return list(sets), [numbers[id(fact.answers)] for fact in facts]


def to_plain(facts: FactSet) -> dict[str, Any]:
    """The set in JSON's types, with each answer set written once and referred to by number."""
    sets, numbers = answer_sets(facts.facts)
    rows = [vars(fact) | {"answers": number} for fact, number in zip(facts, numbers, strict=True)]
    rows = [{key: value for key, value in row.items() if key != "place"} for row in rows]
    stored = {key: value for key, value in vars(facts).items() if key not in _UNSTORED and value is not None}
    return stored | {"facts": rows, "source": asdict(facts.source), "answer_sets": sets}


def from_plain(data: dict[str, Any]) -> FactSet:
    sets = [tuple(answers) for answers in data["answer_sets"]]
    facts = tuple(
        Fact(**row | {key: tuple(row[key]) for key in LIST_FIELDS} | {"answers": sets[row["answers"]]})
        for row in data["facts"]
    )
    source = ExposureSource(**data["source"])
    about = {key: data[key] for key in ("strata_within", "credit", "bins", "questions")}
    return FactSet(facts, data["name"], source, **about, decimal=data.get("decimal"))
