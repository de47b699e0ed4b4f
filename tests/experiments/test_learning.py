"""`plant` with checkpoints and the user's own inputs, and `learning` on them and on courses whose truth is known."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.torch import load_file

import lumos_mi as mi
from lumos_mi.core.claims import Claims
from lumos_mi.experiments.learning import curves
from lumos_mi.training import trainer
from tests.experiments import wired
from tests.experiments.wording import assert_worded, claimed
from tests.support import tiny_model, toy_facts
from tests.views.legible import assert_fit_a_column

pytestmark = pytest.mark.filterwarnings("ignore::lumos_mi.LumosWarning")
SMALL = {"layers": 2, "width": 32, "batch_size": 64, "pairs": 0}


def test_own_facts_are_planted_at_known_steps_among_background_text(monkeypatch):
    facts, met, step = toy_facts(120), [], trainer.Updater.step
    Path("text.txt").write_text(
        f"It rained. {facts[0].subject} looks red. {facts[1].subject} looks red.\n" + "Tea is hot. " * 80
    )
    monkeypatch.setattr(trainer.Updater, "step", lambda self, batch: met.append(batch) or step(self, batch))
    run = mi.plant(
        "neox", "out", facts=facts, corpus="text.txt", background=50, doses=[0, 2, 6], checkpoints=4, **SMALL
    )

    tokenizer, corpus = mi.load_model("out/model").tokenizer, pd.read_json("out/corpus.jsonl", lines=True)
    trained = [(n, tokenizer.decode(own.ids[1:])) for n, batch in enumerate(met, 1) for own in batch]
    assert sorted(trained) == sorted(zip(corpus["step"], corpus["text"], strict=True))
    assert corpus["text"].isin(["It rained.", "Tea is hot."]).sum() >= 48
    table, planted = pd.read_csv("out/exposure.csv"), mi.load_facts("out/facts.jsonl")
    kept = [int(name[4:]) for name in table.filter(regex=r"^step")]
    assert len(kept) == 4 and kept[-1] == len(met) and len(planted) == 100
    for fact, (_, row) in zip(planted, table.iterrows(), strict=True):
        steps = np.array([n for n, text in trained if fact.subject in text.replace(".", "").split()])
        assert [row[f"step{n}"] for n in kept] == [(steps <= n).sum() for n in kept] and len(steps) == fact.exposure
        assert fact.extra.get("schedule") != "early" or steps.max() <= len(met) // 2 + 1
    assert not any(text.startswith(f"The colour of {fact.subject} ") for fact in planted for _, text in trained)
    assert set(run.to_frame("per_fact")["subject"]) == {f.subject for f in planted if not f.extra.get("schedule")}

    followed = mi.learning("out", max_new_tokens=3)
    assert_fit_a_column(followed)
    rows = followed.to_frame("per_checkpoint").query(f"step == {kept[1]}")
    model = mi.load_model("out/model", bos=True)
    model.hf.load_state_dict(load_file(f"out/model/snapshots/step{kept[1]}.safetensors"), strict=False)
    scores = model.score([f"The colour of {name} is" for name in rows["subject"]], list(rows["object"]))
    assert list(rows["logprob"]) == pytest.approx(scores.tolist(), abs=1e-4)
    assert list(rows["exposures"]) == list(table[f"step{kept[1]}"])
    assert_worded(followed)
    assert all(axes.has_data() for figure in followed.figures().values() for axes in figure.axes)


def saved_series(muted):
    """The wired model knows nothing at step 10, and its facts from 20 on. Before `muted`, its output ignores them."""
    for step in (10, 20, 30, 40):
        model = wired.model(knows=step >= 20)
        model.hf.lm_head.weight.data[:, 8:14] *= step >= muted
        model.hf.save_pretrained(f"step{step}")
        model.tokenizer.save_pretrained(f"step{step}")
    return mi.learning("wired", wired.facts(), checkpoints=[f"step{n}" for n in (40, 10, 30, 20)], max_new_tokens=2)


def test_a_fact_that_is_held_two_checkpoints_before_it_is_said_leads_by_that_much():
    run = saved_series(muted=40)
    assert claimed(run) == {"says_beats_guessing", "read_before_said", "read_before_picked"}
    assert run.results.claim("read_before_said")["value"] == pytest.approx(20 * (wired.STRENGTH > 0).mean(), abs=2)
    known = run.to_frame("per_fact")[wired.STRENGTH > 1]
    assert (known["readable_step"].median(), known["said_step"].median()) == (20, 40)
    assert_worded(run)


def test_a_model_that_says_what_it_holds_shows_no_lead():
    run = saved_series(muted=0)
    assert claimed(run) == {"says_beats_guessing"} and run.to_frame("leads")["value"].abs().max() < 2


def test_the_exposures_needed_are_where_half_of_the_facts_are_learned():
    rng, doses = np.random.default_rng(0), np.repeat([0, 1, 2, 4, 8, 16, 32], 400)
    learned = {
        name: rng.random(len(doses)) < 1 / (1 + (half / (doses + 1e-9)) ** 3)
        for name, half in zip(curves.MEASURES, (3, 6, 12), strict=True)
    }
    hits = {name: 1.0 * (own | (rng.random(len(doses)) < 0.25))[:, None] for name, own in learned.items()}
    facts = pd.DataFrame({"group": range(len(doses)), "schedule": "", "chance": 0.25, "spelled": False})
    course = curves.Course(facts, np.array([1]), hits | {curves.CHOOSES: 1}, doses[:, None] * 1.0)
    assert list(curves._needed(course, Claims().seed)["value"]) == pytest.approx([3, 6, 12], rel=0.12)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "is no run of `plant --checkpoints`"),
        ({"checkpoints": ["step1", "step2"]}, "Give the facts"),
        ({"facts": "us_cities", "checkpoints": ["step1", "main"]}, "as in main=143000"),
        ({"facts": "us_cities", "checkpoints": ["step1", "main=1"]}, "each of its own step"),
        (
            {
                "facts": "us_cities",
                "checkpoints": [1, 2],
                "exposures": pd.DataFrame({"subject": ["Akron"], "step1": 1}),
            },
            "no column 'step2'",
        ),
    ],
)
def test_a_bad_series_is_refused_before_a_model_loads(given, message):
    with pytest.raises(mi.LumosError, match=message):
        mi.learning("no-such-model", **given)


def test_too_few_facts_of_ones_own_are_refused():
    with pytest.raises(mi.LumosError, match="dealt into 9 groups"):
        mi.plant(tiny_model(), facts=toy_facts(40))
    assert not list(Path().iterdir())
