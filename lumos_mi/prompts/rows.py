"""A prompt at its two stages: a `Text` with spans of characters, and a `Row` with spans of tokens."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lumos_mi.core.errors import InputError, counted
from lumos_mi.facts.mentions import spans_of
from lumos_mi.facts.templates import Span


class Format(NamedTuple):
    """What surrounds a fact in the model's input. States differ between formats, and so does what is fitted on them.

    `leading_token` is always False in a chat, where the template decides how the input begins.
    """

    chat: bool = False
    leading_token: bool = False
    system: str = ""
    shots: int = 0

    @classmethod
    def recorded(cls, request: dict[str, Any]) -> "Format":
        """The format of a store or a run, from its saved request."""
        if record := request.get("format"):
            return cls(*(record[name] for name in cls._fields))
        if request.get("chat"):
            return cls(chat=True)
        return cls(leading_token=bool(request["model"]["leading_tokens"]["facts" if "facts" in request else "texts"]))

    def __str__(self) -> str:
        parts = [] if self.chat else ["a leading token" if self.leading_token else "no leading token"]
        if self.system:
            parts.append(f"the system text {self.system!r}")
        if self.shots:
            parts.append(counted(self.shots, "worked example"))
        kind = "chat turns" if self.chat else "plain text"
        return f"{kind} with {' and '.join(parts)}" if parts else kind

    def advice(self, used: "Format") -> str:
        """How to get from the format that was `used` to this one."""
        if self._replace(leading_token=used.leading_token) == used:
            return f"Load the model with bos={self.leading_token}."
        settings = f"chat={self.chat}, shots={self.shots}, system={self.system or None!r}"
        return f"Ask as it was asked then: give facts with {settings}, or build the same prompt yourself."


def format_change(old: dict[str, Any], new: dict[str, Any]) -> str:
    """How two saved requests differ in their format, for a message; or "" if that is not where they differ."""
    if not (old.get("format") or new.get("format")) or not {"model", "facts"} <= old.keys() & new.keys():
        return ""
    before, after = Format.recorded(old), Format.recorded(new)
    return f"the format was {before}, is now {after}" if before != after else ""


class Opening(NamedTuple):
    """A conversation up to the model's turn, as its chat template renders it.

    Attributes:
        cue: It ends in the generation prompt, from where the model writes.
        start: It ends where the reply's own words begin, which may be after a space or an empty thought.
    """

    cue: str
    start: str


@dataclass(frozen=True)
class Text:
    """What is tokenised. Spans are half-open, and count characters.

    Attributes:
        leading: The tokens that go before the text.
        literal: The user's own words. A control token that is spelled there stays text.
        asking: How many characters are the prompt. It is None where the whole text is, and 0 where nothing is.
        answer: The answer, where the text has one.
        statement: A fact's own sentence, without worked examples or closing punctuation.
        opening: In a chat with no prefill, the two ways in which the conversation ends.
        opens_reply: Whether the text is its opening's cue. Any words that are added go after its `start` instead.
        earlier: The subject's mentions before `subject`, which is the prompt's last.
    """

    text: str
    format: Format
    leading: tuple[int, ...] = ()
    literal: tuple[Span, ...] = ()
    subject: Span | None = None
    asking: int | None = None
    answer: Span | None = None
    statement: Span | None = None
    opens_reply: bool = False
    earlier: tuple[Span, ...] = ()
    opening: Opening | None = None

    @property
    def prompt(self) -> "Text":
        """What the model is given to continue."""
        asked = replace(self, text=self.text[: self.asking], asking=None, answer=None, statement=None)
        if self.opening is None or asked.text.rstrip(" ") != self.opening.start.rstrip(" "):
            return asked
        literal = tuple(span for span in self.literal if span[0] < len(asked.text.rstrip(" "))) or ((0, 0),)
        return replace(asked, text=self.opening.cue, literal=literal, opens_reply=True)

    @property
    def at_reply(self) -> "Text":
        """The text as far as the reply's first word, if it opens one."""
        return replace(self, text=self.opening.start, opens_reply=False) if self.opens_reply and self.opening else self

    @property
    def own_words(self) -> str:
        """The text with the chat template's characters blanked out."""
        if not self.format.chat:
            return self.text
        return "".join(c if any(a <= i < b for a, b in self.literal) else " " for i, c in enumerate(self.text))

    def about(self, subject: str) -> "Text":
        """A user's prompt, with each mention of these words marked as its subject."""
        if not (found := spans_of(subject.strip(), self.own_words)):
            raise InputError(f"The prompt {self.own_words.strip()[:200]!r} does not hold {subject!r} as whole words.")
        return replace(self, subject=found[-1], earlier=tuple(found[:-1]))

    def until_answer_ends(self) -> "Text":
        return self if self.answer is None else replace(self, text=self.text[: self.answer[1]])

    def parted(self, separator: str) -> "Text":
        """For an encoder-decoder, the text with a separator after its prompt. A raw text may bring its own."""
        found = (match.start() for match in re.finditer(re.escape(separator), self.text))
        if not separator or any(not any(a <= start < b for a, b in self.literal) for start in found):
            return self
        at = len(self.text) if self.asking is None else self.asking

        def moved(span: Span) -> Span:
            return span[0] + len(separator) * (span[0] >= at), span[1] + len(separator) * (span[1] > at)

        halves = ((max(a, low), min(b, high)) for a, b in self.literal for low, high in ((0, at), (at, len(self.text))))
        return replace(
            self,
            text=self.text[:at] + separator + self.text[at:],
            literal=tuple(moved(span) for span in halves if span[0] < span[1]),
            asking=self.asking and at + len(separator),
            earlier=tuple(map(moved, self.earlier)),
            subject=self.subject and moved(self.subject),
            answer=self.answer and moved(self.answer),
            statement=self.statement and moved(self.statement),
        )

    def then(self, more: str) -> "Text":
        """The text with more words after it. They are literal if any part of the text is."""
        if not more:
            return self
        text = self.at_reply.text
        literal = (*self.literal, (len(text), len(text) + len(more))) if self.literal else ()
        return replace(self, text=text + more, literal=literal, opens_reply=False)


@dataclass(frozen=True)
class Row:
    """One sequence to run.

    Attributes:
        offsets: Each token's characters in `text`; the leading token has none.
        prompt_length: Tokens from here on are an answer or a continuation.
        subject: The tokens of the subject's last mention in the prompt, half-open, where it is known.
        earlier: Those of its other mentions.
        source: Which of the caller's texts this row comes from.
        scored_from: The first token that is scored, where that is not the answer's first.
    """

    ids: tuple[int, ...]
    text: str
    offsets: tuple[Span, ...]
    prompt_length: int
    subject: Span | None = None
    source: int = 0
    scored_from: int | None = None
    format: Format | None = None
    earlier: tuple[Span, ...] = ()

    @property
    def mentions(self) -> tuple[Span, ...]:
        return (*self.earlier, self.subject) if self.subject else ()

    def subject_tokens(self) -> list[int]:
        """The positions of every mention."""
        self.position("subject_last")
        return sorted({position for span in self.mentions for position in range(*span)})

    def tokens_in(self, characters: Span) -> Span:
        """The tokens that overlap a span. One character may be several tokens, or none."""
        start, end = characters
        inside = [index for index, (a, b) in enumerate(self.offsets) if a < end and b > start]
        if not inside:
            raise InputError(f"{self.text[start:end]!r} has no tokens in {self.text[:200]!r}.")
        return inside[0], inside[-1] + 1

    def position(self, role: str) -> int:
        """The token that plays one of the prompt's roles."""
        if role == "prompt_last":
            return self.prompt_length - 1
        if self.subject is None:
            raise InputError(
                f"The position {role} needs a subject, and none is known for {self.text[:60]!r}. Only facts have one. "
                "For a prompt of your own, give the subject's words as at=, or an index into model.tokens(prompt)."
            )
        return self.subject[0] if role == "subject_first" else self.subject[1] - 1

    @property
    def prompt(self) -> "Row":
        return replace(self, ids=self.ids[: self.prompt_length])

    @property
    def asked(self) -> str:
        """The prompt's text, without any answer."""
        return self.text[: max((stop for _, stop in self.offsets[: self.prompt_length]), default=0)]

    @property
    def scored(self) -> range:
        return range(self.prompt_length if self.scored_from is None else self.scored_from, len(self.ids))

    def until(self, position: int) -> "Row":
        """The row as the model has it when it predicts the token after this one."""
        return replace(self, ids=self.ids[: position + 1])

    def extended(self, tokens: Sequence[int]) -> "Row":
        return replace(self, ids=(*self.ids, *tokens))
