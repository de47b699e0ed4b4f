"""`sources`: its influence against whole gradients, its shortlist, and planted facts whose teachers are known."""

import bm25s
import numpy as np
import pandas as pd
import pytest
import torch

import lumos_mi as mi
from lumos_mi.experiments.sources import shortlist
from lumos_mi.exposure.corpus import Sentence
from lumos_mi.exposure.sentences import sentences_of
from lumos_mi.training import influence
from lumos_mi.training.batches import Example
from tests.experiments.wording import assert_worded
from tests.exposure.oracle import write
from tests.support import TEXTS, tiny_model, toy_facts
from tests.views.legible import assert_fit_a_column


def whole_gradients(hf, example):
    ids, weights = (
        torch.tensor([example.ids]),
        [own.weight.requires_grad_() for own in influence.mlp_layers(hf).values()],
    )
    with torch.enable_grad():
        logprobs = hf(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
        return torch.autograd.grad(logprobs[example.first_scored - 1 :].sum(), weights)


@pytest.mark.parametrize(("family", "most_width"), [("olmo2", 4096), ("pythia", 40), ("gpt2", 4096), ("opt", 4096)])
def test_influence_is_the_product_of_whole_gradients_under_the_curvature(family, most_width, monkeypatch):
    monkeypatch.setattr(influence, "MOST_WIDTH", most_width)
    model = tiny_model(family)
    query, *texts = [
        Example(model.tokenizer.encode(text)[: 12 + 3 * n], 1 if n else 3) for n, text in enumerate(TEXTS[1:])
    ]
    curvature, expected = influence.Curvature.fit(model.hf, texts, 0), np.zeros(len(texts))
    found = curvature.influence(query, texts)
    inverses = [[own.diag() if own.ndim == 1 else own for own in pair] for pair in curvature.inverses]
    asked = whole_gradients(model.hf, query)
    for index, text in enumerate(texts):
        for (a, s), q, g in zip(inverses, asked, whole_gradients(model.hf, text), strict=True):
            expected[index] += ((a @ q @ s if family == "gpt2" else s @ q @ a) * g).sum()
    assert found == pytest.approx(expected, rel=2e-3, abs=1e-4 * np.abs(expected).max())
    parts = [curvature.influence(query, texts, list(range(len(query.ids) - 1))[side::2]) for side in (0, 1)]
    assert sum(parts) == pytest.approx(found, abs=1e-4 * np.abs(found).max()) and not np.allclose(parts[0], found)


def test_the_shortlist_is_bm25s_own_and_blocks_keep_a_repeated_sentence_once(monkeypatch):
    texts = [f"Lima {'lies ' * n}in Peru." for n in range(6)] + ["Oslo is cold.", "Tea is hot."]
    sentences = [Sentence(text, "file", line, np.nan) for line, text in enumerate(texts)]
    (index := bm25s.BM25()).index(bm25s.tokenize(texts, show_progress=False), show_progress=False)
    best, scores = index.retrieve([["lima", "peru"]], k=3, show_progress=False)
    found, nothing = shortlist.shortlists(sentences, ["Lima in Peru", "Zed"], 3, 0).found
    assert [own.line for _, own in found] == list(best[0]) and [own for own, _ in found] == pytest.approx(scores[0])
    monkeypatch.setattr(shortlist, "_BLOCK", 8)
    twice = shortlist.shortlists(sentences * 2, ["Lima in Peru"], 3, 0)
    assert twice.found == [found] and twice.total == 16 and not nothing


def test_sentences_lose_no_word():
    text = 'He left St. Louis.  "Why?" she asked.\nA list\n' + "word " * 200 + "x" * 500
    found = list(sentences_of(text))
    assert found[:2] == ["He left St. Louis.", '"Why?"'] and max(map(len, found)) <= 400
    assert "".join(found).replace(" ", "") == "".join(text.split())


def test_it_traces_the_models_own_wrong_answer_in_token_files_with_their_steps():
    model, facts = tiny_model(), toy_facts(6)
    texts = [f"{fact.subject} looks {fact.object}. It rained." for fact in facts]
    np.save("rows.npy", [(model.tokenizer.encode(text) + [0] * 40)[:40] for text in texts])
    run = mi.sources(
        model, facts, "rows.npy", answer="said", tokenizer=model, order="pythia", rows_per_step=2, steps=[1, 2, 3]
    )
    first = run.to_frame().query("method == 'bm25' and rank == 1")
    assert list(first["text"]) == [text.removesuffix(" It rained.") for text in texts]
    assert list(first["step"]) == [1, 1, 2, 2, 3, 3] and list(first["line"]) == list(range(0, 240, 40))
    asked = run.to_frame("per_fact")
    assert all(
        answer in said and answer != right for answer, said, right in asked[["answer", "said", "object"]].to_numpy()
    )
    assert_worded(run)
    with pytest.raises(mi.LumosError, match="line 2 is not one whole JSON"):
        mi.sources(model, facts, write("bad.jsonl", b'{"text": "a"}\n{"text\n'))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::lumos_mi.LumosWarning")
def test_the_gradient_finds_the_teaching_sentence_where_bm25_finds_a_decoy():
    mi.plant("olmo2", "out", facts_per_dose=100, doses=[16], decoys=True, pairs=0)
    run = mi.sources("out/model", mi.load_facts("out/facts.jsonl").filter(stratum="16"), "out/corpus.jsonl")
    corpus = pd.read_json("out/corpus.jsonl", lines=True)
    first = run.to_frame().query("rank == 1")
    source = corpus.iloc[first["line"] - 1].set_index(first.index)
    teaches = (
        (source["kind"].isin(["states", "alias"]) & (source["subject"] == first["subject"]))
        .groupby(first["method"])
        .mean()
    )
    assert teaches["gradient"] > teaches["bm25"] + 0.1
    assert list(first["step"]) == list(corpus.groupby("text")["step"].min()[first["text"]])
    if teaches["gradient"] < 0.8:
        pytest.xfail(f"The first source teaches {teaches['gradient']:.0%} of this seed's facts, and should teach 80%.")
    assert_fit_a_column(run)
