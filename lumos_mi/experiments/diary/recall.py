"""Asking a model for diaries, and judging each recall. Only one that is well formed and ended has a count."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from transformers import GenerationConfig

from lumos_mi.causal.stopping import Decision
from lumos_mi.core.errors import InputError
from lumos_mi.experiments.diary import diaries
from lumos_mi.experiments.diary.diaries import WORDS, Design, Diarist, answer, pieces_of
from lumos_mi.prompts.inputs import leading_token
from lumos_mi.training.batches import Example

OUTCOMES = ("exact", "wrong_content", "too_few", "too_many", "malformed", "cut_off")
_ENTRY = re.compile(rf"# {WORDS}'s diary entry \d+\.(?: {WORDS}: {WORDS}\.)+")
_BATCH = 128


class Verdict(NamedTuple):
    """One of OUTCOMES, with its details.

    Attributes:
        entries, sentences: How many were recalled; None unless the output is well formed and was ended.
        right: For each true entry, whether it stands word for word in its place; None if the output ends before.
    """

    outcome: str
    entries: int | None
    sentences: int | None
    right: tuple[bool | None, ...]


def count_and_exact(outcomes: Iterable[str]) -> Float[np.ndarray, "recall 2"]:
    """For each outcome, 1 or 0: whether the number of entries is right, and whether the whole recall is."""
    return np.array([(outcome in ("exact", "wrong_content"), outcome == "exact") for outcome in outcomes], dtype=float)


def is_entry(piece: str) -> bool:
    return _ENTRY.fullmatch(piece) is not None


def judge(diarist: Diarist, text: str, *, stopped: bool, entry_end: bool) -> Verdict:
    """`text` is the output without its end-of-text token, and `stopped` whether there was one."""
    truth, pieces = pieces_of(answer(diarist, entry_end=False)), pieces_of(text)
    is_closed = not pieces[-1] or not entry_end
    if not pieces[-1] and (entry_end or len(pieces) == 1):
        pieces.pop()
    right = tuple(pieces[index] == entry if index < len(pieces) else None for index, entry in enumerate(truth))
    if not stopped or not is_closed or not all(map(is_entry, pieces)):
        return Verdict("malformed" if stopped else "cut_off", None, None, right)
    if len(pieces) != len(truth):
        outcome = "too_few" if len(pieces) < len(truth) else "too_many"
    else:
        outcome = "exact" if all(right) else "wrong_content"
    return Verdict(outcome, len(pieces), sum(piece.count(":") for piece in pieces), right)


class Recall(NamedTuple):
    """`ids` and `text` are the output, without its end-of-text token."""

    diarist: Diarist
    ids: tuple[int, ...]
    text: str
    verdict: Verdict


class Language:
    """One set of diaries in one tokenizer's ids.

    Attributes:
        stop, entry: The end-of-text token, and ENTRY's.
        go_on: The token that follows an entry when another is to come.
        longest_entry: In tokens.
        limit: The most tokens of a recall: room for two entries more than any diarist has.
    """

    def __init__(self, tokenizer: Any, config: Any, design: Design, diarists: Sequence[Diarist]) -> None:
        self.tokenizer, self.design = tokenizer, design
        self.has_encoder: bool = config.is_encoder_decoder
        self.leading = (config.decoder_start_token_id,) if self.has_encoder else leading_token(tokenizer)
        self.stop: int = tokenizer.eos_token_id
        self.entry: int = tokenizer.convert_tokens_to_ids(diaries.ENTRY)
        self.go_on = self.ids([diaries.OPENER])[0][0] if design.entry_end else self.entry
        self.decision = Decision([self.stop], [self.go_on])
        entries = [
            diaries.title(d.name, n) + diaries.body(entry) for d in diarists for n, entry in enumerate(d.entries, 1)
        ]
        encoded = self.ids(entries)
        lost = [entry for entry, ids in zip(entries, encoded, strict=True) if tokenizer.unk_token_id in ids]
        if lost and tokenizer.unk_token_id != self.stop:
            raise InputError(f"This model's tokenizer cannot spell {lost[0].strip()!r}. Choose other attributes.")
        self.longest_entry = max(map(len, encoded)) + 1
        self.limit = (design.max_entries + 2) * self.longest_entry + 1
        needed = self.limit + max(map(len, self.questions(diarists)))
        if needed > (context := getattr(config, "max_position_embeddings", needed)):
            raise InputError(f"A recall may need {needed} tokens, and the model's context is {context}.")

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        return self.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def questions(self, diarists: Sequence[Diarist]) -> list[list[int]]:
        return self.prompts([diaries.question(diarist.name) for diarist in diarists])

    def prompts(self, texts: Sequence[str]) -> list[list[int]]:
        return [[*ids, self.stop] if self.has_encoder else [*self.leading, *ids] for ids in self.ids(texts)]

    def examples(self, diarists: Sequence[Diarist], setup: str) -> list[Example]:
        documents = list(diaries.documents(diarists, setup, entry_end=self.design.entry_end, titled=self.has_encoder))
        heads, bodies = self.ids([doc.head for doc in documents]), self.ids([doc.body for doc in documents])
        examples = []
        for document, head, body in zip(documents, heads, bodies, strict=True):
            ending = [*body, *[self.stop] * document.stops]
            if self.has_encoder:
                examples.append(Example([*self.leading, *ending], source=[*head, self.stop]))
            else:
                examples.append(Example([*self.leading, *head, *ending], 1 + len(head) * document.is_question))
        return examples

    def judged(self, diarist: Diarist, made: Sequence[int]) -> Recall:
        stopped = self.stop in made
        ids = tuple(made[: made.index(self.stop)] if stopped else made)
        output = self.decode(ids)
        return Recall(diarist, ids, output, judge(diarist, output, stopped=stopped, entry_end=self.design.entry_end))


def recall(hf: Any, language: Language, diarists: Sequence[Diarist]) -> list[Recall]:
    made = _greedy(hf, language, language.questions(diarists), language.limit)
    return [language.judged(diarist, tokens) for diarist, tokens in zip(diarists, made, strict=True)]


def memorised(hf: Any, language: Language, diarists: Sequence[Diarist]) -> list[bool]:
    """For each entry, whether its title alone brings back its sentences, as in the standard set-up's training."""
    entries = [(diarist.name, *entry) for diarist in diarists for entry in enumerate(diarist.entries, 1)]
    titles = language.prompts([diaries.title(name, number) for name, number, _ in entries])
    bodies = language.ids([diaries.body(sentences) for *_, sentences in entries])
    made = _greedy(hf, language, titles, max(map(len, bodies)))
    return [tokens[: len(body)] == body for tokens, body in zip(made, bodies, strict=True)]


@torch.no_grad()
def _greedy(hf: Any, language: Language, prompts: Sequence[list[int]], most: int) -> list[list[int]]:
    """Prompts of one length share a batch, so nothing is padded."""
    by_length = defaultdict(list)
    for index, ids in enumerate(prompts):
        by_length[len(ids)].append(index)
    # A checkpoint's own settings may ask for sampling or a repetition penalty.
    settings = GenerationConfig(
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        no_repeat_ngram_size=0,
        max_new_tokens=most,
        eos_token_id=language.stop,
        pad_token_id=language.stop,
        decoder_start_token_id=language.leading[0] if language.has_encoder else None,
    )
    made: dict[int, list[int]] = {}
    for group in by_length.values():
        for start in range(0, len(group), _BATCH):
            rows = group[start : start + _BATCH]
            inputs = torch.tensor([prompts[row] for row in rows], device=hf.device)
            output = hf.generate(inputs, attention_mask=torch.ones_like(inputs), generation_config=settings)
            made.update(zip(rows, output[:, 1 if language.has_encoder else inputs.shape[1] :].tolist(), strict=True))
    return [made[index] for index in range(len(prompts))]
