"""The page and the view of the diary benchmark."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import pandas as pd

from lumos_mi.core.errors import InputError, counted
from lumos_mi.experiments.diary import figures as plots
from lumos_mi.experiments.diary.diaries import pieces_of, question
from lumos_mi.experiments.diary.findings import findings
from lumos_mi.runs.page import Section, Table
from lumos_mi.runs.report import Report, Results
from lumos_mi.runs.run import Run
from lumos_mi.runs.words import both, one, where
from lumos_mi.views.explorer.rows import rows_view
from lumos_mi.views.explorer.view import Explorer

_SECTIONS = (
    Section(
        "Recall",
        [
            "Count accuracy is the share of recalls with the right number of entries. Name only count accuracy is what "
            "a probe gets from the name's input embedding, and is at chance if names do not give the count away. The "
            "entries of train, validation and test diarists were all trained on, but only the "
            "first's recalls. Document accuracy is over all true entries, and content accuracy over those that the "
            "output reached. Malformed and cut-off outputs have no count."
        ],
        ["recall"],
        ["recall", "setup_gap", "documents", "numbers"],
    ),
    Section(
        "Where is the count stored?",
        [
            "A probe that is fitted on train diarists reads the count after each sublayer: after a title alone, as "
            "training showed it, and in a recall's first entry. Later tokens can read only what lies below the last "
            "layer, so a count that first appears there cannot reach the decision to stop."
        ],
        ["storage"],
        ["storage"],
    ),
    Section(
        "Carrying the stored count into the recall",
        [
            "The count that a probe reads after a title alone is written into the recall's residual stream, and the "
            "model generates freely. Other count writes another diarist's, and the controls write along random "
            "directions. Harm is the share of right counts that go wrong. The edit is applied only if it helps on "
            "validation diarists."
        ],
        [],
        ["carried"],
    ),
    Section(
        "How does it decide to stop?",
        [
            "One component's output is copied from another test diarist. In count pairs, the decision should flip "
            "only if that output holds the donor's number of entries; in number pairs, only if it holds the number of "
            "the donor's current entry; and in decision pairs, only if it holds both, or the decision made from them. "
            "In control pairs, none of those would flip it."
        ],
        ["components"],
        ["components"],
    ),
    Section(
        "A circuit for stopping",
        [
            "A diary at its last entry is paired with a longer one at the same entry. Faithfulness is the share of "
            "the difference in stop margin that the circuit's edges give alone, on pairs that did not choose them."
        ],
        ["circuit"],
        ["circuit", "circuit_edges"],
    ),
    Section(
        "Can we choose how many entries it recalls?",
        [
            "A count k is written into the residual stream, and the model generates freely. Obeyed is the share of "
            "recalls with k entries, and the controls write the same amounts along random directions. Asked for more "
            "than a diary has, the model must invent entries."
        ],
        [],
        ["set_count"],
    ),
    Section(
        "Are its failures of storage or of use?",
        [
            "Stored is how often a probe reads the right count after a title alone, which is how training showed the "
            "diarist. A miscounted diarist whose count is stored is a failure of use, and any other a failure of "
            "storage or of the probe. The two AUROCs say how well the count that is read during the first entry "
            "foretells an early or a late stop, among diarists with equally many entries."
        ],
        ["over_training"],
        ["failures", "over_training"],
    ),
    Section(
        "The stop margin",
        [
            "A boundary is the end of an entry, where the model either stops or starts another. The stop margin is "
            "the logit of stopping less that of going on, so the model stops where it is above zero."
        ],
        ["margins"],
        [],
    ),
    Section(
        "Encoded, and acted on",
        [
            "Each entry number has its own probes, since position alone predicts stopping; the highest is left out. "
            "Encoded is the probe at the boundary, acted the model's decision there, and recalibrated a probe fed only "
            "that decision's margin. A name with more entries is met more often, so its embedding alone may "
            "give the count. The unit diarist needs all of a recall's boundaries to be right."
        ],
        ["probes"],
        ["stop_gaps", "stop_probes", "stop_signals"],
    ),
    Section(
        "Patching",
        [
            "One role's states in one layer come from a diarist who decides otherwise after the same entry. Flipped is "
            "how often free generation then changes, and control the same for a donor who decides alike. The last "
            "layer at the boundary merely copies the donor's decision."
        ],
        ["patching"],
        ["stop_patching"],
    ),
    Section("Steering", ["Strength 1 is the mean difference between last entries and others."], ["steering"]),
    Section(
        "Stopping at the count that is read",
        [
            "A probe fitted on train diarists reads the count, which then makes every stop decision. Its source and "
            "layer are chosen on validation diarists. Harm is the share of right counts that go wrong."
        ],
        [],
        ["repairs"],
    ),
)


def _examples(diarists: pd.DataFrame) -> Iterator[Table]:
    """The first test diarist with each outcome, entry by entry."""
    for (setup, outcome), rows in diarists.groupby(["setup", "outcome"]):
        truth, recalled = (list(filter(None, pieces_of(rows[name].iloc[0]))) for name in ("truth", "recalled"))
        lines = [(true, said, _mark(true, said)) for true, said in zip_longest(truth, recalled, fillvalue="")]
        frame = pd.DataFrame(lines, columns=["true", "recalled", "where it goes wrong"])
        yield Table(f"{setup}: {outcome.replace('_', ' ')}", frame)


def _mark(true: str, said: str) -> str:
    if not true or not said:
        return "left out" if true else "invented"
    words = enumerate(zip_longest(true.split(), said.split(), fillvalue="nothing"), 1)
    return next((f"word {number}: {b} for {a}" for number, (a, b) in words if a != b), "")


def _training(request: dict[str, Any]) -> str:
    recipe, schedule, origin = request["recipe"], request.get("schedule") or {}, request["origin"]
    size = f" of {origin['layers']} layers and width {origin['width']}" if origin["layers"] else ""
    start = "from scratch" if origin["scratch"] else "further"
    sentences = [
        f"A {origin['name']} model{size} was trained {start} in the {both(request['setups'])} set-up, for "
        f"{counted(recipe['epochs'], 'epoch')} of AdamW at a rate of {recipe['learning_rate']}, in batches of "
        f"{recipe['batch_size']}."
    ]
    aids = {
        "recalls_from": f"Recalls joined after {schedule.get('recalls_from', 0):.0%} of the steps.",
        "hold_last": "The last block was not trained until then.",
        "packed": "In a decoder, three in four documents followed a random other one.",
        "small_vocabulary": "Its vocabulary was only that of the diaries.",
    }
    return " ".join([*sentences, *(text for name, text in aids.items() if schedule.get(name))])


def view(results: Results) -> Explorer:
    if results["per_diarist"].empty:
        raise InputError("This run has no recalls yet. Run its stage evaluate.")
    diarists, boundaries = results["per_diarist"], {}
    own = where(results["boundaries"], context="self_generated")
    margins = {(row.setup, row.name, row.entry): row.margin for row in own.itertuples()}
    for row in diarists.itertuples():
        boundaries[row.Index] = [
            {"text": text, "margin": margins.get((row.setup, row.name, number))}
            | {"remark": "it should stop here" if number == row.entries else ""}
            for number, text in enumerate(filter(None, pieces_of(row.recalled)), 1)
        ]
    return rows_view(
        "Recalled diaries",
        "diarist",
        diarists,
        name="per_diarist",
        listed=["name", "setup", "split", "entries", "recalled_entries", "outcome"],
        filters=["setup", "split", "outcome", "entries"],
        verbatim={"recalled": "The recall", "truth": "The diary"},
        boundaries=boundaries,
    )


def sections(results: Results) -> Iterator[Section]:
    if (first := one(results["per_diarist"], split="test")) is not None:
        shown = {"The question": question(first["name"]), "The recall": first["recalled"], "The diary": first["truth"]}
        text = "A test diarist's entries were trained on, but this question about them never was."
        yield from (Section("One question and its recall", [text], verbatim=shown), *_SECTIONS)
        tested = where(results["per_diarist"], split="test")
        yield Section("Every recall", tables=list(_examples(tested)), view=view(results))
    kept = "last weights" if results.request.get("keep_last") else "weights that validated best"
    yield Section("Training", [f"The {kept} were kept."], ["training"])
    yield Section("The diaries", ["Each number of entries is equally common in each split."], ["design"])


REPORT = Report(
    result=Run,
    title="Diaries recalled by {origin[name]}",
    question="Does a model know when it has recalled everything?",
    method={
        "diarists": "We invented {design[diarists]:diarist}, each with 1 to {design[max_entries]} entries.",
        "training": _training,
        "recall": (
            "Recalls were greedy. Test diarists ({design[test]:.0%}) had their entries trained on, but never "
            "their recalls."
        ),
        "carried": (
            "For the repair, a probe read the count after a title alone, and that count was written into the recall."
        ),
    },
    lead={
        "recall": "How the recalls turned out. Test diarists' recalls were never trained on.",
        "training": "The loss during training.",
        "design": "The diarists, by their number of entries.",
    },
    tables={
        "recall": "The recalls' scores, by split",
        "setup_gap": "Simplified less standard",
        "documents": "Entries' accuracy, by their length and position",
        "numbers": "Recalled against true numbers of entries and sentences",
        "components": "How often a swap of each component flips each kind of pair",
        "storage": "How often a probe reads the count, by prompt, token and sublayer",
        "carried": "The recalls before and after the stored count is written into them",
        "circuit": "The faithfulness of the circuit for stopping, and of random ones, on held-out pairs",
        "circuit_sizes": "The faithfulness of each size that was tried, on the fitting pairs",
        "circuit_edges": "The circuit's edges",
        "set_count": "How often a written count is obeyed",
        "failures": "Early and late stops, and whether the count was stored",
        "over_training": "The same at each checkpoint",
        "margins": "The stop margin by layer",
        "stop_curves": "The probes at a boundary, by layer",
        "stop_probes": "The same at the layer that inner folds chose",
        "stop_gaps": "The probe beside the model's decision, at the same boundaries",
        "stop_signals": "Each signal's AUROC for the last entry",
        "stop_patching": "Patches of one decision, by layer and role",
        "steering": "The share that stop under steering",
        "repairs": "Stopping at the count that a probe reads",
        "training": "The loss, and the score on validation diarists",
        "diarists": "How many diarists have each number of entries",
    },
    rows={
        "per_diarist": "Each diarist's recall and outcome",
        "per_repaired": "Each test diarist's recall after the repair",
        "per_entry": "Whether each entry was recalled",
        "boundaries": "The stop margin after each entry",
    },
    findings=findings,
    figures={
        "recall": (plots.plot_recall, "per_diarist", "documents"),
        "margins": (plots.plot_margins, "margins"),
        "probes": (plots.plot_probes, "stop_curves"),
        "patching": (plots.plot_patching, "stop_patching"),
        "steering": (plots.plot_steering, "steering"),
        "components": (plots.plot_components, "components"),
        "storage": (plots.plot_storage, "storage"),
        "circuit": (plots.plot_circuit, "circuit_sizes", "circuit"),
        "over_training": (plots.plot_over_training, "over_training"),
        "training": (plots.plot_training, "training"),
        "design": (plots.plot_design, "diarists"),
    },
    sections=sections,
    products=("diarists.jsonl", "model-standard", "model-simplified"),
    view=view,
)
