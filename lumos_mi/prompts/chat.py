"""A tokenizer's chat template: how it renders messages, marks a thought and ends a turn.

All of that is read from the template's own rendering of a made-up exchange, so no model needs an entry here.
"""

import datetime
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from jinja2 import Environment, TemplateError, nodes

from lumos_mi.core.errors import InputError, ModelError, suggestion, warn
from lumos_mi.facts.templates import Span
from lumos_mi.facts.thoughts import USUAL_MARKS, Marks
from lumos_mi.prompts.rows import Format, Opening, Text

# A template that prints today's date gets this one, so that a result is the same on every day.
DATE = "2025-01-01"
_THINKING_OFF = {"enable_thinking": False, "thinking": False, "thinking_budget": 0}
_THINKING_ON = {"enable_thinking": True, "thinking": True, "thinking_budget": -1}
_OURS = ("messages", "add_generation_prompt", "continue_final_message", "tokenize", "chat_template")
# transformers passes no function on to a template, so the template gets a macro that hides the real clock.
_CLOCK = "{%- macro strftime_now(format) -%}{{ fixed_dates[format] }}{%- endmacro -%}"
_QUESTION, _THOUGHT, _MADE_UP_REPLY, _NEXT = (f"\ufdd2{number}" for number in range(4))
_ASKED = {"role": "user", "content": _QUESTION}
_REPLIED = {"role": "assistant", "content": _MADE_UP_REPLY}
Messages: TypeAlias = Sequence[Mapping[str, str]]

ROLES = ("system", "user", "assistant")
# Unicode sets these aside for a program's own use, so no text holds them.
_OPEN, _CLOSE, _REPLY = "\ufdd0", "\ufdd1", "\ufdd2"
_MARKER = re.compile(r"<\|\w+\|>")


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
        if has_thought and (closing := rest.partition(_MADE_UP_REPLY)[0].strip()):
            # Where the generation prompt itself opens the thought, the mark is its last tag.
            opening = before.removeprefix(cue).strip() or before[max(before.rfind("<"), 0) :].strip()
            return Marks(opening, closing), *USUAL_MARKS
        # Some templates open a thought for the model, and drop it from every reply that they are given.
        unreasoned = self._after(_QUESTION, [_ASKED, _REPLIED], **thinking).partition(_MADE_UP_REPLY)[0]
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
            after = self._after(_MADE_UP_REPLY, [_ASKED, _REPLIED, *later]).partition(_NEXT)[0]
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


def checked_messages(messages: Sequence[Any], place: str) -> None:
    for number, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("content"), str):
            raise InputError(
                f"{place} has {str(message)[:80]} as message {number}. A message is a dict with a role and a text, "
                'such as {"role": "user", "content": "Where is Kyoto?"}.'
            )
        if message.get("role") not in ROLES:
            raise InputError(
                f"{place} has the role {message.get('role')!r} in message {number}. Use {', '.join(ROLES)}."
            )
        if any(mark in message["content"] for mark in (_OPEN, _CLOSE, _REPLY)):
            raise InputError(f"{place} holds one of U+FDD0 to U+FDD2 in message {number}, which are not characters.")
    if not any(message["role"] == "user" for message in messages):
        raise InputError(f"{place} has no message from the user, so there is nothing to reply to.")


def chat_text(template: ChatTemplate, messages: Messages) -> Text:
    """The conversation, ready for the model's reply. A last assistant message is a prefill, which is left open.

    `literal` has a span for each message that is not empty.
    """
    history = list(messages)
    prefill = history.pop()["content"] if history[-1]["role"] == "assistant" else ""
    marked = [{**message, "content": _marked(message["content"])} for message in history]
    said, closed, cue = template.render(marked, cued=True).rpartition(_CLOSE)
    text, spans = _unmarked(said + closed)
    if len(spans) != sum(bool(message["content"].strip()) for message in history):
        raise ModelError(
            "The chat template drops or repeats a message, as some do with system text. Leave that message out, "
            "or pass chat=False (--no-chat)."
        )
    opening = Opening(text + cue, text + _reply_start(template, marked, cue))
    _warn_of_markers(template.tokenizer, opening.cue, spans, [message["content"] for message in messages])
    system = "\n".join(message["content"] for message in history if message["role"] == "system")
    shots = sum(message["role"] == "assistant" for message in history)
    # The empty span keeps what is added later literal, even if every message is empty.
    literal = tuple(spans) or ((0, 0),)
    cued = Text(opening.cue, Format(True, False, system, shots), literal=literal, opens_reply=True, opening=opening)
    return cued.then(prefill)


def _reply_start(template: ChatTemplate, marked: Messages, cue: str) -> str:
    """What stands between the last message and the first word of a reply to it. `cue` is the generation prompt."""
    before, has_reply, _ = template.render([*marked, {"role": "assistant", "content": _REPLY}]).partition(_REPLY)
    start = before.rpartition(_CLOSE)[2]
    # Some generation prompts hold an empty thought that the template leaves out of finished replies.
    has_thought = cue.rstrip().endswith(tuple(marks.closing for marks in template.thought_marks))
    return cue if not has_reply or (has_thought and not start.startswith(cue)) else start


def _marked(content: str) -> str:
    """The marks go inside any white space at the ends, which templates may trim."""
    return re.sub(r"\S(?:.*\S)?", lambda words: _OPEN + words[0] + _CLOSE, content, count=1, flags=re.DOTALL)


def _unmarked(rendered: str) -> tuple[str, list[Span]]:
    text, spans = "", []
    for index, piece in enumerate(re.split(f"[{_OPEN}{_CLOSE}]", rendered)):
        if index % 2:
            spans.append((len(text), len(text) + len(piece)))
        text += piece
    return text, spans


def _warn_of_markers(tokenizer: Any, text: str, spans: Sequence[Span], contents: Sequence[str]) -> None:
    """OLMo 2 marks turns with ordinary text, such as <|user|>, so no tokenisation can tell a typed one apart."""
    if not (typed := {marker for content in contents for marker in _MARKER.findall(content)}):
        return
    in_template = {found[0] for found in _MARKER.finditer(text) if not any(a <= found.start() < b for a, b in spans)}
    special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    for marker in sorted((typed & in_template) - special):
        warn(f"A message holds {marker}. This chat template marks turns with that text, so it may read as a new turn.")
