"""Strata, folds, options, matching and the built-in set."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lumos_mi as mi
from lumos_mi.core.text import comparable
from lumos_mi.facts.replies import Grader
from lumos_mi.facts.subjects import subject_groups
from lumos_mi.facts.trials import make_trials

T = ("{subject} is {object}",)


def test_cities_are_balanced_and_give_nothing_away():
    facts = mi.load_facts("cities")
    frame = facts.to_frame()
    assert len(frame) == frame["subject"].map(comparable).nunique() == 1440
    assert set(frame.groupby(["object", "stratum"]).size()) == {20}
    assert not any(comparable(answer) in comparable(fact.subject) for fact in facts for answer in fact.answers)
    sizes = frame.pivot_table(index="object", columns="stratum", values="exposure", aggfunc=["min", "max"])
    assert (sizes["max", "rare"] < sizes["min", "common"]).all()
    assert facts.source.standing == "proxy"


def test_samples_keep_the_mix():
    frame = mi.load_facts("cities").sample(240, seed=3).to_frame()
    assert set(frame["object"].value_counts()) == {10}
    assert np.ptp(frame["stratum"].value_counts()) <= 12


def test_filter():
    facts = mi.load_facts("cities")
    assert len(facts.filter(stratum="rare", object=["Italy", "Spain"])) == 40
    assert len(facts.filter(lambda fact: fact.object == "Italy")) == 60
    with pytest.raises(mi.LumosError, match="has object 'Peru'"):
        facts.filter(object=["Italy", "Peru"])


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 6)), min_size=1, max_size=40))
def test_strata_keep_ties_together_and_in_order_within_a_relation(rows):
    frame = mi.load_facts([mi.Fact(f"s{i}", r, "o", exposure=n) for i, (r, n) in enumerate(rows)]).to_frame()
    for _, own in frame.groupby("relation"):
        ranks = own.sort_values("exposure")["stratum"].map({"rare": 0, "mid": 1, "common": 2})
        assert own.groupby("exposure")["stratum"].nunique().max() == 1
        if own["exposure"].nunique() == 1:
            assert set(own["stratum"]) == {"unknown"}
        else:
            assert ranks.is_monotonic_increasing and (ranks.iloc[0], ranks.iloc[-1]) == (0, 2)


@given(st.integers(0, 99), st.sampled_from([(6, 10), (24, 6), (40, 1)]))
def test_every_object_is_true_in_a_quarter_of_its_statements_in_every_fold(seed, shape):
    objects, each = shape
    facts = mi.load_facts([mi.Fact(f"s{i}", "r", f"o{i % objects}", templates=T) for i in range(objects * each)])
    trials = make_trials(facts, seed=seed)
    assert all(len(set(row)) == 4 for row in trials.candidates)
    for number in range(5):
        own = trials.candidates[trials.rows["fold"] == number]
        assert Counter(own[:, 1:].ravel()) == {name: 3 * n for name, n in Counter(own[:, 0]).items()}


@pytest.mark.filterwarnings("ignore::lumos_mi.LumosWarning")
@given(st.integers(0, 99))
def test_related_facts_share_a_fold_and_no_true_answer_is_offered_as_wrong(seed):
    related = [
        mi.Fact("Ann", "likes", "Bob", aliases=("Robert",), templates=T),
        mi.Fact("ANN", "likes", "Cy", templates=T),
        mi.Fact("Bob", "knows", "Ann", subject_aliases=("Bobby",), templates=T),
        mi.Fact("Bobby", "knows", "Di", templates=T),
    ]
    names = ["Robert", "the bob", "Cy", "Di", "Ed", "Flo", "Gus"]
    others = [mi.Fact(f"s{i}", "likes", names[i % 7], templates=T) for i in range(28)]
    trials = make_trials(mi.load_facts(related + others), max_answers=100, seed=seed)
    assert trials.rows["fold"][:4].nunique() == 1
    assert set(trials.answers(0)) == {"Bob", "Di", "Ed", "Flo", "Gus"}


def twice(second):
    """Sixty subjects with a fact each, and again under the name and with the keywords that `second` gives."""
    facts = []
    for copy in range(2):
        for i in range(60):
            name, more = second(i, copy)
            facts.append(mi.Fact(name, "r", f"o{i % 6}", templates=T, **more))
    return mi.load_facts(facts)


@pytest.mark.parametrize("as_questions", [False, True])
@pytest.mark.parametrize(
    "second",
    [
        lambda i, copy: ([f"St. Orm-{i}", f"The Saint Orm\u200b {i}"][copy], {}),
        lambda i, copy: (f"{'xy'[copy]}{i}", {"extra": {"sub_id": str(i), "id": "1", "obj_id": f"Q{i % 6}"}}),
        lambda i, copy: (f"{'xy'[copy]}{i}", {"extra": [{"SubjectEntityID": f"Q{i}"}, {"s_uri": f"w.org/Q{i}"}][copy]}),
        lambda i, copy: (f"{'xy'[copy]}{i}", {"extra": {"subject_id": str([i, float(i)][copy])}}),
        lambda i, copy: ([f"Ada Voss{i}", f"Voss{i}, Ada"][copy], {}),
        lambda i, copy: (f"{'xy'[copy]}{i}", {"subject_aliases": (f"X {i}",) * copy}),
        lambda i, copy: (f"{'xy'[copy]}{i}", {"subject_aliases": ("the town", f"z{i}"), "extra": {"subj_id": "Q0"}}),
        lambda i, copy: (f"{'xy'[copy]}{i}", {"subject_aliases": (f"z{i}", *["N/A"] * (i < 2))}),
    ],
)
def test_one_subject_under_two_names_shares_a_fold_and_no_others_are_joined(second, as_questions):
    facts = twice(second)
    rows = make_trials(mi.make_questions(facts) if as_questions else facts).rows
    assert rows["group"].tolist() == [*range(60)] * 2
    assert rows["fold"][:60].tolist() == rows["fold"][60:].tolist()


@pytest.mark.parametrize("wording", ["The flag of {} and {} is [Y]", "[Y] is the flag of {} and {}"])
def test_facts_that_share_a_prompt_in_any_wording_share_a_group(wording):
    rows = []
    for i in range(10):
        rows.append({"subject": f"a{i}", "object": f"o{i % 2}", "templates": [wording.format("[X]", f"b{i}")]})
        rows.append({"subject": f"b{i}", "object": f"o{i % 2}", "templates": [*T, wording.format(f"a{i}", "[X]")]})
    assert subject_groups(mi.load_facts(rows)).tolist() == [i // 2 for i in range(20)]


def test_a_chain_of_loose_aliases_does_not_join_the_set_or_part_a_subject():
    groups = subject_groups(twice(lambda i, copy: (f"{'xy'[copy]}{i}", {"subject_aliases": (f"z{i}", f"z{i + 1}")})))
    assert len(set(groups)) >= 15 and (groups[:60] == groups[60:]).all()


def test_an_id_joins_any_number_of_names_whose_facts_agree():
    facts = [mi.Fact(f"s{i}", "r", f"o{i % 5}", extra={"sub_id": f"Q{i % 10}"}) for i in range(200)]
    assert subject_groups(mi.load_facts(facts)).tolist() == [*range(10)] * 20


@pytest.mark.parametrize(
    ("answer", "said", "expected"),
    [
        ("Niger", " Niger.", True),
        ("Niger", " Nigeria", False),
        ("Niger", " not Niger", False),
        ("Netherlands", " the NETHERLANDS, a", True),
        ("The Gambia", "\nGambia", True),
        ("Łódź", " Lodz is", True),
        ("Guinea", " Guinea-Bissau", False),
        ("Guinea", " Guinea, which", True),
        ("Russia", " the Russian Federation", True),
        ("18", " 18,000", False),
        ("18", " 18, when", True),
        ("A", " A major", True),
        ("Niger", "", False),
    ],
)
def test_says(answer, said, expected):
    fact = mi.Fact("s", "r", answer, aliases=("Russian Federation",), answers=("Guinea-Bissau", answer))
    grader = Grader(fact, T[0])
    assert grader.says(said) is expected
    # Generation may stop as soon as the verdict is settled, so that must never come too early.
    assert all(grader.says(said[:n]) is expected for n in range(len(said)) if grader.settled(said[:n]))


def test_noise_at_the_limit_is_wrong_and_half_a_character_is_cut_off():
    grader = Grader(mi.Fact("s", "r", "Łódź"), T[0])
    assert grader.outcome(" a\ufffdted\ufffd of", hit_limit=True) == "wrong"
    assert grader.outcome(" the city of \ufffd", hit_limit=True) == "cut_off"
