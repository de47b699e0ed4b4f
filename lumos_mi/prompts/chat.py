"""Messages through a tokenizer's chat template, keeping track of which characters are the user's own."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from lumos_mi.core.errors import InputError, ModelError, warn
from lumos_mi.facts.templates import Span
from lumos_mi.prompts.chat_template import ChatTemplate
from lumos_mi.prompts.rows import Format, Opening, Text

Messages: TypeAlias = Sequence[Mapping[str, str]]

ROLES = ("system", "user", "assistant")
# Unicode sets these aside for a program's own use, so no text holds them.
_OPEN, _CLOSE, _REPLY = "\ufdd0", "\ufdd1", "\ufdd2"
_MARKER = re.compile(r"<\|\w+\|>")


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
