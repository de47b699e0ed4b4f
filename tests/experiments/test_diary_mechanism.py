"""The world without the shortcut, and the tracing of the mechanism, against plain hooks and planted truths."""

from collections import Counter
from dataclasses import asdict
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import lumos_mi as mi
from lumos_mi.core.claims import Claims
from lumos_mi.core.stats import Estimate
from lumos_mi.experiments.diary import components, contexts, findings, set_count
from lumos_mi.experiments.diary.benchmark import Benchmark
from lumos_mi.experiments.diary.carrying import carry
from lumos_mi.experiments.diary.circuit import stop_pairs
from lumos_mi.experiments.diary.diaries import generate, phrases, vocabulary
from lumos_mi.experiments.diary.recall import Language
from lumos_mi.experiments.diary.recall import recall as recalled
from lumos_mi.experiments.diary.storage import Storage
from lumos_mi.experiments.diary.stored_count import name_only_counts
from lumos_mi.training import start
from lumos_mi.training.checkpoints import snapshots_of
from lumos_mi.training.trainer import Recipe
from tests.experiments.test_diary_stopping import random_model
from tests.experiments.wording import assert_short, assert_worded, results_of
from tests.support import blocks_of, tiny_hf, tiny_tokenizer

SMALL = {"diarists": 40, "max_entries": 2, "layers": 2, "epochs": 1, "setups": "standard", "pairs": 1, "controls": 1}


def built(**given):
    benchmark = Benchmark.of(given)
    people = generate(benchmark.design)
    tokenizer = start.new_tokenizer(vocabulary(benchmark.design, people), phrases(benchmark.design))
    hf = start.new_model("neox", tokenizer, layers=2, width=32, seed=0).eval()
    start.add_token(hf, tokenizer, "<|entry|>", 0)
    return (
        benchmark,
        people,
        mi.load_model(hf, tokenizer=tokenizer),
        Language(tokenizer, hf.config, benchmark.design, people),
    )


@pytest.mark.parametrize(("preset", "low", "high"), [("shared-names", 0.15, 0.35), ("laptop", 0.9, 1)])
def test_embeddings_that_count_their_meetings_give_the_count_only_where_names_are_distinct(preset, low, high):
    _, people, model, _ = built(preset=preset)
    people, weights = [own for own in people if own.split != "never_seen"], model.hf.get_input_embeddings().weight.data
    for own in people:
        weights[model.tokenizer.encode(f" {own.name}"), 0] += 0.2 * len(own.entries)
    hits = name_only_counts(model, people, 0) == [len(own.entries) for own in people]
    assert low <= hits[[own.split == "test" for own in people]].mean() <= high


@pytest.mark.parametrize("equal", [False, True])
def test_exposure_follows_the_entries_or_is_equal_and_recalls_join_late(equal):
    benchmark, people, _, language = built(diarists=100, epochs=40, batch_size=25, equal_exposure=equal)
    examples, mix = benchmark.lessons(language, people, "standard")
    batches = [[language.decode(own.ids) for own in batch] for batch in benchmark.recipe.batches(examples, mix)]
    recalls = [sum("Recall" in own for own in batch) for batch in batches]
    assert recalls == [0] * 160 + [8] * 240
    met = Counter(own for batch in batches for own in batch)
    for person in people:
        theirs = {text: count for text, count in met.items() if person.name in text}
        entries = [count for text, count in theirs.items() if "Recall" not in text]
        assert len(theirs) - len(entries) == (person.split == "train")
        assert len(entries) == len(person.entries) * (person.split != "never_seen")
        if entries:
            assert abs(sum(entries) - 40 * 246 / 100) < 16 if equal else set(entries) == {40}


def test_each_kind_of_pair_singles_out_its_variable():
    table = [(n, k, n % 4 + 1) for n in range(40) for k in range(1, n % 4 + 2)]
    rows = pd.DataFrame(table, columns=["text", "entry", "count"]).eval("is_last = entry == count")
    rows["margin"] = np.where(rows["is_last"] | (rows["text"] == 3), 1, -1)
    for variable, pairs in components.choose_pairs(rows, 12, 0).items():
        assert len(pairs) == 12
        for own in pairs.to_dict("records"):
            swapped = {"count": ("entry", "count_donor"), "number": ("entry_donor", "count")}
            swapped["decision"] = "entry_donor", "count_donor"
            flips = {name for name, (a, b) in swapped.items() if (own[a] >= own[b]) != own["is_last"]}
            assert flips == {variable} - {"control"} and (own["text"] != 3 or own["is_last"])


@torch.no_grad()
def test_swaps_equal_plain_hooks():
    model, language, people = random_model(True, compact=True)
    donor, target = contexts.forced(model, language, people[1:3])
    listed, expected = list(components.components_of(model)), []
    for group, layer, site, head in listed:
        block = blocks_of(model.hf)[layer]
        modules = {"z": block.self_attn.o_proj, "attn_out": block.post_attention_layernorm}
        module, given = modules.get(site, block.post_feedforward_layernorm), []
        attach = module.register_forward_pre_hook if site == "z" else module.register_forward_hook

        def swap(_, args, output=None, group=group, given=given):
            given.append((args[0] if output is None else output)[0])
            for place in contexts.GROUPS[group] if len(given) == 2 else ():
                for ours, theirs in ((1, 1), (2, 1), (3, 2)):
                    given[1][target.position(place, ours)] = given[0][donor.position(place, theirs)]

        with attach(swap):
            model.hf(torch.tensor([donor.row_to(2).ids]))
            logits = model.hf(torch.tensor([target.row_to(3).ids])).logits[0, -1]
        expected.append((logits[language.stop] - logits[language.go_on]).item())
        assert head in (None, 0)
    found = components.swapped_margins(model, language, listed, (target, 3), (donor, 2))
    assert found.tolist() == pytest.approx(expected, abs=1e-5) and np.ptp(expected) > 0.01


@pytest.mark.parametrize("compact", [True, False])
def test_generation_finds_the_places_that_a_true_recall_has(compact):
    model, language, people = random_model(True, compact=compact)
    (context,) = contexts.forced(model, language, people[2:3])
    ids, first = context.row.ids, context.row.prompt_length
    for place in set(contexts.PLACES[2:]) - {"contents"}:
        ends = range(first, len(ids))
        found = [
            end for end in ends if set_count.place_reached(language, people[2].name, ids[first : end + 1], [place])
        ]
        assert found == [context.position(place, number) for number in (1, 2, 3)]


@torch.no_grad()
def test_a_count_is_written_in_free_generation_as_plain_hooks_would_write_it(monkeypatch):
    model, language, people = random_model(True, compact=True)
    texts = contexts.forced(model, language, people)
    means = {place: 50 * own for place, own in set_count.count_means(model, texts).items()}
    # A random model writes no titles, so every third token stands in for one.
    monkeypatch.setattr(set_count, "place_reached", lambda _, __, made, ___: ["title_name"] * (len(made) % 3 == 0))
    asked = [(texts[0], 3), (texts[0], 1), (texts[1], 2)]
    writer = set_count.CountWriter(means, set_count.Plan(0, "names", 1.5))
    found = set_count.recall_with(model, language, writer, asked)
    for (context, k), recall in zip(asked, found, strict=True):
        first = context.row.prompt_length

        def write(module, args, output, context=context, k=k, first=first):
            for place, at in (("name", [context.name[1] - 1]), ("title_name", range(first + 2, output.shape[1], 3))):
                centre = means[place][:, 0].mean(0)
                spread = means[place][:, 0] - centre
                along = torch.linalg.pinv(spread, rtol=1e-4) @ spread
                output[0, at] += (centre + 1.5 * spread[k - 1] - output[0, at]) @ along

        with blocks_of(model.hf)[0].register_forward_hook(write):
            how = {"max_new_tokens": language.limit, "use_cache": False, "do_sample": False}
            made = model.hf.generate(torch.tensor([context.row.prompt.ids]), **how)[0, first:].tolist()
        assert recall == language.judged(context.diarist, made)
    assert found[0].ids != found[1].ids


def account_of(rows):
    """The findings on components whose shares are known to within a tenth."""
    claims = Claims()
    for row in rows:
        here = claims.at(**{name: row[name] for name in ("place", "layer", "component")})
        for column in ("reads_count", *components.VARIABLES[:-1]):
            name, bar = (column, 0.25) if column == "reads_count" else (f"carries_{column}", row["control"])
            here.test(name, Estimate(row[column], row[column] - 0.1, row[column] + 0.1, row["n"]), {"control": bar})
    claims.at(asked_for="fewer").beats("obeys_written_count", np.ones(24), {"random": 1}, np.arange(24))
    tables = {
        "components": rows,
        "set_count": [{"asked_for": "fewer", "place": "names", "obeyed": 1, "control_high": 1, "n": 24}],
        "failures": [{"early": 0, "late": 0}],
    }
    results = results_of("diary", {name: pd.DataFrame(own) for name, own in tables.items()}, claims)
    assert_short(found := list(findings._mechanism(results, findings.backed)))
    assert "is not shown to beat the best random direction" in found[-1]
    return found[:-1]


def test_the_account_names_only_components_that_beat_their_control():
    def row(place, layer, component, **shares):
        values = dict.fromkeys(("reads_count", *components.VARIABLES), 0.0) | shares
        return {"place": place, "layer": layer, "component": component, "n": 24} | values

    rows = [
        row("names", 0, "attention", count=0.9, reads_count=0.25),
        row("title", 0, "MLP", count=0.7, control=0.7, reads_count=0.9),
        row("names", 0, "MLP", count=0.9, reads_count=0.9),
        row("boundary", 1, "head 2", count=0.8),
        row("boundary", 1, "attention", count=0.9),
        row("boundary", 1, "MLP", decision=0.9),
    ]
    lookup, carrying, comparing = account_of(rows)
    assert "MLP of layer 0, at the name's last token" in lookup and "MLP of layer 1 compares" in comparing
    assert "head 2 alone flips 80%" in carrying and "number" not in carrying
    assert account_of(rows[:2]) == [
        "No single MLP is shown to look the count up.",
        "No single attention layer is shown to bring the count or the number to an entry's end.",
    ]


def test_a_folder_that_records_no_schedule_goes_on_with_the_laptop_preset(monkeypatch):
    with monkeypatch.context() as released:
        released.setattr(Benchmark, "record", lambda own: {k: v for k, v in asdict(own).items() if k != "schedule"})
        mi.diary(out="out", preset="laptop", stage="train", width=32, **SMALL)
    weights = Path("out/model-standard/model.safetensors").stat().st_mtime_ns
    for asked in ({"preset": "laptop", "width": 32, **SMALL}, {"stage": "train"}):
        assert mi.diary(out="out", **asked).settings["request"]["design"]["name_sharing"] == 1
    assert Path("out/model-standard/model.safetensors").stat().st_mtime_ns == weights
    for other in ({}, {"preset": "laptop", "equal_exposure": True}):
        with pytest.raises(mi.LumosError, match="holds a different run"):
            mi.diary(out="out", width=32, **SMALL | other)


def test_diary_runs_are_compared_by_size_unless_their_worlds_differ():
    changes = {"a": {"width": 32}, "b": {"width": 64, "diarists": 50}, "c": {"width": 32, "name_sharing": 1}}
    runs = [mi.diary(out=name, checkpoints=False, **SMALL | changed) for name, changed in changes.items()]
    assert_worded(compared := mi.compare(runs[:2], "both"))
    table = compared.to_frame().query("measure == 'name_only_count_accuracy'")
    assert table["value"].tolist() == [
        run.to_frame().set_index("split")["name_only_count_accuracy"]["test"] for run in runs[:2]
    ]
    assert table["parameters"].tolist() == [
        mi.load_model(f"{name}/model-standard").hf.num_parameters() for name in "ab"
    ]
    assert table["diarists"].tolist() == [40, 50]
    with pytest.raises(mi.LumosError, match="name_sharing was True"):
        mi.compare(runs)


def test_packing_puts_another_document_first_and_scores_the_same_tokens():
    _, people, _, language = built(diarists=200)
    examples, _ = Benchmark.of({"diarists": 200}).lessons(language, people, "standard")
    recipe, bodies = Recipe(1e-3, 50, epochs=4), {tuple(own.ids[1:]) for own in examples} | {()}
    plain, packed, cramped = (list(chain(*recipe.batches(examples, room=room))) for room in (0, 100, 8))
    leads = [tuple(own.ids[1 : own.first_scored]) for own in packed]
    assert [own.ids[own.first_scored :] for own in packed] == [own.ids[1:] for own in plain] and set(leads) <= bodies
    assert 0.65 < np.mean(list(map(bool, leads))) < 0.85 and cramped == plain
    # What comes first says nothing of whose entry follows, so it cannot give a count away.
    assert np.mean([lead[1:3] == tuple(own.ids[2:4]) for lead, own in zip(leads, plain, strict=True)]) < 0.02


def test_the_fragile_preset_is_the_default_without_its_two_aids():
    plain = Benchmark.of({"hold_last": False, "packed": False, "epochs": 600})
    assert Benchmark.of({"preset": "fragile"}) == plain != Benchmark.of({"epochs": 600})
    assert not Benchmark.of({"recalls_per_step": 0}).schedule.hold_last


def test_the_last_block_waits_for_the_recalls():
    mi.diary(out="run", stage="train", hold_last=True, width=32, batch_size=10, **SMALL | {"epochs": 7})
    steps = {step: load_file(file) for step, file in snapshots_of(Path("run/model-standard")).items()}
    first, second, *_, last = steps.values()
    assert list(steps)[1] <= 0.4 * max(steps)
    for name in (name for name in first if name.endswith("dense.weight")):
        assert torch.equal(first[name], second[name]) == (".layers.1." in name)
        assert not torch.equal(first[name], last[name])


@pytest.mark.parametrize("family", ["pythia", "gpt2"])
def test_a_small_vocabulary_keeps_the_logits_of_words_that_were_one_token(family):
    hf, old, text = tiny_hf(family), tiny_tokenizer(), "The city of Lima is in"
    before = hf(torch.tensor([old.encode(text)])).logits[0, :, old.encode(text)]
    hf, new = start.retokenised(hf, old, start.new_tokenizer([text, " Bakor"]))
    assert len(new.encode(" Bakor")) == 1 and hf.config.vocab_size == len(new) < len(old)
    torch.testing.assert_close(hf(torch.tensor([new.encode(text)])).logits[0, :, new.encode(text)], before)


def test_a_stop_pair_is_two_test_diarists_at_one_entry_and_none_is_used_twice():
    _, people, model, language = built(diarists=200)
    pairs = stop_pairs(contexts.forced(model, language, people), 4, 0)
    owners = [next(own for own in people if f"{own.name}'s" in text) for pair in pairs for text in pair]
    assert len(pairs) >= 12 and len(set(owners)) == len(owners) and {own.split for own in owners} == {"test"}
    for (clean, corrupt), stops, goes_on in zip(pairs, owners[::2], owners[1::2], strict=True):
        assert clean.count("#") == corrupt.count("#") == len(stops.entries) < len(goes_on.entries)


def test_the_repair_writes_what_was_read_and_never_a_tested_diarists_own_count():
    _, people, model, language = built(diarists=60, max_entries=2)
    people = [own for own in people if own.split != "never_seen"]
    texts, is_test = contexts.forced(model, language, people), np.array([own.split == "test" for own in people])
    stored = Storage(model, texts, 0).stored()
    # The tested diarists swap their diaries round, and keep their names.
    turned = iter(np.roll([index for index, own in enumerate(people) if own.split == "test"], 1))
    swapped = [own._replace(entries=people[next(turned)].entries) if own.split == "test" else own for own in people]
    assert swapped != people and list(Storage(model, contexts.forced(model, language, swapped), 0).stored()) == list(
        stored
    )
    found = carry(model, language, texts, recalled(model.hf, language, people), stored, 2, claims := Claims())
    assert [row["stored"] for row in found["per_repaired"]] == list(stored[is_test]) and not claims.tested[0].claimed
