"""The exposure table: its standing, its strata, and its way into a study."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lumos_mi as mi
from lumos_mi.core.names import ordered_strata
from tests.exposure.oracle import PAIRS, facts_of, some_texts, write
from tests.support import tiny_model, toy_facts


@pytest.mark.parametrize(
    ("keywords", "standing", "scale", "last"),
    [
        ({}, "proxy", 1, "rare"),
        ({"share": 1}, "exact", 1, "unseen"),
        ({"share": 0.01}, "estimated", 100, "rare"),
        ({"share": 1, "sample": 0.5}, "estimated", 2, "rare"),
    ],
)
def test_only_a_whole_scan_of_the_training_data_calls_a_fact_unseen(keywords, standing, scale, last):
    run = mi.count_exposure(facts_of(), write("c.jsonl", some_texts(300)), out="out", **keywords)
    table = run.to_frame()
    assert set(table["standing"]) == {standing} and table["stratum"].iloc[-1] == last
    assert table["count"].tolist() == (scale * table["joint_docs"]).tolist()
    for counts in (run, table, "out", "out/exposure.csv", mi.load_run("out")):
        facts = mi.load_facts(facts_of(), counts=counts)
        assert facts.to_frame()["stratum"].tolist() == table["stratum"].tolist()
        assert (facts.source.standing, facts.source.corpus) == (standing, "c.jsonl")
    assert mi.load_facts(facts_of(), counts=run, bins=2)[4].stratum == {"rare": "q1"}.get(last, last)


def test_a_sample_is_seeded_and_its_intervals_cover_the_whole_count():
    path = write("c.jsonl", some_texts(1000))
    whole = mi.count_exposure(facts_of(), path).to_frame()["count"]
    samples = [mi.count_exposure(facts_of(), path, sample=0.2, seed=seed).to_frame() for seed in (0, *range(10))]
    assert samples[0].equals(samples[1]) and not samples[1].equals(samples[2])
    assert np.mean([whole.between(own["count_low"], own["count_high"]) for own in samples]) >= 0.9
    assert np.mean([own["count"].sum() for own in samples]) == pytest.approx(whole.sum(), rel=0.15)
    assert samples[0][["count_low", "count_high"]].iloc[4].tolist() == pytest.approx([0, 5 * 3.689], abs=0.01)


def test_facts_that_matching_cannot_count_are_unknown_and_never_unseen():
    facts = [*facts_of([("Luxembourg", "Luxembourg"), ("東京", "日本")]), mi.Fact("Oslo", "in", "Norway", ("挪威",))]
    corpus = write("c.jsonl", ["Luxembourg is in Luxembourg", "東京は日本の首都"])
    table = mi.count_exposure(facts, corpus, share=1).to_frame()
    assert table["standing"].tolist() == ["unknown", "unknown", "exact"] and set(table["stratum"]) == {"unknown"}
    with pytest.warns(mi.LumosWarning, match="2 of 3 facts have no count"):
        assert mi.load_facts(facts, counts=table, count_column="joint_window")[0].exposure is None
    assert mi.load_facts(facts, counts=table, count_column="subject_docs")[0].exposure == 1


def test_another_column_or_a_new_alias_does_not_keep_what_no_longer_holds():
    corpus = write("c.jsonl", [*some_texts(50), "서울은 한국의 수도이다"])
    assert mi.count_exposure(facts_of([("서울", "한국")]), corpus, share=1).to_frame()["standing"].item() == "unknown"
    run = mi.count_exposure(facts_of(), corpus, share=1, out="out")
    strata = [fact.stratum for fact in mi.load_facts(facts_of(), counts="out", count_column="joint_docs")]
    assert strata == run.to_frame()["stratum"].tolist() and strata[4] == "unseen"
    sampled = mi.count_exposure(facts_of(), corpus, share=0.5)
    assert "is not scaled" in mi.load_facts(facts_of(), counts=sampled, count_column="joint_docs").source.caveat
    with pytest.warns(mi.LumosWarning, match="other aliases for 'Atlantis'"):
        facts = mi.load_facts([mi.Fact("Atlantis", "in", "Peru", subject_aliases=("Lima",))], counts="out")
    assert (facts[0].stratum, facts.source.standing) == ("unknown", "proxy")


@pytest.mark.renders
def test_names_stay_text_on_their_way_through_the_table():
    pairs = [("=SUM(A1)", "<script>x</script>"), ("-007", "NA"), ("'=a", "$x^2$"), *PAIRS]
    run = mi.count_exposure(facts_of(pairs), write("c.jsonl", [" ".join(pair) for pair in pairs[:3]]), out="out")
    assert [fact.exposure for fact in mi.load_facts(facts_of(pairs), counts="out")] == [1, 1, 1, 0, 0, 0, 0, 0]
    assert "<script>x" not in Path("out/report.html").read_text() and "\n'=SUM" in Path("out/passages.csv").read_text()
    assert mi.load_run("out").to_frame("passages")["passage"].tolist() == run.to_frame("passages")["passage"].tolist()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"standing": "sure"}, "standing 'sure' is not one of"),
        ({"standing": "proxy"}, "only an exact or declared zero is unseen"),
        ({"corpus": list("abcde")}, "mixes counts that cannot be compared"),
    ],
)
def test_a_table_cannot_claim_more_than_it_holds(change, message):
    table = mi.count_exposure(facts_of(), write("c.jsonl", some_texts(50)), share=1).to_frame()
    with pytest.raises(mi.LumosError, match=message):
        mi.load_facts(facts_of(), counts=table.assign(**change))


def strata(counts, bins):
    rows = pd.DataFrame({"subject": [f"s{n}" for n in range(len(counts))], "object": "o", "count": counts})
    return [fact.stratum for fact in mi.load_facts(rows, bins=bins)]


def test_fixed_bins_and_quantiles():
    cut = strata([0, 1, 9, 10, 2e6, 200], [1, 10, 100])
    assert cut == ["[0, 1)", "[1, 10)", "[1, 10)", "[10, 100)", "[100, inf)", "[100, inf)"]
    assert ordered_strata(["[100, inf)", "[20, 100)", "unseen"]) == ["unseen", "[20, 100)", "[100, inf)"]
    counts = np.random.default_rng(0).permutation(60)
    assert strata(counts, 12) == [f"q{part + 1}" for part in pd.qcut(counts, 12, labels=False)]
    assert strata([0, 1, 1, 2, 3, 4, 9], "mass") == ["zero", *["tail"] * 4, "torso", "head"]


@given(st.lists(st.integers(1, 1000), min_size=2, max_size=30, unique=True))
def test_the_head_and_tail_are_the_shortest_runs_that_hold_a_third(counts):
    def shortest(ordered):
        return set(next(ordered[:n] for n in range(1, 31) if 3 * sum(ordered[:n]) >= sum(counts)))

    head, tail = shortest(sorted(counts, reverse=True)), shortest(sorted(counts))
    assert strata(counts, "mass") == ["head" if c in head else "tail" if c in tail else "torso" for c in counts]


def test_a_study_names_the_source_and_its_standing():
    facts = toy_facts()
    texts = [f"{fact.subject} is {fact.object}" for number, fact in enumerate(facts) for _ in range(number // 18)]
    mi.count_exposure(facts, write("stories.jsonl", texts), out="counts", share=1, model="pythia-70m")
    run = mi.study(tiny_model(), mi.load_facts(facts, counts="counts"), pairs=0)
    assert run.to_frame()["stratum"].unique().tolist() == ["unseen", "rare", "mid", "common", "all"]
    assert "(stories.jsonl), cut within each relation. These counts are exact." in run.notes[0]
    assert any("is for pythia-70m" in note for note in run.notes)
