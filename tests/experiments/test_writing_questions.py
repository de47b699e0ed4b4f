import json
import re
import threading
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st

import lumos_mi as mi
from lumos_mi.experiments.questions import speakers
from lumos_mi.experiments.questions.selecting import read_entities
from lumos_mi.experiments.questions.writing import Draft, excerpt, parse_draft, plain_fault
from lumos_mi.experiments.reflect.tables import exposure_sides
from lumos_mi.exposure.passages import densest_window, fault
from tests.support import tiny_chat_model
from tests.views.legible import assert_fit_a_column

TOWNS = {"Vélkarn": "Ola Brandt", "Tessmoor": "Ira Quill", "Dunholt": "Una Marsh", "Farrowby": "Eli Stone"}
FILLER = (
    "Rain fell through most of that week, and the market stayed shut. Several lorries waited outside with their "
    "engines off, while drivers read newspapers or slept. Nobody could say when the road would open again. "
)


def about(town):
    return f"{town} is a small market town on the river Ane. {town} was founded by {TOWNS[town]} in 1840. {FILLER}"


def planted_corpus():
    """Each town has one passage that describes it. The first is the head, by its mentions in spam and in a list."""
    texts = [*map(about, TOWNS), about("Tessmoor"), FILLER, "VÉLKARN " * 60, "Dunholt is short."]
    texts += ["\n".join(f"item number {n}" for n in range(30)) + "\nVélkarn", FILLER + "Tessmoorland is elsewhere."]
    Path("corpus.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    return "corpus.jsonl"


def faithful(prompt):
    """A writer and reader that does as it is asked."""
    if "The question is hidden" in prompt:
        return "A"
    town, founder = re.search(r"(\w+) was founded by (\w+ \w+)", prompt).groups()
    if "write a question" not in prompt:
        return founder
    wrong = "".join(f"\n**Wrong answer:** {name}" for name in ("Ann Ford", "Bo Lane", "Cy Dale"))
    return f"Question: Who founded {town}?\nRight answer: {founder}{wrong}"


@contextmanager
def serving(reply):
    """`reply` gives a text, a text with the reason that it ended, or an HTTP status."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            asked.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]["content"])
            given = reply(asked[-1])
            self.send_response(given if isinstance(given, int) else 200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            text, reason = given if isinstance(given, tuple) else (given, "stop")
            self.wfile.write(
                json.dumps({"choices": [{"message": {"content": text}, "finish_reason": reason}]}).encode()
            )

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", asked
        finally:
            server.shutdown()


@pytest.fixture(autouse=True)
def _no_proxy_and_no_key(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


def write(url, **settings):
    return mi.questions(
        "mock",
        planted_corpus() if not Path("corpus.jsonl").exists() else "corpus.jsonl",
        [*TOWNS, "Ane", "Nowhere"],
        "run",
        endpoint=url,
        **{"scorer": "none"} | settings,
    )


def test_the_planted_passages_are_found_and_their_questions_read_back():
    with serving(faithful) as (url, _):
        run = write(url)
    passages = run.to_frame("per_passage")
    assert passages[["entity", "line"]].to_numpy().tolist() == [[town, n] for n, town in enumerate(TOWNS, 1)]
    assert run.to_frame("per_entity")["mentions"].tolist() == [63, 4, 3, 2, 0]
    assert run.to_frame("selection").set_index("passages")["count"].filter(like="rejected").sum() == 3
    facts = mi.load_facts("run/questions.jsonl")
    assert {fact.subject: fact.object for fact in facts} == {f"Who founded {t}?": name for t, name in TOWNS.items()}
    assert [fact.stratum for fact in facts] == ["head", "tail", "tail", "tail"]
    assert facts[1].extra.items() >= {"model_written_by": "mock", "source_line": "2"}.items()
    assert set(exposure_sides(facts)) == {"common", "rare"}, (
        "nothing is called seen until the user says whose corpus it is"
    )
    assert "4 questions that passed every check" in mi.load_run("run").findings[0]


@pytest.mark.slow
def test_the_cross_encoder_drops_a_passage_that_only_names_its_entity():
    with Path(planted_corpus()).open("a") as corpus:
        aside = "One of them was eating soup that he had bought on the way from Farrowby to the coast."
        corpus.write("\n" + json.dumps({"text": FILLER + aside}))
    with serving(faithful) as (url, _):
        run = write(url, scorer="cross-encoder/ms-marco-MiniLM-L6-v2")
    assert_fit_a_column(run)
    passages = run.to_frame("per_passage")
    assert passages.set_index("line")["chosen"].to_dict() == {1: True, 2: True, 3: True, 4: True, 11: False}


def test_a_busy_endpoint_is_waited_for_and_a_stopped_run_resumes(monkeypatch):
    monkeypatch.setattr(speakers, "RETRIES", 2)
    statuses, is_down = [429, 503], [True]

    def unreliable(prompt):
        if statuses:
            return statuses.pop()
        return 500 if "Dunholt" in prompt and is_down else None if "Farrowby" in prompt else faithful(prompt)

    with serving(unreliable) as (url, asked):
        with pytest.raises(mi.LumosError, match="run the same command again"):
            write(url)
        is_down.clear(), asked.clear()
        run = write(url)
    assert run.to_frame("per_draft")["outcome"].tolist() == ["kept", "kept", "kept", "empty"]
    assert not any("Tessmoor" in prompt for prompt in asked)


def test_a_refusal_is_not_retried():
    with serving(lambda _: 401) as (url, asked), pytest.raises(mi.LumosError, match="OPENAI_API_KEY"):
        write(url)
    assert len(asked) == 1


def test_the_reader_drops_what_it_guesses_or_gets_wrong():
    def reader(prompt):
        if "hidden" in prompt and (found := re.search(r"(\w)\. Ira Quill", prompt)):
            return found[1]
        return "Bo Lane" if "Who founded Dunholt" in prompt else faithful(prompt)

    with serving(reader) as (url, _):
        assert write(url).to_frame("per_draft")["outcome"].tolist() == ["kept", "given_away", "reader_wrong", "kept"]


def outcomes(reply):
    with serving(reply) as (url, _):
        return write(url).to_frame("per_draft")["outcome"].tolist()


def test_an_option_that_was_cut_off_is_not_kept():
    def writer(prompt):
        if "write a question" not in prompt:
            return faithful(prompt)
        town = re.search(r"(\w+) was founded", prompt)[1]
        endings = {"Vélkarn": faithful(prompt)[:-2], "Tessmoor": faithful(prompt) + "\nI hope th"}
        return endings.get(town, f"<think>\n{faithful(prompt)}\n"), "stop" if town == "Farrowby" else "length"

    assert outcomes(writer) == ["cut_off", "kept", "cut_off", "cut_off"]


@pytest.mark.parametrize(
    "wording",
    ["<think>\nA or B?\n</think>\n\n{}", "D, perhaps.</think>Answer: {}", "[THINK]C[/THINK]**{}**", "A guess: {}."],
)
def test_a_reader_is_heard_after_its_thought(wording):
    def reader(prompt):
        if "hidden" in prompt:
            return wording.format((re.search(r"(\w)\. Ira Quill", prompt) or "AA")[1])
        if "Who founded Dunholt" in prompt:
            return "<think>Una Marsh</think>Bo Lane"
        return f"<think>Bo Lane?</think>\n{faithful(prompt)}"

    assert outcomes(reader) == ["kept", "given_away", "reader_wrong", "kept"]


@pytest.mark.parametrize("silence", ["", "<think>A. Una Marsh", ("A. Una Marsh, or", "length")])
def test_a_reader_that_never_answered_has_not_checked(silence):
    def reader(prompt):
        is_silent = ("hidden" in prompt and "Ira Quill" in prompt) or "Who founded Dunholt" in prompt
        return silence if is_silent else faithful(prompt)

    assert outcomes(reader) == ["kept", "unchecked", "unchecked", "kept"]


def test_no_question_is_written_until_every_shard_is_read():
    Path("c").mkdir()
    Path(planted_corpus()).rename("c/a.jsonl")
    Path("c/b.jsonl").write_text("version https://git-lfs.github.com/spec/v1\n")
    with serving(faithful) as (url, asked):
        again = partial(mi.questions, "mock", "c", list(TOWNS), "c/run", endpoint=url, scorer="none", workers=1)
        with pytest.raises(mi.LumosError, match=r"b.jsonl: it is a Git LFS pointer"):
            again()
        assert not asked and len(list(Path("c/run/parts").iterdir())) == 1
        Path("c/b.jsonl").write_text('{"text": "Farrowby"}\n')
        Path("c/more.dat").write_text("Dunholt")
        for _ in range(2):
            with pytest.warns(mi.LumosWarning, match=r"more.dat is not named like corpus text"):
                assert again().to_frame("per_entity")["mentions"].tolist() == [63, 4, 3, 3]


def test_a_scorer_that_was_replaced_in_its_folder_scores_anew():
    def save_scorer(score):
        size = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
        model = tf.BertForSequenceClassification(tf.BertConfig(vocab_size=8, num_labels=1, **size))
        model.classifier.weight.data.zero_(), model.classifier.bias.data.fill_(score)
        model.save_pretrained("scorer")
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
        tf.BertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained("scorer")

    with serving(faithful) as (url, _):
        save_scorer(1)
        assert set(write(url, scorer="scorer").to_frame("per_passage")["score"]) == {1}
        save_scorer(2)
        with pytest.raises(mi.LumosError, match=r"different run \(scorer fingerprint"):
            write(url, scorer="scorer")
        assert set(write(url, scorer="scorer", overwrite=True).to_frame("per_passage")["score"]) == {2}


def test_a_local_model_that_writes_nonsense_yields_nothing():
    run = mi.questions(
        tiny_chat_model(),
        planted_corpus(),
        list(TOWNS),
        "run",
        scorer="none",
        passages=2,
    )
    assert run.to_frame("per_draft")["stratum"].tolist() == ["head", "tail"]
    assert "wrote 0 questions" in run.findings[0]
    assert Path("run/questions.jsonl").read_text() == ""


@pytest.mark.parametrize(
    "question, options, expected",
    [
        ("Who founded Dunholt?", "Una Marsh|Al Roe|Bo Lane|Cy Dale", ""),
        ("Who founded Dunholt, says the passage?", "Una Marsh|Al Roe|Bo Lane|Cy Dale", "needs_passage"),
        ("Who founded the town?", "Una Marsh|Al Roe|Bo Lane|Cy Dale", "needs_passage"),
        ("Who founded Dunholt?", "Ed Marsh|Al Roe|Bo Lane|Cy Dale", "not_in_passage"),
        ("Who founded Dunholt?", "Una Marsh|Marsh|Bo Lane|Cy Dale", "malformed"),
        ("When was Dunholt founded?", "1840|spring|never|today", "given_away"),
        ("What is Dunholt?", "a small market town|a dog|a tree|a song", "given_away"),
        ("Did Una Marsh found Dunholt?", "Una Marsh|Al Roe|Bo Lane|Cy Dale", "given_away"),
    ],
)
def test_faults_that_need_no_model(question, options, expected):
    assert plain_fault(Draft(question, tuple(options.split("|"))), "Dunholt", about("Dunholt")) == expected


def test_a_draft_needs_four_different_options():
    assert parse_draft("Question: Who?\nRight answer: Al\nWrong answer: al\nWrong answer: Bo\nWrong answer: Cy") is None
    draft = "Right answer: Al\nQuestion: Who?\nWrong answer: Di\nWrong answer: Bo\nWrong answer: Cy"
    assert parse_draft(f"<think>\nQuestion: what to ask?\n</think>\n{draft}") == ("Who?", ("Al", "Di", "Bo", "Cy"))


@given(st.lists(st.integers(0, 2990), min_size=1, max_size=12, unique=True))
def test_the_densest_window_equals_brute_force(starts):
    text, starts = "".join(map(chr, range(256, 3256))), np.sort(starts)
    count, centre = max((sum(abs(starts - own) <= 600), -own) for own in starts)
    window, density = densest_window(text, starts)
    assert (len(window), density) == (1201, count / 1201)
    assert text.index(window) == np.clip(-centre - 600, 0, 3000 - 1201)


def test_each_filter_of_passages():
    texts = ["X (disambiguation)\n", "img1 a.png Table of Contents ", "same line\n" * 8, "buy " * 30]
    assert [fault(text + FILLER, 0.001) for text in ("", *texts)] == [
        "",
        "a disambiguation page",
        "images or a table of contents",
        "repeated lines",
        "repeated words",
    ]


def test_entities_come_as_lines_or_as_a_table():
    Path("e.txt").write_text("Washington, D.C.\r\n\r\nLima \r\nLIMA\r\n", "utf-8-sig")
    Path("e.csv").write_text("My list\nName;Bucket\nWashington, D.C.;Head\nLima;\n")
    assert read_entities("e.txt")["entity"].tolist() == ["Washington, D.C.", "Lima"]
    assert read_entities("e.csv").to_numpy().tolist() == [["Washington, D.C.", "head"], ["Lima", ""]]
    Path("e.txt").write_text("Entity\tBucket\nO'Hare\t\nZu\u0308rich\ttail\nZürich\t\nO\u2019Hare\thead\n", "utf-16")
    assert read_entities("e.txt").to_numpy().tolist() == [["O'Hare", "head"], ["Zürich", "tail"]]
    Path("e.txt").write_text("entity\nWashington, D.C.\n")
    assert read_entities("e.txt")["entity"].tolist() == ["Washington, D.C."]
    Path("e.csv").write_text("entity,bucket\nLima,head\nLIMA,tail\n")
    with pytest.raises(mi.LumosError, match="Lima is listed as both head and tail"):
        read_entities("e.csv")


def test_an_excerpt_is_whole_sentences_from_the_richest_mention():
    passage = (
        "ning home. Dunholt is nice. So is its soup.\nIn 1840 Dunholt was founded by Una Marsh. It has a mill. It ra"
    )
    assert excerpt(passage, "Dunholt", 60) == "In 1840 Dunholt was founded by Una Marsh. It has a mill."
    assert excerpt(passage, "Dunholt", 0) == passage
