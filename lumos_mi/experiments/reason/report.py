"""The findings, figure and page of `reason`."""

from collections.abc import Iterator

import pandas as pd

from lumos_mi.core.errors import counted
from lumos_mi.core.names import ALL
from lumos_mi.core.stats import estimate
from lumos_mi.experiments.reflect.report import verdicts_clause
from lumos_mi.runs.findings import backed
from lumos_mi.runs.notes import strata_key
from lumos_mi.runs.page import Section, Table, example_section
from lumos_mi.runs.report import Report, Results
from lumos_mi.runs.run import Run
from lumos_mi.runs.words import both, end_strata, facts_in, grid, one, sentence, share, shown_to, where
from lumos_mi.views.explorer.rows import table_view
from lumos_mi.views.figure import Figure
from lumos_mi.views.marks import band, colour, few_strata, literal, tidy
from lumos_mi.views.panels import new_figure

_TERMS = {
    "pass@k": "The chance that at least one of k sampled solutions is right. pass@1 is the share that is right.",
    "greedy": "The share that is right when the model always takes its likeliest token.",
    "cut off": "The token limit came before the solution's end. It is not right, and its last number is not read.",
    "finished accuracy": "The share that is right among a problem's samples that were not cut off.",
    "consistency": "The share of a problem's samples with a number that give its commonest number.",
}


def findings(results: Results) -> Iterator[str]:
    whole, passes = one(results["solving"], stratum=ALL), where(results["pass_at_k"], stratum=ALL)
    first, last = passes.iloc[0], passes.iloc[-1]
    several = f" At least one of {last['k']} is right for {last['value']:.0%} of the problems." if last["k"] > 1 else ""
    text = (
        f"On {counted(whole['n'], 'problem')}, {share(first)} of the model's sampled solutions are right, and "
        f"{whole['greedy']:.0%} of its greedy ones.{several}"
    )
    yield from backed(text, "solves")
    if whole["cut_off"]:
        yield (
            f"The token limit cut off {whole['cut_off']:.0%} of the samples, which count as not right. Had they all "
            f"been right, the share would be {first['at_most']:.0%}."
        )
    if (gap := one(results["contrasts"], measure="accuracy")) is not None:
        rows = [one(results["solving"], stratum=name) for name in end_strata(results["solving"]["stratum"])[::-1]]
        shares = both([f"{r['accuracy']:.0%} for {facts_in(r['stratum']).replace('facts', 'problems')}" for r in rows])
        differs = (
            f"The difference is {abs(estimate(gap)):points}." if gap["claimed"] else "They are not shown to differ."
        )
        yield from backed(f"The share of samples that are right is {shares}. {differs}", "accuracy_differs")
    if (judge := one(results["verification"], stratum=ALL)) is not None and pd.notna(judge["auroc"]):
        tells = shown_to(results.holds("judges_itself", stratum=ALL), "tell")
        text = (
            f"Asked whether its own solutions are correct, it {tells} right ones from wrong ones (AUROC "
            f"{judge['auroc']:.2f}, where 0.5 is chance). {sentence(verdicts_clause(judge))}"
        )
        yield from backed(text, "judges_itself")


def _plot_passes(passes: pd.DataFrame) -> Figure:
    (figure, axes), strata = new_figure(4.6, 3.0), few_strata(passes["stratum"])
    for index, stratum in enumerate(strata):
        rows = where(passes, stratum=stratum)
        band(axes, rows["k"], rows, label=literal(stratum), color=colour(stratum, index, len(strata)))
    axes.set(xticks=passes["k"].unique(), ylim=(0, 1.02))
    tidy(axes, "", "k, the number of samples", "pass@k", legend=True)
    return figure


def sections(results: Results) -> Iterator[Section]:
    first, passes = results["per_solution"].iloc[0], results["pass_at_k"]
    example = {"model_input": results["per_problem"]["model_input"].iloc[0], "said": first["solution"]}
    example |= {"object": f"{first['truth']:.10g}", "outcome": first["outcome"].replace("no_number", "wrong")}
    yield example_section(example, results.request)
    text = "A solution is right if the number that it commits to equals the right one."
    by_k = Table("pass@k", grid(passes.assign(k="pass@" + passes["k"].astype(str)), "stratum", "k"), folded=False)
    yield Section("How often does it solve them?", [text], ["pass_at_k"], [by_k, "solving", "contrasts"], terms=_TERMS)
    text = (
        "The model is shown each solution that has a number, and asked whether it is correct. AUROC is the "
        "chance that a right solution gets a higher probability of Yes than a wrong one. A judge that always "
        "says Yes has the solutions' own accuracy, and a balanced accuracy of 0.5."
    )
    yield Section("Can it verify its own solutions?", [text], tables=["verification"])
    text = f"Draw 0 is greedy. Try outcome:cut_off. {results.request['facts']['credit']}"
    solutions = results["per_solution"].drop(columns=["right", "yes", "no"])
    yield Section("Every solution", [text], view=table_view("per_solution", solutions, noun="solution"))


REPORT = Report(
    result=Run,
    title="{model[name]} solves {facts[name]}",
    question="Does the model solve word problems, and can it check its solutions?",
    method={
        "solving": (
            "Each problem got a greedy solution and {samples:sample} at temperature {temperature}, of at most "
            "{max_new_tokens:token}. A solution is right if the number that it commits to is."
        ),
        "verification": "The model was then asked whether each solution is correct.",
    },
    lead={
        "pass_at_k": "How often at least one of k sampled solutions is right.",
    },
    tables={
        "pass_at_k": "The chance that one of k samples is right",
        "solving": "Greedy and sampled accuracy, and consistency",
        "verification": "The model's verdicts on its own solutions",
        "contrasts": "Differences between strata",
        "strata": "What each stratum is made of",
    },
    rows={"per_problem": "Each problem's scores", "per_solution": "Each solution, with its number and verdict"},
    findings=findings,
    figures={"pass_at_k": (_plot_passes, "pass_at_k")},
    sections=sections,
    key=strata_key,
)
