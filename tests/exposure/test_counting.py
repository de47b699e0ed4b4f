"""The scanner's counts, against regular expressions."""

import gzip
import json
import re
import unicodedata
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lumos_mi as mi
from lumos_mi.exposure import scan
from lumos_mi.exposure.names import FactNames
from lumos_mi.exposure.tally import Matcher, Tally
from tests.exposure.oracle import counts, facts_of, naive_counts, some_texts, write
from tests.support import DATA, needs_data


@needs_data
@pytest.mark.parametrize("ignore_case", [False, True])
def test_counts_on_the_pile_dolma_and_c4(ignore_case):
    files = sorted((DATA / "corpus").iterdir())
    data = b"\n".join(gzip.decompress(f.read_bytes()) if f.suffix == ".gz" else f.read_bytes() for f in files)
    texts = [json.loads(line)["text"] for line in data.splitlines() if line.strip()]
    phrases = Counter(found for text in texts for found in set(re.findall(r"\b[A-Z]\w+ [A-Z]\w+", text)))
    nested = [(phrase, phrase.split()[n % 2]) for n, (phrase, _) in enumerate(phrases.most_common(6))]
    facts = facts_of([*nested, ("York", "New York"), ("London", "UK"), ("The", "May"), ("café", "the"), ("U.S.", "US")])
    run = mi.count_exposure(facts, DATA / "corpus", ignore_case, workers=1)
    assert counts(run) == naive_counts(facts, texts, ignore_case=ignore_case)
    assert run.to_frame("shards")["documents"].sum() == 1020 and run.to_frame()["complete"].all()
    assert (run.to_frame()["joint_docs"] > run.to_frame()["joint_window"]).any()


PIECES = [
    *("\u00a0", "\r\n", "\u2003 "),
    "a",
    "b",
    "A",
    "ab",
    "é",
    "e\u0301",
    "\u0301",
    "É",
    "ж",
    "Ж",
    "東",
    "𝒜",
    "😀",
    "\u212b",
    "Å",
    "_",
    "1",
    "-",
    "—",
]
PIECES += [" "] * 8
NAMES = st.lists(st.sampled_from(PIECES), min_size=1, max_size=3).map("".join).map(str.strip).filter(bool)


@settings(max_examples=250)
@given(data=st.data(), names=st.lists(NAMES, min_size=2, max_size=5), window=st.integers(0, 8), fold=st.booleans())
def test_counts_on_any_text(data, names, window, fold):
    name = st.sampled_from([*names, f"{names[0]} {names[1]}", f"{names[1]} {names[0]}"])
    aliases = st.lists(name, max_size=2).map(tuple)
    facts = data.draw(st.lists(st.builds(mi.Fact, name, st.just("r"), name, aliases, aliases), min_size=1, max_size=4))
    word = st.one_of(name.map(" {} ".format), name, st.sampled_from([*PIECES, "\n", "\0", "\ud800"]))
    texts = data.draw(st.lists(st.lists(word, max_size=12).map("".join), min_size=1, max_size=5))
    tally = Tally(Matcher(FactNames.of(facts, ignore_case=fold)), window, 2)
    tally.add(list(range(len(texts))), list(texts))
    assert tally.counts()[:, :4].tolist() == naive_counts(facts, texts, window=window, ignore_case=fold)


@pytest.mark.parametrize(
    ("pair", "text", "expected"),
    [
        (("Kuwait City", "Kuwait"), "Kuwait City is hot.", [1, 1, 0, 0]),
        (("Kuwait City", "Kuwait"), "Kuwait City is in Kuwait.", [1, 1, 1, 1]),
        (("Kuwait", "Kuwait City"), "Kuwait City is hot.", [1, 1, 0, 0]),
        (("Reading", "England"), "reading in England", [0, 1, 0, 0]),
        (("Niger", "Abuja"), "Abuja, Nigeria", [0, 1, 0, 0]),
        (("Łódź", "Poland"), unicodedata.normalize("NFD", "“Łódź”—Poland"), [1, 1, 1, 1]),
        ((unicodedata.normalize("NFD", "Łódź"), "Poland"), "Łódź, Poland", [1, 1, 1, 1]),
        (("Jose", "Spain"), "Jose\u0301 of Spain", [0, 1, 0, 0]),
        (("O'Hare", "Chicago"), "O’Hare, Chicago", [1, 1, 1, 1]),
        (("Lima", "Peru"), f"Lima {'ж' * 398} Peru", [1, 1, 1, 1]),
        (("Lima", "Peru"), f"Lima {'ж' * 399} Peru", [1, 1, 1, 0]),
    ],
)
def test_worked_examples(pair, text, expected):
    assert counts(mi.count_exposure(facts_of([pair]), write("c.jsonl", [text]))) == [expected]


def test_batches_change_nothing_and_passages_point_at_their_lines(monkeypatch):
    texts = some_texts(200)
    files = [write("a.jsonl", texts[:100]), write("b.jsonl", texts[100:])]
    whole = mi.count_exposure(facts_of(), files, workers=1)
    monkeypatch.setattr(scan, "_BATCH_CHARACTERS", 3000)
    run = mi.count_exposure(facts_of(), files[::-1], workers=1)
    assert counts(run) == counts(whole) == naive_counts(facts_of(), texts)
    passages = run.to_frame("passages")
    assert passages.equals(whole.to_frame("passages")) and passages.groupby("subject").size().tolist() == [3] * 4
    for row in passages.itertuples():
        text = texts[row.line - 1 + 100 * row.file.endswith("b.jsonl")]
        assert row.in_window and row.passage in text and row.subject in row.passage and row.object in row.passage


def test_mentions_count_a_nested_alias_once():
    fact = mi.Fact("New York City", "in", "America", subject_aliases=("New York", "NYC"))
    table = mi.count_exposure([fact], write("c.jsonl", ["New York City, or NYC, or New York"])).to_frame()
    assert table[["subject_docs", "subject_mentions", "flags"]].to_numpy().tolist() == [[1, 3, "short name"]]
