"""Word problems, and the number that each one's answer stands for."""

import math
import re
from dataclasses import replace

import numpy as np

from lumos_mi.behavior.prompts import ANSWER
from lumos_mi.core.errors import InputError
from lumos_mi.core.names import Decimal
from lumos_mi.experiments.reason.solutions import evaluated, last_marked, plain, rounded
from lumos_mi.facts.fact import Fact
from lumos_mi.facts.factset import FactSet
from lumos_mi.facts.quantities import quantities
from lumos_mi.facts.readers.numbers import NUMERAL, SETTLE, marks_shown, with_point
from lumos_mi.facts.readers.quizzes import TEMPLATE

_OPENING = re.compile(r"^(?:[a-zA-Z] ?= ?|[£€¥₹+'] ?|(?:[A-Z]{3}|Rs\.?) ?(?=[-\d]))")
_UNIT = re.compile(r" ?(?:[%°£€¥₹²³]|[^\W\d_]++[-./ ]?| ){0,6}+(?:\([^\d()]*\))?\.?")
# These look like units, but change the number or make it no number.
_NO_UNIT = re.compile(
    r"[KMB]\b|[eijnxyz]\b| ?(?i:or|squared|cubed|below|pi|mil+|mio|mrd|mn|bn|million\w+|milli?ard\w*)\b"
    "| ?[万萬億亿千百]"
)
# Some copies of MAWPS and SVAMP keep a question's numbers in another column.
_MASKED = re.compile(r"\b(?:number0|N_00)\b")
_LONGEST_ANSWER = 1000


def _parted(fact: Fact) -> tuple[str, str]:
    """The working, if there is any, and the answer. The reader parts a cell at "|", which a solution may hold."""
    if (marked := last_marked("|".join((fact.object, *fact.aliases)))) is None:
        return "", fact.object
    return marked.working, marked.text if marked.is_boxed else marked.text.strip().partition("\n")[0]


def _value(answer: str) -> float:
    """NaN unless it is one number, with at most a unit."""
    text = _OPENING.sub("", re.sub(r"^\[(.*)\]$", r"\1", plain(answer[:_LONGEST_ANSWER])).strip())
    if "\\" in text:
        return evaluated(text)
    if not (numbers := quantities(text)) or numbers[0].start or len(answer) > _LONGEST_ANSWER:
        return math.nan
    end = numbers[0].end
    is_alone = all("(" in text[end : other.start] for other in numbers[1:])
    ends_in_unit = _UNIT.fullmatch(text, end) and not _NO_UNIT.match(text, end)
    return rounded(numbers[0].value) if is_alone and ends_in_unit else math.nan


class Answers:
    """How a set writes its answers. Is 11.500 a fraction? The user may say, or its other answers may show."""

    def __init__(self, facts: FactSet) -> None:
        self._shown = marks_shown(numeral for fact in facts for numeral in NUMERAL.findall(_parted(fact)[1]))
        self.decimal: Decimal | None = facts.decimal or (min(self._shown) if len(self._shown) == 1 else None)
        # Any other kind of table can hold true numbers, which come with a point whatever their writer's language.
        self._is_text = bool(facts.files) and {file.suffix.lower() for file in facts.files} <= {".csv", ".tsv", ".txt"}

    def number(self, fact: Fact) -> float:
        working, answer = _parted(fact)
        number = _value(self._with_points(answer, fact))
        if math.isnan(number):
            raise InputError(
                f"{fact.describe()}: the answer must be a number, or a solution that ends in '#### 18' as GSM8K's do, "
                f"and it ends in {answer[-60:]!r}."
            )
        for alias in () if working else fact.aliases:
            if abs(_value(self._with_points(alias, fact)) - number) > abs(number) / 100:
                raise InputError(f"{fact.describe()}: it has two answers, {answer!r} and {alias[:60]!r}. Keep one.")
        return number

    def _with_points(self, answer: str, fact: Fact) -> str:
        def rewritten(found: re.Match[str]) -> str:
            point, comma = (with_point(found[0], mark) for mark in ("point", "comma"))
            if point == comma:
                return point or found[0]
            may_be_typed = not self._is_text and "." in found[0] and not found[0].endswith("0")
            if self.decimal == "comma" and may_be_typed:
                remedy = f"Write it as {comma}, or as the text {found[0].replace('.', ',')}"
            elif self.decimal:
                return str(comma if self.decimal == "comma" else point)
            elif not self._shown and (may_be_typed or "," in found[0]):
                return str(point)
            else:
                remedy = SETTLE
            raise InputError(f"{fact.describe()}: the answer {found[0]} could be {point} or {comma}. {remedy}.")

        return NUMERAL.sub(rewritten, answer)

    def worked_solution(self, fact: Fact) -> str:
        """As an example shows it: without GSM8K's calculator notes, and ending as the model is asked to."""
        whole, (working, _) = "|".join((fact.object, *fact.aliases)), _parted(fact)
        # A box stands within its sentence.
        steps = whole if working and whole[len(working)] == "\\" else re.sub(r"(?i)\bthe (?:final )?$", "", working)
        return f"{re.sub(r'<<.*?>>', '', steps).strip()}\n{ANSWER} {self.number(fact):.15g}".strip()


def checked_answers(facts: FactSet) -> Answers:
    if not facts.is_open:
        raise InputError(
            f"{facts.name} does not hold word problems. Give a file with a question and an answer column, as --facts, "
            "or as --seen and --unseen."
        )
    if any(fact.templates != (TEMPLATE,) for fact in facts):
        raise InputError("reason words problems by --answer-prompt, so a template would have no effect. Give that.")
    answers = Answers(facts)
    for fact in facts:
        answers.number(fact)
        if masked := _MASKED.search(fact.subject):
            raise InputError(
                f"{fact.describe()}: the question has {masked[0]} in place of a number. Write its numbers into it."
            )
    return answers


def from_each_stratum(facts: FactSet, count: int | None, seed: int) -> FactSet:
    order = facts.to_frame().iloc[np.random.default_rng(seed).permutation(len(facts))]
    kept = np.sort(order.groupby("stratum").head(count or len(facts)).index)
    return replace(facts, facts=tuple(facts[index] for index in kept))
