"""What a diary run found: how well the model counts, and how it decides to stop."""

from collections.abc import Callable, Iterator
from functools import partial

import pandas as pd

from lumos_mi.core.errors import counted
from lumos_mi.runs.findings import backed
from lumos_mi.runs.report import Results
from lumos_mi.runs.words import each, in_points, one, share, shown_to, where

_SETUPS = {"standard": "each entry as a document of its own", "simplified": "each diary as one document"}
_FEWEST_MISCOUNTED = 10
_PLACES = {
    "names": "the name's last token",
    "question_end": "the question's last token",
    "title": "the token before an entry's number",
    "number": "the entry's number",
    "contents": "the entry's last word",
    "boundary": "the boundary",
}


def findings(results: Results) -> Iterator[str]:
    """Stopping is explained for the first set-up alone, and only if the model has learned when to stop."""
    if not (rows := each(results["recall"], split="test")):
        done = "were generated" if results.settings["stage"] == "generate" else "were trained on"
        yield f"{results.request['design']['diarists']:,} diaries {done}. No recall has been scored yet."
        return
    for row in rows:
        named = row["name_only_count_accuracy"]
        text = (
            f"Trained with {_SETUPS[row['setup']]}, the model recalls the right number of entries for "
            f"{row['count_accuracy']:.0%} of {counted(row['n'], 'test diarist')}. That "
            f"{shown_to(results.holds('counts_entries', setup=row['setup']), 'beat')} guessing ({row['chance']:.0%})"
            + ("" if pd.isna(named) else f", and the name's embedding alone gives {named:.0%}")
            + f". It recalls the whole diary word for word for {row['exact_match']:.0%}."
        )
        yield from backed(text, "counts_entries|name_gives_count", setup=row["setup"], split="test")
    first, backing = results.at(setup=rows[0]["setup"]), partial(backed, setup=rows[0]["setup"], split="test")
    if first.holds("name_gives_count"):
        text = "A name gives its count away here, so the model need not have learned to count the entries."
        yield from backing(text, "name_gives_count")
    if stored := " ".join(_stored(first)):
        yield from backing(stored, "stored_out_of_reach|carried_count_repairs", "per_repaired")
    if first.holds("counts_entries"):
        yield from _mechanism(first, backing) if len(first["components"]) else ()
        stopping = _stopping(first.at(context="self_generated"))
        yield from backing(stopping, "holds_more_than_it_uses|patch_flips", "boundaries", context="self_generated")
        if not len(first["components"]) and (repair := one(first["repairs"], chosen=True)) is not None:
            helps = first.holds("read_count_helps", source=repair["source"])
            effect = f"gains {in_points(repair, 'count_gain')}" if helps else "is not shown to help"
            yield from backing(f"Making it stop at the count that a probe reads {effect}.", "read_count_helps")
        return
    if (broken := rows[0]["malformed"] + rows[0]["cut_off"]) > 0.5:
        yield f"{broken:.0%} of its recalls are malformed or never end, so it probably needs more epochs."
    yield "It is not shown to have learned when to stop, so this run says nothing about how it decides."


def _stored(results: Results) -> Iterator[str]:
    if results.holds("stored_out_of_reach"):
        alone = where(results["storage"], prompt="title_alone")
        below = alone["read"][alone["layer"] < alone["layer"].max()]
        yield (
            f"The count is stored partly out of the recall's reach. After a title alone, a linear probe reads it for "
            f"{results.claim('stored_out_of_reach')['value']:.0%} of the test diarists. Below the last layer, which is "
            f"all that later tokens see, it reads at most {below.max():.0%}."
        )
    if (row := one(results["carried"], applied=True)) is not None and results.holds("carried_count_repairs"):
        yield (
            f"Writing its own stored count into the recall raises the share that is counted rightly from "
            f"{row['count_before']:.0%} to {share(row, 'count_after')}. Whole diaries go from "
            f"{row['exact_before']:.0%} to {row['exact_after']:.0%}. Another diarist's count gives "
            f"{row['other_count']:.0%}, and random directions at most {row['control_high']:.0%}."
        )


def _carrying(results: Results, name: str, **place: object) -> pd.DataFrame:
    """The rows of the components for which a claim holds."""
    shown = where(results["claims"], name=name, claimed=True, **place)
    return results["components"].merge(shown[["place", "layer", "component"]].astype({"layer": int}))


def _attention(results: Results, variable: str) -> str:
    """The first attention sublayer that brings a variable to the boundary, with its strongest head."""
    carrying = _carrying(results, f"carries_{variable}", place="boundary")
    if (row := one(carrying[carrying["component"].str.endswith("attention")])) is None:
        return ""
    words = f"the {row['component']} of layer {row['layer']} ({row[variable]:.0%} of swaps flip the decision"
    beside = where(results["components"], place="boundary", layer=row["layer"])
    if len(heads := beside[beside["component"].str.startswith("head")]) and row["component"] == "attention":
        best = heads.loc[heads[variable].idxmax()]
        words += f"; {best['component']} alone flips {best[variable]:.0%}"
    return f"{words})"


def _mechanism(results: Results, backing: Callable[..., Iterator[str]]) -> Iterator[str]:
    yield from backing(_components(results), "carries_.*|reads_count", "components")
    yield from backing(_circuit(results), "stop_circuit", "circuit_edges")
    yield from backing(_written(results), "obeys_written_count", "set_count")
    yield from backing(_miscounted(results), query="outcome in ('too_few', 'too_many')")


def _components(results: Results) -> Iterator[str]:
    if (
        row := one(_carrying(results, "carries_count").merge(_carrying(results, "reads_count")), component="MLP")
    ) is None:
        yield "No single MLP is shown to look the count up."
    else:
        yield (
            f"The count is looked up by the MLP of layer {row['layer']}, at {_PLACES[row['place']]}. A probe reads it "
            f"from that output for {row['reads_count']:.0%}. A donor's output makes the model stop at the donor's "
            f"count in {row['count']:.0%} of {counted(row['n'], 'pair')}."
        )
    names = {"count": "The count", "number": "The entry's number"}
    brought = [
        f"{own} reaches an entry's end by {words}." for k, own in names.items() if (words := _attention(results, k))
    ]
    yield " ".join(brought) or "No single attention layer is shown to bring the count or the number to an entry's end."
    deciding = _carrying(results, "carries_decision", place="boundary", component="MLP")
    if (row := one(deciding[(deciding["count"] < 0.5) & (deciding["number"] < 0.5)])) is not None:
        yield (
            f"At the end of an entry, the MLP of layer {row['layer']} compares the count with that entry's number. Its "
            f"output carries the donor's decision ({row['decision']:.0%}), and neither the count ({row['count']:.0%}) "
            f"nor the number ({row['number']:.0%})."
        )


def _circuit(results: Results) -> Iterator[str]:
    if (row := one(results["circuit"])) is not None:
        yield (
            f"A circuit of {row['edges']} of its {row['of']} edges gives {share(row, 'faithfulness')} of the stop "
            f"margin on held-out diarists. It {shown_to(results.holds('stop_circuit'), 'beat')} random circuits, "
            f"which give up to {results['circuit']['faithfulness'][1:].max():.0%}."
        )


def _written(results: Results) -> Iterator[str]:
    row, obeys = one(results["set_count"], asked_for="fewer"), results.claim("obeys_written_count", asked_for="fewer")
    yield (
        f"With a smaller count written at {_PLACES[row['place']]}, it recalls just that many entries in "
        f"{row['obeyed']:.0%} of {counted(row['n'], 'case')}. That {shown_to(obeys['claimed'], 'beat')} the best "
        f"random direction ({row['control_high']:.0%})."
    )


def _miscounted(results: Results) -> Iterator[str]:
    if (row := one(results["failures"]))["early"] + row["late"] >= _FEWEST_MISCOUNTED:
        yield (
            f"It stops early for {row['early']} test diarists and late for {row['late']}. After a title alone, a probe "
            f"reads the right count for {row['stored_if_miscounted']:.0%} of those, against "
            f"{row['stored_if_right']:.0%} of the others."
        )


def _stopping(results: Results) -> Iterator[str]:
    if (row := one(results["stop_gaps"], fitted_on="held_out", unit="boundary")) is not None:
        holds = shown_to(results.holds("holds_more_than_it_uses", fitted_on="held_out"), "hold more than it acts on")
        yield (
            f"At the end of a recalled entry, a probe tells whether that was the last {row['encoded']:.0%} of the "
            f"time. The model decides rightly {row['acted']:.0%} of the time, so it {holds}."
        )
    if len(results["components"]):
        return
    if len(results["stop_patching"]):
        works = where(results["claims"], name="patch_flips", claimed=True)["layer"]
        since = f", from layer {works.min():.0f} on" if len(works) else ""
        yield f"Copying hidden states from another diarist {shown_to(len(works) > 0, 'change')} when it stops{since}."
