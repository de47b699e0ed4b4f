"""Whole studies on tiny models: the run folder and the report."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
from bs4 import BeautifulSoup

import lumos_mi as mi
from tests.experiments.wording import assert_worded, data_of
from tests.support import BACKENDS, DATA, meaningless_facts, needs_data, tiny_model, toy_facts, toy_rows

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
HOSTILE = ["</script><script>alert(1)</script>", "=SUM(A1)", "$x^2$ $\\bad{", "{0} {subject}", "<b>NA</b>"]
# A random model never comes to the end of a reply, so most of a study would go on writing them.
study = partial(mi.study, max_new_tokens=4)


@pytest.mark.renders
def test_the_run_folder_and_users_text():
    rows = toy_rows()
    for index, row in enumerate(rows):
        row |= {"subject": HOSTILE[index] if index < 5 else row["subject"], "relation": HOSTILE[0]}
        row["stratum"] = HOSTILE[2 * (index % 2)]
    run = study(tiny_model(), rows, "out", wordings=2, pairs=6, untrained=True)

    ladder = json.loads(Path("out/results.json").read_text())["ladder"]
    assert {"stratum", "rung", "options", "subset", "value", "low", "high", "n"} <= set(ladder[0])
    assert all(row["low"] <= row["value"] <= row["high"] for row in ladder)
    figures = ("ladder", "curves", "separability", "patching", "diagnoses", "coverage")
    assert {f"{name}.{kind}" for name in figures for kind in ("pdf", "png")} == {
        path.name for path in Path("out/figures").iterdir()
    }
    assert ",'=SUM(A1)," in Path("out/per_fact.csv").read_text()

    html = Path("out/report.html").read_text()
    page = BeautifulSoup(html, "html.parser")
    assert len(page.find_all("script")) == 1 and not page.find("b")
    assert not re.search(r"""(src|href)=["'](?!data:|#)""", html)
    assert set(data_of(page, "per_fact")["columns"]["subject"]) >= set(HOSTILE)
    assert [item.text for item in page.select("#findings .text")] == list(run.findings)

    again = mi.load_run("out")
    assert (again.findings, again.settings) == (run.findings, run.settings)
    for name in ("ladder", "per_fact", "curves", "patching"):
        pd.testing.assert_frame_equal(again.to_frame(name), run.to_frame(name), check_dtype=False)
    saved, claims = (own.to_frame("claims").select_dtypes(["number", "bool"]) for own in (again, run))
    pd.testing.assert_frame_equal(saved[list(claims)], claims, check_dtype=False)
    assert again.plot("curves").render("png", 40) == run.plot("curves").render("png", 40)
    assert "untrained" in again.to_frame("curves")


def test_the_ladder_is_the_mean_of_the_per_fact_table_on_every_backend():
    ladders = []
    for backend in BACKENDS:
        run = study(tiny_model(backend=backend), toy_facts(48), pairs=3)
        ladder = run.to_frame().query("subset == 'all' and options == 4 and rung != 'chance' and stratum != 'all'")
        means = run.to_frame("per_fact").groupby("stratum").mean(numeric_only=True)
        assert ladder["value"].tolist() == pytest.approx([means.loc[r.stratum, r.rung] for r in ladder.itertuples()])
        ladders.append(ladder["value"].tolist() + run.to_frame("patching")["effect"].tolist())
    assert ladders[1] == pytest.approx(ladders[0], abs=1e-3) and ladders[2] == pytest.approx(ladders[0], abs=1e-3)


def test_a_different_run_does_not_overwrite_and_is_refused_before_the_model_loads():
    study(tiny_model(), toy_facts(30), "out", pairs=2)
    with pytest.raises(mi.LumosError, match=r"different run \(settings seed was 0, is now 1"):
        study("./no-such-model", toy_facts(30), "out", pairs=2, seed=1)
    with pytest.raises(mi.LumosError, match="model fingerprint"):
        study(tiny_model(seed=1), toy_facts(30), "out", pairs=2)
    study(tiny_model(), toy_facts(30), "out", pairs=0, overwrite=True)
    assert not Path("out/figures/patching.pdf").exists() and not Path("out/pairs.csv").exists()
    with pytest.raises(mi.LumosError, match="at least 10 different subjects"):
        study("./no-such-model", toy_facts(6), "other")


@pytest.mark.parametrize(
    ("facts", "keywords", "rungs", "note"),
    [
        (lambda: meaningless_facts(40, 40), {}, 6, "40 of 40 rows have no answer probe"),
        (lambda: meaningless_facts(40, 40), {"max_answers": 0}, 6, "left out of the full-set ladder"),
        (lambda: mi.load_facts(toy_rows(), templates="{object} suits {subject}."), {}, 5, "no 'says' rung"),
        (lambda: [*toy_rows(), toy_rows(1)[0] | {"relation": "alone"}], {}, 6, "1 rows are left out"),
        (lambda: [row | {"object": "red"} if row["count"] % 4 else row for row in toy_rows()], {}, 6, "too common"),
    ],
)
def test_awkward_fact_sets_run_and_say_what_they_lack(facts, keywords, rungs, note):
    run = study(tiny_model(), facts(), "out", pairs=2, **keywords)
    assert_worded(run)
    assert run.to_frame()["rung"].nunique() == rungs
    assert any(note in text for text in run.notes)


def test_a_statement_beyond_the_context_is_named_by_its_line():
    rows = toy_rows(30)
    rows[7]["subject"] = "long " * 200
    pd.DataFrame(rows).to_csv("f.csv", index=False)
    with pytest.raises(mi.LumosError, match=r"f\.csv, line 9: .* context is 128"):
        study(tiny_model(), "f.csv", wordings=2)


def test_the_report_compares_every_stratum_and_counts_the_swaps_that_helped():
    rows = [row | {"stratum": ["east", "north", "west"][row["count"] // 24]} for row in toy_rows()]
    run = study(tiny_model(), rows, "out", pairs=12)
    helped = run.to_frame("pairs").query("corrupt - clean >= 1")
    assert set(run.to_frame("contrasts")["between"]) == {"north - east", "west - east"}
    assert f"In {len(helped)} of those the swap helped" in Path("out/report.html").read_text()


def test_two_answers_and_no_counts():
    rows = [
        {key: row[key] for key in ("subject", "template")} | {"object": "ab"[row["count"] % 2]} for row in toy_rows(30)
    ]
    run = study(tiny_model(), rows, "out", pairs=1)
    assert run.to_frame().query("rung == 'chance' and subset == 'all'")[
        ["stratum", "options", "value"]
    ].values.tolist() == [["all", 2, 0.5]]
    assert "surfacing" in set(run.to_frame("gaps")["gap"])


@needs_data
@pytest.mark.filterwarnings("ignore::lumos_mi.LumosWarning")
@pytest.mark.parametrize("name", ["bear", "lre", "pararel", "known_1000.json", "popqa_sample.tsv"])
def test_published_sets_go_through_a_study(name):
    facts = mi.load_facts(DATA / name).sample(100)
    run = study("pythia-14m", facts, "out", pairs=2, max_answers=10)
    assert_worded(run)
    assert len(run.to_frame("per_fact")) == 100
    assert run.to_frame().query("subset == 'all' and options == 4")["rung"].nunique() == 6
