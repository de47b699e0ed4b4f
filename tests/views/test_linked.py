"""Addresses, and the numbers that a view shows beside the rows that it lists."""

import io
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect
from sklearn.metrics import r2_score

import lumos_mi as mi
from tests.support import tiny_model, toy_facts, toy_rows
from tests.views.browser import CHROMIUM, downloaded, listed, needs_browser, number, opened, terms
from tests.views.test_explorer import CLEAN, CORRUPT

pytestmark = [needs_browser, pytest.mark.slow, pytest.mark.filterwarnings("ignore::lumos_mi.LumosWarning")]
REPORT = Path("out/report.html")


def address_of(page):
    return "#" + page.url.partition("#")[2]


def test_a_link_restores_filters_a_fact_and_a_cell_in_a_fresh_browser_and_back_undoes_each(browser):
    rows = toy_rows()
    for row in rows[24:48]:
        row["stratum"] = "a&b=c #1%"
    mi.study(tiny_model(), [{"stratum": "plain"} | row for row in rows], "out", pairs=3)

    def seen(page):
        parts = ("#per_fact [role=status]", "#per_fact .story h3", "#patching .detail h3")
        found = [page.locator(own).text_content() for own in parts]
        return [*found, page.locator("#per_fact [name=search]").input_value()]

    with opened(browser, REPORT, "report") as page:
        facts, before = page.locator("#per_fact"), []
        for act in (
            lambda: page.locator("#patching .grid tbody tr").nth(1).locator("td").nth(1).click(),
            lambda: facts.locator("[name=stratum]").select_option("a&b=c #1%"),
            lambda: facts.get_by_label("search").press_sequentially("object:r"),
            lambda: facts.locator(".list tbody tr").nth(2).click(),
        ):
            before.append(seen(page))
            act()
            assert seen(page) != before[-1]
        address, last = address_of(page), seen(page)
        for earlier in reversed(before):
            page.evaluate("new Promise((done) => { onhashchange = () => done(); history.back(); })")
            assert seen(page) == earlier
    fresh = browser.browser_type.launch(executable_path=CHROMIUM)
    with opened(fresh, REPORT, "report", address) as page:
        assert seen(page) == last
        page.locator("#per_fact").get_by_text("Columns").click()
        page.locator("#per_fact .columns").get_by_label("exposure").check()
        assert "exposure" in page.locator("#per_fact .list th").all_text_contents()
        page.go_back()
        expect(page.locator("#per_fact .story h3")).to_be_in_viewport()
    with opened(
        fresh, REPORT, "report", "#at=nowhere&per_fact.row=x&per_fact.score=constructor&patching.cell=99.9"
    ) as page:
        assert seen(page) == before[0]
    fresh.close()


def test_a_link_restores_a_tab_and_a_head(browser):
    view = mi.explore(tiny_model(), CLEAN, CORRUPT, answer="Italy")
    with opened(browser, view, "prompt") as page:
        page.get_by_role("tab", name="Attention").click()
        page.get_by_label("head 2.1").click()
        address = address_of(page)
        page.go_back()
        page.go_back()
        expect(page.get_by_role("tab", name="Lens")).to_have_attribute("aria-selected", "true")
    with opened(browser, view, "prompt", address) as page:
        expect(page.locator(".detail h3")).to_have_text("Head 2.1")


def test_a_finding_leads_to_its_claims_their_controls_and_its_facts(browser):
    run = mi.study(tiny_model(), toy_facts(), "out", pairs=0)
    facts, claims = run.to_frame("per_fact"), run.to_frame("claims")
    with opened(browser, REPORT, "report") as page:
        assert page.locator("#findings .text").all_text_contents() == list(run.findings)
        expect(page.locator("#finding-1 strong")).to_be_in_viewport()
        expect(page.locator(".lead img")).to_be_in_viewport(ratio=1)
        page.locator("#finding-2").get_by_text("with controls").click()
        view = page.locator("#claims")
        expect(view.get_by_role("status")).to_contain_text("behind finding 2")
        assert set(listed(page, view)["name"]) == {"says_beats_guessing", "says_differs"}
        own = claims.query("name == 'says_beats_guessing'").iloc[0]
        assert f"{own['against']}: {own['control']:.3g}" in terms(view.locator(".story"))["controls"]
        page.go_back()
        page.locator("#finding-2").get_by_text("behind it").click()
        expect(page.locator("#per_fact [role=status]")).to_contain_text("48 of 72 facts (behind finding 2). By says")
        page.go_back()
        page.locator("#finding-3").get_by_text("facts").last.click()
        expect(page.locator("#per_fact [role=status]")).to_contain_text("behind finding 3")
        unsaid = listed(page, page.locator("#per_fact"))
        assert list(unsaid["subject"]) == list(facts.query("says == 0")["subject"])
        assert f"Of the {len(unsaid)} facts" in run.findings[2]


def check_points(page, view, points, mean=lambda rows: rows["score"].mean()):
    """Each is shown as a percentage, which its rows must give. So must the line above them, where it has one."""
    for point in points:
        shown = number(point.get_attribute("aria-label").split(": ")[1])
        point.press("Enter")
        rows, status = listed(page, view), view.get_by_role("status").text_content()
        assert shown == pytest.approx(100 * mean(rows), abs=0.51) and len(rows) == number(status)
        assert "score" not in rows or number(status.split("they score ")[1]) == shown
    return len(points)


def test_each_point_and_rung_is_the_mean_of_the_facts_that_it_lists(browser):
    # With letters, a fact's score is a mean over the orders of its options, and so may be a fraction.
    run = mi.study(tiny_model(), mi.make_questions(toy_facts()), pairs=0)
    assert (run.to_frame("per_fact")["letter"] % 1 > 0).any()
    with opened(browser, run.explore(), "questions") as page:
        assert check_points(page, page, page.locator(".bar").all()) == 3 * 6
    with opened(browser, mi.study(tiny_model(), toy_facts(), pairs=0).explore(), "facts") as page:
        assert check_points(page, page, page.locator("circle[role=button]").all()) == 3 * 3


def test_each_point_of_a_sweep_follows_from_its_rows(browser):
    rng, labels = np.random.default_rng(0), np.arange(90) % 3
    states = rng.normal(size=(90, 3, 4)) + labels[:, None, None]
    with opened(browser, mi.probe_layers(states, labels).explore(), "classes") as page:
        assert check_points(page, page, page.locator("circle[role=button]").all()) == 3
    with opened(browser, mi.probe_layers(states, labels + rng.normal(size=90)).explore(), "quantity") as page:
        points = page.locator("circle[role=button]").all()
        assert check_points(page, page, points, lambda rows: r2_score(rows["label"], rows["estimate"])) == 3


@pytest.mark.parametrize("kind", ["restore", "corrupt", "knockout"])
def test_each_cell_is_the_mean_of_the_pairs_that_it_lists(browser, kind):
    model, asking = tiny_model(), {"pairs": 8, "layers": [0, 2]}
    if kind == "knockout":
        result = mi.knockout(model, toy_facts(), **asking)
    else:
        pairs = mi.patch(model, toy_facts(), **asking).pairs
        gap = (pairs["clean"] - pairs["corrupt"]).abs().median()
        result = mi.patch(
            model, toy_facts(), direction=kind, min_gap=gap, positions=["subject_last", "prompt_last"], **asking
        )
        assert result.pairs["flagged"].sum() == 4
    with opened(browser, result.explore(), kind) as page:
        filled = page.locator(".grid td[style]").all()
        assert len(filled) == result.to_frame()["effect"].count() >= 4
        for cell in filled:
            cell.click()
            rows, summary = listed(page, page), terms(page.locator(".detail"))
            for index, (name, text) in enumerate(summary.items()):
                used = rows[name][rows[name] != "left out"].astype(float)
                assert number(text) == pytest.approx(used.mean(), abs=0.006)
                assert len(used) == int(re.search(r"mean of (\d+)", text)[1])
                assert index or number(cell.text_content() or "0") == pytest.approx(used.mean(), abs=0.006)


@pytest.mark.renders
def test_figures_and_tables_download_from_a_report(browser):
    table = pd.DataFrame({"name": ["=1+1", 'a "b", c'], "value": [1 / 3, -0.5], "low": -1.0, "high": 1.0})
    values = np.random.default_rng(0).normal(size=40)
    run = mi.report(mi.Claim.paired("gain", values, {"none": 0}, np.arange(40)), "out", tables={"mine": table})
    with opened(browser, REPORT, "own") as page:
        files = page.locator("#figure-claims")
        assert downloaded(page, files.get_by_text("PDF")) == Path("out/figures/claims.pdf").read_bytes()
        assert b"<svg" in downloaded(page, files.get_by_text("SVG"))[:500]
        assert downloaded(page, files.get_by_text("data")) == Path("out/claims.csv").read_bytes()
        page.get_by_text("mine", exact=True).click()
        saved = pd.read_csv(io.BytesIO(downloaded(page, page.locator("[name='mine.csv']"))))
        pd.testing.assert_frame_equal(saved, table.assign(name=["'=1+1", 'a "b", c']))
        assert downloaded(page, page.locator("[name='mine.tex']")).decode() == run.to_latex("mine")
        assert page.locator("pre").last.text_content() == run.call
