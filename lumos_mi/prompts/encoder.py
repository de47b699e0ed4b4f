"""The one route from text to tokens, and back from what a model writes to its reply."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import filterfalse, pairwise
from typing import Any

from lumos_mi.core.errors import InputError, ModelError, warn
from lumos_mi.core.files import digest, plain
from lumos_mi.facts.mentions import is_unspaced
from lumos_mi.facts.templates import SPACES, Span, needs_space
from lumos_mi.facts.thoughts import USUAL_MARKS, Parted, after_thought
from lumos_mi.prompts.chat import ChatTemplate, Endings, chat_text
from lumos_mi.prompts.inputs import Given, TooLongError, as_answers, leading_token
from lumos_mi.prompts.rows import Format, Row, Text

_SETTLE = "Say which, with space=False or space=True (--no-space or --space)."
_REMEMBERED, _PIECE = 8192, 32


def join(prompt: str, answer: str, space: bool | None = None) -> str:
    """With `space=False`, exactly as they are. Otherwise spaces at the join count as one, whichever brought them."""
    head, tail = prompt.rstrip(SPACES), answer.lstrip(SPACES)
    if space is False:
        return prompt + answer
    is_spaced = space or head != prompt or tail != answer or needs_space(head, tail, _SETTLE)
    return f"{head} {tail}" if is_spaced else head + tail


def with_answer(prompt: Text, answer: str, space: bool | None = None) -> Text:
    """The prompt followed by an answer. One that opens a chat reply stands as the chat template would put it."""
    if not isinstance(space, bool | None):
        raise InputError(f"space must be True, False or None, not {space!r}.")
    opened = prompt.at_reply
    if prompt.opens_reply and space is None:
        whole = opened.text + answer.lstrip(SPACES)
    else:
        whole = join(opened.text.rstrip(SPACES) if prompt.opens_reply else opened.text, answer, space)
    head = opened.text.rstrip(SPACES)
    longer = replace(opened, text=head).then(whole[len(head) :])
    return replace(longer, asking=len(head), answer=(len(head), len(whole)))


class Encoder:
    """A tokenizer, with one rule for the leading token and one for where an answer begins."""

    def __init__(
        self,
        tokenizer: Any,
        bos: bool | None,
        context: int | None,
        separator: Sequence[int] = (),
        template_arguments: Mapping[str, Any] | None = None,
    ) -> None:
        """`separator` is the tokens between an encoder-decoder's input and its output."""
        if not getattr(tokenizer, "is_fast", False):
            raise ModelError("The tokenizer must be a fast one, since spans come from its character offsets.")
        self.tokenizer, self._arguments = tokenizer, dict(template_arguments or {})
        self._templates: dict[str, ChatTemplate] = {}
        if self._arguments:
            self.template.render([{"role": "user", "content": "a"}], cued=True)
        self._context, self.separator = context, "".join(tokenizer.convert_ids_to_tokens(list(separator)))
        if separator and bos:
            raise ModelError("An encoder-decoder's input has no leading token. Leave bos unset.")
        bos = False if separator else bos
        if not (forced := leading_token(tokenizer)) and bos:
            raise ModelError("bos=True needs a BOS or end-of-text token, and this tokenizer has neither.")
        bare, wrapped = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
        usual = tuple(wrapped[: wrapped.index(bare[0])])
        self.text_leading: tuple[int, ...] = usual if bos is None else forced if bos else ()
        self.fact_leading: tuple[int, ...] = () if bos is False else forced

    def fingerprint(self) -> str:
        """A hash of the vocabulary and splitting rules. Tokens added since loading show in the count."""
        return digest([self._rules, len(self.tokenizer)])[:16]

    @cached_property
    def _rules(self) -> str:
        rules = json.loads(self.tokenizer.backend_tokenizer.to_str())
        return digest(json.dumps([rules.get(key) for key in ("normalizer", "pre_tokenizer", "model")], sort_keys=True))

    @property
    def has_template(self) -> bool:
        return bool(getattr(self.tokenizer, "chat_template", None))

    @property
    def template(self) -> ChatTemplate:
        """The tokenizer's chat template as it is now, since users may set another after loading."""
        if (source := str(getattr(self.tokenizer, "chat_template", None))) not in self._templates:
            self._templates[source] = ChatTemplate(self.tokenizer, self._arguments)
        return self._templates[source]

    @property
    def endings(self) -> Endings:
        """A template that cannot be read has none, so that the model can still be asked in plain text."""
        with suppress(ModelError):
            return self.template.endings
        return Endings()

    @property
    def template_arguments(self) -> dict[str, Any]:
        with suppress(ModelError):
            return dict(plain(self.template.arguments))
        return {}

    @property
    def control_tokens(self) -> set[int]:
        added = self.tokenizer.backend_tokenizer.get_added_tokens_decoder()
        return {number for number, token in added.items() if token.special}

    def text(self, given: Given) -> Text:
        """A raw text stays as it is, control tokens included. Messages go through the chat template."""
        if isinstance(given, Text):
            return given
        if not isinstance(given, str):
            return chat_text(self.template, given)
        starts_led = bool(self._lead_text) and given.startswith(self._lead_text)
        return Text(given, Format(leading_token=bool(self.text_leading) or starts_led), self.text_leading)

    @cached_property
    def _lead_text(self) -> str:
        return str(self.tokenizer.bos_token or self.tokenizer.eos_token or "")

    def encode(self, prompts: Sequence[Given]) -> list[Row]:
        """A row for each text. Where it has an answer, a token that straddles prompt and answer is the answer's."""
        texts, rows = [self.text(given).parted(self.separator) for given in prompts], []
        control = self.control_tokens if any(text.literal for text in texts) else set()
        unknown = self.tokenizer.unk_token_id
        for index, (text, tokens) in enumerate(zip(texts, self._tokenise([t.text for t in texts]), strict=True)):
            ids, offsets = tokens if control.isdisjoint(tokens[0]) else self._keep_literal(text, *tokens, control)
            leading = () if not text.literal and tuple(ids[: len(text.leading)]) == text.leading else text.leading
            if not ids and not leading:
                raise InputError(f"The text at index {index} is empty, and there is no leading token.")
            spans = ((0, 0),) * len(leading) + tuple(offsets)
            row = Row((*leading, *ids), text.text, spans, len(spans), source=index, format=text.format)
            self.require_room(row)
            if text.subject or text.answer:
                subject, earlier = text.subject and row.tokens_in(text.subject), tuple(map(row.tokens_in, text.earlier))
                row = replace(row, subject=subject, earlier=earlier, prompt_length=_answer_start(row, text))
            if unknown in ids:
                self._check_unknown(row, text, unknown)
            rows.append(row)
        return rows

    def _check_unknown(self, row: Row, text: Text, unknown: int) -> None:
        """All that the vocabulary lacks becomes one token, so such an answer has no score of its own."""
        for token, (start, end) in zip(row.ids, row.offsets, strict=True):
            if token == unknown and (piece := row.text[start:end].strip()) not in ("", self.tokenizer.unk_token):
                if text.answer and start < text.answer[1] and end > text.answer[0]:
                    raise InputError(
                        f"This tokenizer has no token for {piece!r}, so the answer "
                        f"{row.text[slice(*text.answer)].strip()[:60]!r} cannot be scored. Spell it another way, or "
                        "leave it out."
                    )
                warn(f"This tokenizer has no token for {piece!r}, so the model gets {self.tokenizer.unk_token} there.")

    def _tokenise(self, texts: list[str], *, literal: bool = False) -> list[tuple[list[int], list[Span]]]:
        if not texts:
            return []
        encoded = self.tokenizer(
            texts,
            add_special_tokens=False,
            return_offsets_mapping=True,
            return_attention_mask=False,
            split_special_tokens=literal,
            verbose=False,
        )
        return list(zip(encoded["input_ids"], encoded["offset_mapping"], strict=True))

    def _keep_literal(
        self, text: Text, ids: list[int], offsets: list[Span], control: set[int]
    ) -> tuple[list[int], list[Span]]:
        """The tokens again, if the user's words spell a control token. Only the template's own are kept."""

        def is_typed(span: Span) -> bool:
            return any(text.text[max(span[0], start) : min(span[1], end)].strip() for start, end in text.literal)

        found = [(token, span) for token, span in zip(ids, offsets, strict=True) if token in control]
        kept = [(token, span) for token, span in found if not is_typed(span)]
        if len(kept) == len(found):
            return ids, offsets
        edges = [(0, 0), *(span for _, span in kept), (len(text.text), 0)]
        gaps = [(before[1], after[0]) for before, after in pairwise(edges)]
        tokens: list[tuple[int, Span]] = []
        for index, encoded in enumerate(self._tokenise([text.text[a:b] for a, b in gaps], literal=True)):
            start = gaps[index][0]
            tokens += [(token, (start + a, start + b)) for token, (a, b) in zip(*encoded, strict=True)]
            tokens += kept[index : index + 1]
        return [token for token, _ in tokens], [span for _, span in tokens]

    def pairs(self, prompts: Sequence[Given], answers: Sequence[str], space: bool | None = None) -> list[Row]:
        """Each prompt and its answer, encoded as one text."""
        pairs = zip(prompts, as_answers(answers), strict=True)
        texts = [with_answer(self.text(prompt), answer, space) for prompt, answer in pairs]
        rows = self.encode(texts)
        return [
            self._split_at_answer(row, text) if not self.separator and _merges_into_word(row, text) else row
            for row, text in zip(rows, texts, strict=True)
        ]

    def _split_at_answer(self, row: Row, text: Text) -> Row:
        """The prompt's own tokens, then the answer's. Otherwise "00" and "58" would follow different ends of "17"."""
        (prompt,), start = self.encode([text.prompt]), len(text.prompt.text)
        # After a line break, no tokenizer puts a space of its own before the answer.
        ((ids, offsets),) = self._tokenise(["\n" + text.text[start:]], literal=bool(text.literal))
        own = [(token, (start + a - 1, start + b - 1)) for token, (a, b) in zip(ids, offsets, strict=True) if b > 1]
        ids, offsets = [*prompt.ids, *(token for token, _ in own)], [*prompt.offsets, *(span for _, span in own)]
        row = replace(row, ids=tuple(ids), offsets=tuple(offsets), prompt_length=len(prompt.ids))
        self.require_room(row)
        return row

    def model_input(self, text: Text) -> str:
        """The exact text that is tokenised, with its leading token spelled out."""
        return self.decode(text.leading) + text.parted(self.separator).text

    def longest(self, texts: Sequence[str]) -> int:
        """The most tokens that one of these texts takes."""
        return max(len(ids) for ids, _ in self._tokenise(list(texts), literal=True))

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


def _merges_into_word(row: Row, text: Text) -> bool:
    """Whether one token holds the end of the prompt's last word or number, and the start of the answer."""
    at = text.asking or 0
    is_within = at > 0 and text.text[at - 1 : at + 1].isalnum() and not is_unspaced(text.text[at - 1])
    return is_within and row.offsets[row.prompt_length][0] < at


def _answer_start(row: Row, text: Text) -> int:
    """The answer's first token; or the row's length, where there is no answer or it comes before its subject."""
    if text.answer is None or (text.statement and not text.asking):
        return len(row.ids)
    opening = len(text.text[: text.asking].rstrip(" "))
    start = row.tokens_in((opening, len(row.text)))[0]
    # Some tokenizers give a bare space an empty span at the start of the next word.
    while start and row.offsets[start - 1][0] >= max(opening, 1):
        start -= 1
    if start == 0 and not text.statement:
        raise InputError(
            f"The answer at index {row.source} starts at the first token of {row.text[:60]!r}, which "
            "nothing predicts. Give a prompt, or load the model with bos=True."
        )
    return max(start, 1)


class Outputs:
    """Each method takes the index of a row, and the tokens that the model has written after it."""

    def __init__(
        self, encoder: Encoder, rows: Sequence[Row], ends: Iterable[int], also_ending: Iterable[int] = ()
    ) -> None:
        """A token of `also_ending` ends a turn too, unless it helps to mark a thought."""
        self._rows = rows
        self._in_chat = [bool(row.format and row.format.chat) for row in rows]
        self._stops = encoder.endings.texts if any(self._in_chat) else ()
        self._marks = encoder.template.thought_marks if any(self._in_chat) else USUAL_MARKS
        spelled = "".join(mark for pair in self._marks for mark in pair)
        self._ends = {*ends, *(token for token in also_ending if encoder.decode([token]) not in spelled)}
        # Many rows write the same few tokens, and each step asks for a row's text more than once.
        self._encoder, self._decoded = encoder, lru_cache(_REMEMBERED)(self._decode)

    def _decode(self, before: tuple[int, ...], tokens: tuple[int, ...]) -> str:
        """A long text's start is remembered, unless a character is broken, which may be where the two parts meet."""
        if 0 < (cut := len(tokens) // _PIECE * _PIECE) < len(tokens):
            text = self._decoded(before, tokens[:cut]) + self._encoder.decode(tokens[cut:], after=tokens[:cut])
            if "\ufffd" not in text:
                return text
        return self._encoder.decode(tokens, after=before)

    def _cut(self, index: int, tokens: Sequence[int]) -> tuple[str, bool]:
        """The text as far as any words that end a turn, and whether there are such words."""
        text = self._decoded(self._rows[index].ids[-4:], tuple(filterfalse(self._ends.__contains__, tokens)))
        stops = [text.index(stop) for stop in self._stops if self._in_chat[index] and stop in text]
        return text[: min(stops, default=None)], bool(stops)

    def text(self, index: int, tokens: Sequence[int]) -> str:
        """All that the model wrote in its turn."""
        return self._cut(index, tokens)[0]

    def has_ended(self, index: int, tokens: Sequence[int]) -> bool:
        return tokens[-1] in self._ends or (bool(self._stops) and self._cut(index, tokens)[1])

    def reply(self, index: int, tokens: Sequence[int]) -> Parted:
        """What follows any thought, which the prompt may have opened."""
        prompt = self._rows[index].text.rstrip()
        opened = next((marks.opening for marks in self._marks if prompt.endswith(marks.opening)), "")
        return after_thought(opened + self.text(index, tokens), self._marks)
