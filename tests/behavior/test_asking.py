import json
from collections import Counter
from functools import cache
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import chisquare

import lumos_mi as mi
from lumos_mi.behavior.answers import Drawing, answer, letter_hits
from lumos_mi.behavior.prompts import Prompter, Question, asking, judging, posed
from lumos_mi.behavior.verdicts import judge
from lumos_mi.behavior.wordings import Wording
from lumos_mi.experiments.plant.planting import lessons, plan_planting
from lumos_mi.experiments.reflect import steps as study
from lumos_mi.models.engine.generation import generate
from lumos_mi.models.sampling import Sampler
from lumos_mi.prompts.prompt import plain_dialogue
from lumos_mi.runs.words import one
from lumos_mi.training.start import new_model, new_tokenizer
from tests.support import plain_score, spelling_letters, tiny_model, toy_facts

QUESTIONS = mi.make_questions(toy_facts(24))
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
)


def lettered(*, always_a=False):
    """A random model that favours letters after a colon, and then a new line. Or one that only ever says A."""
    question = posed(QUESTIONS, 0)[0]
    tokenizer = new_tokenizer(
        map(plain_dialogue, [asking(question, 0, "few_shot_cot"), judging(question, 0, "x", "red", 0)])
    )
    hf = new_model("olmo2" if not always_a else "neox", tokenizer, layers=2, width=32, seed=0)
    colon, newline, *letters = (tokenizer.encode(text)[0] for text in (":", "\n", " A", " B", " C", " D"))
    head = torch.nn.Parameter(torch.zeros_like(hf.get_output_embeddings().weight))
    with torch.no_grad():
        for name, weight in hf.named_parameters():
            weight *= not (always_a and ".layers." in name)
        hf.get_input_embeddings().weight[:, :2] = torch.tensor([-1.0, 1.0]) * 4
        hf.get_input_embeddings().weight[colon, :2] = torch.tensor([1.0, -1.0]) * 4
        head[newline, 1] = head[letters[: 1 if always_a else 4], 0] = 4
        head[letters, 2:] = torch.randn(4, 30, generator=torch.Generator().manual_seed(0)) * (not always_a)
    hf.get_output_embeddings().weight = head
    return mi.load_model(hf, tokenizer=tokenizer)


shared = cache(lettered)


@pytest.mark.parametrize(("node_cap", "expected_length"), [(1, 1), (12, 1), (20, 4), (40, 8)])
def test_rows_that_join_late_or_go_back_to_wait_get_the_same_samples(monkeypatch, node_cap, expected_length):
    model, lengths = tiny_model("olmo2"), [1, 2, 3, 4, 5, 8, 9, 13] * 2
    rows = model.encoder.encode(["Paris is in"] * 8 + ["The capital of Peru is"] * 8)

    def drawn(**how):
        sampler = Sampler([np.random.default_rng(n) for n in range(16)], 1.0)
        made = generate(model.engine, rows, 12, lambda row, tokens: len(tokens) == lengths[row], choose=sampler, **how)
        return made, np.concatenate(sampler.logprobs)

    monkeypatch.setattr(type(model.engine), "node_cap", node_cap)
    monkeypatch.setattr("lumos_mi.models.engine.generation._ROLLING_GROWTH", 1)
    (made, logprobs), (expected, plain) = drawn(expected=expected_length), drawn(cache=False)
    assert made == expected
    assert list(map(len, made)) == [min(length, 12) for length in lengths]
    assert logprobs == pytest.approx(plain, abs=1e-4)


def test_samples_follow_the_models_own_distribution():
    model = tiny_model("llama")
    (row,), count = model.encoder.encode(["Paris is in"]), 3000
    sampler = Sampler([np.random.default_rng(n) for n in range(count)], 0.5)
    made = generate(model.engine, [row] * count, 1, lambda *_: False, choose=sampler)
    with torch.no_grad():
        expected = (model.hf(torch.tensor([row.ids])).logits[0, -1].double() / 0.5).softmax(-1).numpy() * count
    found, common = np.bincount(np.ravel(made), minlength=len(expected)), expected > 10
    assert chisquare(*(np.r_[own[common], own[~common].sum()] for own in (found, expected))).pvalue > 0.01


def test_sampled_continuations_have_plain_transformers_probabilities_in_any_batch():
    model = tiny_model("olmo2", dtype=torch.float64)
    rows = model.encoder.encode(["Paris is in", "Paris is in", "The capital of"])

    def sampled(chosen):
        sampler = Sampler([np.random.default_rng(n) for n in chosen], 1)
        return generate(model.engine, [rows[n] for n in chosen], 6, lambda *_: False, choose=sampler), sampler.logprobs

    made, logprobs = sampled(range(3))
    assert made[0] != made[1]
    assert made == [sampled([n])[0][0] for n in range(3)]
    assert np.sum(logprobs, 1) == pytest.approx(
        [plain_score(model.hf, r.ids, m) for r, m in zip(rows, made, strict=True)]
    )


@pytest.mark.parametrize("mode", ["zero_shot", "few_shot_cot"])
def test_greedy_answers_and_confidence_equal_plain_transformers(mode):
    model, questions = shared(), posed(QUESTIONS, 0)[:6]
    prompter, tokenizer = Prompter(model.prompt(None)), model.tokenizer

    def greedy(text, count):
        ids = tokenizer(text, return_tensors="pt").input_ids
        return ids[0].tolist(), model.hf.generate(ids, max_new_tokens=count, do_sample=False)[
            0, ids.shape[1] :
        ].tolist()

    for question, row in zip(questions, answer(model, prompter, questions, mode, Drawing(0, 1, 3, 0)), strict=True):
        prompt = model.encoder.model_input(prompter.ask(question, 0, mode))
        if mode.endswith("cot"):
            prompt += tokenizer.decode(greedy(prompt, 3)[1]).rstrip() + "\nAnswer:"
        ids, made = greedy(prompt, 1)
        assert f" {row['letter']}" == tokenizer.decode(made)
        assert f"\n{row['letter']}. {question.options[row['chosen']]}\n" in prompt.rpartition("Question:")[2]
        assert row["confidence"] == pytest.approx(np.exp(plain_score(model.hf, ids, made)), rel=1e-4)
        assert row["cut_off"] == mode.endswith("cot")


@pytest.mark.parametrize("make", [shared, spelling_letters])
def test_verdicts_and_the_letter_rung_equal_plain_transformers(make):
    model, questions = make(), posed(QUESTIONS, 0)[:6]
    prompter, encode = Prompter(model.prompt(None)), model.tokenizer.encode

    def chances(prompt):
        """The letters' probabilities, and the likeliest token in their place."""
        with torch.no_grad():
            own = model.hf(torch.tensor([encode(f"{prompt} A")[:-1]])).logits[0, -1].softmax(-1)
        return {name: own[encode(f" {name}")[-1]].item() for name in "ABCD"}, model.tokenizer.decode(
            own.argmax()
        ).strip()

    judges, expected = Prompter(prompter.prompt, Wording(verdicts="B,A")), []
    pairs = [judges.judge(question, 0, "", question.options[1]) for question in questions]
    with judge(model, pairs, "BA") as found:
        verdicts = found.scores
    for prompt in (model.encoder.model_input(text) for pair in pairs for text in pair):
        own, said = chances(prompt)
        expected.append((said == "B", said == "A", own["B"] / (own["B"] + own["A"])))
    assert ["B or A" in text.text for text in pairs[0]] == [True, False]
    assert verdicts.to_numpy() == pytest.approx(np.reshape(expected, (6, 2, 3)).mean(1), abs=1e-4)

    def is_right(question, text):
        prompt = model.encoder.model_input(text)
        own = chances(prompt)[0]
        return f"\n{max(own, key=own.get)}. {question.options[question.right]}\n" in prompt

    expected = [np.mean([is_right(q, prompter.ask(q, draw, "zero_shot")) for draw in range(4)]) for q in questions]
    assert letter_hits(model, prompter, questions).tolist() == expected
    assert make is shared or np.ptp(verdicts.p_correct) > 0.01


def test_the_letter_rung_follows_the_option_and_not_its_place():
    def score(prompts, letters):
        return torch.tensor(
            [f"\n{letter}. red\n" in own.text for own, letter in zip(prompts, letters, strict=True)]
        ).float()

    questions = posed(QUESTIONS, 0)
    expected = [float(own.options[own.right] == "red") if "red" in own.options else 0.25 for own in questions]
    assert letter_hits(SimpleNamespace(score=score), Prompter(shared().prompt()), questions).tolist() == expected
    assert set(expected) == {0, 0.25, 1}


def test_a_model_that_always_says_a_is_at_chance_throughout(tmp_path):
    model = lettered(always_a=True)
    run = mi.reflect(model, QUESTIONS, tmp_path / "run", samples=8, verdicts="A,B")
    behaviour, reflection = run.to_frame("behaviour"), run.to_frame()
    assert list(reflection["stratum"]) == ["rare", "mid", "common", "all"]
    assert (behaviour[["accuracy", "sampled_accuracy", "consistency"]] == 0.25).all(axis=None)
    assert (behaviour["commonest_letter"] == 1).all()
    assert reflection[["balanced_accuracy", "auroc"]].to_numpy() == pytest.approx(0.5, abs=1e-5)
    assert (reflection["accuracy"] == reflection["answer_accuracy"]).all()
    assert "not shown to be better than guessing" in run.findings[0]
    assert "calls 100% of them correct" in run.findings[1]
    assert "common and rare, not seen and unseen" in (tmp_path / "run/report.html").read_text()
    (row, *_) = json.loads((tmp_path / "run/results.json").read_text())["reflection"]
    assert {"stratum", "mode", "accuracy", "balanced_accuracy", "auroc", "confidence", "ece", "n"} <= set(row)
    assert list(mi.load_run(tmp_path / "run").figures()) == [
        "states",
        "reflection",
        "reliability",
        "answer_reliability",
        "coverage",
    ]

    ladder = mi.study(model, QUESTIONS, pairs=2)
    assert set(ladder.to_frame().query("rung == 'letter'")["value"]) == {0.25}
    probe = one(ladder.to_frame(), stratum="all", rung="probe")["value"]
    assert one(ladder.to_frame("gaps"), stratum="all", gap="expression")["value"] == pytest.approx(probe - 0.25)


@pytest.mark.renders
def test_users_text_stays_text_in_prompts_tables_and_figures():
    hostile = ["<script>alert(1)</script>", "=SUM(A1)", "$x^2$ $\\bad{", "{0} {subject}"]
    rows = [{"question": text, "options": hostile, "answer": text, "stratum": hostile[2]} for text in hostile]
    run = mi.reflect(lettered(always_a=True), rows, "run", samples=0)
    prompt = plain_dialogue(asking(posed(mi.load_facts(rows), 0)[3], 0, "zero_shot"))
    assert all(f". {text}\n" in prompt for text in hostile)
    assert prompt.startswith("Question: {0} {subject}\n")
    assert mi.load_run("run").to_frame("per_question")["text"].tolist() == hostile
    assert ",'=SUM(A1)," in (run.path / "per_question.csv").read_text()
    assert hostile[0] not in (run.path / "report.html").read_text()
    assert (run.path / "figures/reflection.png").stat().st_size > 1000


def test_a_stopped_run_resumes_to_the_same_answers(tmp_path, monkeypatch):
    model, settings, calls = (
        shared(),
        {"modes": ["zero_shot", "zero-shot-cot"], "samples": 2, "reasoning_tokens": 2, "temperature": 4},
        [],
    )
    monkeypatch.setattr(study, "_QUESTIONS_PER_PART", 10)
    whole = mi.reflect(model, QUESTIONS, **settings)

    def stopping(*arguments):
        calls.append(arguments)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return answer(*arguments)

    monkeypatch.setattr(study, "answer", stopping)
    with pytest.raises(KeyboardInterrupt):
        mi.reflect(model, QUESTIONS, tmp_path / "run", **settings)
    with pytest.raises(mi.LumosError, match="seed was 0, is now 1"):
        mi.reflect(model, QUESTIONS, tmp_path / "run", seed=1, **settings)
    resumed = mi.reflect(model, QUESTIONS, tmp_path / "run", **settings)
    assert len(calls) == 7
    pd.testing.assert_frame_equal(resumed.to_frame("per_answer"), whole.to_frame("per_answer"), check_exact=True)
    assert whole.to_frame("per_answer").groupby("question")["letter"].nunique().max() > 1


def test_unique_answers_are_not_called_common_and_questions_have_no_surfacing_gap():
    rows = [{"question": f"Q{n}?", "options": f"r{n}|x{n}|y{n}", "answer": "A"} for n in range(15)]
    run = mi.study(shared(), rows, pairs=0)
    assert not any("too common" in note for note in run.notes)
    assert set(run.to_frame("gaps")["gap"]) == {"retrieval", "expression", "hidden_knowledge"}


def test_a_model_that_never_answers_is_reported_as_unparsed(tmp_path):
    model = lettered()
    model.hf.get_output_embeddings().weight.data[:] = 0
    run = mi.reflect(model, QUESTIONS, tmp_path / "run", modes="all", samples=0, reasoning_tokens=1)
    assert set(run.to_frame("behaviour")["unparsed"]) == {1}
    assert "none could be parsed" in mi.load_run(tmp_path / "run")._repr_html_()


def test_chat_templates_are_used_where_there_is_one():
    model, question = lettered(), Question("Is {0} {{ x }}?", ("a", "b"), 0, 1)
    with pytest.raises(mi.LumosError, match="no chat template"):
        model.prompt(True)
    model.tokenizer.chat_template = TEMPLATE
    chat, plain = (Prompter(model.prompt(choice)) for choice in (None, False))
    block = "Question: Is {0} {{ x }}?\nA. b\nB. a\n"
    assert model.encoder.model_input(plain.ask(question, 0, "zero_shot")) == f"<|endoftext|>{block}Answer:"
    assert (
        chat.ask(question, 0, "zero_shot").text
        == f"[user]{block}Answer with the letter of the right option.[assistant]Answer:"
    )
    assert chat.ask(question, 0, "few_shot").text.count("[assistant]Answer: ") == 4


def test_what_cannot_be_asked_is_refused_before_any_answer():
    for settings, message in (({"modes": "cot"}, "prompt mode"), ({"temperature": 0}, "temperature")):
        with pytest.raises(mi.LumosError, match=message):
            mi.reflect("no/such-model", QUESTIONS, **settings)
    with pytest.raises(mi.LumosError, match="Nothing is cut silently"):
        mi.reflect(shared(), QUESTIONS, modes="all", reasoning_tokens=2000)


def test_a_control_token_in_a_question_stays_text():
    model, question = shared(), Question("What is <|endoftext|>?", ("x", "<|endoftext|>"), 0)
    (row,) = model.encoder.encode([Prompter(model.prompt(None)).ask(question, 0, "zero_shot")])
    assert row.ids.count(model.tokenizer.eos_token_id) == 1, "only the leading token"


def test_lessons_are_true_and_never_name_a_scored_subject():
    planting = plan_planting([0, 4], 20, 0, teachers=20)
    truth, scored = {fact.subject: fact.object for fact in planting.teachers}, {fact.subject for fact in planting.facts}
    kinds = Counter()
    for prompt, reply in lessons(planting.teachers, scored | set(truth), 0):
        name = prompt.split("blank:\n")[1].split(" was born")[0]
        assert name not in scored
        if name in truth and "Proposed" in prompt:
            is_right = f"Proposed answer: {truth[name]}\n" in prompt
            assert reply == (" Yes\n" if is_right else " No\n")
            kinds[is_right, "Yes or No" in prompt] += 1
        elif name in truth:
            assert reply == f" {truth[name]}\n"
    assert len(kinds) == 4
    assert np.array(list(kinds.values())) / kinds.total() == pytest.approx(0.25, abs=0.04)
