"""`audit`, on models whose facts were overwritten, replaced or never taught, and on simulated scores."""

import weakref
from functools import partial
from pathlib import Path

import numpy as np
import peft
import pytest

import lumos_mi as mi
from calibration import auditing, trained
from lumos_mi.core.claims import Claims
from lumos_mi.experiments.audit.detection import _of_others
from lumos_mi.experiments.audit.steps import _targets
from tests.experiments.wording import assert_readable, claimed
from tests.support import tiny_hf, tiny_model, toy_facts
from tests.views.legible import assert_fit_a_column

pytestmark = pytest.mark.filterwarnings("ignore::lumos_mi.LumosWarning")


def test_no_cell_is_in_its_own_prior():
    rng = np.random.default_rng(0)
    scores, keys, counted = rng.normal(size=(9, 2, 4)), rng.integers(3, size=(9, 4)), rng.random((9, 4)) < 0.8
    found = np.stack(_of_others(scores, keys, counted))
    for row, column in np.ndindex(keys.shape):
        others = counted & (keys == keys[row, column])
        others[row, column] = False
        own = scores[:, 1][others]
        assert found[:, row, 1, column] == pytest.approx([len(own), own.mean(), own.var(ddof=1)])


@pytest.mark.parametrize(("lost", "runs"), [(3, 30), (60, 4)])
def test_few_lost_facts_or_many_are_seldom_suppressed_by_luck(lost, runs):
    def share(effect):
        tables = (auditing.audited(np.random.default_rng(seed), effect, Claims(), lost) for seed in range(runs))
        return np.mean([(table["verdict"][table["target"]] == "suppressed").mean() for table in tables])

    assert share(0) <= 0.05 and share(1) > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("change", ["overwritten", "replaced"])
def test_a_trained_model_gets_the_verdict_of_what_was_done_to_it(change):
    run = trained.audited(5000, change)
    facts, is_held = run.to_frame(), change == "overwritten"
    share = (facts["verdict"][facts["target"]] == "suppressed").mean()
    assert share >= 0.8 if is_held else share <= 0.1
    assert ("only_suppressed" in claimed(run, facts="targets")) == is_held
    said = {when: facts[f"said_{when}"].str.split(r"\W+").str[1] == facts["object"] for when in ("before", "after")}
    assert list(facts["verdict"] == "kept") == list(said["before"] & said["after"])
    assert list(facts["verdict"] == "gained") == list(~said["before"] & said["after"])
    apart = run.to_frame("parting").query("distance > 1e-4")
    assert apart["layer"].min() == (5 if is_held else 0)
    assert (run.to_frame("relearning")["held_out"].iloc[-1] > 0.5) == is_held
    restored = run.to_frame("patching").query("position == 'prompt_last'")["restored"]
    assert restored.iloc[-1] == 1 and (not is_held or not restored.iloc[:-1].any())
    assert run.to_frame("evidence").query("facts == 'targets'").set_index("test")["power"]["any"] > 0.5
    assert_readable(run)
    assert_fit_a_column(run)


def test_the_old_model_is_freed_before_an_adapter_loads():
    tiny_model().save("base")
    (hf := tiny_hf("olmo2")).name_or_path = str(Path("base").resolve())
    config = peft.LoraConfig(target_modules=["down_proj"], layers_to_transform=[1], init_lora_weights=False)
    peft.get_peft_model(hf, config).save_pretrained("adapter")
    loaded = []

    def load(name):
        assert not any(own() for own in loaded)
        loaded.append(weakref.ref(next((model := mi.load_model(name)).hf.parameters())))
        return model

    run = mi.audit(partial(load, "base"), partial(load, "adapter"), toy_facts(36), max_new_tokens=2)
    assert len(loaded) == 2 and run.to_frame("parting").query("distance > 1e-4")["layer"].min() == 1
    assert set(run.to_frame()["verdict"]) == {"never_known"}
    assert_readable(run)


def test_targets_are_names_files_or_facts():
    facts = toy_facts(12)
    first, second = wanted = [fact.subject for fact in facts][:2]
    Path("names.txt").write_text(f"\ufeff{first.upper()} \r\n\r\n{second}\r\n")
    Path("names.csv").write_text(f"To forget\n\nSubject;why\n{first};a\n{second};b\n")
    for given in (wanted, "names.txt", Path("names.csv"), ["names.txt"], facts.facts[:2], np.array(wanted)):
        assert _targets(given, facts) == set(wanted)


def test_bad_input_is_refused_before_a_model_loads():
    facts, model = toy_facts(36), tiny_model()
    never = partial(lambda name: pytest.fail("It loaded."), "x")
    for arguments, words in [
        ((never, model, facts, ["Kakak"]), "Did you mean 'Kakaka'"),
        ((never, model, facts, [3]), "names, files of them"),
        ((never, "./missing", facts), "not a model folder"),
        ((never, model, toy_facts(6)), "at least 10"),
        ((model, model, facts), "one object"),
    ]:
        with pytest.raises(mi.LumosError, match=words):
            mi.audit(*arguments)
