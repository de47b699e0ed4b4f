"""Findings claim nothing of a model that knows nothing, and every report can word null, empty and one-row tables."""

import re
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from scipy import stats
from typer.testing import CliRunner

import lumos_mi as mi
from lumos_mi.cli.main import app
from lumos_mi.core.claims import Claims
from lumos_mi.core.stats import Estimate
from lumos_mi.runs.words import one
from tests.experiments.wording import assert_readable, assert_worded, claimed, reworded, stated
from tests.support import (
    meaningless_facts,
    name_vectors,
    rewrite_store,
    study_as_planted,
    tiny_chat_model,
    tiny_model,
    toy_facts,
    toy_rows,
)

pytestmark = pytest.mark.filterwarnings("ignore::lumos_mi.LumosWarning")


def test_over_twenty_random_models_at_most_one_run_claims_anything():
    """Spelling gives some of these answers away, and one answer is far commoner than the rest."""
    facts = mi.load_facts("us_cities").filter(
        object=["California", "Florida", "Ohio", "Texas"], stratum=["rare", "common"]
    )
    facts = facts.filter(lambda fact: fact.object == "Texas" or len(fact.subject) % 2)
    runs = []
    for seed in range(20):
        # A random model takes long to finish a reply that never has the answer, so it is given one.
        model, asking = tiny_model(seed=seed), {"seed": seed, "max_new_tokens": 1}
        mi.capture(model, facts, "a.h5", behavior=True, overwrite=True, **asking).close()
        rewrite_store("a.h5", said=[" the same"] * len(facts)).close()
        runs.append(study_as_planted(model, facts, **asking))
        assert_worded(runs[-1])
    assert sum(bool(claimed(run)) for run in runs) <= 1, [claimed(run) for run in runs]
    gaps = pd.concat(run.to_frame("gaps").query("subset == 'all'") for run in runs)
    assert (gaps["low"] > 0).sum() > 20, "an interval alone would have claimed these"


def test_planted_knowledge_is_claimed_and_its_strata_are_told_apart():
    model, facts, rng = tiny_model(), meaningless_facts(360), np.random.default_rng(0)
    with mi.capture(model, facts, "a.h5", behavior=True, max_new_tokens=1) as store:
        rows = store.rows
    is_common = (rows["stratum"] == "common").to_numpy()
    logprobs = rng.normal(size=(360, 6)) + 6 * (np.arange(6) == 0)
    right = rng.random(360) < np.where(is_common, 0.8, 0.3)

    def states(position, layer, names):
        return rng.normal(size=(*names.shape, 32)) + (is_common | (layer > 0))[:, None, None] * name_vectors(names)

    rewrite_store("a.h5", states=states, logprobs=logprobs, said=np.where(right, " " + rows["object"], " the").tolist())
    run = study_as_planted(model, facts, max_new_tokens=1)
    page = assert_readable(run)
    assert {"separable", "deeper", "says_differs", "surfacing_gap"} <= claimed(run)
    deeper = one(run.to_frame("claims"), name="deeper", position="prompt_last")
    assert deeper[["stratum", "between", "claimed"]].tolist() == ["rare", "rare - common", True]
    assert (deeper["value"], deeper["n"]) == (pytest.approx(0.5, abs=0.1), 120), "half-way from layer 0 to layer 1"
    assert one(run.to_frame("depths"), position="prompt_last", than="common", measure="settling")["value"] > 0.7
    assert re.match(
        r"Common facts become separable at layer 0 .* rare facts at layer 1\. .* lie deeper", run.findings[0]
    )
    rare, common = right[rows["stratum"] == "rare"].mean(), right[is_common].mean()
    assert f"{common:.0%} of 120 common facts and {rare:.0%} of 120 rare facts. The difference is" in run.findings[1]
    assert "no answer for every one" in run.findings[2] and "This surfacing gap is" in run.findings[3]
    says = one(run.to_frame("contrasts"), rung="says", between="common - rare")
    reach = 1.96 * np.sqrt((rare * (1 - rare) + common * (1 - common)) / 120)
    assert says[["low", "value", "high"]].tolist() == pytest.approx(common - rare + reach * np.arange(-1, 2), abs=0.015)
    assert one(run.to_frame("contrasts"), rung="onset_layer", between="common - rare")["value"] == -1
    assert page.select_one("#section-1 pre").text.strip() == run.to_frame("per_fact")["model_input"][0]


@pytest.mark.parametrize("common", [1, 12])
def test_a_small_stratum_that_is_all_wrong_gets_no_narrow_interval(common):
    rows = [row | {"stratum": "common" if row["count"] < common else "rare"} for row in toy_rows(48)]
    model, index = tiny_model(), np.arange(48)
    with mi.capture(model, rows, "a.h5", behavior=True, max_new_tokens=1) as store:
        said = np.where((index >= common) & (index % 6 > 0), " " + store.rows["object"], " the")
    rewrite_store("a.h5", said=said.tolist()).close()
    run = study_as_planted(model, rows, max_new_tokens=1)
    says = one(run.to_frame("contrasts"), rung="says", between="common - rare")
    assert says["high"] - says["value"] >= stats.binomtest(0, common).proportion_ci(method="wilson").high
    assert says["claimed"] == ("says_differs" in claimed(run)) == (common == 12)
    assert ("The difference is" in run.findings[1]) == (common == 12)


def test_replies_are_counted_apart_and_cut_off_ones_feed_no_gap():
    model, facts = tiny_chat_model(), toy_facts(48)
    with mi.capture(model, facts, "a.h5", behavior=True, max_new_tokens=2) as store:
        objects = store.rows["object"]
    said = [[f" surely {own}.", " mauve.", " I don't know.", " one of the"][row % 4] for row, own in enumerate(objects)]
    rewrite_store("a.h5", said=said).close()
    with h5py.File("a.h5", "r+") as file:
        file["outputs/hit_limit"][...] = np.arange(48) % 4 == 3
    run = mi.study(model, facts, store="a.h5", pairs=0, max_new_tokens=2)
    per_fact = run.to_frame("per_fact")
    assert per_fact["outcome"].tolist() == ["right", "wrong", "abstained", "cut_off"] * 12
    assert run.to_frame("replies").query("stratum == 'all'")["count"].tolist() == [12] * 4
    assert one(run.to_frame(), stratum="all", rung="says")[["value", "n"]].tolist() == [pytest.approx(1 / 3), 36]
    gap = one(run.to_frame("gaps"), stratum="all", gap="surfacing", subset="all")
    assert (gap["n"], gap["value"]) == (36, pytest.approx((per_fact["picks_full"] - per_fact["says"]).mean()))
    assert run.to_frame("diagnoses").query("stratum == 'all'")["count"].sum() == 24
    assert any("cut off 12 of 48 replies" in note for note in run.notes)


def test_a_stratum_or_relation_named_all_stays_apart_from_the_pool():
    rows = [
        row | {"stratum": ["all", "some"][n // 24], "relation": ["all", "r"][n % 2]}
        for n, row in enumerate(toy_rows(48))
    ]
    run = mi.study(tiny_model(), rows, pairs=0, max_new_tokens=2)
    expected = {"all (as given)": 24, "some": 24, "all": 48}
    for table in (
        run.to_frame().query("rung == 'picks' and subset == 'all' and options == 3"),
        run.to_frame("probes").query("relation == 'all' and probe == 'truth'"),
    ):
        assert sorted(zip(table["stratum"], table["n"], strict=True)) == sorted(expected.items())
    behaviour = mi.reflect(tiny_chat_model(), rows, samples=0, option_probe="none").to_frame("behaviour")
    assert dict(zip(behaviour["stratum"], behaviour["n"], strict=True)) == expected
    assert len(mi.load_facts(rows).filter(stratum="all")) == 24


OPEN = [{"question": "who wrote emma", "answer": ["Jane Austen", "Austen"]}]
LONERS = [row | {"stratum": "rare" if row["count"] else "common"} for row in toy_rows(30)]
NULL_RUNS = {
    "one open question": lambda: mi.study(tiny_model(), OPEN, "out"),
    "every reply cut off": lambda: mi.study(tiny_chat_model(), OPEN, "out", max_new_tokens=1),
    "cut off, with options": lambda: mi.study(tiny_chat_model(), toy_facts(30), "out", max_new_tokens=1, pairs=1),
    "a stratum of one": lambda: mi.study(tiny_model(), LONERS, "out", pairs=1, max_new_tokens=4),
    "no prompts": lambda: mi.study(
        tiny_model(), mi.load_facts(toy_rows(30), templates="{object} suits {subject}."), "out"
    ),
    "no answer probe": lambda: mi.study(tiny_model(), meaningless_facts(30, 30), "out", pairs=0, max_new_tokens=4),
    # The token limit leaves one of the eight facts to test on.
    "explain": lambda: mi.explain(
        tiny_model(), toy_facts(), "out", controls=1, max_facts=8, route_facts=4, max_new_tokens=4
    ),
    "one open question, judged": lambda: mi.reflect(tiny_chat_model(), OPEN, "out", samples=1),
    "one problem": lambda: mi.reason(
        tiny_chat_model(), [OPEN[0] | {"answer": "4"}], "out", samples=1, max_new_tokens=1
    ),
    "one question": lambda: mi.reflect(
        tiny_chat_model(), [OPEN[0] | {"answer": "x", "options": "x|y"}], "out", samples=1
    ),
}


@pytest.mark.parametrize("name", NULL_RUNS)
def test_null_and_tiny_runs_are_worded(name):
    run = NULL_RUNS[name]()
    assert assert_readable(run).select_one("#section-1 pre") and not claimed(run)
    assert_readable(saved := mi.load_run("out"))
    assert reworded(saved).findings == run.findings


@pytest.mark.parametrize(
    "command",
    [
        "patch --facts toy.csv --pairs 12",
        "patch --facts toy.csv --pairs 1 --shots 1 --method knockout",
        "patch --facts toy.csv --pairs 1 --method attribution --confirm 1 --no-chat",
        "probe a.h5 --chat",
    ],
)
def test_patches_and_probes_of_a_random_model_claim_nothing(command):
    model = tiny_chat_model()
    for part in (model.hf, model.tokenizer):
        part.save_pretrained("tiny")
    pd.DataFrame(toy_rows(36)).to_csv("toy.csv", index=False)
    mi.capture(model, "toy.csv", "a.h5").close()
    loading = ["--model", "./tiny"] if command.startswith("patch") else []
    assert CliRunner().invoke(app, [*command.split(), *loading, "--out", "out"], catch_exceptions=False).exit_code == 0
    run = mi.load_run("out")
    assert_readable(run)
    shown = BeautifulSoup(Path("out/report.html").read_text(), "html.parser").select_one("#section-1 pre").text
    assert ("<|user|>" in shown) == ("--no-chat" not in command)
    located = [text for text in run.findings if text.startswith("At ") and "this one prompt" not in text]
    assert not claimed(run) and not located


def test_a_diary_that_learned_nothing_is_worded_whatever_its_tables_hold():
    run = mi.diary(out="out", diarists=60, max_entries=3, layers=2, width=32, epochs=1, setups="standard", controls=1)
    assert_readable(run)
    assert "says nothing about how it decides" in run.findings[-1] and not claimed(run)
    about = {"setup": "standard", "context": "self_generated", "aim": "stop_early", "role": "name"}
    patches = pd.DataFrame(about | {"layer": [0, 1]})
    for layers, pairs in ((0, 1), (1, 1), (2, 1), (2, 30)):
        claims = Claims()
        claims.at(setup="standard").test("counts_entries", Estimate(1, 0.99, 1, 40), {"chance": 1 / 3})
        for layer in range(layers):
            claims.at(**about, layer=layer).beats("patch_flips", np.full(pairs, layer), {"alike": 0}, np.arange(pairs))
        learned = reworded(run, claims=claims.to_frame(), stop_patching=patches[:layers])
        assert_worded(learned)
        assert stated(learned) == claimed(learned) == {"counts_entries", *["patch_flips"] * (pairs == 30)}
        text = " ".join(learned.findings)
        assert ("not shown to change when it stops" in text) == (layers > 0 and pairs == 1)
        assert ("changes when it stops, from layer 1 on" in text) == (pairs == 30)


def test_few_answers_found_inside_do_not_bound_the_excess_at_zero():
    rows = mi.study(tiny_model(), toy_facts(36), pairs=0).to_frame("claims").query("name == 'found_inside'")
    assert (rows["value"] == 0).any()
    assert (rows["lead_high"] >= rows["high"] - rows["control"] - 1e-9).all()
