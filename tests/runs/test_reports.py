"""The default report, a user's own claims and tables in it, and tables for a paper."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup

import lumos_mi as mi
from lumos_mi.runs.registry import COMMANDS, report_of
from tests.experiments.wording import COLUMNS, data_of
from tests.support import tiny_model

HOSTILE = ["</script><script>alert(1)</script>", "=SUM(A1)", "$x^2$ $\\bad{", "{0} {title}", "<b>NA</b>"]


def claim_of(name="gain", shift=1.0, control="no edit", **more):
    values = np.random.default_rng(0).normal(size=40)
    return mi.Claim.paired(name, values - values.mean() + shift, {control: 0}, np.arange(40), **more)


@pytest.mark.renders
def test_a_users_claims_and_tables_come_back_whole_and_their_text_is_inert():
    claims = [claim_of(text, shift, text, where={"chosen": text}) for shift, text in enumerate(HOSTILE)]
    tables = {HOSTILE[0]: pd.DataFrame({HOSTILE[4]: HOSTILE, "value": np.arange(5) / 4})}
    title = " ".join(HOSTILE)
    run = mi.report(claims, "out", title=title, tables=tables, model=(model := tiny_model()))
    saved = mi.load_run("out")
    assert saved.findings == run.findings == tuple(map(str, claims))
    assert saved.settings["request"]["model"]["fingerprint"] == model.describe()["fingerprint"]
    table = saved.to_frame()
    assert list(table)[: len(COLUMNS)] == COLUMNS and table["claimed"].tolist() == [False, True, True, True, True]
    assert table["name"].tolist() == table["against"].tolist() == table["chosen"].tolist() == HOSTILE
    pd.testing.assert_frame_equal(table, run.to_frame("claims"))
    pd.testing.assert_frame_equal(saved.to_frame(HOSTILE[0]), tables[HOSTILE[0]])
    assert "'=SUM(A1),all," in Path("out/claims.csv").read_text()
    assert Path("out/figures/claims.png").read_bytes().startswith(b"\x89PNG")

    page = BeautifulSoup(Path("out/report.html").read_text(), "html.parser")
    rows = data_of(page, "claims")
    assert rows["columns"]["name"] == HOSTILE and len(page.find_all("script")) == 1 and not page.find("b")
    assert page.title.text == page.h1.text == title
    assert [item.text for item in page.select("#findings .text")] == list(run.findings)
    assert set(HOSTILE) <= {cell.text for cell in page.find_all("td")}


def test_the_labels_of_a_grouped_table_are_saved():
    rows = pd.DataFrame({"layer": [3, 3, 7], "effect": [1.0, 2.0, 4.0]})
    mi.report(claim_of(), "out", tables={"by_layer": rows.groupby("layer").mean(), "last": rows[2:]})
    assert mi.load_run("out").to_frame("by_layer").to_dict("list") == {"layer": [3, 7], "effect": [1.5, 4]}
    assert mi.load_run("out").to_frame("last").to_dict("list") == {"layer": [7], "effect": [4]}


def test_other_results_replace_a_report_only_when_that_is_asked_for():
    for _ in range(2):
        mi.report(claim_of(), "out")
    for claim, tables in ((claim_of(shift=2), None), (claim_of(), {"more": pd.DataFrame({"a": [1]})})):
        with pytest.raises(mi.LumosError, match="holds a different run"):
            mi.report(claim, "out", tables=tables)
    mi.report(claim_of(shift=2), "out", overwrite=True)
    assert mi.load_run("out").to_frame()["value"].tolist() == pytest.approx([2])


@pytest.mark.parametrize(
    ("claims", "tables", "message"),
    [
        ("It works.", None, "takes a Claim"),
        ([claim_of(), 0.5], None, "takes a Claim"),
        (claim_of(), {"claims": pd.DataFrame()}, "'claims' must be a data frame, under a name"),
        (claim_of(), {"findings": pd.DataFrame()}, "'findings' must be a data frame, under a name"),
        (claim_of(), {"mine": [1, 2]}, "'mine' must be a data frame"),
    ],
)
def test_what_is_no_claim_or_table_is_refused_before_anything_is_written(claims, tables, message):
    with pytest.raises(mi.LumosError, match=message):
        mi.report(claims, "out", tables=tables)
    assert not Path("out").exists()


def test_latex_has_each_estimate_in_one_cell_and_escapes_text():
    table = pd.DataFrame({"the_rung": ["50% & up", "$a_b$"], "value": [0.5, np.nan], "low": 0.25, "high": 0.75})
    table = table.assign(gain=0.1, gain_low=-0.2, gain_high=0.3, chance=[1 / 3, np.nan], n=12)
    run = mi.report(claim_of(), tables={"mine": table})
    assert run.to_latex("mine").splitlines()[1:] == [
        r"\toprule",
        r"the\_rung & value & gain & chance & n \\",
        r"\midrule",
        r"50\% \& up & 0.500 [0.250, 0.750] & 0.100 [$-$0.200, 0.300] & 0.333 & 12 \\",
        r"\$a\_b\$ &  & 0.100 [$-$0.200, 0.300] &  & 12 \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]
    assert claim_of().to_latex().strip("$") in run.to_latex()
    with pytest.raises(mi.LumosError, match="Did you mean 'mine'"):
        run.to_latex("mien")


@pytest.mark.parametrize("command", COMMANDS)
def test_a_mistyped_table_is_an_error_and_a_declared_one_that_a_run_lacks_is_empty(command):
    report = report_of(command)
    results = mi.Run(command, {}, (), (), {"request": {"command": command}}).results
    drawn_from = {table for _, *tables in report.figures.values() for table in tables}
    assert all(results[name].empty for name in {*report.headings, *drawn_from, "claims"})
    for own in (results, results.at(stratum="rare")):
        with pytest.raises(KeyError, match=f"{command} declares no table 'clams'"):
            own["clams"]


def test_only_its_own_kind_of_run_has_a_method():
    run = mi.report(claim_of())
    assert not any(hasattr(run, name) for name in ("story", "repair", "detector"))
    with pytest.raises(mi.LumosError, match="run has no repair"):
        run.repair()
    for command, method in (("study", "story"), ("plant", "story"), ("explain", "repair"), ("reflect", "detector")):
        assert hasattr(report_of(command).result, method)
