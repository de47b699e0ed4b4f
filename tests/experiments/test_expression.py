import numpy as np
import pytest
import torch

import lumos_mi as mi
from lumos_mi.behavior.prompts import Prompter, posed
from lumos_mi.experiments.reflect.letters import Lettered, _shifts
from lumos_mi.runs.words import one, where
from lumos_mi.store.reader import Store
from tests.experiments.wording import assert_worded, claimed, stated
from tests.support import blocks_of, meaningless_facts, plain_states, spelling_letters
from tests.views.legible import assert_fit_a_column

QUESTIONS = mi.make_questions(meaningless_facts(100))
SMALL = {"samples": 0, "verdicts": "A,B", "pairs": 2, "controls": 2}


def marking_the_right_option(monkeypatch, questions, layer=1):
    """Plant a direction in the right option's state at one layer, where no later state can have seen it."""
    read, places = Store.read, np.array([question.first_place for question in posed(questions, 0)])

    def planted(store, site, at, *more, **keywords):
        states = read(store, site, at, *more, **keywords)
        if at == layer and len(states) == 5 * len(places):
            states[5 * np.arange(len(places)) + places, 0] += 40
        return states

    monkeypatch.setattr(Store, "read", planted)


def test_a_planted_gap_is_found_split_and_repaired(monkeypatch):
    marking_the_right_option(monkeypatch, QUESTIONS)
    run = mi.reflect(spelling_letters(), QUESTIONS, "run", **SMALL | {"controls": 5})
    rungs = where(run.to_frame("expression"), stratum="all").set_index("rung")["value"]
    assert rungs["probe"] > 0.95 > 0.4 > rungs.drop("probe").max()
    answered = run.to_frame("per_question").query("chosen >= 0")["question"]
    assert (
        run.to_frame("per_expression")["letter"][answered].tolist()
        == run.to_frame("per_question")["right"][answered].tolist()
    )
    parts = where(run.to_frame("expression_gap"), stratum="all").set_index("part")
    assert parts["value"].drop("whole").sum() == pytest.approx(parts["value"]["whole"])
    assert list(parts.index[parts["claimed"]]) == ["whole", "probe_only"]
    curve = where(run.to_frame("letter_path"), measure="probe_at_options")["value"].tolist()
    assert curve[1] > 0.95 > 0.4 > max(curve[0], curve[2])
    repair = one(run.to_frame("letter_repair"), stratum="all")
    assert repair["claimed"] and repair["beats_letter_corrected"]
    assert repair["gap_closed"] > 0.9 > repair["best_random"]
    assert repair["wrong_donor"] < 0.4
    assert repair["n"] == 80, "the first fold is for fitting"
    assert_worded(run)
    assert {"expression_gap", "letter_repair"} <= claimed(run, stratum="all") & stated(run)
    assert {"expression", "letter_path"} <= set(mi.load_run("run").figures())
    assert_fit_a_column(run, "expression", "letter_path")


@pytest.mark.parametrize("kind", ["linear", "saplma"])
def test_lumoss_probes_find_a_planted_option_too(monkeypatch, kind):
    if kind == "saplma":
        pytest.importorskip("sklearn", minversion="1.7", reason="an MLP takes weights from scikit-learn 1.7")
    questions = QUESTIONS.sample(40)
    marking_the_right_option(monkeypatch, questions, layer=2)
    monkeypatch.setattr("lumos_mi.experiments.reflect.expression.PROBED_LAYERS", 1)
    run = mi.reflect(spelling_letters(), questions, option_probe=kind, **SMALL | {"pairs": 0})
    assert one(run.to_frame("expression"), stratum="all", rung="probe")["value"] > 0.9


def test_options_that_give_themselves_away_make_no_gap():
    """No option repeats, as in a real quiz. The right one always ends in the same word."""
    rows = [{"question": f"Q{n}?", "options": f"r{n} red|x{n} blue|y{n} blue", "answer": "A"} for n in range(60)]
    model = spelling_letters()
    run = mi.reflect(model, rows, **SMALL)
    rungs = run.to_frame("expression").set_index("rung")["value"]
    assert min(rungs["probe"], rungs["options_alone"]) > 0.85
    assert not run.to_frame("expression_gap")["claimed"].any()
    assert not run.to_frame("letter_repair")["claimed"].any()
    assert not {"expression_gap", "letter_repair"} & (claimed(run) | stated(run))
    ladder = mi.study(model, rows, pairs=0, max_new_tokens=2).to_frame()
    assert one(ladder, rung="probe", subset="all")["value"] > 0.85


def test_option_states_and_patches_equal_plain_transformers():
    model = spelling_letters()
    asked = Lettered.of(model, Prompter(model.prompt()), posed(QUESTIONS, 0))
    question = next(own for own in asked.questions if "dark grey" in own.options)
    (row, breaks), (moved, moved_breaks) = asked.row(question), asked.row(question, 1)
    assert [model.decode(row.ids[: at + 1]).splitlines(True)[-1] for at in breaks] == [
        f"{letter}. {option}\n" for letter, option in zip("ABCD", question.shown(0), strict=True)
    ]
    assert [part.ids for part in model.encode(asked.to_each_option(question))] == [row.ids[: at + 1] for at in breaks]

    def margin(ids):
        with torch.no_grad():
            logits = model.hf(torch.tensor([ids])).logits[0, -1, asked.tokens]
        return float(logits[(question.first_place + 1) % 4] - logits[question.first_place])

    donor = plain_states(model.hf, moved.ids)["resid_post"][:, 0]

    def patch(module, args, output):
        for own, theirs in zip(breaks, moved_breaks, strict=True):
            output[0, own - 1 : own + 1] = donor[theirs - 1 : theirs + 1]

    with blocks_of(model.hf)[0].register_forward_hook(patch):
        patched = margin(row.ids)
    whole, first, *_ = _shifts(asked, question, [0, 1, 2])
    assert [whole, first] == pytest.approx([margin(moved.ids) - margin(row.ids), patched - margin(row.ids)], abs=1e-3)
    assert abs(first) > 0.01
