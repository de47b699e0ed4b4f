"""One real prompt with its reply, which every report shows before its figures."""

from typing import Any

import pandas as pd

from lumos_mi.core.names import compared_strata
from lumos_mi.prompts.rows import Format
from lumos_mi.runs.page import Section

_GRADES = {
    "right": "Right.",
    "wrong": "Wrong.",
    "abstained": "The model declined to answer.",
    "cut_off": "The token limit came before any answer.",
}


def example_section(row: Any, request: dict[str, Any], which: str = "the run's first prompt") -> Section:
    """`row` has `model_input`, and any of `said`, `outcome`, `object`, `options` and `picked`."""
    given = {name: value for name, value in dict(row).items() if isinstance(value, str) and value}
    shown = {"The model's input": row["model_input"]}
    if "said" in given or "outcome" in given:
        shown["Its reply"] = given.get("said", "(nothing)")
    labels = {"object": "The right answer", "options": "The options", "picked": "The option that it finds likeliest"}
    terms = {"The grade": _GRADES[given["outcome"]]} if "outcome" in given else {}
    terms |= {label: given[name] for name, label in labels.items() if name in given}
    asked = f"The model was given {Format.recorded(request)}. " if "facts" in request or "format" in request else ""
    return Section(
        "One prompt and its reply",
        [f"{asked}This is {which}, exactly as the model got it."],
        verbatim=shown,
        terms=terms,
    )


def fact_example(facts: pd.DataFrame, request: dict[str, Any]) -> Section:
    """The first fact of the least exposed stratum, so that the choice does not depend on the reply."""
    if not (strata := compared_strata(facts["stratum"])):
        return example_section(facts.iloc[0], request)
    first = facts[facts["stratum"] == strata[0]].iloc[0]
    return example_section(first, request, f'the first prompt of the stratum "{strata[0]}"')
