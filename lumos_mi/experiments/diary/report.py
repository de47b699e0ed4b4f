"""The findings, figures and page of the diary benchmark."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import pandas as pd

from lumos_mi.core.claims import FEWEST_SUBJECTS, is_above
from lumos_mi.core.errors import counted
from lumos_mi.experiments.diary import figures as plots
from lumos_mi.experiments.diary import mechanism_report as mechanism
from lumos_mi.experiments.diary.explorer import recalls_view
from lumos_mi.experiments.diary.score import OUTCOMES, pieces_of
from lumos_mi.experiments.diary.text import question
from lumos_mi.runs.page import Page, Section, Table
from lumos_mi.runs.report import Report
from lumos_mi.runs.tables import Tables, difference, estimate, one, points, share, where, with_intervals
from lumos_mi.views.figure import Figure

FIGURES: dict[str, tuple[Any, ...]] = {
    "recall": (plots.plot_recall, "per_diarist", "documents"),
    "margins": (plots.plot_margins, "margins"),
    "probes": (plots.plot_probes, "stop_curves"),
    "patching": (plots.plot_patching, "stop_patching"),
    "steering": (plots.plot_steering, "steering"),
    "components": (mechanism.plot_components, "components"),
    "over_training": (mechanism.plot_over_training, "over_training"),
    "training": (plots.plot_training, "training"),
    "design": (plots.plot_design, "diarists"),
}
_SETUPS = {"standard": "each entry as a document of its own", "simplified": "each diary as one document"}
_SOURCES = {
    "name": "the name in the question",
    "first_title": "the recall's first title",
    "title_alone": "a title given as a prompt of its own",
}


def _share(row: Any, name: str) -> str:
    return share(estimate(row, name))


def _is_shown(row: Any, name: str, bar: float = 0.0) -> bool:
    return row["n"] >= FEWEST_SUBJECTS and is_above(estimate(row, name), bar)


def _has_learned(row: Any) -> bool:
    """Whether it gets the number of entries more often than it would by always giving the commonest."""
    return _is_shown(row, "count_accuracy", row["chance"])


def _name_only(row: Any) -> str:
    value = row.get("name_only_count_accuracy")
    return "" if pd.isna(value) else f"; the name's embedding alone gives {value:.0%}"


def findings(tables: Tables, settings: dict[str, Any]) -> Iterator[str]:
    """Stopping is explained for the first set-up alone, and only if the model has learned when to stop."""
    if "recall" not in tables:
        done = "were generated" if settings["stage"] == "generate" else "were trained on"
        yield f"{settings['request']['design']['diarists']:,} diaries {done}. No recall has been scored yet."
        return
    rows = [row for _, row in where(tables["recall"], split="test").iterrows()]
    for row in rows:
        verdict = "" if _has_learned(row) else ", and it is not shown to do better"
        yield (
            f"Trained with {_SETUPS[row['setup']]}, the model recalls the right number of entries for "
            f"{row['count_accuracy']:.0%} of {counted(row['n'], 'test diarist')} (guessing gets "
            f"{row['chance']:.0%}{verdict}{_name_only(row)}), and the whole diary word for word for "
            f"{row['exact_match']:.0%}."
        )
    if rows and _name_only(rows[0]) and _is_shown(rows[0], "name_only_count_accuracy", rows[0]["chance"]):
        yield "A name gives its count away here, so the model need not have learned to count the entries."
    if rows and _has_learned(rows[0]):
        yield from mechanism.findings(first := _of_setup(tables, rows[0]["setup"]), rows[0]["chance"])
        yield from _stop_findings(first)
    elif rows:
        if (broken := rows[0]["malformed"] + rows[0]["cut_off"]) > 0.5:
            yield f"{broken:.0%} of its recalls are malformed or never end, so it probably needs more epochs."
        yield "It is not shown to have learned when to stop, so this run says nothing about how it decides."


def _of_setup(tables: Tables, setup: str) -> Tables:
    return {name: where(table, setup=setup) for name, table in tables.items() if "setup" in table}


def _stop_findings(tables: Tables) -> Iterator[str]:
    nothing = pd.DataFrame()
    gaps = tables.get("stop_gaps", nothing)
    if (row := one(gaps, context="self_generated", fitted_on="held_out", unit="boundary")) is not None:
        is_gap = _is_shown(row, "gap") and _is_shown(row, "gap_beyond_margin")
        verdict = (
            "so it holds more than it acts on" if is_gap else "which does not show that it holds more than it uses"
        )
        yield (
            f"At the end of each recalled entry, a probe on its hidden states tells whether that was the last "
            f"{row['encoded']:.0%} of the time and the model decides rightly {row['acted']:.0%} of the time, {verdict}."
        )
    if len(tables.get("components", nothing)):
        return
    if len(rows := tables.get("stop_patching", nothing)):
        works = _working_patches(rows)
        yield (
            f"Copying hidden states from another diarist changes when it stops, from layer {works['layer'].min()} on."
            if len(works)
            else "Copying hidden states from another diarist is not shown to change when it stops."
        )
    if (row := one(tables.get("repairs", nothing), chosen=True)) is not None:
        gain = estimate(row, "count_gain")
        effect = f"gains {points(gain)}" if _is_shown(row, "count_gain") else "is not shown to help"
        yield f"Making it stop at the count that a probe reads {effect}."


def details(tables: Tables) -> Iterator[str]:
    """Every measurement in words, whether or not it supports a claim."""
    tested = where(tables.get("recall", pd.DataFrame(columns=["setup"])), split="test")
    for _, row in tested.iterrows():
        few, many, malformed, cut = (round(row[name] * row["n"]) for name in OUTCOMES[2:])
        misnamed = round((1 - row["right_name"]) * row["n"])
        yield (
            f"In the {row['setup']} set-up, the model recalls the right number of entries for "
            f"{_share(row, 'count_accuracy')} of {row['n']} test diarists, where chance is {row['chance']:.0%}"
            f"{_name_only(row)}. It recalls the whole diary exactly for {_share(row, 'exact_match')}. Recalls with too "
            f"few entries: {few}; with too many: {many}; malformed: {malformed}; cut off: {cut}; opening with another "
            f"name: {misnamed}."
        )
        if pd.notna(row.get("memorised")):
            yield f"Given a title alone, it writes {_share(row, 'memorised')} of those diarists' entries word for word."
    if (row := one(tables["setup_gap"], split="test", measure="count_accuracy")) is not None:
        formed = one(tables["setup_gap"], split="test", measure="count_if_formed")
        among = f" Where both recalls are well formed, it is {difference(formed)}." if formed["n"] else ""
        yield f"Count accuracy in the simplified set-up less that in the standard one is {difference(row)}.{among}"
    for setup in tested["setup"]:
        yield from (f"{setup.capitalize()}: {finding}" for finding in _stopping(_of_setup(tables, setup)))


def _stopping(tables: Tables) -> Iterator[str]:
    nothing = pd.DataFrame()
    gaps = tables.get("stop_gaps", nothing)
    if (row := one(gaps, context="self_generated", fitted_on="held_out", unit="boundary")) is not None:
        yield (
            f"at the boundaries of its own recalls, a probe tells the last entry for {_share(row, 'encoded')} and the "
            f"model decides rightly for {_share(row, 'acted')}. The difference is {difference(estimate(row, 'gap'))}."
        )
    for aim, does in (("stop_early", "stop early"), ("invent_entry", "invent an entry")):
        if len(rows := where(tables.get("stop_patching", nothing), aim=aim)):
            yield _patched(rows, does)
    if len(rows := tables.get("steering", nothing)):
        yield _steered(rows)
    if (row := one(tables.get("repairs", nothing), chosen=True)) is not None:
        yield (
            f"stopping at the count read from {_SOURCES[row['source']]} changes count accuracy by "
            f"{difference(estimate(row, 'count_gain'))}, to {row['count_after']:.0%}, and exact match by "
            f"{difference(estimate(row, 'exact_gain'))}."
        )


def _working_patches(rows: pd.DataFrame) -> pd.DataFrame:
    """The last layer is left out: there a patch copies the donor's decision, or does nothing."""
    works = (rows["flipped_low"] > rows["control_high"]) & (rows["n"] >= FEWEST_SUBJECTS)
    return rows[works & (rows["layer"] < rows["layer"].max())]


def _patched(rows: pd.DataFrame, does: str) -> str:
    works, count = _working_patches(rows).sort_values("layer").drop_duplicates("role"), rows["n"].iloc[0]
    if works.empty:
        return f"with {counted(count, 'pair')}, no patch before the last layer is shown to make the model {does}."
    places = [f"{r.role} in layer {r.layer} ({r.flipped:.0%}, against {r.control:.0%})" for r in works.itertuples()]
    opening = f"in {counted(count, 'pair')}, a patch makes the model {does} more often than a donor who decides alike"
    return f"{opening}, at {' and '.join(places)}."


def _steered(rows: pd.DataFrame) -> str:
    pushed = rows[(rows["strength"] != 0) & (rows["n"] >= FEWEST_SUBJECTS)]
    beyond = (pushed["low"] > pushed["control_high"]).where(
        pushed["strength"] > 0, pushed["high"] < pushed["control_low"]
    )
    wins = [f"{row.value:.0%} at {row.strength:+g}" for row in pushed[beyond.astype(bool)].itertuples()]
    opening = f"{one(rows, strength=0)['value']:.0%} of boundaries stop. Steering in layer {rows['layer'].iloc[0]}"
    if not wins:
        return f"{opening} is not shown to move that further than random directions do, at any strength."
    return f"{opening} moves that further than every random direction does, to {', '.join(wins)}."


def figures(tables: Tables) -> dict[str, Figure]:
    return {
        name: draw(*(tables[table] for table in needs))
        for name, (draw, *needs) in FIGURES.items()
        if needs[0] in tables
    }


def _compact(table: pd.DataFrame) -> pd.DataFrame:
    """Each estimate and its interval in one column."""
    table = table.rename(columns={"low": "value_low", "high": "value_high"})
    names = [name for name in table if f"{name}_low" in table]
    others = [name for name in table if name.removesuffix("_low").removesuffix("_high") not in names]
    return with_intervals(table, " ".join(others), " ".join(names))


def _examples(diarists: pd.DataFrame) -> Iterator[Table]:
    """The first test diarist with each outcome, entry by entry."""
    for (setup, outcome), rows in where(diarists, split="test").groupby(["setup", "outcome"]):
        truth, recalled = (list(filter(None, pieces_of(rows[name].iloc[0]))) for name in ("truth", "recalled"))
        lines = [(true, said, _mark(true, said)) for true, said in zip_longest(truth, recalled, fillvalue="")]
        frame = pd.DataFrame(lines, columns=["true", "recalled", "where it goes wrong"])
        yield Table(f"{setup}: {outcome.replace('_', ' ')}", frame)


def _mark(true: str, said: str) -> str:
    if not true or not said:
        return "left out" if true else "invented"
    words = enumerate(zip_longest(true.split(), said.split(), fillvalue="nothing"), 1)
    return next((f"word {number}: {b} for {a}" for number, (a, b) in words if a != b), "")


def page(tables: Tables, drawn: dict[str, Figure], settings: dict[str, Any]) -> Page:
    def section(title: str, text: str, figure: str, shown: dict[str, str]) -> list[Section]:
        listed = [Table(heading, _compact(tables[name])) for name, heading in shown.items() if name in tables]
        pictures = [drawn[figure]] if figure in drawn else []
        return [Section(title, [text], pictures, listed)] if listed or pictures else []

    sections = [
        *section(
            "Recall",
            "Count accuracy is the share of recalls with the right number of entries. Name only count accuracy is what "
            "a probe gets from the name's input embedding, and is at chance if names do not give the count away. The "
            "entries of train, validation and test diarists were all trained on, but only the "
            "first's recalls. Document accuracy is over all true entries, and content accuracy over those that the "
            "output reached. Malformed and cut-off outputs have no count.",
            "recall",
            {"recall": "By split", "setup_gap": "Simplified less standard", "documents": "By length and position"}
            | {"numbers": "Recalled against true numbers of entries and sentences"},
        ),
        *mechanism.sections(tables, drawn),
        *section(
            "The stop margin",
            "A boundary is the end of an entry, where the model either stops or starts another. The stop margin is "
            "the logit of stopping less that of going on, so the model stops where it is above zero.",
            "margins",
            {},
        ),
        *section(
            "Encoded, and acted on",
            "Each entry number has its own probes, since position alone predicts stopping; the highest is left out. "
            "Encoded is the probe at the boundary, acted the model's decision there, and recalibrated a probe fed only "
            "that decision's margin. A name with more entries is met more often, so its embedding alone may "
            "give the count. The unit diarist needs all of a recall's boundaries to be right.",
            "probes",
            {"stop_gaps": "At the same boundaries", "stop_probes": "Every probe, at the layer that inner folds chose"}
            | {"stop_signals": "As AUROCs for the last entry, beside the entry's number alone (position)"},
        ),
        *section(
            "Patching",
            "One role's states in one layer come from a diarist who decides otherwise after the same entry. Flipped is "
            "how often free generation then changes, and control the same for a donor who decides alike. The last "
            "layer at the boundary merely copies the donor's decision.",
            "patching",
            {"stop_patching": "By layer and role"},
        ),
        *section("Steering", "Strength 1 is the mean difference between last entries and others.", "steering", {}),
        *section(
            "Stopping at the count that is read",
            "A probe fitted on train diarists reads the count, which then makes every stop decision. Its source and "
            "layer are chosen on validation diarists. Harm is the share of right counts that go wrong.",
            "",
            {"repairs": "On test diarists"},
        ),
    ]
    if "per_diarist" in tables:
        diarists = tables["per_diarist"]
        tested = where(diarists, split="test")
        more = {"Every measurement in words": list(details(tables))}
        sections.append(
            Section(
                "Every recall",
                tables=list(_examples(diarists)),
                searchable=tested,
                more=more,
                view=recalls_view(tables, settings),
            )
        )
        if len(tested):
            first = tested.iloc[0]
            shown = {
                "The question": question(first["name"]),
                "The recall": first["recalled"],
                "The diary": first["truth"],
            }
            text = "A test diarist's entries were trained on, but this question about them never was."
            sections.insert(0, Section("One question and its recall", [text], verbatim=shown))
    kept = "last weights" if settings["request"].get("keep_last") else "weights that validated best"
    sections += section("Training", f"The {kept} were kept.", "training", {})
    sections += section("The diaries", "Each number of entries is equally common in each split.", "design", {})
    origin = settings["request"]["origin"]
    return Page(f"Diaries recalled by {origin['name']}{', from scratch' if origin['scratch'] else ''}", sections)


REPORT = Report(
    "recall",
    ("per_diarist", "per_entry", "boundaries"),
    tuple(FIGURES),
    findings,
    figures,
    page,
    ("diarists.jsonl", "model-standard", "model-simplified"),
    recalls_view,
)
