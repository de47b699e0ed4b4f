"""The findings, figure and page of `reason`."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from lumos_mi.core.claims import is_above
from lumos_mi.core.errors import counted
from lumos_mi.core.names import ALL
from lumos_mi.experiments.reflect.report import verdicts_clause
from lumos_mi.runs.example import example_section
from lumos_mi.runs.page import Page, Section, Table
from lumos_mi.runs.report import Report
from lumos_mi.runs.strata import exposure_sentence
from lumos_mi.runs.tables import Tables, end_strata, estimate, facts_in, grid, one, points, share, where, with_intervals
from lumos_mi.views.figure import Figure, band, colour, few_strata, literal, new_figure, tidy

_TERMS = {
    "pass@k": "The chance that at least one of k sampled solutions is right. pass@1 is the share that is right.",
    "greedy": "The share that is right when the model always takes its likeliest token.",
    "cut off": "The token limit came before the solution's end. It is not right, and its last number is not read.",
    "finished accuracy": "The share that is right among a problem's samples that were not cut off.",
    "consistency": "The share of a problem's samples with a number that give its commonest number.",
}


def findings(tables: Tables, settings: dict[str, Any]) -> Iterator[str]:
    whole, passes = one(tables["solving"], stratum=ALL), where(tables["pass_at_k"], stratum=ALL)
    first, last = passes.iloc[0], passes.iloc[-1]
    several = f"; at least one of {last['k']} is right for {last['value']:.0%} of the problems" if last["k"] > 1 else ""
    yield (
        f"On {counted(whole['n'], 'problem')}, {share(first)} of the model's sampled solutions are right, and "
        f"{whole['greedy']:.0%} of its greedy ones{several}."
    )
    if whole["cut_off"]:
        yield (
            f"The token limit cut off {whole['cut_off']:.0%} of the samples, which count as not right; had they all "
            f"been right, the share would be {first['at_most']:.0%}."
        )
    if (gap := one(tables["contrasts"], measure="accuracy")) is not None:
        rows = [one(tables["solving"], stratum=name) for name in end_strata(tables["solving"]["stratum"].tolist())]
        text = " and ".join(
            f"{row['accuracy']:.0%} for {facts_in(row['stratum']).replace('facts', 'problems')}" for row in rows[::-1]
        )
        ending = (
            f", a difference of {points(gap, unsigned=True)}"
            if gap["claimed"]
            else "; the data do not show that the two differ"
        )
        yield f"The share of samples that are right is {text}{ending}."
    if (judge := one(tables["verification"], stratum=ALL)) is not None and pd.notna(judge["auroc"]):
        does = (
            "tells" if whole["beats_guessing"] and is_above(estimate(judge, "auroc"), 0.5) else "is not shown to tell"
        )
        yield (
            f"Asked whether its own solutions are correct, it {does} right ones from wrong ones (AUROC "
            f"{judge['auroc']:.2f}, where 0.5 is chance), and {verdicts_clause(judge)}."
        )


def figures(tables: Tables) -> dict[str, Figure]:
    figure, passes = new_figure(4.6, 3.0), tables["pass_at_k"]
    axes, strata = figure.add_subplot(), few_strata(passes["stratum"])
    for index, stratum in enumerate(strata):
        rows = where(passes, stratum=stratum)
        band(axes, rows["k"], rows, label=literal(stratum), color=colour(stratum, index, len(strata)))
    axes.set(xticks=passes["k"].unique(), ylim=(0, 1.02))
    tidy(axes, "", "k, the number of samples", "pass@k", legend=True)
    return {"pass_at_k": figure}


def page(tables: Tables, drawn: dict[str, Figure], settings: dict[str, Any]) -> Page:
    request, first = settings["request"], tables["per_solution"].iloc[0]
    example = {"model_input": tables["per_problem"]["model_input"].iloc[0], "said": first["solution"]}
    example |= {"object": f"{first['truth']:.10g}", "outcome": first["outcome"].replace("no_number", "wrong")}
    passes = tables["pass_at_k"].assign(k=lambda table: "pass@" + table["k"].astype(str))
    solving = with_intervals(tables["solving"], "stratum n", "greedy finished_accuracy cut_off no_number consistency")
    measures = "answer_accuracy says_correct unparsed firm accuracy balanced_accuracy auroc overconfidence"
    sections = [
        example_section(example, request),
        Section(
            "How often does it solve them?",
            ["A solution is right if the number that it ends with equals the right one."],
            [drawn["pass_at_k"]],
            [
                Table("pass@k", grid(passes, "stratum", "k"), folded=False),
                Table("The solutions", solving),
                Table("Differences between strata", grid(tables["contrasts"], "between", "measure", signed=True)),
            ],
            terms=_TERMS,
        ),
        Section(
            "Can it verify its own solutions?",
            [
                "The model is shown each solution that has a number, and asked whether it is correct. AUROC is the "
                "chance that a right solution gets a higher probability of Yes than a wrong one. A judge that always "
                "says Yes has the solutions' own accuracy, and a balanced accuracy of 0.5."
            ],
            tables=[Table("Its verdicts", with_intervals(tables["verification"], "stratum n", measures), folded=False)],
        ),
        Section(
            "Every solution",
            [f"Draw 0 is greedy. Try outcome:cut_off. {request['facts']['credit']}"],
            searchable=tables["per_solution"].drop(columns=["right", "yes", "no"]),
        ),
    ]
    title = f"{request['model']['name']} solves {request['facts']['name']}"
    return Page(title, sections, exposure_sentence(request["facts"], tables["strata"]))


REPORT = Report("pass_at_k", ("per_problem", "per_solution"), ("pass_at_k",), findings, figures, page)
