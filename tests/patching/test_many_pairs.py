"""Lists of pairs, named spans, and metrics of the user's own."""

import numpy as np
import pytest
import torch

import lumos_mi as mi
from tests.patching.oracle import lead, states_of, touching
from tests.support import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:The clean and corrupt scores", "ignore:The corrupt run scores")

CLEANS = ["The capital of Peru is in", "Paris is in South Korea or the", "The city of Italy is located in"]
CORRUPTS = ["The capital of Korea is in", "Paris is in South Africa or the", "The city of Łódź is located in"]
ANSWERS = {"answer": ["South Korea", "Italy", "Peru"], "foil": "South Africa"}
PLACES = [("Peru", "Korea"), ("South Korea", "South Africa"), ("Italy", "Łódź")]
CLOSE = {"atol": 2e-5, "rtol": 0}


@pytest.fixture(scope="module")
def model():
    return tiny_model(dtype=torch.float64)


def test_a_list_keeps_each_pairs_values(model):
    found = mi.patch(model, CLEANS, CORRUPTS, **ANSWERS, spans={"place": PLACES}, site="z")
    for index, answer in enumerate(ANSWERS["answer"]):
        own = {"answer": answer, "foil": "South Africa", "spans": {"place": PLACES[index]}, "site": "z"}
        np.testing.assert_allclose(
            found.examples[index], mi.patch(model, CLEANS[index], CORRUPTS[index], **own).values, **CLOSE
        )
    frame = found.to_frame()
    assert (frame["n"] == 3).all() and (frame["score_low"] < frame["score_high"]).all()
    assert mi.patch(model, CLEANS[:2], CORRUPTS[:2], answer="Italy", subjects=PLACES[:2]).axis == "role"
    with pytest.raises(mi.LumosError, match="pairs differ in length"):
        mi.patch(model, CLEANS[:2], CORRUPTS[:2], answer="Italy")
    last = mi.patch(model, CLEANS[:2], CORRUPTS[:2], answer="Italy", positions=-1)
    alone = [mi.patch(model, CLEANS[i], CORRUPTS[i], answer="Italy").values[:, -1:] for i in range(2)]
    np.testing.assert_allclose(last.examples, alone, **CLOSE)


def test_each_span_is_patched_whole(model):
    found = mi.patch(model, CLEANS, CORRUPTS, **ANSWERS, spans=[{"place": own} for own in PLACES])
    assert found.columns == ["start", "place", "after place", "prompt_last"]
    clean, corrupt, answer, foil = map(model.tokenizer.encode, (CLEANS[1], CORRUPTS[1], " Italy", " South Africa"))
    source, end = states_of(model.hf, clean, "resid_pre")[1], len(clean)
    for column, tokens in enumerate(
        [slice(end - 4), slice(end - 4, end - 2), slice(end - 2, end - 1), slice(end - 1, end)]
    ):
        with touching(model.hf, "resid_pre", 1, lambda into, at=tokens: into[at].copy_(source[at])):
            assert found.examples[1, 1, column] == pytest.approx(lead(model.hf, corrupt, answer, foil), abs=2e-5)
    only = mi.patch(
        model, CLEANS, CORRUPTS, **ANSWERS, spans={"place": PLACES}, positions="place", method="attribution"
    )
    assert only.columns == ["place"] and set(only.confirmed["span"]) == {"place"}
    assert found.plot().axes[0].get_yticklabels()[2].get_text() == "after place"


def test_spans_take_the_mentions_of_the_same_words_in_order(model):
    prompts = "in Peru or Italy in Italy is", "in Peru or Italy in Peru is"
    by_words = mi.patch(model, *prompts, answer="Peru", spans={"a": "Peru", "b": "Italy", "c": ("Italy", "Peru")})
    in_place = mi.patch(model, *prompts, answer="Peru", spans={"a": "Peru", "b": "Italy", "c": "Italy"})
    by_index = mi.patch(model, *prompts, answer="Peru")
    np.testing.assert_allclose(by_words.values, in_place.values)
    np.testing.assert_allclose(by_words.values[:, by_words.columns.index("c")], by_index.values[:, -2], **CLOSE)


@pytest.mark.parametrize("backend", ["native", "nnsight"])
def test_metrics_read_logits_scores_or_a_site(model, backend):
    clean, corrupt = map(model.tokenizer.encode, (CLEANS[0], CORRUPTS[0]))
    hf, source, model = (
        model.hf,
        states_of(model.hf, clean, "resid_pre")[1],
        tiny_model(dtype=torch.float64, backend=backend),
    )
    wanted = hf(torch.tensor([clean])).logits[0, -1].softmax(-1).detach()
    with touching(hf, "resid_pre", 1, lambda into: into[3].copy_(source[3])):
        logits, z = hf(torch.tensor([corrupt])).logits[0].detach(), states_of(hf, corrupt, "z")
        score = lead(hf, corrupt, model.tokenizer.encode(" South Africa"), None)
        cases = [
            ("kl", (wanted * (wanted.log() - logits[-1].log_softmax(-1))).sum()),
            (mi.metric(lambda found: found[:, 7], position=-2), logits[-2, 7]),
            (mi.metric(lambda scores: scores[:, 1], "scores"), score),
            (mi.metric(lambda heads: heads[:, 2, 0], "z", layer=1, position="after place"), z[1][-2, 16]),
            (mi.metric(lambda heads: heads[:, 2, 0], "z", layer=0), z[0][-1, 16]),
        ]
        if backend == "native":
            attention = states_of(hf, corrupt, "pattern")[2][-1].view(4, -1)[1, 3]
            cases.append((mi.metric(lambda pattern: pattern[:, 1, 3], "pattern", layer=-1), attention))
    metrics, expected = zip(*cases, strict=True)
    options = {"answer": "Italy", "foil": "South Africa", "spans": {"place": "Peru"}, "layers": 1, "positions": "place"}
    found = mi.patch(model, [CLEANS[0]] * len(cases), CORRUPTS[0], metric=list(metrics), **options)
    np.testing.assert_allclose(found.examples[:, 0, 0], list(map(float, expected)), **CLOSE)
    assert found.pairs["clean"][0] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("sweep", [mi.patch, mi.trace_paths, mi.find_circuit])
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"corrupt": CORRUPTS[:2]}, "3 clean prompts, 2 corrupt prompts"),
        ({"answer": ["Peru"]}, "equally long.*1 answer"),
        ({"foil": ["a", "b", " "]}, "index 2 is empty"),
        ({"spans": {"place": PLACES[:2]}}, "has 2 entries, for 3 pairs"),
        ({"spans": {"place": "Peru"}}, "'Peru', which is not in the prompt 'Paris"),
        ({"spans": {"place": [*PLACES[:2], ("Italy", "Lima")]}}, "'Lima', which is not in the prompt"),
        ({"spans": {"a": "is", "b": "is"}}, "holds 'is' 1 time, and it is named by 2 spans"),
        ({"spans": {"place": [1.5] * 3}}, "'place' of pair 0 is 1.5"),
        ({"spans": ["Peru"] * 3}, "a dict with a list for each name"),
        ({"subjects": PLACES[:2]}, "subjects has 2 entries"),
        ({"metric": ["kl", "kl", "logits"]}, "Unknown metric 'logits'"),
    ],
)
def test_bad_lists_are_refused_before_a_model_loads(sweep, given, message):
    with pytest.raises(mi.LumosError, match=message):
        sweep("no-such-model", **{"clean": CLEANS, "corrupt": CORRUPTS} | ANSWERS | given)


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        (None, "(?s)Pair 2: The prompts cannot be aligned.*spans="),
        ({"verb": "is"}, "(?s)Pair 2.*Give each part that differs in length a span"),
        ({"place": PLACES, "one": 3}, "Pair 0: The spans .* share a token"),
        ({"place": PLACES, "one": 40}, "no position 40"),
    ],
)
def test_pairs_that_do_not_align_are_refused_before_any_runs(model, monkeypatch, spans, message):
    monkeypatch.setattr(mi.Model, "baseline", None)
    with pytest.raises(mi.LumosError, match=message):
        mi.patch(model, CLEANS, CORRUPTS, **ANSWERS, spans=spans)


@pytest.mark.parametrize("how", [{"site": "z", "window": 2}, {"noise": 3.0, "draws": 2}, {"direction": "corrupt"}])
def test_pairs_share_their_passes_and_keep_their_values(monkeypatch, how):
    model, passes = tiny_model(dtype=torch.float64), []
    mlp = model.hf.model.layers[-1].mlp
    mlp.forward = lambda x, usual=mlp.forward: passes.append(1) or usual(x)
    corrupts = None if "noise" in how else [*CORRUPTS[:2], "The city of Peru is located in"]
    subjects = [own for own, _ in PLACES] if "noise" in how else [*PLACES[:2], ("Italy", "Peru")]
    together = mi.patch(model, CLEANS, corrupts, **ANSWERS, subjects=subjects, **how)
    shared = len(passes)
    monkeypatch.setattr(type(model), "share_passes", lambda *_: False)
    apart = mi.patch(model, CLEANS, corrupts, **ANSWERS, subjects=subjects, **how)
    np.testing.assert_allclose(together.examples, apart.examples, atol=1e-9)
    assert shared == 2 and len(passes) == shared + 2 * len(CLEANS)
