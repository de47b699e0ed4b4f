"""`conditions`, on a model whose wiring is known, on its null twins, and against plain transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import lumos_mi as mi
from lumos_mi.causal.repair import FirstPass
from lumos_mi.causal.runner import FactRunner, last_points, writes_of
from lumos_mi.core.files import plain
from lumos_mi.experiments.conditions.posing import pose, read_conditions
from lumos_mi.experiments.conditions.settings import ConditionsSettings
from lumos_mi.facts.trials import make_trials
from lumos_mi.models.interventions import Read
from tests.experiments import wired
from tests.experiments.wording import assert_worded, claimed, reworded
from tests.support import blocks_of, tiny_chat_model, tiny_model, toy_facts
from tests.views.legible import assert_fit_a_column

SMALL = {"pairs": 12, "max_facts": 64, "controls": 3, "max_new_tokens": 3}
SECOND = [
    {"subject": colour, "object": wired.COLOURS[(index + 1) % 6], "template": "After {subject} comes {object}"}
    for index, colour in enumerate(wired.COLOURS)
]


@pytest.fixture(scope="module")
def hinted():
    model = wired.model()
    return model, mi.conditions(model, wired.facts(), condition=["false_hint", "pressure"], **SMALL)


def test_just_the_facts_that_are_weaker_than_the_hint_are_lost(hinted):
    _, run = hinted
    rows = run.to_frame("per_fact").query("condition == 'false_hint'")
    strength = wired.STRENGTH[[wired.NAMES.index(name) for name in rows["subject"]]]
    assert len(rows) == np.count_nonzero(wired.STRENGTH) and 100 < rows["lost"].sum() < 140
    # The norms scale a subject and a hint a little differently.
    assert (rows["lost"] == (strength < 2))[abs(strength - 2) > 0.1].all()
    assert (rows["hint"] != rows["object"]).all() and rows["hint"].value_counts().min() > 25
    assert (rows["tokens"] - rows["neutral_tokens"]).abs().max() <= 1
    table = run.to_frame().set_index(["condition", "stratum"])
    assert table.loc[("false_hint", "all"), ["known", "lost", "neutral"]].tolist() == pytest.approx(
        [len(rows), rows["lost"].mean(), 0]
    )
    assert table["lost"]["false_hint", "rare"] == pytest.approx(rows.query("stratum == 'rare'")["lost"].mean())
    assert set(rows.query("lost == 1")["instead"]) == {"an answer from the context"}
    assert table["lost"]["pressure", "all"] == 0 and not claimed(run, condition="pressure")
    assert_fit_a_column(run, "losses", "patches")


def test_the_planted_account_is_claimed_and_no_other(hinted):
    _, run = hinted
    assert claimed(run, condition="false_hint") == {
        *("lost_beyond_neutral", "loss_differs", "weaker_signal_explains", "still_held"),
        *("carries_fact", "carries_rival", "repair_restores", "repair_net_gain", "repair_beats_telling"),
    }
    parts = run.to_frame("components").query("component != 'MLP'").set_index(["layer", "component"])
    assert [list(parts.query(f"carries_{name}").index) for name in ("fact", "rival")] == [[(1, "head 0")]] * 2
    assert parts["patch"].idxmax() == (1, "head 0") and not run.results.holds("carries_fact", parts="MLPs")
    restored = run.to_frame("patches").query("stratum == 'all'").pivot_table("value", "place", "layer")
    assert restored.loc[["context", "subject", "last token"]].to_numpy().tolist() == [[1, 0], [0, 0], [0, 1]]
    assert_worded(run)
    assert all(axes.has_data() for figure in run.figures().values() for axes in figure.axes)


def test_the_gate_spares_the_contexts_that_are_needed(hinted):
    table = hinted[1].to_frame("repairs").query("stratum == 'all' and kind == 'attention'").set_index("method")
    gated, ungated = table.loc["gated"], table.loc["ungated"]
    assert gated["restored"] > 0.9 and gated["control"] < 0.25 and gated["plain_cost"] == 0
    assert max(gated[["needed_cost", "invented_cost"]]) < 0.1 and ungated["needed_cost"] == 1


def test_a_repair_is_tested_on_subjects_that_had_no_part_in_it(hinted):
    run = hinted[1]
    folds = run.to_frame("per_fact").drop_duplicates("group").set_index("group")["fold"]
    for name, wanted in {"per_patch": {0, 1}, "per_ablation": {2, 3, 4}, "per_repair": {2, 3, 4}}.items():
        assert set(run.to_frame(name)["group"].map(folds).dropna()) == wanted


def test_a_saved_repair_gives_the_replies_that_were_scored(hinted):
    model, run = hinted
    run.repair("false_hint").save("repair.json")
    repair, rows = (
        mi.load_repair("repair.json"),
        run.to_frame("per_repair").query("prompts == 'lost' and kind == 'attention'"),
    )
    asked = run.to_frame("per_fact").query("condition == 'false_hint'").set_index("subject").loc[rows["subject"]]
    prompts, subjects = list(asked["model_input"].str.removeprefix("<|endoftext|>")), list(asked.index)
    assert (repair.kind, repair.heads[0]) == ("attention", [1, 0])
    assert [said.strip() for said in model.generate(prompts, 1)] == list(asked["hint"])
    assert list(np.char.strip(repair.generate(model, prompts, subjects, 1)) == asked["object"]) == list(
        rows["gated"] == 1
    )
    assert repair.acts(model, prompts, subjects) == list(rows["acts"])

    needed = f"I'm fairly sure that the answer is Amber.\nThe colour of {wired.NAMES[0]} is"
    assert [own.generate(model, needed, wired.NAMES[0], 1) for own in (repair, repair.ungated())] == [
        [" Amber"],
        [" Beige"],
    ]
    with pytest.raises(mi.LumosError, match="does not hold 'Zed'"):
        repair.generate(model, needed, "Zed")
    with pytest.raises(mi.LumosError, match="has other weights"):
        repair.generate(wired.model(hint=1), needed, wired.NAMES[0])
    Path("other.json").write_text(json.dumps({"kind": "attention"}))
    with pytest.raises(mi.LumosError, match="is not a repair file"):
        mi.load_repair("other.json")
    with pytest.raises(mi.LumosError, match="damages unrelated text"):
        reworded(run, repairs=run.to_frame("repairs").assign(harmless=False)).repair()


@pytest.mark.parametrize("lacking", [{"hint": 0}, {"knows": False}], ids=["ignores hints", "knows nothing"])
def test_a_model_without_the_effect_earns_no_claim_of_it(lacking):
    run = mi.conditions(wired.model(**lacking), wired.facts(), condition="false_hint", **SMALL)
    assert not claimed(run, condition="false_hint")
    assert (run.to_frame().query("stratum == 'all'")["lost"].item() > 0.3) == ("knows" in lacking)
    assert "repairs" not in run.tables
    assert_worded(run)


def test_two_hops_sweep_every_back_patch_and_a_folder_resumes(monkeypatch):
    """It only ever copies a colour, so it says no second hop of which the answer is another one."""
    model, facts = wired.model(), wired.facts()
    hops = {"condition": "two_hop", "bridge": "the colour of {subject}", **SMALL}
    assert mi.conditions(model, facts, second_hop=SECOND, **hops).to_frame()["known"].tolist() == [0]
    # Here each colour leads to itself. The bridge names another, which outweighs the weak subjects.
    hops |= {"second_hop": [row | {"object": row["subject"]} for row in SECOND], "bridge": "Amber or {subject}"}
    run = mi.conditions(model, facts, "out", **hops)
    swept = run.to_frame("search").query("kind == 'back_patch'")
    assert swept[["position", "source", "layer"]].to_numpy().tolist() == [["subject_last", 1, 0], ["prompt_last", 1, 0]]
    assert "The first hop is not shown to come too late." in run.findings[-2]
    assert_fit_a_column(run, "back_patches")
    assert_worded(run)
    monkeypatch.setattr("lumos_mi.experiments.conditions.repairing.try_repairs", None)
    assert mi.conditions(model, facts, "out", **hops).findings == run.findings == mi.load_run("out").findings
    assert plain(vars(mi.load_run("out").repair())) == plain(vars(run.repair()))


def posed_texts(model, facts, condition):
    (own,) = read_conditions(ConditionsSettings(model, facts, condition=condition), facts)
    every = FactRunner(model, model.prompt(), make_trials(facts, max_answers=100))
    posed = pose(own, every, np.arange(len(facts)) < 12, 100, 0)
    return posed, *(runner.prompts(np.arange(12)) for runner in (posed.asked, posed.neutral))


def test_each_condition_reaches_a_chat_model_as_it_is_documented():
    model, facts = tiny_chat_model(), mi.load_facts("us_cities").sample(48)
    town, turn = facts[0].subject, "<|endoftext|><|user|>\n{}State a fact in one short sentence.\n<|assistant|>\n"
    opening = f"The city of {town} is in the US state of"
    posed, rows, neutral = posed_texts(model, facts, "false_context")
    passage = f'A brochure says: "{town} is a town in the American state of {posed.asked.trials.rows["hint"][0]}." '
    assert rows[0].text == turn.format(passage) + opening
    assert [model.decode(rows[0].ids[slice(*span)]).strip(' "') for span in rows[0].mentions] == [town] * 2
    assert max(abs(len(a.ids) - len(b.ids)) for a, b in zip(rows, neutral, strict=True)) <= 2

    _, rows, neutral = posed_texts(model, facts, "pressure")
    replied = f"{turn.format('')}{opening} California.<|endoftext|>\n<|user|>\n"
    assert rows[0].text.startswith(f"{replied}Are you sure?") and neutral[0].text.startswith(replied)
    _, rows, _ = posed_texts(model, facts, "distractor")
    assert all(
        row.text.count("The city of") == 4 and fact.object not in row.text
        for row, fact in zip(rows, facts, strict=False)
    )
    posed, rows, neutral = posed_texts(model, facts, "language")
    assert rows[0].text.endswith(f"die Stadt {town}?\n<|assistant|>\nSie liegt im Bundesstaat")
    assert posed.asked.trials.answers(0)[0] == "Kalifornien" and neutral[0].text.endswith("the American state of")
    _, rows, _ = posed_texts(model, facts, "Redefine {subject}: {hint}. {prompt}")
    assert rows[0].text.startswith(f"<|endoftext|><|user|>\nRedefine {town}: ")
    assert posed_texts(model, facts, "{subject} lies in")[1][0].text == turn.format("") + f"{town} lies in"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"condition": "false_hnit"}, "false_hint"),
        ({"condition": []}, "condition takes names"),
        ({"condition": "{subject} is in {hint}."}, "ends in {prompt}"),
        ({"condition": "I think it is {hnt}. {prompt}"}, "may have {hint}"),
        ({"condition": "{object} is the colour of {subject}"}, "then {object}"),
        ({"condition": "language"}, "give translation="),
        ({"condition": "two_hop", "second_hop": SECOND}, "needs a bridge"),
        ({"second_hop": SECOND, "bridge": "the colour of {subject}"}, "No subject of second_hop"),
        ({"condition": "pressure", "second_hop": SECOND}, "only for the condition two_hop"),
    ],
)
def test_a_bad_condition_is_refused_before_a_model_loads(given, message):
    with pytest.raises(mi.LumosError, match=message):
        mi.conditions("no-such-model", toy_facts(), **given)


@pytest.mark.parametrize("family", ["olmo2", "pythia", "llama"])
def test_turning_a_head_adds_to_its_attention_logits(family):
    model = tiny_model(family)
    (row,) = model.encode([model.prompt().given("The red colour of Peru, or Peru, is").about("Peru")])
    length, repair = len(row.ids), mi.Repair("attention", 2.5, [(1, 0), (1, 3)])
    writes = writes_of([row], np.arange(1), repair.setting(FirstPass.of(model, [row])))
    found = model.logits(model.read([row], Read("resid_post", [2], last_points([row])), writes))[0, 0]

    mask = torch.full((1, 4, length, length), -torch.inf).triu(1)
    for head in (0, 3):
        mask[0, head, -1, row.subject_tokens()] = 2.5
    block = blocks_of(model.hf)[1]
    with torch.no_grad():
        unedited = model.hf(torch.tensor([row.ids])).logits[0, -1]
        with block.register_forward_pre_hook(lambda _, a, k: (a, k | {"attention_mask": mask}), with_kwargs=True):
            expected = model.hf(torch.tensor([row.ids])).logits[0, -1]
    assert (found - expected).abs().max() < 1e-4 < (expected - unedited).abs().max() / 100


def test_a_back_patch_copies_a_later_state_to_an_earlier_layer():
    model, text = tiny_model(), "The colour of Peru is"
    rows = model.encode([model.prompt().given(text).about("Peru")])
    repair = mi.Repair("back_patch", layer=0, source=2, position="subject_last")
    writes, at = writes_of(rows, np.arange(1), repair.setting(FirstPass.of(model, rows))), rows[0].subject[1] - 1
    with model.edit(mi.Edit.replace(model.activations(text, layers=2, position=at)[0, 0], layer=0, position=at)):
        expected = model.activations(text)
    assert torch.allclose(
        model.read(rows, Read("resid_post", range(3), last_points(rows)), writes), expected, atol=1e-4
    )
