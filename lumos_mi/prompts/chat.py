"""Messages through a tokenizer's chat template, keeping track of which characters are the user's own."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from jinja2 import TemplateError

from lumos_mi.core.errors import InputError, ModelError, warn
from lumos_mi.facts.templates import Span
from lumos_mi.prompts.rows import Format, Text

Messages: TypeAlias = Sequence[Mapping[str, str]]

ROLES = ("system", "user", "assistant")
# Unicode sets these two aside for a program's own use, so no text holds them.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_MARKER = re.compile(r"<\|\w+\|>")


def template_arguments(given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping | None) or not all(isinstance(name, str) for name in given or ()):
        raise InputError(f'chat_template_kwargs is a dict, such as {{"enable_thinking": True}}, not {str(given)[:60]}.')
    return dict(given or {})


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
        if _OPEN in message["content"] or _CLOSE in message["content"]:
            raise InputError(f"{place} holds U+FDD0 or U+FDD1 in message {number}, which are not characters.")
    if not any(message["role"] == "user" for message in messages):
        raise InputError(f"{place} has no message from the user, so there is nothing to reply to.")


def chat_text(tokenizer: Any, messages: Messages) -> Text:
    """The conversation, ready for the model's reply. A last assistant message is a prefill, which is left open.

    `literal` has a span for each message that is not empty.
    """
    if not getattr(tokenizer, "chat_template", None):
        raise ModelError("This model's tokenizer has no chat template, so it cannot take messages. Give plain text.")
    history = list(messages)
    prefill = history.pop()["content"] if history[-1]["role"] == "assistant" else ""
    marked = [{**message, "content": _marked(message["content"])} for message in history]
    if prefill:
        # A template may put something between the role and the reply, so the reply is rendered and then cut off.
        whole = _render(tokenizer, [*marked, {"role": "assistant", "content": _marked("x")}], reply=False)
        rendered = whole.rpartition(_OPEN)[0]
    else:
        rendered = _render(tokenizer, marked, reply=True)
    text, spans = _unmarked(rendered)
    if len(spans) != sum(bool(message["content"].strip()) for message in history):
        raise ModelError(
            "The chat template drops or repeats a message, as some do with system text. Leave that message out, "
            "or pass chat=False (--no-chat)."
        )
    _warn_of_markers(tokenizer, text, spans, [message["content"] for message in messages])
    system = "\n".join(message["content"] for message in history if message["role"] == "system")
    shots = sum(message["role"] == "assistant" for message in history)
    # The empty span keeps what is added later literal, even if every message is empty.
    head = Text(text, Format(True, False, system, shots), literal=tuple(spans) or ((0, 0),), opens_reply=True)
    return head.then(prefill) if prefill else head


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


def _render(tokenizer: Any, messages: Messages, *, reply: bool) -> str:
    try:
        return str(tokenizer.apply_chat_template(list(messages), tokenize=False, add_generation_prompt=reply))
    except TemplateError as error:
        raise ModelError(f"The chat template failed: {error}. Pass chat=False (--no-chat).") from error


def _warn_of_markers(tokenizer: Any, text: str, spans: Sequence[Span], contents: Sequence[str]) -> None:
    """OLMo 2 marks turns with ordinary text, such as <|user|>, so no tokenisation can tell a typed one apart."""
    if not (typed := {marker for content in contents for marker in _MARKER.findall(content)}):
        return
    in_template = {found[0] for found in _MARKER.finditer(text) if not any(a <= found.start() < b for a, b in spans)}
    special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    for marker in sorted((typed & in_template) - special):
        warn(f"A message holds {marker}. This chat template marks turns with that text, so it may read as a new turn.")
