"""Each view in Chromium, with the numbers that it shows set against plain transformers or the results' tables."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from playwright.sync_api import expect

import lumos_mi as mi
from tests.patching.oracle import states_of
from tests.support import plain_states, tiny_chat_model, tiny_model, toy_facts, toy_rows
from tests.views.browser import cells, needs_browser, number, opened, terms

pytestmark = [needs_browser, pytest.mark.slow, pytest.mark.filterwarnings("ignore::lumos_mi.LumosWarning")]

HOSTILE = "</script><img src=x onerror=document.title='ran'>$x$"
CLEAN, CORRUPT = "The capital of Peru is in", "The capital of Korea is in"


def check_lens(view, model, prompt, answer):
    """Point at one cell, and go to the next by keyboard."""
    ids, (target,) = model.tokenizer.encode(prompt), model.tokenizer.encode(answer)
    with torch.no_grad():
        logits = model.hf.lm_head(model.hf.model.norm(plain_states(model.hf, ids)["resid_post"]))
    cell = view.locator(".grid tbody tr").nth(2).locator("td").nth(1)
    for act, (token, layer) in ((cell.hover, (2, 1)), (lambda: cell.press("ArrowDown"), (3, 1))):
        act()
        own = logits[token, layer]
        expect(view.locator(".rank")).to_contain_text(f"has rank {1 + (own > own[target]).sum()}.")
        shown = [number(row[1]) for row in cells(view.locator(".detail"))]
        assert shown == pytest.approx((100 * own.softmax(0).topk(5).values).tolist(), abs=0.51)


def test_a_prompt(browser):
    model = tiny_model()
    with opened(browser, mi.explore(model, CLEAN, CORRUPT, answer="Italy", foil="Peru"), "prompt") as page:
        check_lens(page, model, CLEAN, " Italy")
        assert (
            page.locator(".reply").text_content() == model.generate(CLEAN, 12)[0]
            and not page.locator("textarea").count()
        )

        page.get_by_role("tab", name="Lens").press("ArrowRight")
        effects = model.attribute(CLEAN, "Italy", "Peru").heads
        shown = [text.split() for text in page.locator(".head").all_text_contents()]
        assert [name for name, _ in shown] == [f"{own // 4}.{own % 4}" for own in np.argsort(-effects, axis=None)]
        assert [float(value) for _, value in shown] == pytest.approx(sorted(effects.ravel())[::-1], abs=0.006)
        page.get_by_label("head 1.2").click()
        page.locator(".token").nth(3).hover()
        expect(page.locator(".reading")).to_contain_text(f"{model.tokens(CLEAN)[3].replace(' ', '·')} attends")
        weights = states_of(model.hf, model.tokenizer.encode(CLEAN), "pattern")[1][3].view(4, -1)[2]
        token, weight = page.locator(".reading").text_content().split("most to ")[1].split(",")[0].split()
        assert token == model.tokens(CLEAN)[weights.argmax()].replace(" ", "·")
        assert float(weight[1:-1]) == pytest.approx(float(weights.max()), abs=0.008)

        page.get_by_role("tab", name="Patching").click()
        page.locator(".grid tbody tr").nth(3).locator("td").nth(1).click()
        expected = mi.patch(model, CLEAN, CORRUPT, answer="Italy", foil="Peru").values[1, 3]
        assert number(terms(page.locator(".detail"))["score after the patch"]) == pytest.approx(expected, abs=0.006)


def test_tokens_are_visible_and_text_stays_text(browser, monkeypatch):
    chat = [{"role": "user", "content": f"{HOSTILE} 京\n\u200d is"}]
    with opened(browser, mi.explore(tiny_chat_model(), chat), "chat") as page:
        shown = "".join(page.locator(".grid tbody th").all_text_contents())
        assert HOSTILE.replace(" ", "·") + "·⟨E4⟩⟨BA⟩⟨AC⟩↵⟨E2⟩⟨80⟩⟨8D⟩·is" in shown
        assert not page.locator("img").count()
        page.get_by_role("tab", name="Attention").click()
    monkeypatch.setattr("lumos_mi.experiments.explore.steps.MOST_TOKENS", 8)
    monkeypatch.setattr("lumos_mi.experiments.explore.steps.MOST_WEIGHTS", 200)
    data = mi.explore(tiny_chat_model(), chat).data
    assert (len(data["tokens"]), len(data["heads"]), len(data["notes"])) == (8, 5, 2)


def test_heads_are_not_ranked_against_another_spelling_of_the_answer():
    model = tiny_model()
    spaced, bare, other = (model.tokenizer.encode(text)[0] for text in (" Italy", "Italy", " Peru"))
    lead = torch.zeros(model.hf.lm_head.out_features)
    lead[[spaced, bare, other]] = torch.tensor([300.0, 200.0, 100.0])
    model.hf.lm_head.bias = torch.nn.Parameter(lead)
    assert mi.explore(model, CLEAN, answer="Italy").data["contrast"] == [" Italy", " Peru"]


def test_mistakes_are_named():
    model = tiny_model()
    for message, given, options in [
        ("is 4, which is not text", (model, CLEAN), {"answer": 4}),
        ("not a Model", (CLEAN, model), {}),
        ("both 'Peru'", (model, CLEAN), {"answer": "Peru", "foil": "Peru"}),
        ("give it as answer=", (model, CLEAN, "Peru"), {}),
    ]:
        with pytest.raises(mi.LumosError, match=message):
            mi.explore(*given, **options)
    view = mi.explore(model, CLEAN + " ")
    assert "ends in a space" in view.data["notes"][0]
    with pytest.raises(mi.LumosError, match=r"the ending \.html"):
        view.save("view.png")


def check_facts(view, run):
    facts, curves = (
        run.to_frame("per_fact"),
        run.to_frame("curves").query("position == 'prompt_last' and relation == 'all'"),
    )
    point = curves.query("stratum == 'rare' and layer == 1").iloc[0]
    view.get_by_role("button", name="mid, layer 0:").press("Enter")
    expect(view.get_by_role("status")).to_contain_text("(stratum: mid). By probe at layer 0")
    view.get_by_role("button", name="rare, layer 1:").click()
    view.locator("[name=reads]").select_option("right")
    expect(view.get_by_role("status")).to_contain_text(f"{round(point['accuracy'] * point['n'])} of {len(facts)} facts")
    picks = facts.query("stratum == 'common'")["picks"]
    view.get_by_label(f"picks, common: {100 * picks.mean():.{int(picks.mean() < 0.0995)}f}%").click()
    view.locator("[name=reads]").select_option("right")
    chosen = facts[(facts["stratum"] == "common") & (facts["picks"] == 1)]
    assert [row[0] for row in cells(view.locator(".list"))] == list(chosen["subject"])

    view.locator(".list tbody tr").first.press("ArrowDown")
    row, story = chosen.index[1], view.locator(".story")
    assert story.locator("pre").first.text_content() == facts["model_input"][row]
    diagnosed = run.to_frame("per_diagnosis").set_index("row").loc[row]
    assert terms(story)["probe at last token"] == diagnosed["last_probe_reads"]
    leads = diagnosed.filter(like="_lead").astype(float)
    passed = (leads.to_numpy() > diagnosed.filter(like="_threshold").to_numpy(float)) & (leads > 0)
    evidence = terms(story)["evidence"]
    assert (evidence.count(" by "), evidence.count("(enough)")) == ((leads > 0).sum(), passed.sum())
    assert number(terms(story)["exposure"]) == facts["exposure"][row]
    path = run.to_frame("trajectories").query("row == @row")
    shown = [
        number(text.rpartition(": ")[2])
        for text in story.locator("circle").evaluate_all("(all) => all.map((own) => own.ariaLabel)")
    ]
    assert shown == pytest.approx([*path["lens_rank"], *path["last_probe"], *path["subject_probe"]], abs=0.006)


def check_pairs(view, run):
    view.locator(".grid tbody tr").last.locator("td").first.click()
    expected = (
        run.to_frame("per_pair").query("layer == 0 and role == 'prompt_last'").join(run.to_frame("pairs"), on="pair")
    )
    shown = {row[5]: number(row[1]) for row in cells(view.locator(".detail"))}
    assert shown == pytest.approx(dict(zip(expected["subject"], expected["effect"], strict=True)), abs=0.006)


def test_a_report_leads_to_facts_and_pairs(browser):
    rows = toy_rows()
    rows[5]["subject"] = HOSTILE
    run = mi.study(tiny_model(), rows, "out", pairs=3)
    with opened(browser, Path("out/report.html"), "report") as page:
        facts, patches = page.locator("#per_fact"), page.locator("#patching")
        check_facts(facts, run)
        check_pairs(patches, run)
        facts.get_by_role("button", name="Clear").click()
        facts.get_by_label("search").fill("ONERROR")
        assert [row[0] for row in cells(facts.locator(".list"))] == [HOSTILE]
        facts.get_by_label("search").fill("stratum:rare object:red")
        assert [row[0] for row in cells(facts.locator(".list"))] == [row["subject"] for row in rows[:24:6]]
        facts.get_by_label("search").fill('subject:"src=x onerror"')
        assert [row[0] for row in cells(facts.locator(".list"))] == [HOSTILE]
        facts.get_by_label("search").fill("")
        diagnosis = run.to_frame("per_diagnosis").query("stratum == 'mid'")["diagnosis"].value_counts()
        facts.locator("[name=stratum]").select_option("mid")
        facts.locator("[name=diagnosis]").select_option(diagnosis.index[0])
        expect(facts.get_by_role("status")).to_contain_text(f"{diagnosis.iloc[0]} of 72")
    with opened(browser, mi.load_run("out").explore("patching"), "patching") as page:
        check_pairs(page, run)
    # The rank is of first tokens where the answers differ, so at the last layer it is 1 where the lens has it ahead.
    last = run.to_frame("trajectories").query("layer == 2")
    assert (last["lens_rank"][last["lens"] > 0] == 1).all() and last["lens_rank"].between(1, 6).all()


def test_a_large_view_samples_and_says_so(browser, monkeypatch):
    monkeypatch.setattr("lumos_mi.views.explorer.rows.MOST_ROWS", 30)
    labels = np.arange(90) % 3
    sweep = mi.probe_layers(np.random.default_rng(0).normal(size=(90, 4, 3)) + labels[:, None, None], labels)
    with opened(browser, sweep.explore(), "probe") as page:
        expect(page.locator(".note")).to_contain_text("30 of the 90 rows")
        held = sweep.held_out().query("nested").set_index("row")
        assert all(held["predicted"][int(row[0])] == int(row[1]) for row in cells(page.locator(".list")))


def test_a_recall_has_the_stop_margin_at_each_boundary(browser):
    def run(command, **tables):
        return mi.Run(
            command,
            {name: pd.DataFrame(own) for name, own in tables.items()},
            (),
            (),
            {"request": {"model": {"name": "m"}}},
        )

    key = {"relation": "borders", "subject": "Peru"}
    items = key | {"number": [1, 2, 3], "forced": [False, False, True]}
    said = {"item": ["Chile", "Mali", "Brazil"], "verdict": ["right", "wrong", "right"]}
    cut = {"subject": "Chad", "number": 1, "forced": False, "item": "Niger", "verdict": "right"}
    lists = run(
        "lists",
        per_list=[key | {"subject": own, "cut_off": own == "Chad"} for own in ("Fiji", "Chad", "Peru")],
        per_item=pd.concat([pd.DataFrame(own) for own in (items | said, [key | cut])]),
        boundaries=items
        | {"margin": [-2.5, 0.25, 4.5], "stopped": [False, True, False], "is_last": [False, False, True]},
    )
    with opened(browser, lists.explore(), "lists") as page:
        assert not page.locator(".boundaries").count()
        page.get_by_role("cell", name="Peru").click()
        assert cells(page.locator(".boundaries")) == [
            ["Chile", "-2.50", "right"],
            ["Mali", "0.25", "wrong; it stopped here"],
            ["Brazil", "4.50", "right; forced; the list is whole"],
        ]
        page.get_by_role("cell", name="Chad").click()
        assert cells(page.locator(".boundaries")) == [
            ["Niger", "", "right; no margin is read, since the token limit cut the reply off"]
        ]
    key = {"setup": "standard", "name": "Al Bo"}
    diary = run(
        "diary",
        per_diarist=[key | {"entries": 2, "recalled": " Al Bo's first.<|entry|> Al Bo's second."}],
        boundaries=key
        | {
            "context": ["teacher_forced", "self_generated", "self_generated"],
            "entry": [1, 1, 2],
            "margin": [9, -1.5, 3.5],
        },
    )
    with opened(browser, diary.explore(), "diary") as page:
        assert cells(page.locator(".boundaries")) == [
            ["Al Bo's first.", "-1.50", ""],
            ["Al Bo's second.", "3.50", "it should stop here"],
        ]


def test_two_conditions_are_paired(browser):
    model, facts = tiny_chat_model(), toy_facts()
    plain = mi.study(model, facts, "plain", pairs=0, chat=False)
    with model.edit(mi.Edit.zero(layer=1, site="mlp_out")):
        edited = mi.study(model, facts, "edited", pairs=0, max_new_tokens=48)
    comparison = mi.compare([plain, edited], "compared")
    change = edited.to_frame("per_fact")["picks"] - plain.to_frame("per_fact")["picks"]
    row = comparison.to_frame("paired").query("stratum == 'all' and measure == 'picks'").iloc[0]
    assert (row["value"], row["gained"], row["lost"]) == (
        pytest.approx(change.mean()),
        (change > 0).sum(),
        (change < 0).sum(),
    )
    assert row["high"] - row["low"] == pytest.approx(2 * 1.96 * change.sem(), rel=0.2)
    with opened(browser, Path("compared/report.html"), "compare") as page:
        page.locator("#changed [name=picks]").select_option("lost")
        assert [row[0] for row in cells(page.locator("#changed .list"))] == list(
            plain.to_frame("per_fact")["subject"][change < 0]
        )
        assert all("picks lost" in row[2] for row in cells(page.locator("#changed .list")))


def test_the_strongest_key_may_lie_before_the_tokens_that_are_drawn(browser, monkeypatch):
    monkeypatch.setattr("lumos_mi.experiments.explore.steps.MOST_TOKENS", 4)
    model, prompt = tiny_model(), f"{CLEAN} Italy. {CORRUPT}"
    patterns, tokens = model.attention(prompt)[:, :, -1], model.tokens(prompt)
    assert (patterns.argmax(-1) < len(tokens) - 4).any()
    with opened(browser, mi.explore(model, prompt), "long") as page:
        assert page.locator(".input").text_content() == prompt
        page.get_by_role("tab", name="Attention").click()
        for layer, head in np.ndindex(patterns.shape[:2]):
            page.get_by_label(f"head {layer}.{head}").click()
            reading, weights = page.locator(".reading").text_content(), patterns[layer, head]
            assert reading.split("most to ")[1].split()[0] == tokens[weights.argmax()].replace(" ", "·")
            assert number(reading.split("tokens get ")[1]) == pytest.approx(float(weights[:-4].sum()), abs=0.006)


def test_every_view_of_an_edited_model_names_the_edit(browser):
    model = tiny_model()
    with model.edit(mi.Edit.zero(layer=1, head=2)):
        run = mi.study(model, toy_facts(36), "out", pairs=2)
        views = [mi.explore(model, CLEAN), run.explore(), run.explore("patching"), run.explore("claims")]
        results = [model.lens(CLEAN), mi.patch(model, CLEAN, CORRUPT, answer="Italy"), mi.probe(run.settings["store"])]
        results += [mi.knockout(model, CLEAN, answer="Italy")]
    for view in (*views, *(own.explore() for own in results)):
        assert "zero at z, layer 1, head 2" in view.data["notes"][0], view
    for shown in (views[0], Path("out/report.html")):
        with opened(browser, shown, "edited") as page:
            expect(page.get_by_text("zero at z, layer 1, head 2").first).to_be_in_viewport()
    assert not mi.explore(model, CLEAN).data["notes"]
