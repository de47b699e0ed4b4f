"""Word problems in GSM8K's format, and the number that a solution arrives at."""

import logging
import math
import re
from dataclasses import replace

import numpy as np
from math_verify import parse
from sympy import Pow

from lumos_mi.behavior.prompts import ANSWER
from lumos_mi.core.errors import InputError
from lumos_mi.facts.fact import Fact
from lumos_mi.facts.factset import FactSet

_MARK = "####"
_FINAL = re.compile(r"(?i)(?:####|\banswer\**:)\**\s*(?=.*\d)(.+)")
_LONGEST_TAIL = 400

# math-verify's timeout works only in the main thread. We bound the text instead, so its warning does not apply.
logging.getLogger("math_verify.parser").addFilter(lambda record: "Timeout is disabled" not in record.getMessage())


def final_number(solution: str) -> float:
    """The number after "####" or "Answer:", or in a box, or else the last one. NaN if there is none.

    "$1,250.00" and "1250" are the same number, and "18%" is 18.
    """
    marked = _FINAL.findall(solution)
    text = solution
    if marked and "\\boxed" not in solution:
        # In "9 * 2 = 18 dollars for 3 days", the answer is what follows the working and comes before the words.
        text = re.sub(r"(?<=\d)\W* [^\W\d].*", "", marked[-1].rpartition("=")[2])
    text = re.sub(r"\\?%|\\\$|\*\*", "", text[-_LONGEST_TAIL:])
    found = parse(text, fallback_mode="no_fallback", parsing_timeout=None)
    # A tower of powers would take for ever to work out.
    if not found or not getattr(found[0], "is_number", False) or any(p.exp != -1 for p in found[0].atoms(Pow)):
        return math.nan
    value = complex(found[0])
    return float(f"{value.real:.10g}") if not value.imag and math.isfinite(value.real) else math.nan


def written_answer(fact: Fact) -> str:
    """The reader parts an answer at "|", which a worked solution may hold."""
    return "|".join((fact.object, *fact.aliases))


def right_number(fact: Fact) -> float:
    _, mark, final = written_answer(fact).rpartition(_MARK)
    text = final if mark else fact.object
    if not re.fullmatch(r"\W{0,3}\d[\d.,/ ]*\W*(?:[^\W\d]+ ?){0,2}", text.strip()) or math.isnan(
        number := final_number(text)
    ):
        raise InputError(
            f"{fact.describe()}: the answer must be a number, or a solution that ends in '#### 18' as GSM8K's do, "
            f"and it ends in {text[-60:]!r}."
        )
    return number


def worked_solution(fact: Fact) -> str:
    """As an example shows it: without GSM8K's calculator notes, and ending as the model is asked to."""
    steps = re.sub(r"<<.*?>>", "", written_answer(fact).rpartition(_MARK)[0]).strip()
    return f"{steps}\n{ANSWER} {right_number(fact):.10g}".strip()


def checked_problems(facts: FactSet) -> FactSet:
    if not facts.is_open:
        raise InputError(
            f"{facts.name} does not hold word problems. Give a file with a question and an answer column, as --facts, "
            "or as --seen and --unseen."
        )
    for fact in facts:
        right_number(fact)
    return facts


def from_each_stratum(facts: FactSet, count: int | None, seed: int) -> FactSet:
    order = facts.to_frame().iloc[np.random.default_rng(seed).permutation(len(facts))]
    kept = np.sort(order.groupby("stratum").head(count or len(facts)).index)
    return replace(facts, facts=tuple(facts[index] for index in kept))
