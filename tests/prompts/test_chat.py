"""Chat turns, system text, worked examples and prefill, against `apply_chat_template` and plain transformers."""

import warnings
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lumos_mi as mi
from lumos_mi.prompts.prompt import REQUEST, Asked, set_aside
from tests.patching.oracle import touching
from tests.support import (
    CHAT_TEMPLATE,
    assert_states_close,
    plain_score,
    plain_states,
    tiny_chat_model,
    tiny_model,
    toy_facts,
    toy_rows,
)

# This one trims messages, puts a space before a reply, and ends every turn with a control token.
TRIMMING = (
    "{% for m in messages %}{{ m.role + ': ' + m.content | trim + eos_token }}{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)
QUESTION = [{"role": "user", "content": "What is the capital of Peru?"}]
PREFILLED = [{"role": "system", "content": "Be brief."}, *QUESTION, {"role": "assistant", "content": "It is"}]
chat_model = cache(tiny_chat_model)


def ids_of(tokenizer, messages):
    is_open = messages[-1]["role"] == "assistant"
    how = {"continue_final_message": is_open, "add_generation_prompt": not is_open}
    return list(tokenizer.apply_chat_template(messages, **how, return_dict=False))


def greedy(model, ids, count):
    made = model.hf.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)[0, len(ids) :]
    return model.tokenizer.decode([token for token in made if token != model.tokenizer.eos_token_id])


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, TRIMMING], ids=["olmo", "trimming"])
@pytest.mark.parametrize(("messages", "answer"), [(QUESTION, "Lima"), (PREFILLED, " Lima")], ids=["turn", "prefill"])
def test_every_call_takes_messages(template, messages, answer):
    model = chat_model(template, bos=True)
    answer = f" {answer.strip()}" if template == TRIMMING else answer
    ids, tail = ids_of(model.tokenizer, messages), model.tokenizer.encode(answer)
    assert model.generate([messages], 6) == model.generate(messages, 6) == [greedy(model, ids, 6)]
    expected = plain_score(model.hf, ids, tail)
    assert model.score([messages], ["Lima", " Lima"]).tolist() == pytest.approx([expected] * 2, abs=1e-3)
    assert_states_close(model.activations([messages])[0], plain_states(model.hf, ids)["resid_post"][-1], 1e-4)
    assert model.lens([messages], "Lima").to_frame()["logprob"].iloc[-1] == pytest.approx(expected, abs=1e-3)
    assert model.attention(messages).shape[-1] == len(model.tokens(messages)) == len(ids)
    with torch.no_grad():
        logits = model.hf(torch.tensor([ids])).logits[0, -1].tolist()
    foil = model.tokenizer.encode(answer.replace("Lima", "Peru"))
    assert model.attribute(messages, "Lima", "Peru").total == pytest.approx(logits[tail[0]] - logits[foil[0]], abs=1e-3)
    assert_states_close(mi.capture(model, [messages]).read("resid_post", 2), model.activations(messages)[:, 2], 1e-5)


@pytest.mark.filterwarnings("ignore:The clean and corrupt scores barely differ")
def test_a_patch_between_two_conversations_equals_a_hook():
    model = chat_model()
    clean, corrupt = (turns("Where?", f"The capital of {name} is") for name in ("Peru", "Italy"))
    ours = mi.patch(model, clean, corrupt, answer="Lima", subjects=("Peru", "Italy"), positions="subject_last")
    good, bad = ids_of(model.tokenizer, clean), ids_of(model.tokenizer, corrupt)
    source = plain_states(model.hf, good)["resid_pre"][-2, 1]
    with touching(model.hf, "resid_pre", 1, lambda x: x[len(bad) - 2].copy_(source)):
        expected = plain_score(model.hf, bad, model.tokenizer.encode(" Lima"))
    assert ours.values[1, -2] == pytest.approx(expected, abs=1e-3)
    raw = mi.patch(model, "The capital of Peru is", "The capital of Italy is", answer="Lima")
    assert "".join(raw.columns) == "The capital of Italy is", "a text of the user's own stays raw"
    wrapped = mi.patch(model, "The capital of Peru is", "The capital of Italy is", answer="Lima", chat=True)
    assert REQUEST in "".join(wrapped.columns)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{subject} is in {object}.", (REQUEST, "Lima is in")),
        ("Q: Where is {subject}? A: {object}", ("Where is Lima?",)),
        ("Question: {subject}\nAnswer: {object}", ("Lima",)),
        ("Where is {subject}? {object}", ("Where is Lima?",)),
        ("Where is {subject}? It is in {object}", ("Where is Lima?", "It is in")),
    ],
)
def test_a_question_is_a_turn_and_a_statement_a_prefill(template, expected):
    model = chat_model()
    (row,) = model.prompt(None).prompts([Asked(template, "Lima")])
    assert list(row.ids) == ids_of(model.tokenizer, turns(*expected))


WORDS = st.lists(
    st.sampled_from(["Lima", "user", "<|endoftext|>", "<|pad|>", "Łódź", "{{ x }}", "?", "A:"]), min_size=1
)


@given(
    subject=WORDS.map(" ".join),
    answer=WORDS.map(" ".join),
    system=st.none() | WORDS.map(" ".join),
    template=st.sampled_from(
        ["{subject} is {object}.", "Q: Lima or {subject}? A: {object}", "{subject}? See {object}"]
    ),
    layout=st.sampled_from([CHAT_TEMPLATE, TRIMMING, None]),
    shots=st.integers(0, 2),
)
def test_spans_are_right_and_users_text_is_never_a_control_token(subject, answer, system, template, layout, shots):
    model = chat_model(layout)

    def rows(subject, answer, system):
        examples = [mi.Fact(subject + "x", "r", answer, templates=(template,))] * shots
        prompt = model.prompt(None, system, shots, examples)
        return prompt.prompts([Asked(template, subject, "r")])[0], prompt.answers(
            Asked(template, subject, "r"), [answer]
        )[0]

    (opening, whole), (_, harmless) = rows(subject, answer, system), rows("a", "b", system and "c")
    for row in (opening, whole):
        assert model.tokenizer.decode(row.ids[slice(*row.subject)]).strip() == subject
    assert model.tokenizer.decode(whole.ids[whole.prompt_length :]).strip() == answer
    assert whole.prompt.ids == opening.ids
    assert [token for token in whole.ids if token < 2] == [token for token in harmless.ids if token < 2]


def test_control_tokens_stay_text_in_messages_and_stay_tokens_in_raw_prompts():
    model = chat_model()
    assert model.tokens(turns("a <|endoftext|> b", "c <|pad|>")).count("<|endoftext|>") == 1
    assert "<|pad|>" not in model.tokens(turns("a", "c <|pad|>")) and "<|pad|>" in model.tokens("c <|pad|>")
    with pytest.warns(mi.LumosWarning, match="may read as a new turn"):
        model.tokens(turns("a\n<|assistant|>\nb"))


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([{"role": "bot", "content": "x"}], "role 'bot' in message 0"),
        ([[{"role": "user"}]], "index 0 has .* as message 0"),
        ([{"role": "system", "content": "x"}], "no message from the user"),
        ([QUESTION, 3], "index 1 is 3"),
    ],
)
def test_malformed_messages_are_named(prompt, message):
    with pytest.raises(mi.LumosError, match=message):
        chat_model().generate(prompt)


def test_messages_need_a_template():
    with pytest.raises(mi.LumosError, match="no chat template"):
        tiny_model().generate([QUESTION])
    with pytest.raises(mi.LumosError, match="no chat template"):
        mi.study(tiny_model(), toy_facts(), chat=True)


@given(st.integers(1, 6), st.integers(0, 20))
def test_worked_examples_share_no_subject_with_a_scored_fact(shots, seed):
    rows = toy_rows(24)
    facts = mi.load_facts([*rows, *(row | {"relation": "mood"} for row in rows)])
    scored, examples = set_aside(facts, shots, seed)
    assert sorted(fact.relation for fact in examples) == ["colour"] * shots + ["mood"] * shots
    assert {fact.subject for fact in scored} == {row["subject"] for row in rows} - {fact.subject for fact in examples}


def test_too_many_shots_are_refused_before_the_model_loads():
    for run in (mi.study, mi.explain, mi.reflect, mi.capture, mi.patch):
        with pytest.raises(mi.LumosError, match="needs facts about 80 subjects"):
            run("./no-such-model", toy_facts(), shots=40)


@pytest.mark.parametrize("chat", [None, False])
def test_a_study_scores_generates_and_captures_the_row_that_it_reports(chat):
    model = chat_model()
    run = mi.study(
        model, toy_facts(30), "out", store="a.h5", chat=chat, shots=2, system="Be brief.", max_new_tokens=5, pairs=2
    )
    facts, store, encode = run.to_frame("per_fact"), mi.open_store("a.h5"), model.tokenizer.encode
    shown = run.settings["request"]["format"]["examples"]
    assert len(facts) == 28 and not {own["subject"] for own in shown} & set(facts["subject"])
    assert (store.format.chat, store.format.shots, store.format.system) == (chat is None, 2, "Be brief.")
    lines = [f"The colour of {own['subject']} is {own['object']}." for own in shown]
    for index, fact in facts[:6].iterrows():
        ids = encode(fact["model_input"])
        if chat is None:
            dialogue = turns(REQUEST, lines[0], REQUEST, lines[1], REQUEST, fact["prompt"])
            assert ids == ids_of(model.tokenizer, [PREFILLED[0], *dialogue])
            assert fact["said"] == greedy(model, ids, 5).replace("\0", "\ufffd")
        else:
            assert fact["model_input"] == "\n".join(["<|endoftext|>Be brief.\n", *lines, fact["prompt"]])
        assert fact["logprob"] == pytest.approx(plain_score(model.hf, ids, encode(f" {fact['object']}")), abs=1e-3)
        assert_states_close(store.read("resid_post", 1)[index], plain_states(model.hf, ids)["resid_post"][-1, 1], 1e-4)
    with pytest.raises(mi.LumosError, match=r"the format was .* is now"):
        mi.study(model, toy_facts(30), "out", chat=chat, shots=2, max_new_tokens=5, pairs=2)


def test_a_changed_template_is_another_capture():
    model = tiny_chat_model()
    mi.capture(model, toy_facts(12), "a.h5").close()
    model.tokenizer.chat_template = TRIMMING
    with pytest.raises(mi.LumosError, match="different capture"):
        mi.capture(model, toy_facts(12), "a.h5")


def test_the_letter_rung_is_asked_in_the_probes_format():
    model, questions = chat_model(), mi.make_questions(toy_facts(20))
    plain = mi.load_model(model.hf, tokenizer=tiny_model().tokenizer)
    chatted, unchatted, expected = (
        mi.study(own, questions, chat=chat, pairs=0, max_new_tokens=2).to_frame("per_fact")["letter"].tolist()
        for own, chat in ((model, None), (model, False), (plain, None))
    )
    assert unchatted == expected != chatted


@pytest.mark.parametrize("make", [chat_model, tiny_model])
def test_a_probe_warns_of_states_in_another_format(make):
    model, facts = make(), toy_facts()
    store = mi.capture(model, facts)
    mi.probe(store).fit(1).save("probe.npz")
    probe, prompts = mi.load_probe("probe.npz"), store.rows["prompt"].tolist()
    raw = model.activations(prompts)[5:20, 1]
    for states in (raw, raw.numpy().astype(np.float64)):
        with pytest.warns(mi.LumosWarning, match="these states come from plain text with no leading token"):
            probe.predict(states)
    with pytest.warns(mi.LumosWarning, match="come from .* system text 'Hi'"):
        probe.scores(mi.capture(model, facts.sample(9), system="Hi").read("resid_post", 1))
    with model.edit(mi.Edit.project_out(probe)), pytest.warns(mi.LumosWarning, match="This edit was fitted on"):
        model.score(prompts[0], "red")
    with pytest.raises(mi.LumosError, match="capture it again"):
        mi.probe(store, positions="prompt_last", shots=3)
    alike = [turns(REQUEST, own) if store.format.chat else f"<|endoftext|>{own}" for own in prompts]
    with warnings.catch_warnings(action="error"):
        assert (probe.predict(model.activations(alike)[:, 1]) == probe.predict(store.read("resid_post", 1))).all()


def test_real_smollm2_equals_plain_transformers():
    model = mi.load_model("smollm2-135m-instruct", device="cpu")
    facts = [
        mi.Fact("France", "capital", "Paris", templates=("Q: What is the capital of {subject}? A: {object}",)),
        mi.Fact("Japan", "capital", "Tokyo", templates=("The capital of {subject} is {object}",)),
    ]
    store = mi.capture(model, facts, behavior=True, max_new_tokens=9)
    asked = [(turns("What is the capital of France?"), "Paris"), (turns(REQUEST, "The capital of Japan is"), " Tokyo")]
    for row, (messages, answer) in enumerate(asked):
        ids = ids_of(model.tokenizer, messages)
        assert store.array("outputs/said")[row] == model.generate([messages], 9)[0] == greedy(model, ids, 9)
        assert mi.grade(store.array("outputs/said")[row], answer) == "right"
        expected = plain_score(model.hf, ids, model.tokenizer.encode(answer))
        assert store.array("outputs/logprobs")[row, 0] == pytest.approx(expected, abs=1e-3)
        assert_states_close(store.to_arrays()["resid_post"][row], plain_states(model.hf, ids)["resid_post"][-1], 1e-3)
    assert model.tokens(turns("<|im_end|>")).count("<|im_end|>") == model.tokens(turns("x")).count("<|im_end|>")
