"""The analysis of stopping, against plain transformers hooks and planted truths; and whole runs."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import lumos_mi as mi
from lumos_mi.core.claims import Claims
from lumos_mi.experiments.diary import boundaries, contexts, diaries, interventions, stopping
from lumos_mi.experiments.diary.diaries import Design, generate
from lumos_mi.experiments.diary.recall import Language, recall
from lumos_mi.experiments.diary.stored_count import recall_counted
from lumos_mi.patching.donor import final_states
from lumos_mi.training import start
from tests.experiments.wording import assert_worded, claimed, stated
from tests.support import blocks_of, plain_states
from tests.views.legible import assert_fit_a_column


def random_model(entry_end, architecture="olmo2", *, compact=False):
    design = Design(40, 3, 2, 0.2, 0.2, entry_end=entry_end)
    people = generate(design)
    tokenizer = start.new_tokenizer(diaries.vocabulary(design, people), diaries.phrases(design) if compact else ())
    hf = start.new_model(architecture, tokenizer, layers=2, width=32, seed=0).eval()
    start.add_token(hf, tokenizer, diaries.ENTRY, 0)
    return (
        mi.load_model(hf, tokenizer=tokenizer, bos=architecture != "t5"),
        Language(tokenizer, hf.config, design, people),
        people,
    )


@pytest.mark.parametrize("entry_end", [True, False])
def test_boundaries_are_where_training_decides_and_margins_are_the_real_logits(entry_end):
    model, language, people = random_model(entry_end)
    found = boundaries.gather(model, language, contexts.forced(model, language, people[:6]))
    taught = [example.ids for example in language.examples(people[:6], "standard") if example.first_scored > 1]
    assert len(found.rows) == 12
    for row in found.rows.itertuples():
        context, ids = found.contexts[row.text], taught[row.text]
        name, title, boundary = (context.position(place, row.entry) for place in contexts.POSITIONS)
        assert ids[boundary + 1] == (language.stop if row.is_last else language.go_on)
        assert language.decode(ids[title + 1 : title + 2]) == f" {row.entry}"
        assert language.decode(ids[name - 1 : name + 1]) == f" {row.name}"
        logits = model.hf(torch.tensor([ids])).logits[0, boundary]
        assert row.margin == pytest.approx((logits[language.stop] - logits[language.go_on]).item(), abs=1e-5)
        assert np.allclose(
            found.states["title"][row.Index], plain_states(model.hf, ids)["resid_post"][title], atol=1e-5
        )


@pytest.mark.parametrize("entry_end", [True, False])
def test_patches_equal_plain_hooks(entry_end):
    model, language, people = random_model(entry_end)
    target, donor = contexts.forced(model, language, people[1:3])
    writes = interventions._writes(model, target, donor, 2)
    given, expected = plain_states(model.hf, donor.row_to(2).ids)["resid_post"], []
    for role in contexts.ROLES:
        for layer, block in enumerate(blocks_of(model.hf)):

            def patch(module, arguments, output, role=role, layer=layer):
                for (a, b), (c, d) in zip(target.spans(role, 2), donor.spans(role, 2), strict=True):
                    size = min(b - a, d - c)
                    output[0, b - size : b] = given[d - size : d, layer]

            with torch.no_grad(), block.register_forward_hook(patch):
                logits = model.hf(torch.tensor([target.row_to(2).ids])).logits[0, -1]
            expected.append((logits[language.stop] - logits[language.go_on]).item())
    margins = language.decision.margins(model, final_states(model, target.row_to(2), writes))
    assert margins[1:].tolist() == pytest.approx(expected, abs=1e-5)
    covered = sorted(p for role in contexts.ROLES[2:] for span in target.spans(role, 1) for p in range(*span))
    assert covered == list(range(target.entries[0].name[1], target.entries[0].boundary + 1))


def test_an_encoder_decoders_margins_are_its_real_logits():
    model, language, people = random_model(True, "t5")
    found = boundaries.gather(model, language, contexts.forced(model, language, people[:6]))
    taught = [own for own in language.examples(people[:6], "standard") if own.ids[-1] == language.stop]
    assert len(found.rows) == 12
    for row in found.rows.itertuples():
        ids, _, source = taught[row.text]
        boundary = [index for index, token in enumerate(ids) if token == language.entry][row.entry - 1]
        logits = model.hf(torch.tensor([source]), decoder_input_ids=torch.tensor([ids])).logits[0, boundary]
        assert row.margin == pytest.approx((logits[language.stop] - logits[language.go_on]).item(), abs=1e-4)


def test_probes_find_a_planted_gap_and_gain_nothing_from_position():
    rng = np.random.default_rng(0)
    table = [(n, ("train", "validation", "test")[n % 3], k, n % 4 + 1) for n in range(360) for k in range(1, n % 4 + 2)]
    rows = pd.DataFrame(table, columns=["text", "split", "entry", "count"]).eval("is_last = entry == count")
    position = np.eye(8)[rows["entry"]][:, None] * 5 + rng.normal(size=(len(rows), 2, 8))
    knowing = position + 6 * np.einsum("r,l,d->rld", rows["is_last"], [0, 1], np.eye(8)[0])
    lens = rng.normal(size=(len(rows), 2))
    states = {"name": position, "title": position, "boundary": knowing}
    found = boundaries.EntryEnds([], rows.assign(margin=lens[:, -1]), states, lens, lens[:, :1])
    tables = boundaries.probe_tables(found, 4, claims := Claims(), whole_recalls=True)
    assert [(claim.name, claim.claimed) for claim in claims.tested] == [("holds_more_than_it_uses", True)] * 2
    probes = pd.DataFrame(tables["stop_probes"]).query("position != 'boundary'")
    assert (probes["low"] < probes["chance"]).all() and set(probes["n"]) == {120 + 90 + 60}
    gaps = pd.DataFrame(tables["stop_gaps"])
    assert (gaps["encoded"] > 0.95).all() and (gaps[["gap_low", "gap_beyond_margin_low"]] > 0.2).all(axis=None)


def test_a_run_in_stages_on_a_model_that_learns(monkeypatch):
    size = {"diarists": 120, "max_entries": 3, "max_attributes": 1, "validation": 0.2, "test": 0.25, "layers": 2}
    size |= {"preset": "laptop", "width": 64, "epochs": 50, "batch_size": 16, "checkpoints": True}
    mi.diary(out="out", stage="generate", setups="simplified", **size)
    assert not Path("out/model-simplified").exists()
    validation = mi.diary(out="out", stage="train").to_frame("training").set_index("step")["validation"].dropna()
    first, kept, snapshots = validation.index[0], validation[::-1].idxmax(), []

    def two_snapshots(*given, every=stopping.through_snapshots):
        """Analysing all ten would take a third of the test."""
        return (step for step in every(*given) if snapshots.append(step) or step in (first, kept))

    monkeypatch.setattr(stopping, "through_snapshots", two_snapshots)
    run = mi.diary(out="out", stage="analyse", pairs=4, controls=2)
    scores = pd.DataFrame(json.loads(Path("out/results.json").read_text())["recall"]).set_index("split")
    assert scores["count_accuracy"]["test"] > 0.7 and scores["exact_match"]["never_seen"] < 0.2
    assert_worded(run)
    assert "counts_entries" in claimed(run) & stated(run)
    carried = run.to_frame("claims").query("name == 'carries_count'")
    components = run.to_frame("components")[["count", "control"]].to_numpy()
    np.testing.assert_array_equal(carried[["value", "control"]], components)
    validated = scores.loc["validation", ["exact_match", "count_accuracy"]].mean()
    assert validated == pytest.approx(run.to_frame("training")["validation"].max())
    copied = run.to_frame("stop_patching").query("role == 'boundary' and layer == 1")
    assert copied[["effect", "flipped", "control"]].to_numpy() == pytest.approx(np.array([[1, 1, 0]] * 2), abs=1e-4)
    steered = run.to_frame("steering")["value"]
    assert steered.iloc[0] < steered.iloc[3] < steered.iloc[-1]
    assert scores["name_only_count_accuracy"].notna().all()
    followed, final = run.to_frame("over_training").set_index("step"), run.to_frame("failures").iloc[0]
    assert snapshots == list(validation.index) and list(followed.index) == [first, kept]
    assert_fit_a_column(run)
    assert followed["count_accuracy"].iloc[0] < 0.6 and final["count_accuracy"] == scores["count_accuracy"]["test"]
    assert followed.loc[kept, "count_accuracy"] == final["count_accuracy"]
    assert mi.diary(out="out", stage="evaluate").findings == run.findings and "<img" in run._repr_html_()
    with pytest.raises(mi.LumosError, match="epochs was 50"):
        mi.diary(out="out", stage="evaluate", epochs=2, overwrite=True)

    model, design = mi.load_model("out/model-simplified", bos=True), Design(**run.settings["request"]["design"])
    language, people = Language(model.tokenizer, model.hf.config, design, generate(design)), generate(design)[:12]
    recalls = recall(model.hf, language, people)
    assert [own.text for own in recalls] == model.generate(
        [diaries.question(own.name) for own in people], language.limit
    )
    assert recall_counted(model, language, people, [own.verdict.entries for own in recalls]) == recalls
    assert {own.verdict.entries for own in recall_counted(model, language, people, [1] * 12)} == {1}

    mi.diary(out="out", stage="generate", seed=5, overwrite=True)
    with pytest.raises(mi.LumosError, match="no simplified model trained with its settings"):
        mi.diary(out="out", stage="evaluate")


@pytest.mark.parametrize("model", ["opt", "t5"])
def test_an_untaught_model_gets_no_credit_and_still_gets_a_report(model):
    run = mi.diary(
        model, "out", diarists=30, max_entries=2, layers=2, width=32, epochs=1, entry_end=False, setups="standard"
    )
    assert not run.to_frame()["exact_match"].any() and run.notes and not claimed(run) | stated(run)
    assert mi.load_run("out").to_frame("per_diarist")["recalled"].equals(run.to_frame("per_diarist")["recalled"])
