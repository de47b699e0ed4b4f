"""The findings and page of `questions`."""

from collections.abc import Iterator
from typing import Any

from lumos_mi.core.errors import counted
from lumos_mi.core.names import ALL
from lumos_mi.runs.page import Page, Section, Table
from lumos_mi.runs.report import Report
from lumos_mi.runs.tables import Tables, both, grid, one, share, where
from lumos_mi.views.figure import Figure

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


def findings(tables: Tables, settings: dict[str, Any]) -> Iterator[str]:
    whole, kept = where(tables["yield"], stratum=ALL), where(tables["yield"], outcome="kept")
    own = one(whole, outcome="kept")
    yield (
        f"From {counted(own['n'], 'passage')}, the model wrote {counted(own['count'], 'question')} that passed every "
        f"check, a yield of {share(own)}."
    )
    if own["count"]:
        sides = [
            f"{row['count']} about {row['stratum']} entities" for _, row in kept[kept["stratum"] != ALL].iterrows()
        ]
        yield f"There are {both(sides)}; head entities are those that the corpus mentions most, and tail ones least."
    if (lost := whole[whole["outcome"] != "kept"].nlargest(1, "count").iloc[0])["count"]:
        why = OUTCOMES[lost["outcome"]]
        yield f"The commonest fault, in {counted(lost['count'], 'draft')}, is that {why[0].lower()}{why[1:]}"
    yield (
        "The questions are model-written and no person has checked them, and they count as seen only for a model "
        "that was trained on this corpus."
    )


def page(tables: Tables, drawn: dict[str, Figure], settings: dict[str, Any]) -> Page:
    request, drafts = settings["request"], tables["per_draft"]
    first = drafts.iloc[0].fillna("")
    outcomes = grid(tables["yield"], "stratum", "outcome", cell=lambda row: f"{row['count']} ({row['value']:.0%})")
    sections = [
        Section(
            "One passage and its draft",
            [f"This is the run's first passage. {OUTCOMES[first['outcome']]}"],
            verbatim={
                f"A passage about {first['entity']}": first["text"],
                "The writer's reply": first["reply"] or "(nothing)",
            },
        ),
        Section(
            "What became of the drafts?",
            ["Each draft is counted under the first check that it fails."],
            tables=[
                Table("The drafts", outcomes, folded=False),
                Table("How the passages were chosen", tables["selection"]),
            ],
            terms={name.replace("_", " "): meaning for name, meaning in OUTCOMES.items()},
        ),
        Section(
            "Every draft",
            ["The first option is the right one. Try outcome:kept."],
            searchable=drafts[["entity", "stratum", "outcome", "question", "options", "file", "line"]],
        ),
    ]
    return Page(f"{request['model']['name']} writes questions from {request['corpus']['name']}", sections)


REPORT = Report(
    "yield", ("per_draft", "per_passage", "per_entity"), (), findings, lambda _: {}, page, ("questions.jsonl",)
)
