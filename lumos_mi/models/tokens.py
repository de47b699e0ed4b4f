"""Text to token rows: the leading token, spans, and where a prompt ends and its answer begins."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from lumos_mi.core.errors import InputError, ModelError
from lumos_mi.core.files import digest
from lumos_mi.facts.templates import Span, Statement

_NO_SPACE_AFTER = "\n\t([{\u201c\u2018"
_NO_SPACE_BEFORE = "\n\t.,;:!?)]}"


class TooLongError(InputError):
    """`source` is the number of the text that does not fit."""

    source: int


@dataclass(frozen=True)
class Row:
    """One sequence to run.

    Attributes:
        offsets: Each token's characters in `text`; the leading token has none.
        prompt_length: Tokens from here on are an answer or a continuation.
        subject: The subject's tokens, half-open, where it is known.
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
            raise InputError(f"The position {role} needs a subject, and none is known for {self.text[:60]!r}.")
        return self.subject[0] if role == "subject_first" else self.subject[1] - 1

    @property
    def prompt(self) -> "Row":
        return replace(self, ids=self.ids[: self.prompt_length])

    @property
    def scored(self) -> range:
        return range(self.prompt_length if self.scored_from is None else self.scored_from, len(self.ids))

    def extended(self, tokens: Sequence[int]) -> "Row":
        return replace(self, ids=(*self.ids, *tokens))


def as_texts(texts: str | Sequence[str], what: str) -> list[str]:
    listed = [texts] if isinstance(texts, str) else list(texts)
    if not listed:
        raise InputError(f"No {what}s were given.")
    for index, text in enumerate(listed):
        if not isinstance(text, str):
            raise InputError(f"The {what} at index {index} is {text!r}, which is not text.")
    return listed


def join(prompt: str, answer: str) -> str:
    """A prompt and its answer with one space between, whichever of them brought it, where one belongs."""
    head, tail = prompt.rstrip(" "), answer.lstrip(" ")
    opens_quote = head[-1:] in ('"', "'") and head[-2:-1] in ("", " ", "\n")
    unspaced = not head or head[-1] in _NO_SPACE_AFTER or opens_quote or "\u3000" <= head[-1] <= "\u9fff"
    closes = tail[:1] in _NO_SPACE_BEFORE and not tail[1:2].isalnum()
    had_space = head != prompt or tail != answer
    return head + (" " if had_space or not (unspaced or closes) else "") + tail


class Encoder:
    """A tokenizer, with one rule for the leading token on every path."""

    def __init__(self, tokenizer: Any, bos: bool | None, context: int | None) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise ModelError("The tokenizer must be a fast one, since spans come from its character offsets.")
        self.tokenizer = tokenizer
        self._context = context
        token = tokenizer.bos_token_id if tokenizer.bos_token_id is not None else tokenizer.eos_token_id
        if token is None and bos:
            raise ModelError("bos=True needs a BOS or end-of-text token, and this tokenizer has neither.")
        bare, wrapped = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
        own, forced = tuple(wrapped[: wrapped.index(bare[0])]), () if token is None else (token,)
        self.text_lead: tuple[int, ...] = own if bos is None else forced if bos else ()
        self.fact_lead: tuple[int, ...] = () if bos is False else forced

    def fingerprint(self) -> str:
        """A hash of the vocabulary and splitting rules. Tokens added since loading show in the count."""
        return digest([self._rules, len(self.tokenizer)])[:16]

    @cached_property
    def _rules(self) -> str:
        rules = json.loads(self.tokenizer.backend_tokenizer.to_str())
        return digest(json.dumps([rules.get(key) for key in ("normalizer", "pre_tokenizer", "model")], sort_keys=True))

    def encode(self, texts: Sequence[str], *, facts: bool = False) -> list[Row]:
        """Rows for raw texts or, with `facts`, for statements, where "<|endoftext|>" is only text."""
        lead = self.fact_lead if facts else self.text_lead
        encoded = self.tokenizer(
            list(texts),
            add_special_tokens=False,
            return_offsets_mapping=True,
            return_attention_mask=False,
            split_special_tokens=facts,
            verbose=False,
        )
        rows = []
        for index, (text, ids, offsets) in enumerate(
            zip(texts, encoded["input_ids"], encoded["offset_mapping"], strict=True)
        ):
            added = () if tuple(ids[: len(lead)]) == lead and not facts else lead
            whole = (*added, *ids)
            if not whole:
                raise InputError(f"The text at index {index} is empty, and there is no leading token.")
            rows.append(Row(whole, text, ((0, 0),) * len(added) + tuple(offsets), len(whole), source=index))
            self.require_room(rows[-1])
        return rows

    def require_room(self, row: Row, more: int = 0) -> None:
        if more > self.room(row):
            extra = f", plus {more} to generate," if more else ""
            error = TooLongError(
                f"{row.text[:60]!r} is {len(row.ids)} tokens long{extra} and the model's context is "
                f"{self._context}. Shorten it: nothing is cut silently."
            )
            error.source = row.source
            raise error

    def room(self, row: Row) -> int:
        return (self._context or 2**31) - len(row.ids)

    def pairs(self, prompts: Sequence[str], answers: Sequence[str]) -> list[Row]:
        """Each prompt and answer encoded as one text. A token that straddles the two is the answer's."""
        for index, answer in enumerate(answers):
            if not answer.strip(" "):
                raise InputError(f"The answer at index {index} is empty, so there is nothing to score.")
        return self._split(self.encode([join(*pair) for pair in zip(prompts, answers, strict=True)]), prompts)

    def _split(self, rows: Sequence[Row], prompts: Sequence[str]) -> list[Row]:
        paired = []
        for row, prompt in zip(rows, prompts, strict=True):
            start = row.tokens_in((len(prompt.rstrip(" ")), len(row.text)))[0]
            # Some tokenizers give a bare space an empty span at the start of the next word.
            while start and row.offsets[start - 1][0] >= max(len(prompt.rstrip(" ")), 1):
                start -= 1
            if start == 0:
                raise InputError(
                    f"The answer at index {row.source} starts at the first token of {row.text[:60]!r}, which "
                    "nothing predicts. Give a prompt, or load the model with bos=True."
                )
            paired.append(replace(row, prompt_length=start))
        return paired

    def prompts(self, statements: Sequence[Statement]) -> list[Row]:
        """The statements' prompts, with their subjects marked."""
        rows = self.encode([statement.prompt for statement in statements], facts=True)
        return [
            replace(row, subject=row.tokens_in(statement.subject))
            for row, statement in zip(rows, statements, strict=True)
        ]

    def completions(self, statements: Sequence[Statement], *, shots: str = "", whole: bool = False) -> list[Row]:
        """Statements as a prompt and an answer: the object, or with `whole` all that follows the prompt."""
        openings = [shots + statement.text[: statement.object[0]] for statement in statements]
        answers = [s.text[s.object[0] : None if whole else s.object[1]] for s in statements]
        rows = self._split(self.encode([a + b for a, b in zip(openings, answers, strict=True)], facts=True), openings)
        spans = [(s.subject[0] + len(shots), s.subject[1] + len(shots)) for s in statements]
        return [replace(row, subject=row.tokens_in(span)) for row, span in zip(rows, spans, strict=True)]

    def decode(self, ids: Sequence[int], *, after: Sequence[int] = ()) -> str:
        """The text of `ids`. Decoding them after their context keeps a space that SentencePiece would drop."""
        before = self.tokenizer.decode(list(after[-4:]), clean_up_tokenization_spaces=False)
        whole = self.tokenizer.decode([*after[-4:], *ids], clean_up_tokenization_spaces=False)
        if not whole.startswith(before):
            return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))
        return str(whole[len(before) :])

    def piece(self, row: Row, position: int) -> str:
        return self.decode(row.ids[position : position + 1], after=row.ids[max(0, position - 1) : position])

    def pieces(self, row: Row) -> list[str]:
        return [self.piece(row, position) for position in range(len(row.ids))]


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    for index, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return index
    return min(len(first), len(second))
