"""The token at which a reply parts from the answer, and the prompts to compare it with."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float

from lumos_mi.causal.runner import last_states
from lumos_mi.core.errors import InputError
from lumos_mi.core.text import shared_length
from lumos_mi.experiments.explore.steps import other_word
from lumos_mi.facts.grader.english import SENTENCE_END
from lumos_mi.facts.grading import new_name
from lumos_mi.facts.mentions import readable, spans_of
from lumos_mi.models.model import Model
from lumos_mi.prompts.inputs import Given
from lumos_mi.prompts.rows import Row, Text

# Fewer words than this after the last sentence are a cue, such as "A:", and no question of their own.
_FEWEST_WORDS = 3
_NEXT_CHOICES = 20
_ARTICLE = re.compile(r"(?i)(?:\b(?:the|an?) )?[*\"]*$")


@dataclass(frozen=True)
class Fork:
    """`row` ends just before the first token at which the answer and its rival differ. Those are `tokens`.

    Attributes:
        lead_in: The words of the reply before its answer, such as "It is in", which the row includes.
        shared: The tokens with which both answers begin, which it includes too.
    """

    row: Row
    tokens: tuple[int, int]
    lead_in: str
    shared: tuple[int, ...]


def _lead_in(text: Text, reply: str, names: list[str]) -> str:
    """The reply's first sentence, up to the answer or the given rival; or in a chat, up to the name that it gives."""
    first = SENTENCE_END.split(reply)[0]
    if starts := [start for name in names for start, _ in spans_of(name.strip(), first)]:
        return first[: min(starts)].rstrip()
    name = new_name(readable(first.lstrip()), readable(text.own_words)) if text.opens_reply else ""
    # The article in "It is in the Alps" belongs to that answer.
    return _ARTICLE.sub("", first[: min((start for start, _ in spans_of(name, first)), default=0)]).rstrip()


def find_fork(model: Model, text: Text, reply: str, answer: str, rival: str | None, space: bool | None) -> Fork:
    lead_in = _lead_in(text, reply, [answer, *filter(None, [rival])])
    led = text.then(lead_in.lstrip() if text.opens_reply else lead_in)
    led = led.about(text.text[slice(*text.subject)]) if text.subject else led
    (right,) = model.encode([led], [answer], space)
    start, wanted = right.prompt_length, right.ids[right.prompt_length :]
    if rival is None:
        (own,) = model.continue_rows([right.prompt], len(wanted), lambda _, made: made[-1] != wanted[len(made) - 1])
    else:
        own = list(model.encode([led], [rival], space)[0].ids[start:])
    shared = shared_length(wanted, own)
    if shared < min(len(wanted), len(own)):
        return Fork(_until(right, shared), (wanted[shared], own[shared]), lead_in, wanted[:shared])
    if rival is not None:
        raise InputError(f"{answer!r} and {rival!r} have no token at which they differ. Add a full stop to both.")
    likeliest = np.argsort(-next_logprobs(model, right.prompt)[-1], kind="stable")[:_NEXT_CHOICES].tolist()
    return Fork(right.prompt, (wanted[0], other_word(model, wanted[0], likeliest)), lead_in, ())


def _until(row: Row, shared: int) -> Row:
    return replace(row, ids=row.ids[: row.prompt_length + shared], prompt_length=row.prompt_length + shared)


def same_fork(model: Model, text: Text, fork: Fork) -> Row:
    """Another prompt, brought to the same point of the reply."""
    (row,) = model.encode([text.then(fork.lead_in.lstrip() if text.opens_reply else fork.lead_in)])
    return _until(row.extended(fork.shared), len(fork.shared))


def next_logprobs(model: Model, row: Row) -> Float[np.ndarray, "layer vocab"]:
    """The logit lens at the row's last token."""
    return model.logits(last_states(model, [row], range(model.n_layers))[0]).log_softmax(-1).numpy()


def without_context(prompt: Any, subject: str | None) -> Given | None:
    """The prompt from the sentence that asks: the last with the subject, or else the last question or sentence."""
    if isinstance(prompt, str):
        return own if (own := _question(prompt, subject)) != prompt else None
    turns = [index for index, message in enumerate(prompt) if message["role"] == "user"]
    is_prefilled = bool(subject and turns[-1] + 1 < len(prompt) and spans_of(subject, prompt[-1]["content"]))
    # A last turn such as "Are you sure?" means nothing alone, so only the subject can tell which of several asks.
    asking = [index for index in turns if subject and spans_of(subject, prompt[index]["content"])]
    asking = turns if is_prefilled or len(turns) == 1 else asking
    if not asking:
        return None
    asked, prefill = prompt[asking[-1]], prompt[turns[-1] + 1 :]
    system = [message for message in prompt[: asking[-1]] if message["role"] == "system"]
    found = [*system, {**asked, "content": _question(asked["content"], None if is_prefilled else subject)}, *prefill]
    return found if found != list(prompt) else None


def _question(text: str, subject: str | None) -> str:
    ends = [found.end() for found in SENTENCE_END.finditer(text)]
    starts = [0, *(end for end in ends if len(re.findall(r"\w+", text[end:])) >= _FEWEST_WORDS)]
    anchors = [start for start, _ in spans_of(subject or "", text)] or [
        found.start() for found in re.finditer(r"\?", text)
    ]
    start = max(start for start in starts if start <= (anchors or [len(text)])[-1])
    return text[start:].lstrip() if start else text
