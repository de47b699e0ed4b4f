"""Spaces at the join, every mention of a subject, and lists where a text belongs."""

import json
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch

import lumos_mi as mi
from lumos_mi.cli.main import app
from lumos_mi.patching.pair_run import embedding_deviation
from tests.support import blocks_of, plain_score, tiny_chat_model, tiny_model, toy_facts

pytestmark = pytest.mark.filterwarnings("ignore::lumos_mi.LumosWarning")
TWICE = "Paris is old. Paris is in"


@pytest.mark.parametrize("gap", ["  ", "\u00a0", " \u00a0 ", "\u202f", "\u2009", " \u200b"])
@pytest.mark.parametrize("chat", [False, True])
def test_any_spaces_at_the_join_score_as_one(gap, chat):
    model = tiny_chat_model()

    def scores(before, after=""):
        template = ("{subject} is in" + before + "{object}",)
        facts = [mi.Fact(s, "in", after + o, templates=template) for s, o in (("Lima", "Peru"), ("Rome", "Italy"))]
        return mi.capture(model, facts, chat=chat).scores["logprob"].tolist()

    assert scores(gap) == scores(" ", gap) == scores(" ")
    asked = [{"role": "user", "content": "Where?"}]

    def prompt(text):
        return [[*asked, {"role": "assistant", "content": text}]] if chat else text

    usual = model.score(prompt("Lima is in"), "Peru")
    assert model.score(prompt(f"Lima is in{gap}"), "Peru") == model.score(prompt("Lima is in"), f"{gap}Peru") == usual


def test_two_spaces_do_not_cost_a_real_model_its_answer(pythia):
    rows = [{"subject": "Kyoto", "object": "Japan", "template": "{subject} is a city in  {object}", "answers": "Peru"}]
    ids = pythia.tokenizer.encode
    expected = plain_score(pythia.hf, [0, *ids("Kyoto is a city in")], ids(" Japan"))
    assert mi.capture(pythia, rows).scores["logprob"][0] == pytest.approx(expected, abs=0.01)


def mention_positions(model, text):
    offsets = model.tokenizer(text, return_offsets_mapping=True)["offset_mapping"]
    return [n for n, (a, b) in enumerate(offsets) if any(a < s + 5 and b > s for s in (0, text.rindex("Paris")))]


@pytest.mark.parametrize("as_fact", [False, True])
def test_noise_falls_on_every_mention(as_fact):
    model = tiny_model(bos=False)
    where, ids = mention_positions(model, TWICE), model.tokenizer.encode
    noise = 3 * embedding_deviation(model) * np.random.default_rng([0, 0]).standard_normal((len(where), model.d_model))

    def add(module, args):
        states = args[0].clone()
        states[0, where] += torch.from_numpy(noise).float()
        return states, *args[1:]

    with ExitStack() as hooks:
        hooks.enter_context(blocks_of(model.hf)[0].register_forward_pre_hook(add))
        expected = plain_score(model.hf, ids(TWICE), ids(" Peru"))
    facts = mi.load_facts([{"subject": "Paris", "object": "Peru", "prompt": TWICE}])
    given = {"clean": facts} if as_fact else {"clean": TWICE, "subjects": "Paris", "answer": "Peru"}
    assert mi.patch(model, **given, noise=3, draws=1).corrupt == pytest.approx(expected, abs=1e-4)


def test_swaps_edits_and_knockouts_take_every_mention():
    model, other = tiny_model(bos=False), TWICE.replace("Paris", "Łódź")
    result = mi.patch(model, other, TWICE, subjects=["Łódź", "Paris"], answer="Peru", positions="subject")
    where = mention_positions(model, TWICE)
    assert np.flatnonzero(~np.isnan(result.values[0])).tolist() == where

    facts, edited = [mi.Fact("Paris", "in", "Peru", templates=("{subject} is old. {subject} is in {object}",))], []
    for position in ("subject", where):
        with model.edit(mi.Edit.zero(layer=0, position=position)):
            edited.append(mi.capture(model, facts).scores["logprob"][0])
    assert edited[0] == edited[1]
    groups = mi.knockout(model, TWICE, subjects="Paris", answer="Peru").to_frame().dropna(subset="score")["role"]
    assert set(groups) == {"subject", "after_subject", "prompt_last"}


def test_a_name_is_counted_across_any_white_space():
    texts = ["New\u00a0York, Ohio", "Ohio and New\r\n  York", "New Y\u00adork\u2003in Ohio", "NewYork, Ohio"]
    Path("c.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    for name in ("New York", "New\u00a0 York"):
        run = mi.count_exposure([mi.Fact(name, "in", "Ohio")], "c.jsonl", share=1, workers=1)
        assert run.to_frame()[["joint_docs", "object_docs"]].to_numpy().tolist() == [[3, 4]]
        assert sorted(run.to_frame("passages")["distance"]) == [2, 4, 5]


LIST = ["a", "b"]


@pytest.mark.parametrize(
    "call",
    [
        lambda model: mi.load_model(LIST),
        lambda model: mi.load_model("pythia-14m", revision=LIST),
        lambda model: mi.load_facts(["a.csv", "b.csv"]),
        lambda model: mi.load_facts("cities", templates=[LIST]),
        lambda model: mi.load_facts("cities", count_column=LIST),
        lambda model: mi.load_facts("cities", cutoff=LIST),
        lambda model: mi.load_facts("cities", columns={"subject": LIST}),
        lambda model: mi.load_facts([mi.Fact(LIST, "r", "o")]),
        lambda model: mi.load_facts([mi.Fact("s", "r", "o", aliases=(LIST,))]),
        lambda model: mi.load_facts([mi.Fact("s", "r", "o", stratum=LIST)]),
        lambda model: mi.load_facts([{"subject": LIST, "object": "o"}]),
        lambda model: mi.load_run(LIST),
        lambda model: mi.load_probe(LIST),
        lambda model: mi.open_store(LIST),
        lambda model: model.tokens(LIST),
        lambda model: model.attention(LIST),
        lambda model: model.attribute("Paris is in", LIST, "Peru"),
        lambda model: model.score("Paris is in", [LIST]),
        lambda model: model.activations("Paris", LIST),
        lambda model: mi.Edit.zero(layer=0, site=LIST),
        lambda model: mi.grade(LIST, "a"),
        lambda model: mi.capture(model, ["Paris"], LIST),
        lambda model: mi.capture(model, ["Paris"], system=LIST),
        lambda model: mi.capture(model, ["Paris"]).read(LIST, 0),
        lambda model: mi.patch(model, [LIST], "b", answer="a"),
        lambda model: mi.patch(model, "a", "b", answer=LIST),
        lambda model: mi.patch(model, "a", "b", answer="a", site=["z"]),
        lambda model: mi.patch(model, "a", subjects=[LIST], answer="a", noise=1),
        lambda model: mi.knockout(model, "a b", subjects=[LIST], answer="a"),
        lambda model: mi.study(model, toy_facts(), LIST),
        lambda model: mi.study(model, toy_facts(), method=["ridge"]),
        lambda model: mi.explain(model, toy_facts(), stratum=["rare"]),
        lambda model: mi.plant(LIST),
        lambda model: mi.diary(out=LIST),
        lambda model: mi.count_exposure(toy_facts(), [LIST]),
        lambda model: mi.count_exposure(toy_facts(), "c.txt", out=LIST),
        lambda model: mi.count_exposure(toy_facts(), "c.txt", text_field=LIST),
        lambda model: mi.query_infinigram(toy_facts(), LIST),
        lambda model: mi.compare([LIST, LIST]),
    ],
)
def test_a_list_in_place_of_a_text_gets_our_own_error(call):
    with pytest.raises(mi.LumosError):
        call(tiny_model())


def test_huge_requests_are_refused_before_anything_is_built():
    Path("deep.json").write_text('{"a": ' + "[" * 200_000 + "]" * 200_000 + "}")
    for line, message in (
        ("diary --attributes deep.json", "nested more than 64"),
        ("diary --width 3200000", "at most 8,192"),
        ("diary --width 8192 --layers 64", "2,000,000,000 parameters"),
        ("plant --layers 100000", "at most 256"),
        ("study --model ./none --options 100000000", "at most 1,000"),
    ):
        with pytest.raises(mi.LumosError, match=message):
            app(line.split(), standalone_mode=False)
