"""What a tokenizer's chat template does: how it renders, how it marks a thought, and how it ends a turn.

All of that is read from the template's own rendering of a made-up exchange, so no model needs an entry here.
"""

import datetime
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import Environment, TemplateError, nodes

from lumos_mi.core.errors import InputError, ModelError, suggestion
from lumos_mi.facts.thoughts import USUAL_MARKS, Marks

# A template that prints today's date gets this one, so that a result is the same on every day.
DATE = "2025-01-01"
_THINKING_OFF = {"enable_thinking": False, "thinking": False, "thinking_budget": 0}
_THINKING_ON = {"enable_thinking": True, "thinking": True, "thinking_budget": -1}
_OURS = ("messages", "add_generation_prompt", "continue_final_message", "tokenize", "chat_template")
# transformers passes no function on to a template, so the template gets a macro that hides the real clock.
_CLOCK = "{%- macro strftime_now(format) -%}{{ fixed_dates[format] }}{%- endmacro -%}"
_QUESTION, _THOUGHT, _REPLY, _NEXT = (f"\ufdd2{number}" for number in range(4))
_ASKED = {"role": "user", "content": _QUESTION}
_REPLIED = {"role": "assistant", "content": _REPLY}


class Endings(NamedTuple):
    """What ends the model's turn: tokens of their own, or ordinary text such as "\\n### User:"."""

    tokens: frozenset[int] = frozenset()
    texts: tuple[str, ...] = ()


def template_arguments(given: Any) -> dict[str, Any]:
    """The user's arguments, checked as far as they can be without the template."""
    if not isinstance(given, Mapping | None) or not all(isinstance(name, str) for name in given or ()):
        raise InputError(f'chat_template_kwargs is a dict, such as {{"enable_thinking": True}}, not {str(given)[:60]}.')
    if ours := [name for name in given or () if name in _OURS]:
        raise InputError(f"chat_template_kwargs cannot set {ours[0]}, which follows from the prompt.")
    return dict(given or {})


class ChatTemplate:
    """`arguments` are all that the template gets beside the messages: the user's own, and our defaults."""

    def __init__(self, tokenizer: Any, given: Mapping[str, Any]) -> None:
        if not getattr(tokenizer, "chat_template", None):
            raise ModelError(
                "This model's tokenizer has no chat template, so it takes neither messages nor chat_template_kwargs. "
                "Give plain text."
            )
        self.tokenizer, self._source = tokenizer, str(tokenizer.get_chat_template())
        tree = _parsed(self._source)
        self._reads = {name.name for name in tree.find_all(nodes.Name) if name.ctx == "load"}
        self._reads |= {"date"} if "strftime_now" in self._reads else set()
        if unread := [name for name in given if name not in self._reads]:
            raise ModelError(
                f"This model's chat template takes no argument {unread[0]!r}.{suggestion(unread[0], self._reads)}"
            )
        self.arguments = ({} if given.keys() & _THINKING_OFF else self._taken(_THINKING_OFF)) | dict(given)
        self._dates = {}
        if "strftime_now" in self._reads:
            self._source = _CLOCK + self._source
            self._dates = _dates(tree, self.arguments.setdefault("date", DATE))

    def _taken(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in arguments.items() if name in self._reads}

    def render(self, messages: Sequence[Mapping[str, str]], *, cued: bool = False, **more: Any) -> str:
        """With `cued`, the text goes on to the template's generation prompt."""
        arguments = self.arguments | more | {"chat_template": self._source, "fixed_dates": self._dates}
        try:
            text = self.tokenizer.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=cued, **arguments
            )
        except (TemplateError, TypeError) as error:
            raise ModelError(f"The chat template failed: {error}. Pass chat=False (--no-chat).") from error
        return str(text)

    def _after(self, word: str, messages: Sequence[Mapping[str, str]], **how: Any) -> str:
        """What the template writes after a word of the made-up exchange; or "" if it will not render that."""
        with suppress(ModelError):
            return self.render(messages, **how).partition(word)[2]
        return ""

    @cached_property
    def thought_marks(self) -> tuple[Marks, ...]:
        """The template's own marks, where it shows any, and then the usual ones."""
        thinking = self._taken(_THINKING_ON)
        cue = self._after(_QUESTION, [_ASKED], cued=True, **thinking)
        reasoned = _REPLIED | dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _THOUGHT)
        before, has_thought, rest = self._after(_QUESTION, [_ASKED, reasoned], **thinking).partition(_THOUGHT)
        if has_thought and (closing := rest.partition(_REPLY)[0].strip()):
            # Where the generation prompt itself opens the thought, the mark is its last tag.
            opening = before.removeprefix(cue).strip() or before[max(before.rfind("<"), 0) :].strip()
            return Marks(opening, closing), *USUAL_MARKS
        # Some templates open a thought for the model, and drop it from every reply that they are given.
        unreasoned = self._after(_QUESTION, [_ASKED, _REPLIED], **thinking).partition(_REPLY)[0]
        if tag := re.fullmatch(r"\s*<([\w:]+)>\s*", cue.removeprefix(unreasoned)):
            return Marks(f"<{tag[1]}>", f"</{tag[1]}>"), *USUAL_MARKS
        return USUAL_MARKS

    @cached_property
    def endings(self) -> Endings:
        """Whatever first follows a reply: as the last message, and before another turn."""
        added = {token.content: number for number, token in self.tokenizer.added_tokens_decoder.items()}
        added = {text: number for text, number in added.items() if text.strip()}
        tokens, texts = set(), set()
        for later in ([], [{"role": "user", "content": _NEXT}]):
            after = self._after(_REPLY, [_ASKED, _REPLIED, *later]).partition(_NEXT)[0]
            starts = {text: after.index(text) for text in added if text in after}
            first = min(starts, key=lambda text: (starts[text], -len(text)), default=None)
            if line := re.match(r"\s*\S(?:.*\S)?", after if first is None else after[: starts[first]]):
                texts.add(line[0])
            elif first is not None:
                tokens.add(first)
        # gpt-oss ends an earlier turn, and a thought, with the same token.
        tokens -= {text for text in tokens if self.thought_marks[0].closing.startswith(text)}
        return Endings(frozenset(added[text] for text in tokens), tuple(sorted(texts)))


def _parsed(source: str) -> nodes.Template:
    try:
        # transformers' own tag marks the tokens to train on, and prints nothing.
        untagged = re.sub(r"\{%[-+]?\s*(?:end)?generation\s*[-+]?%\}", "", source)
        return Environment(extensions=["jinja2.ext.loopcontrols"]).parse(untagged)
    except TemplateError as error:
        raise ModelError(f"The chat template failed: {error}. Pass chat=False (--no-chat).") from error


def _dates(tree: nodes.Template, date: object) -> dict[str, str]:
    """The date in every format that the template holds."""
    try:
        day = datetime.date.fromisoformat(str(date))
    except ValueError:
        raise InputError(f"The chat template's date must be written like {DATE}, not {str(date)[:40]!r}.") from None
    dates = {}
    for constant in tree.find_all(nodes.Const):
        if isinstance(constant.value, str) and "%" in constant.value:
            with suppress(ValueError):
                dates[constant.value] = day.strftime(constant.value)
    return dates
