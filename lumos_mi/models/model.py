"""The model object that `load_model` returns."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from numbers import Integral, Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self, TypeAlias

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from lumos_mi.core.alterations import alteration_notes
from lumos_mi.core.errors import InputError, ModelError, StoreError, require_at_least
from lumos_mi.core.files import PathLike, as_path, digest
from lumos_mi.core.names import MOST_SAMPLES, MOST_TOKENS, PROMPT_ROLES, resolve_layers
from lumos_mi.core.progress import size_text
from lumos_mi.core.sites import SiteName
from lumos_mi.facts.fact import Fact
from lumos_mi.facts.factset import FactSet
from lumos_mi.models.attribution import DirectEffects, attribute_pair
from lumos_mi.models.devices import free_memory
from lumos_mi.models.edits import Edit
from lumos_mi.models.engine.engine import Engine, answer_targets, row_sums, taps_for
from lumos_mi.models.engine.packing import stacks
from lumos_mi.models.engine.threads import Turn
from lumos_mi.models.fingerprint import wiring
from lumos_mi.models.interventions import Points, Read, points
from lumos_mi.models.lens import Lens, TunedLens, load_lens
from lumos_mi.models.rewriting.rome import RewriteSettings, Rewritten, requests_of, rewriting
from lumos_mi.models.rounding import RoundingError, rounding_error
from lumos_mi.models.row_model import RowModel
from lumos_mi.models.sampling import Sampler, stream
from lumos_mi.models.weights import HeadWeights, head_weights, neuron_weights, unembedding
from lumos_mi.prompts.encoder import Encoder
from lumos_mi.prompts.inputs import Given, as_answers, as_prompts, one_prompt
from lumos_mi.prompts.origins import remember
from lumos_mi.prompts.places import EVERY_TOKEN, At, as_list, one_each, tokens_at
from lumos_mi.prompts.rows import Row

Prompts: TypeAlias = Given | Sequence[Given] | FactSet
# Settings that do not change what the model computes, or that the record holds elsewhere.
_IDLE_SETTINGS = ("transformers_version", "use_cache", "dtype", "architectures", "output_attentions")


def _require_whole(name: str, value: Any, least: int, most: float = math.inf) -> None:
    if not isinstance(value, Integral):
        raise InputError(f"{name} must be a whole number, not {value!r}.")
    require_at_least(name, int(value), least)
    if int(value) > most:
        raise InputError(f"{name} must be at most {most:,}, not {value:,}.")


def one_token_each(rows: Sequence[Row], position: int | str, at: At | None) -> Points:
    if not (isinstance(position, Integral) or str(position) in PROMPT_ROLES) or (at is not None and position != -1):
        raise InputError(
            f"position is one token for all texts, as an index or one of {PROMPT_ROLES}, and not {position!r}. "
            f"For words of the prompt, or a place in each text, give only at=. {EVERY_TOKEN}"
        )
    places = None if at is None else one_each(at, len(rows))
    each = (tokens_at(row, position, places and places[index])[-1] for index, row in enumerate(rows))
    return points(enumerate(each))


def _every_token(rows: Sequence[Row]) -> Points:
    return points((index, position) for index, row in enumerate(rows) for position in range(len(row.ids)))


def _padded(values: Float[Tensor, "point *rest"], at: Points) -> Float[Tensor, "row token *rest"]:
    whole = values.new_full((*(at.max(0) + 1), *values.shape[1:]), torch.nan)
    return whole.index_put_(tuple(torch.from_numpy(at.T)), values)


class Model(RowModel):
    """A language model and its tokenizer.

    Wherever a prompt goes, it is a raw text or a list of messages, such as [{"role": "user", "content": "Hello"}].
    Messages go through the chat template, and a last assistant message is a prefill that the model continues.
    """

    def __init__(self, engine: Engine, encoder: Encoder, name: str, revision: str | None) -> None:
        super().__init__(engine, encoder, name)
        self.revision = revision
        self.rewritten: tuple[Rewritten, ...] = ()

    def __repr__(self) -> str:
        backend = self.engine.backend
        return (
            f"Model({self.name!r}: {self.n_layers} layers of width {self.d_model}, {backend.name} backend, "
            f"{str(backend.dtype).removeprefix('torch.')} on {backend.device}"
            f"{', streamed' if backend.is_streamed else ''})"
        )

    @property
    def hf(self) -> Any:
        """The transformers model that holds the weights."""
        return self.engine.backend.hf

    @property
    def tokenizer(self) -> Any:
        return self.encoder.tokenizer

    @property
    def unembedding(self) -> Float[Tensor, "d_model vocab"]:
        """The matrix that follows the final norm."""
        return unembedding(self.engine.backend)

    def head_weights(self, layer: int) -> HeadWeights:
        """A layer's `q`, `k`, `v` [head, d_model, d_head] and `o` [head, d_head, d_model]. No norm is folded in."""
        return head_weights(self.engine, *resolve_layers([layer], self.n_layers))

    def neuron_weights(self, layer: int) -> Float[Tensor, "neuron d_model"]:
        """What each of a layer's neurons writes, before any norm that follows the MLP."""
        return neuron_weights(self.engine, *resolve_layers([layer], self.n_layers))

    def tokens(self, text: Given) -> list[str]:
        """The text's tokens, as the model gets them."""
        return self.encoder.pieces(self._one(text))

    def _one(self, text: Given) -> Row:
        return self.encoder.encode([one_prompt(text)])[0]

    def _prompts(self, given: Prompts, what: str = "prompt") -> list[Given]:
        listed: Any = [given] if isinstance(given, Fact) else given
        are_facts = (
            isinstance(listed, FactSet | list | tuple) and listed and all(isinstance(own, Fact) for own in listed)
        )
        return as_prompts(self.prompt().of_facts(listed) if are_facts else listed, what)

    def rows(self, given: Prompts, what: str = "prompt") -> list[Row]:
        """A row of tokens for each of a user's prompts."""
        rows = self.encoder.encode(self._prompts(given, what))
        self.engine.require_texts(len(rows))
        return rows

    def activations(
        self,
        texts: Prompts,
        site: SiteName = "resid_post",
        *,
        layers: int | Iterable[int] | None = None,
        position: int | str = -1,
        at: At | None = None,
    ) -> Float[Tensor, "text layer width"]:
        """States at one token of each text, by default the last. The final norm is never applied.

        `position` is an index, or a role such as "prompt_last". `at` takes its place: a list with an index, a slice
        or some words for each text, or one of those for all. Several tokens are read at their last. Heads lie side by
        side along the last axis. Facts are asked as a study asks them by default, in their first wording.
        """
        rows = self.rows(texts, "text")
        read = Read(site, resolve_layers(layers, self.n_layers), one_token_each(rows, position, at))
        states = self.engine.run(rows, [read], label="Activations", gradients=self.engine.wants_gradients()).states[0]
        for used in {row.format for row in rows if row.format}:
            remember(states.detach()[..., :2][[row.format == used for row in rows]].numpy(), used)
        return states

    def run_with_cache(
        self,
        texts: Prompts,
        sites: SiteName | Sequence[SiteName] = "resid_post",
        *,
        layers: int | Iterable[int] | None = None,
    ) -> tuple[Float[Tensor, "text token vocab"], dict[str, Float[Tensor, "text token layer width"]]]:
        """The logits, and each site's states, at every token. Shorter texts end in NaN."""
        rows, chosen, engine = self.rows(texts, "text"), resolve_layers(layers, self.n_layers), self.engine
        at, names = _every_token(rows), list(dict.fromkeys(as_list(sites)))
        longest = max(len(row.ids) for row in rows)
        widths = sum(self.width(site, longest) for site in names)
        self._require_room(len(rows) * longest * (engine.backend.config.vocab_size + len(chosen) * widths))
        reads = [Read("resid_post", [self.n_layers - 1], at), *(Read(site, chosen, at) for site in names)]
        final, *states = engine.run(rows, reads, gradients=engine.wants_gradients()).states
        logits = self.logits(final[:, 0])
        if self.encoder_layers:
            logits[[position < rows[row].prompt_length - 1 for row, position in at.tolist()]] = torch.nan
        return _padded(logits, at), {site: _padded(own, at) for site, own in zip(names, states, strict=True)}

    def _require_room(self, numbers: int) -> None:
        # They are copied as they are padded.
        if (size := 2 * numbers * self.engine.result_dtype.itemsize) > (room := free_memory("cpu")):
            raise InputError(
                f"Every token of these texts would take {size_text(size)}, and {size_text(room)} are free. Give fewer "
                'texts or layers, or store the states with mi.capture(model, texts, positions="all").'
            )

    def gradients(
        self,
        prompts: Prompts,
        answers: str | Sequence[str],
        site: SiteName = "resid_post",
        *,
        layers: int | Iterable[int] | None = None,
        position: int | str = -1,
        at: At | None = None,
        space: bool | None = None,
    ) -> Float[Tensor, "pair *token layer width"]:
        """The gradient of each pair's `score` with respect to the states that `activations` would give.

        With position="all", they are at every token of the prompt, as `run_with_cache` gives them.
        """
        self.engine.backend.require_gradients()
        rows, chosen = self._pairs(prompts, answers, space), resolve_layers(layers, self.n_layers)
        is_all = isinstance(position, str) and position == "all" and at is None
        where = _every_token([row.prompt for row in rows]) if is_all else one_token_each(rows, position, at)
        width = self.width(site, int(where[:, 1].max()) + 1)
        self._require_room(2 * len(where) * len(chosen) * width)
        found = self.state_gradients(rows, Read(site, chosen, where))
        return _padded(found, where) if is_all else found

    def score(
        self, prompts: Prompts, answers: str | Sequence[str], *, space: bool | None = None
    ) -> Float[Tensor, "pair"]:
        """The summed log-probability of each whole answer after its prompt.

        A single prompt, or a single answer, pairs with each of the others. By default one space joins the two, unless
        the answer plainly continues the prompt, as "58" does "ended in 17". `space=True` always puts one, and
        `space=False` joins them exactly as they are.
        """
        rows = self._pairs(prompts, answers, space)
        targets, gradients = answer_targets(rows), self.engine.wants_gradients()
        logprobs = self.engine.run(rows, targets=targets, label="Scoring", gradients=gradients).logprobs
        return row_sums(logprobs, targets, len(rows))

    def _pairs(self, prompts: Prompts, answers: str | Sequence[str], space: bool | None) -> list[Row]:
        heads, tails = self._prompts(prompts), as_answers(answers)
        count = max(len(heads), len(tails))
        if {len(heads), len(tails)} - {1, count}:
            raise InputError(f"There are {len(heads)} prompts and {len(tails)} answers; they must pair up.")
        self.engine.require_texts(count)
        return self.encoder.pairs(heads * (count // len(heads)), tails * (count // len(tails)), space)

    def generate(
        self, prompts: Prompts, max_new_tokens: int = 16, *, cache: bool = True, detector: Any = None
    ) -> list[str]:
        """Each prompt's greedy continuation, until the model ends its text or its turn.

        With a `detector`, prompts are asked as its run asked them, and a doubtful one gets "I don't know."
        """
        if detector is not None:
            if not hasattr(detector, "replies"):
                raise InputError(f"detector takes the result of mi.load_detector or run.detector(), not {detector!r}.")
            return detector.replies(self, prompts, max_new_tokens)
        return self.generate_rows(self.rows(prompts), max_new_tokens, cache=cache)

    def sample(
        self,
        prompts: Prompts,
        n: int = 8,
        max_new_tokens: int = 256,
        temperature: float = 1.0,
        seed: int = 0,
    ) -> list[list[str]]:
        """`n` random continuations of each prompt, each until the model ends its text or its turn.

        A sample depends on its prompt, its number and the seed, and not on what else is in the call. Tokens are drawn
        from the whole vocabulary, whatever the model's generation config says. A temperature of 0 is greedy.
        """
        _require_whole("n", n, 1, MOST_SAMPLES)
        _require_whole("seed", seed, 0)
        if not isinstance(temperature, Real) or not 0 <= float(temperature) < math.inf:
            raise InputError(f"temperature must be a finite number that is at least 0, not {temperature!r}.")
        rows = self.rows(prompts)
        streams = [stream(seed, draw, row.ids) if temperature else None for row in rows for draw in range(n)]
        copies = [row for row in rows for _ in range(n)]
        texts = self.generate_rows(copies, max_new_tokens, choose=Sampler(streams, temperature))
        return [texts[start : start + n] for start in range(0, len(texts), n)]

    def generate_rows(self, rows: Sequence[Row], most: int, **how: Any) -> list[str]:
        """`generate`, for rows of tokens. `how` is as in `continue_rows`."""
        _require_whole("max_new_tokens", most, 1, MOST_TOKENS)
        for row in rows:
            self.encoder.require_room(row, most)
        outputs = self.outputs(rows)
        made = self.continue_rows(rows, most, outputs.has_ended, expected=most // 2, **how)
        return [outputs.text(index, tokens) for index, tokens in enumerate(made)]

    def rounding_error(self) -> RoundingError | None:
        """How far half precision has moved this model's results. Print it for a sentence.

        Up to eight inputs of the largest call so far are run again in float32. It is None if the model is in float32,
        has run nothing yet, or is on a backend other than the native one.
        """
        backend = self.engine.backend
        if backend.dtype.itemsize >= 4 or backend.name != "native" or not self.engine.noted:
            return None
        return rounding_error(self.engine, self.engine.noted)

    @contextmanager
    def edit(self, *edits: Edit | Iterable[Edit]) -> Iterator[Self]:
        """Apply edits, in order, to everything that lumos_mi runs on this model inside the block.

        Blocks nest, and hold only in the thread or asyncio task that entered them.
        No hook stays on the transformers model between calls, so calling `hf` itself is unedited.
        """
        engine = self.engine
        listed = [edit for item in edits for edit in (item if isinstance(item, Iterable) else [item])]
        for edit in listed:
            if not isinstance(edit, Edit):
                raise InputError(f"model.edit takes edits, such as Edit.add(vector, layer=5), not {edit!r}.")
        with engine.editing(None):
            listed = [edit.with_references_read(self.encode, self.read, self.n_layers) for edit in listed]
        for edit in listed:
            if edit.check:
                edit.check(self)
            edit.writes([], self.n_layers, engine.shape(edit.site))
        with engine.editing(listed):
            yield self

    @contextmanager
    def rewrite(
        self,
        prompts: str | Sequence[str],
        subjects: str | Sequence[str],
        answers: str | Sequence[str],
        *,
        layer: int | None = None,
        **options: Any,
    ) -> Iterator[Self]:
        """Change one MLP's weights by ROME, so that a prompt such as "{subject} is in" gets a new answer.

        Lists rewrite several facts together. The weights change for all threads, and come back bit for bit when the
        block ends. The default layer is a sixth of the way up. `options` are `corpus`, `tokens`, `steps`, `clamp` and
        `seed`.
        """
        with rewriting(self, requests_of(prompts, subjects, answers), layer, RewriteSettings(**options)):
            yield self

    @property
    def rewrites(self) -> pd.DataFrame:
        """Each fact that is rewritten now: its `layer`, and its new answer's probability `before` and `after`."""
        return pd.DataFrame([record for own in self.rewritten for record in own.records])

    def save(self, folder: PathLike) -> None:
        """Write the weights as they are now, and the tokenizer, to a new folder that transformers can load too."""
        if self.is_streamed or self.engine.backend.is_remote or self.backend == "transformer_lens":
            raise ModelError("Only a transformers model whose weights are all in memory can be saved.")
        if self.is_edited:
            raise ModelError("An edit of states is not in the weights, so it would be lost. Save it with edit.save.")
        if (path := as_path(folder)).exists() and (path.is_file() or any(path.iterdir())):
            raise StoreError(f"{path} already holds something. Choose a new folder.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent, prefix=".saving-") as scratch, Turn():
            self.hf.save_pretrained(staged := Path(scratch) / "model")
            self.tokenizer.save_pretrained(staged)
            staged.replace(path)

    def lens(
        self,
        prompts: Prompts,
        answers: str | Sequence[str] | None = None,
        *,
        lens: TunedLens | PathLike | None = None,
        space: bool | None = None,
    ) -> Lens:
        """What each layer's state would say, and the rank and probability of each answer.

        By default this is the logit lens. `lens` is a tuned one from `fit_lens`, or the path of a saved one.
        """
        tuned = self.checked_lens(lens)
        rows = self.rows(prompts) if answers is None else self._pairs(prompts, answers, space)
        return replace(self.lens_of_rows(rows, tuned), _notes=self.alterations())

    def checked_lens(self, lens: TunedLens | PathLike | None) -> TunedLens | None:
        """The lens, read from its file if need be. It raises an error if it was fitted on other weights."""
        tuned = lens if lens is None or isinstance(lens, TunedLens) else load_lens(lens)
        if tuned is not None:
            tuned.require_model(self.name, self.engine.backend.weights()["fingerprint"])
        return tuned

    def attention(self, text: Given) -> Float[Tensor, "layer head query key"]:
        """Attention patterns, over `tokens(text)`."""
        engine, rows = self.engine, [self._one(text)]
        engine.require_texts(1)
        engine.backend.require_tokens(rows[0].ids)
        engine.backend.require_room_for_patterns(len(rows[0].ids))
        (batch,) = stacks([rows[0].ids], 1)
        taps = taps_for(batch, engine.edit_writes(rows))
        taps.wanted[engine.last_place].append(batch.slots[0, -1:])
        with engine.backend.running():
            return engine.backend.attention(batch, taps).to(engine.result_dtype)

    def attribute(self, prompt: Given, answer: str, foil: str, *, space: bool | None = None) -> DirectEffects:
        """Direct logit attribution: each head's and MLP's own part in the answer's margin over the foil.

        It is read at the first token where the two differ, with the norms' scales held as they were.
        """
        self.engine.require_texts(None)
        rows = self.encoder.pairs([one_prompt(prompt)] * 2, [answer, foil], space)
        return attribute_pair(self.engine, self.encoder, *rows)

    def _altered(self) -> dict[str, Any]:
        return {
            **({"rewrites": self.rewrites[["prompt", "answer", "layer"]].to_dict("records")} if self.rewritten else {}),
            "edits": [edit.describe() for edit in self.engine.edits],
            # There is no telling what a function did last time, so nothing that is computed under one is reused.
            "user_hooks": self.engine.backend.has_user_hooks() or any(edit.function for edit in self.engine.edits),
        }

    def alterations(self) -> tuple[str, ...]:
        """Sentences on the edits, rewrites and hooks that are now active."""
        return tuple(alteration_notes(self._altered()))

    def describe(self) -> dict[str, Any]:
        """What this model is now: its name, settings, and fingerprints of its weights, wiring and tokenizer."""
        backend = self.engine.backend
        settings = backend.config.to_dict()
        return {
            "name": self.name,
            "revision": self.revision,
            "family": backend.config.model_type,
            "layers": self.n_layers,
            "heads": self.n_heads,
            "d_model": self.d_model,
            "backend": backend.name,
            "device": backend.device.type,
            "dtype": str(backend.dtype).removeprefix("torch."),
            # Scores that were stored with a half-precision unembedding are not to be reused.
            **({"unembedding": "float32"} if backend.dtype.itemsize < 4 and backend.unembeds_in_float32 else {}),
            **backend.weights(),
            "config_fingerprint": digest(
                {key: str(value) for key, value in settings.items() if key[0] != "_" and key not in _IDLE_SETTINGS}
            )[:16],
            "tokenizer_fingerprint": self.encoder.fingerprint(),
            "leading_tokens": {"texts": list(self.encoder.text_leading), "facts": list(self.encoder.fact_leading)},
            **({"chat_template_kwargs": arguments} if (arguments := self.encoder.template_arguments) else {}),
            **self._altered(),
            **({"own_family": asdict(backend.own_family)} if backend.own_family else {}),
            "wiring": wiring(backend.hf, backend.device, self.end_tokens),
        }
