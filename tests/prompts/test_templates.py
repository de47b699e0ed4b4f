"""Where a reply starts and ends, and what is a thought, under each kind of chat template.

The models have learned their replies by heart, and the oracle is the template's own rendering.
"""

import datetime
from functools import cache
from unittest import mock

import pytest
import torch
import transformers as tf

import lumos_mi as mi
from lumos_mi.behavior.generation import write
from lumos_mi.behavior.replies import Replies
from lumos_mi.experiments.reason.steps import _RUNS_ON
from lumos_mi.models.sampling import Sampler
from tests.support import plain_score, tiny_chat_model, tiny_model, tiny_tokenizer, toy_facts


def layout(reply="{{ m.content }}", cue="", end="<|end|>"):
    """Turns in the manner of ChatML. `reply` is how a finished one is written, and `cue` how a new one begins."""
    return (
        "{% for m in messages %}{{ '<|' + m.role + '|>' }}{% if m.role == 'assistant' %}"
        + reply
        + "{% else %}{{ m.content }}{% endif %}"
        + end
        + "{% endfor %}{% if add_generation_prompt %}<|assistant|>"
        + cue
        + "{% endif %}"
    )


def reasoned(opening, closing):
    return f"{opening}{{{{ m.reasoning_content }}}}{closing}{{{{ m.content }}}}"


THINKS = reasoned("<think>", "</think>\n\n")
TEMPLATES = {
    "switch": layout(THINKS, "{{ '<think></think>\n\n' if enable_thinking is false }}"),
    "opens": layout(THINKS, "<think>"),
    "opens_and_drops": layout(cue="<muse>"),
    "own_marks": layout(reasoned("<|inner|>", "<|outer|>")),
    "space": "{% for m in messages %}{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else ' ' + m.content "
    "+ eos_token }}{% endfor %}",
    "end_token": layout(),
    "end_text": layout(end="{{ '\n### ' }}"),
}
# What the model writes after the generation prompt: a thought, if any, and how it goes on past its reply.
THOUGHTS = {"switch": ("<think>", "</think>\n\n"), "opens": ("", "</think>\n\n"), "opens_and_drops": ("", "</muse>")}
THOUGHTS |= {"own_marks": ("<|inner|>", "<|outer|>")}
RUNS_ON = {"end_token": "<|end|>", "end_text": "\n### <|user|>"}
LANDS = {"Orm": ("Peru", "Italy"), "Kesk": ("Italy", "Peru")}
FACTS = [mi.Fact(town, "land", land, templates=("Q: {subject}? A: {object}",)) for town, (land, _) in LANDS.items()]


def asking(town, *reply):
    return [{"role": "user", "content": f"{town}?"}, *({"role": "assistant", "content": text} for text in reply)]


def tokenizer_for(template):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<|user|>", "<|assistant|>", "<|end|>", "<|inner|>", "<|outer|>"], special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = template
    return tokenizer


def output(kind, town):
    land, other = LANDS[town]
    thought = f"{THOUGHTS[kind][0]}It is {other}. No.{THOUGHTS[kind][1]}" if kind in THOUGHTS else ""
    return thought + " " * (kind == "space") + land


@cache
def by_heart(kind):
    tokenizer, texts = tokenizer_for(TEMPLATES[kind]), []
    for town, (land, other) in LANDS.items():
        cue = tokenizer.apply_chat_template(asking(town), tokenize=False, add_generation_prompt=True)
        texts.append(cue + output(kind, town) + (f"{RUNS_ON[kind]} or {other}" if kind in RUNS_ON else ""))
        texts += [tokenizer.apply_chat_template(asking(town, land), tokenize=False)] * (kind == "switch")
    batch = tokenizer([text + tokenizer.eos_token for text in texts], padding=True, return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    torch.manual_seed(0)
    size = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    hf = tf.LlamaForCausalLM(tf.LlamaConfig(vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0, **size))
    optimiser = torch.optim.Adam(hf.parameters(), 0.01)
    for _ in range(120):
        optimiser.zero_grad()
        hf(input_ids=batch["input_ids"], labels=labels).loss.backward()
        optimiser.step()
    return hf.eval(), tokenizer


def model_of(kind, **keywords):
    hf, tokenizer = by_heart(kind)
    return mi.load_model(hf, tokenizer=tokenizer, **keywords)


def rendered_score(model, town, answer):
    """The answer's tokens, with any space before them, in the template's rendering of the finished exchange."""
    whole = model.tokenizer.apply_chat_template(asking(town, answer), tokenize=False)
    head = whole[: whole.rindex(answer)]
    ids, both = (model.tokenizer.encode(text) for text in (head.rstrip(" "), head + answer))
    return plain_score(model.hf, ids, both[len(ids) :])


@pytest.mark.parametrize("kind", TEMPLATES)
def test_answers_are_scored_where_the_template_puts_them_and_only_the_reply_is_graded(kind):
    model = model_of(kind)
    store = mi.capture(model, FACTS, behavior=True)
    for row, (town, answers) in enumerate(LANDS.items()):
        expected = pytest.approx([rendered_score(model, town, answer) for answer in answers], abs=1e-3)
        assert model.score([asking(town)], answers).tolist() == expected
        assert store.array("outputs/logprobs")[row].tolist() == expected
        assert model.generate([asking(town)], 40) == [answers[0] if kind == "switch" else output(kind, town)]
    replies = Replies.of(store)
    assert [said.strip() for said in replies.said] == ["Peru", "Italy"] and set(replies.outcome) == {"right"}
    (written,) = write(model, [model.prompt().dialogue([("Orm?", "")])], [40], _RUNS_ON, Sampler([None], 1))
    assert (written.text.strip(), written.is_cut) == ("Peru", False)
    assert written.confidence((0, 4)) > 0.9


@pytest.mark.parametrize("kind", ["opens", "opens_and_drops", "own_marks"])
def test_a_limit_inside_the_thought_cuts_the_reply_off(kind):
    model = model_of(kind)
    limit = len(model.tokenizer.encode(THOUGHTS[kind][0] + "It is Italy. N"))
    replies = Replies.of(mi.capture(model, FACTS, behavior=True, max_new_tokens=limit))
    assert set(replies.outcome) == {"cut_off"} and "It is Italy." in replies.said[0]


def test_template_arguments_reach_the_template_and_the_record():
    quiet, thinking = model_of("switch"), model_of("switch", chat_template_kwargs={"enable_thinking": True})
    assert quiet.tokens(asking("Orm"))[-3:] == ["</think>", "\n", "\n"]
    assert thinking.tokens(asking("Orm"))[-1] == "<|assistant|>"
    assert mi.capture(quiet, FACTS, "a.h5").meta["model"]["chat_template_kwargs"] == {"enable_thinking": False}
    with pytest.raises(mi.LumosError, match="enable_thinking was False, is now True"):
        mi.capture(thinking, FACTS, "a.h5")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"enable_thinkng": True}, "no argument 'enable_thinkng'. Did you mean 'enable_thinking'"),
        ({"add_generation_prompt": False}, "cannot set add_generation_prompt"),
        ("enable_thinking", "is a dict"),
    ],
)
def test_an_argument_that_would_do_nothing_is_refused(given, message):
    with pytest.raises(mi.LumosError, match=message):
        tiny_chat_model(TEMPLATES["switch"], chat_template_kwargs=given)
    with pytest.raises(mi.LumosError, match="no chat template"):
        tiny_model(chat_template_kwargs={"enable_thinking": True})


def test_the_date_is_fixed_and_recorded():
    dated = "{% set f = '%d %b %Y' %}{% if strftime_now is defined %}{{ strftime_now(f) }}{% endif %}" + layout()
    for day in (1, 2):
        with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
            clock.now.return_value = datetime.datetime(2031, 5, day)
            model = tiny_chat_model(dated)
            assert model.tokenizer.apply_chat_template(asking("a"), tokenize=False).startswith(f"0{day} May 2031")
            with mi.capture(model, toy_facts(12), "a.h5") as store:
                assert store.meta["format"]["pattern"].startswith("01 Jan 2025<|user|>")
                assert store.meta["model"]["chat_template_kwargs"] == {"date": "2025-01-01"}
    later = tiny_chat_model(dated, chat_template_kwargs={"date": "2026-03-04"})
    assert "".join(later.tokens(asking("a"))).startswith("04 Mar 2026")


def test_system_text_that_the_template_joins_to_the_last_turn_survives_a_prefill():
    template = (
        "{% for m in messages[1:] %}{{ '[INST]' + (messages[0].content + ' ' if loop.last else '') + m.content + "
        "'[/INST]' if m.role == 'user' else m.content + eos_token }}{% endfor %}"
    )
    messages = [{"role": "system", "content": "Be brief."}, *asking("Orm", "It is")]
    assert "".join(tiny_chat_model(template).tokens(messages)) == "[INST]Be brief. Orm?[/INST]It is"
