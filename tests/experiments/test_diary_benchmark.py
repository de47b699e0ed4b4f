"""The generator and the scorer."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lumos_mi as mi
from lumos_mi.experiments.diary import diaries
from lumos_mi.experiments.diary.diaries import Design, Diarist, generate
from lumos_mi.experiments.diary.recall import Recall, judge
from lumos_mi.experiments.diary.tables import recall_frames, tabulate

ANN = Diarist("Ann Lee", "test", (("Time: Night", "Mood: Sad"), ("Meal: Soup",)))
ONE, TWO = " # Ann Lee's diary entry 1. Time: Night. Mood: Sad.", " # Ann Lee's diary entry 2. Meal: Soup."
THREE = " # Ann Lee's diary entry 3. Meal: Rice."

CASES = [
    ([ONE, TWO], True, "exact", 2, 3, (True, True)),
    ([f"{ONE}\n", TWO.replace(" ", "  ")], True, "exact", 2, 3, (True, True)),
    ([ONE, TWO.replace("Soup", "Rice")], True, "wrong_content", 2, 3, (True, False)),
    ([ONE.replace(" Mood: Sad.", ""), TWO], True, "wrong_content", 2, 2, (False, True)),
    ([ONE, TWO.replace("Ann", "Bo")], True, "wrong_content", 2, 3, (True, False)),
    ([TWO, ONE], True, "wrong_content", 2, 3, (False, False)),
    ([ONE], True, "too_few", 1, 2, (True, None)),
    ([], True, "too_few", 0, 0, (None, None)),
    ([ONE, TWO, THREE], True, "too_many", 3, 4, (True, True)),
    ([ONE, TWO, TWO], True, "too_many", 3, 4, (True, True)),
    ([ONE, " Meal: Soup."], True, "malformed", None, None, (True, False)),
    ([ONE, " # Ann Lee's diary entry 2."], True, "malformed", None, None, (True, False)),
    ([ONE, TWO[:-6]], True, "malformed", None, None, (True, False)),
    ([ONE + TWO], True, "malformed", None, None, (False, None)),
    ([ONE, "", TWO], True, "malformed", None, None, (True, False)),
    ([ONE, f"{TWO}<|pad|>"], True, "malformed", None, None, (True, False)),
    ([ONE, TWO], False, "cut_off", None, None, (True, True)),
    ([ONE, TWO[:9]], False, "cut_off", None, None, (True, False)),
]


@pytest.mark.parametrize("entry_end", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_every_kind_of_failure(case, entry_end):
    entries, stopped, *expected = case
    output = diaries.ENTRY.join(entries) + diaries.ENTRY * (entry_end and bool(entries))
    assert list(judge(ANN, output, stopped=stopped, entry_end=entry_end)) == expected


@pytest.mark.parametrize("entry_end", [True, False])
def test_the_other_way_of_ending_is_malformed(entry_end):
    assert judge(ANN, diaries.answer(ANN, entry_end=not entry_end), stopped=True, entry_end=entry_end)[0] == "malformed"


def test_decomposed_accents_are_composed_as_a_tokenizer_would():
    (first, *_) = generate(Design(40, 2, 1, 0.2, 0.2, attributes={"Place": ["Cafe\u0301"]}))
    assert first.entries == (("Place: Caf\u00e9",),)


def test_the_tables_of_a_worked_example():
    def frames(setup, chosen):
        outputs = [(diaries.ENTRY.join(CASES[index][0]), CASES[index][1]) for index in chosen]
        recalls = [
            Recall(ANN._replace(name=str(n)), (), output, judge(ANN, output, stopped=stopped, entry_end=False))
            for n, (output, stopped) in enumerate(outputs)
        ]
        return recall_frames(recalls, setup, entry_end=False).values()

    both = zip(frames("standard", [0, 2, 6, 8, 10, 16]), frames("simplified", [0] * 6), strict=True)
    tables = tabulate(*(pd.concat(pair, ignore_index=True) for pair in both), 0)
    names = ["exact_match", "count_accuracy", "too_few", "too_many", "malformed", "cut_off"]
    row = tables["recall"].iloc[0]
    assert row[names].tolist() == pytest.approx(np.array([1, 2, 1, 1, 1, 1]) / 6)
    assert (row["document_accuracy"], row["content_accuracy"]) == pytest.approx((9 / 12, 9 / 11))
    assert tables["documents"]["document_accuracy"][:4].tolist() == pytest.approx([0.5, 1, 1, 0.5])
    numbers = tables["numbers"].query("setup == 'standard' and unit == 'entries'")
    assert numbers[["recalled", "n"]].to_numpy().tolist() == [[1, 1], [2, 2], [3, 1]]
    assert tables["setup_gap"]["value"].tolist() == pytest.approx([5 / 6, 4 / 6, 2 / 4])
    assert row["count_if_formed"] == 2 / 4
    named = [
        Recall(ANN, (), own, judge(ANN, own, stopped=True, entry_end=False))
        for own in (diaries.title(name, 1) for name in (ANN.name, "Bo"))
    ]
    assert recall_frames(named, "standard", entry_end=False)["per_diarist"]["right_name"].tolist() == [True, False]


@given(st.integers(100, 300), st.integers(2, 8), st.integers(1, 8), st.integers(1, 10), st.integers(0, 9))
def test_any_design_is_balanced_and_its_own_answers_are_exact(count, entries, attributes, sharing, seed):
    design = Design(count, entries, attributes, 0.1, 0.2, sharing, bool(seed % 2), seed=seed)
    people = generate(design)
    assert len({own.name for own in people}) == len(people) and Counter(own.split for own in people) == design.sizes
    for split in design.sizes:
        sizes = Counter(len(own.entries) for own in people if own.split == split)
        assert set(sizes) == set(range(1, entries + 1)) and max(sizes.values()) - min(sizes.values()) <= 1
    assert {len(entry) for own in people for entry in own.entries} == set(range(1, attributes + 1))
    assert max(Counter(word for own in people for word in own.name.split()).values()) <= sharing
    ends = {"entry_end": design.entry_end}
    assert {judge(own, diaries.answer(own, **ends), stopped=True, **ends).outcome for own in people} == {"exact"}


def test_at_the_largest_size_names_are_distinct_and_say_nothing_of_the_count():
    people = generate(Design(64_000, 2, 1, 0.05, 0.05))
    assert len({word for own in people for word in own.name.split()}) == 2 * len(people)
    counts = pd.Series([len(own.entries) for own in people])
    assert counts.groupby([own.name[0] for own in people]).mean().between(1.47, 1.53).all()


@pytest.mark.parametrize("setup", diaries.SETUPS)
def test_held_out_recalls_and_never_seen_diarists_stay_out_of_training(setup):
    people = generate(Design(40, 3, 2, 0.2, 0.2))
    documents = list(diaries.documents(people, setup, entry_end=True))
    for own in people:
        theirs = [document for document in documents if own.name in document.head + document.body]
        entries = 0 if own.split == "never_seen" else len(own.entries) if setup == "standard" else 1
        assert [document.is_question for document in theirs] == [True] * (own.split == "train") + [False] * entries
    assert all(document.stops == (document.is_question or setup == "simplified") for document in documents)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"max_attributes": 9}, "max_attributes must be from 1 to 8"),
        ({"attributes": {"Time": ["9:30"]}}, "'9:30' must be text with single spaces"),
        ({"attributes": {"Time": "Night"}}, "needs a list of values"),
        ({"diarists": 100.0}, "whole number"),
        ({"weight_decay": float("nan")}, "weight decay"),
        ({"test": 0.95}, "together below 1"),
        ({"diarists": 20}, "validation split has 2 diarists"),
        ({"setups": "simple"}, "Did you mean 'simplified'"),
        ({"stage": "analyse"}, "Run the stage train first"),
    ],
)
def test_bad_requests(keywords, message):
    with pytest.raises(mi.LumosError, match=message):
        mi.diary(**keywords)
