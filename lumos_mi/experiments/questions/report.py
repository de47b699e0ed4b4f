"""The findings and page of `questions`."""

from collections.abc import Iterator

import pandas as pd

from lumos_mi.core.errors import counted
from lumos_mi.core.names import ALL
from lumos_mi.runs.page import Section, Table
from lumos_mi.runs.report import Report, Results
from lumos_mi.runs.run import Run
from lumos_mi.runs.words import both, counts, grid, one, share, where
from lumos_mi.views.explorer.rows import table_view
from lumos_mi.views.figure import Figure
from lumos_mi.views.marks import error_bars, tidy
from lumos_mi.views.panels import new_figure

# In the order in which they are tried, with what each means.
OUTCOMES = {
    "empty": "The writer gave an empty reply.",
    "cut_off": "The writer was stopped before its draft was whole, perhaps within a thought.",
    "malformed": "The reply does not give a question and four different options, in the lines that were asked for.",
    "needs_passage": "The question speaks of the passage, or names the entity neither in itself nor as its answer.",
    "not_in_passage": "The answer does not stand in the passage.",
    "given_away": "The question or the options give the answer away.",
    "unchecked": "The reader gave no answer to a check, as when it is stopped within a thought.",
    "reader_wrong": "With the passage before it, the reader did not give the answer.",
    "repeat": "The same question was written before.",
    "kept": "The question passed every check.",
}


def findings(results: Results) -> Iterator[str]:
    whole, kept = where(results["yield"], stratum=ALL), where(results["yield"], outcome="kept")
    own = one(whole, outcome="kept")
    yield (
        f"From {counted(own['n'], 'passage')}, the model wrote {counted(own['count'], 'question')} that passed every "
        f"check, a yield of {share(own)}."
    )
    if own["count"]:
        sides = [
            f"{row['count']} about {row['stratum']} entities" for _, row in kept[kept["stratum"] != ALL].iterrows()
        ]
        yield f"There are {both(sides)}. Head entities are those that the corpus mentions most, and tail ones least."
    if (lost := whole[whole["outcome"] != "kept"].nlargest(1, "count").iloc[0])["count"]:
        why = OUTCOMES[lost["outcome"]]
        yield f"The commonest fault, in {counted(lost['count'], 'draft')}, is that {why[0].lower()}{why[1:]}"
    yield (
        "The questions are model-written and no person has checked them. They count as seen only for a model "
        "that was trained on this corpus."
    )


def _plot_yield(table: pd.DataFrame) -> Figure:
    rows = where(table, stratum=ALL)
    figure, axes = new_figure(5, 1 + 0.22 * len(rows))
    axes.barh(rows["outcome"].str.replace("_", " "), rows["value"], xerr=error_bars(rows), color="#0072B2")
    axes.set(xlim=(0, 1), yinverted=True)
    tidy(axes, across="share of the drafts")
    return figure


def sections(results: Results) -> Iterator[Section]:
    first = (drafts := results["per_draft"]).iloc[0].fillna("")
    shown = {f"A passage about {first['entity']}": first["text"], "The writer's reply": first["reply"] or "(nothing)"}
    text = f"This is the run's first passage. {OUTCOMES[first['outcome']]}"
    yield Section("One passage and its draft", [text], verbatim=shown)
    outcomes = Table("The drafts", grid(results["yield"], "stratum", "outcome", counts), folded=False)
    text = "Each draft is counted under the first check that it fails."
    yield Section("What became of the drafts?", [text], ["yield"], [outcomes, "selection"], terms=OUTCOMES)
    view = table_view("per_draft", drafts, ["entity", "stratum", "outcome", "question", "options"], "draft")
    yield Section("Every draft", ["The first option is the right one."], view=view)


REPORT = Report(
    result=Run,
    title="{model[name]} writes questions from {corpus[name]}",
    question="Which questions can be written from this corpus?",
    method={
        "per_draft": (
            "It drafted {rows:question} from passages of {corpus[name]}, at most {per_entity} for each of "
            "{entities[count]} entities. Drafts were checked by rules and by a model, and not by a person."
        ),
    },
    lead={
        "yield": "What became of the drafts.",
    },
    tables={"yield": "Each outcome's share of the drafts", "selection": "How the passages were chosen"},
    rows={
        "per_draft": "Each draft, with its outcome",
        "per_passage": "Each passage that passed the filters",
        "per_entity": "Each entity's mentions and stratum",
    },
    findings=findings,
    figures={"yield": (_plot_yield, "yield")},
    sections=sections,
    products=["questions.jsonl"],
)
