"""What a capture holds."""

import json
import os
from dataclasses import replace

import h5py
import numpy as np
import pytest
import torch

import lumos_mi as mi
from lumos_mi.facts.templates import fill
from tests.support import (
    BACKENDS,
    DATA,
    TEXTS,
    assert_states_close,
    needs_data,
    plain_score,
    plain_states,
    tiny_model,
    toy_facts,
    toy_rows,
)

ROLES = ["subject_first", "subject_last", "prompt_last", "answer_last"]
# 150 takes in every published score, and a minute or two more.
BEAR_FACTS = int(os.environ.get("LUMOS_MI_TEST_BEAR_FACTS", "10"))


@pytest.mark.parametrize("backend", BACKENDS)
def test_states_scores_and_continuations_equal_plain_transformers(backend):
    hf, model = tiny_model().hf, tiny_model(backend=backend)
    store = mi.capture(model, toy_facts(12), "a.h5", positions=ROLES, wordings=2, behavior=True)
    encode, scores, said = model.tokenizer.encode, store.scores, store.array("outputs/said")
    assert len(store.rows) == 24
    for row in store.rows.itertuples():
        opening = "The colour of " * (row.wording == 0)
        prompt = [0, *encode(row.prompt)]
        first, last = 1 + len(encode(opening.strip())), len(encode(opening + row.subject))
        first += model.tokenizer.decode(prompt[first]) == " "
        expected = plain_states(hf, prompt)["resid_post"]
        for role, position in zip(ROLES, (first, last, -1), strict=False):
            assert_states_close(store.read("resid_post", 1, role)[row.Index], expected[position, 1], 1e-5)
        own = scores[scores["row"] == row.Index]
        assert (len(own), own["answer"].iloc[0]) == (6, row.object)
        for candidate in own.itertuples():
            answer, closing = encode(" " + candidate.answer), encode("." * row.wording)
            assert candidate.logprob == pytest.approx(plain_score(hf, prompt, answer + closing), abs=1e-4)
            if candidate.is_option:
                found = store.read("resid_post", 2, "answer_last", option=candidate.candidate)[row.Index]
                assert_states_close(found, plain_states(hf, prompt + answer)["resid_post"][-1, 2], 1e-5)
        if row.Index < 4:
            made = hf.generate(torch.tensor([prompt]), max_new_tokens=48, do_sample=False)[0, len(prompt) :]
            stops = (model.tokenizer.decode(made[:count], skip_special_tokens=True) for count in range(6, 49))
            assert said[row.Index] in (text.replace("\0", "\ufffd") for text in stops)


@pytest.mark.parametrize("template", ["{object} is the colour of {subject}.", "{subject} has {object} walls."])
def test_templates_that_do_not_end_in_the_object_are_scored_whole(template):
    model = tiny_model()
    store = mi.capture(model, mi.load_facts(toy_rows(12), templates=template), "a.h5")
    for candidate in store.scores[:8].itertuples():
        ids = model.tokenizer.encode(fill(template, store.rows["subject"][candidate.row], candidate.answer).text)
        assert candidate.logprob == pytest.approx(plain_score(model.hf, [0], ids), abs=1e-3)
        found = store.read("resid_post", 2, "answer_last", option=candidate.candidate)[candidate.row]
        assert_states_close(found, plain_states(model.hf, [0, *ids])["resid_post"][-2, 2], 1e-5)
    # A subject that follows its object has seen the answer, so it has no state to probe.
    assert np.isnan(store.read("resid_post", 0, "subject_last")).all() == template.startswith("{object}")


def test_raw_texts_at_all_positions():
    model = tiny_model("gpt2")
    store = mi.capture(model, TEXTS, "a.h5", positions="all", layers=[2, 0])
    expected = torch.cat([plain_states(model.hf, model.tokenizer.encode(t))["resid_post"] for t in TEXTS])
    assert_states_close(store.read("resid_post", 2), expected[:, 2], 1e-5)
    assert "".join(store.rows.query("group == 1")["token"]) == TEXTS[1]
    with pytest.raises(mi.LumosError, match=r"no layer 1\. It holds 0, 2"):
        store.read("resid_post", 1)


def test_plain_h5py_reads_the_documented_layout():
    model, facts = tiny_model(), toy_facts(12)
    store = mi.capture(model, facts, "a.h5")
    assert store.facts == facts
    with h5py.File("a.h5") as file:
        meta = json.loads(file["meta"][()])
        states = file["activations/resid_post/prompt_last"]
        assert (file.attrs["format_version"], states.shape, states.chunks[0]) == (1, (3, 12, 32), 1)
        assert file["activations/resid_post/answer_last"].shape == (3, 12, 4, 32)
        np.testing.assert_array_equal(states[2], store.read("resid_post", 2))
        assert file["facts/subject"].asstr()[:][file["rows/fact"][:]].tolist() == [f.subject for f in facts]
    assert meta["model"]["fingerprint"] == model.describe()["fingerprint"]
    assert meta["model"]["leading_tokens"]["facts"] == [0]


def test_a_users_columns_reach_the_rows():
    rows = mi.capture(tiny_model(), [row | {"group": "mine", "note": "007"} for row in toy_rows(12)]).rows
    assert (set(rows["group_given"]), set(rows["note"]), rows["group"].nunique()) == ({"mine"}, {"007"}, 12)


def test_the_size_is_printed_first(monkeypatch, capsys):
    monkeypatch.setenv("LUMOS_MI_QUIET", "0")
    store = mi.capture(tiny_model(), toy_facts(600))
    printed = float(capsys.readouterr().err.split(": ")[1].split(" MiB")[0])
    assert store.path.parent.name == "activations"
    assert printed == pytest.approx(store.path.stat().st_size / 2**20, rel=0.25)


def test_float16_holds_what_fits_and_refuses_the_rest():
    model = tiny_model()
    half = mi.capture(model, TEXTS, "half.h5", dtype="float16")
    assert_states_close(half.read("resid_post", 2), model.activations(TEXTS)[:, 2], 1e-3)
    model.hf.model.layers[1].post_feedforward_layernorm.weight.data *= 1e6
    with pytest.raises(mi.LumosError, match=r"resid_post at layer 1 reaches .* text 0.* Store float32"):
        mi.capture(model, TEXTS, "half.h5", dtype="float16", overwrite=True)
    np.testing.assert_array_equal(mi.open_store("half.h5").read("resid_post", 2), half.read("resid_post", 2))


def test_bfloat16_states_are_stored_exactly(monkeypatch):
    monkeypatch.setattr("torch.cpu.get_capabilities", dict)
    with pytest.warns(mi.LumosWarning, match="on a CPU"):
        model = tiny_model(dtype=torch.bfloat16)
    values = torch.tensor([1, 70000, 1e-9], dtype=torch.bfloat16)
    model.hf.get_input_embeddings().weight.data[:, :3] = values
    store = mi.capture(model, TEXTS, "a.h5", sites="resid_pre", layers=0)
    assert store.read("resid_pre", 0)[0, :3].tolist() == values.tolist()
    with pytest.raises(mi.LumosError, match="storage dtype"):
        mi.capture(model, TEXTS, "b.h5", dtype="bfloat16")


def test_bad_input_is_refused_before_the_model_loads():
    with pytest.raises(mi.LumosError, match="no wording"):
        mi.capture("./no-such-model", [mi.Fact("a", "r", "b")], "a.h5")


@pytest.fixture(scope="module")
def gpt2():
    return mi.load_model("gpt2", bos=False, device="cpu")


@needs_data
@pytest.mark.parametrize("relation", ["P30", "P103", "P1376", "P176", "P19", "P36"])
def test_gpt2_reproduces_the_published_bear_scores(gpt2, relation):
    facts = mi.load_facts(path := DATA / "bear" / f"{relation}.jsonl")
    # The published scores keep the stray space after a few subjects, which reading takes off.
    labels = [json.loads(line)["sub_label"] for line in path.read_text(encoding="utf-8").splitlines()]
    spaced = {label.strip(): label for label in labels if label != label.strip()}
    chosen = dict.fromkeys([*facts.sample(BEAR_FACTS), *(fact for fact in facts if fact.subject in spaced)])
    chosen = [replace(fact, subject=spaced.get(fact.subject, fact.subject)) for fact in chosen]
    settings = {"layers": 0, "positions": "prompt_last", "whole_statements": True}
    store = mi.capture(gpt2, chosen, "a.h5", behavior=True, max_new_tokens=1, **settings)
    published = {
        row["sub_id"]: row["scores"] for row in json.loads((DATA / f"bear_gpt2_scores/{relation}.json").read_text())
    }
    scores = store.scores.join(store.rows["sub_id"], on="row")
    expected = [published[row.sub_id][facts[0].answers.index(row.answer)] for row in scores.itertuples()]
    assert len(expected) == len(store) * len(facts[0].answers)
    np.testing.assert_allclose(scores["logprob"], expected, atol=0.01, rtol=0)
