"""One fact, and where its exposure count comes from."""

from dataclasses import dataclass, field
from typing import Literal

CountKind = Literal["exact", "estimated", "proxy", "declared", "unknown"]
# The columns that tell namesakes apart, and that counts are joined on.
SUBJECT_IDS = ("sub_id", "subj_id", "subject_id", "s_uri", "sub_uri", "subject_uri")
# Among the extras of a question that has a passage: its own words.
QUESTION_ALONE = "question_alone"


@dataclass(frozen=True)
class Fact:
    """A subject, a relation and the object that completes them.

    Attributes:
        aliases: Other names of the object. They count as saying it, and are never offered as wrong.
        templates: Wordings with a `{subject}` and an `{object}` slot.
        answers: The closed set that the object is chosen from; by default, the relation's objects.
        exposure: How often the fact is met, in the unit of the set's `ExposureSource`.
        stratum: "rare", "mid", "common", or a name of the user's own.
        extra: The file's other columns, as typed.
        place: Where the fact was read, for messages.
    """

    subject: str
    relation: str
    object: str
    aliases: tuple[str, ...] = ()
    subject_aliases: tuple[str, ...] = ()
    templates: tuple[str, ...] = ()
    answers: tuple[str, ...] = field(default=(), repr=False)
    exposure: float | None = None
    stratum: str = ""
    extra: dict[str, str] = field(default_factory=dict, hash=False)
    place: str = field(default="", compare=False, repr=False)

    @property
    def without_passage(self) -> str:
        """The subject, less the passage that a question opens with. A reply may repeat that and still answer."""
        alone = self.extra.get(QUESTION_ALONE)
        return alone if alone and self.subject.endswith(alone) else self.subject

    def describe(self) -> str:
        name = f"{self.subject[:80]!r} ({self.relation[:80]})"
        return f"{name}, {self.place}" if self.place else name


def changed(fact: Fact, **values: object) -> Fact:
    """As `dataclasses.replace`, which takes seconds for a large set."""
    copy = object.__new__(Fact)
    vars(copy).update(vars(fact), **values)
    return copy


@dataclass(frozen=True)
class ExposureSource:
    """What a set's exposure counts count, and how far they can be trusted.

    Attributes:
        model: The model whose training data the kind of count speaks of, if one was named.
        caveat: What else a reader of the counts must know, in sentences.
    """

    corpus: str = ""
    unit: str = ""
    standing: CountKind = "unknown"
    model: str = ""
    caveat: str = ""
