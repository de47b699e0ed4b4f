"""The model object that `load_model` returns."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from lumos_mi.core.errors import InputError, require_at_least
from lumos_mi.core.files import digest
from lumos_mi.core.names import resolve_layers
from lumos_mi.models.engine import Engine, answer_targets, row_sums
from lumos_mi.models.generation import generate
from lumos_mi.models.passes import Read, points
from lumos_mi.models.tokens import Encoder, as_texts

# Settings that do not change what the model computes, or that the record holds elsewhere.
_IDLE_SETTINGS = ("transformers_version", "use_cache", "dtype", "architectures", "output_attentions")


class Model:
    """A language model and its tokenizer. `engine` and `encoder` are internal."""

    def __init__(self, engine: Engine, encoder: Encoder, name: str, revision: str | None) -> None:
        self.engine = engine
        self.encoder = encoder
        self.name = name
        self.revision = revision
        self.n_layers = engine.n_layers
        self.d_model = engine.d_model
        self.n_heads = engine.n_heads

    def __repr__(self) -> str:
        backend = self.engine.backend
        return (
            f"Model({self.name!r}: {self.n_layers} layers of width {self.d_model}, {backend.name} backend, "
            f"{str(backend.dtype).removeprefix('torch.')} on {backend.device})"
        )

    @property
    def hf(self) -> Any:
        """The transformers model that holds the weights."""
        return self.engine.backend.hf

    @property
    def tokenizer(self) -> Any:
        return self.encoder.tokenizer

    def tokens(self, text: str) -> list[str]:
        """The text's tokens, as the model gets them."""
        return self.encoder.pieces(self.encoder.encode([text])[0])

    def activations(
        self,
        texts: str | Sequence[str],
        site: str = "resid_post",
        *,
        layers: int | Iterable[int] | None = None,
        position: int = -1,
    ) -> Float[Tensor, "text layer d_model"]:
        """States at one token of each text, by default the last. The final norm is never applied."""
        rows = self.encoder.encode(as_texts(texts, "text"))
        for row in rows:
            if not isinstance(position, int) or not -len(row.ids) <= position < len(row.ids):
                raise InputError(f"{row.text[:60]!r} has {len(row.ids)} tokens, so no position {position!r}.")
        at = points((index, position % len(row.ids)) for index, row in enumerate(rows))
        read = Read(site, resolve_layers(layers, self.n_layers), at)
        return self.engine.run(rows, [read], label="Activations").states[0]

    def score(self, prompts: str | Sequence[str], answers: str | Sequence[str]) -> Float[Tensor, "pair"]:
        """The summed log-probability of each whole answer after its prompt.

        A single prompt, or a single answer, pairs with each of the others. One space joins the two,
        whether the prompt, the answer or neither brings it.
        """
        heads, tails = as_texts(prompts, "prompt"), as_texts(answers, "answer")
        count = max(len(heads), len(tails))
        if {len(heads), len(tails)} - {1, count}:
            raise InputError(f"There are {len(heads)} prompts and {len(tails)} answers; they must pair up.")
        rows = self.encoder.pairs(heads * (count // len(heads)), tails * (count // len(tails)))
        targets = answer_targets(rows)
        return row_sums(self.engine.run(rows, targets=targets, label="Scoring").logprobs, targets, count)

    def generate(self, prompts: str | Sequence[str], max_new_tokens: int = 16, *, cache: bool = True) -> list[str]:
        """Each prompt's greedy continuation, up to an end-of-text token."""
        require_at_least("max_new_tokens", max_new_tokens, 1)
        rows = self.encoder.encode(as_texts(prompts, "prompt"))
        for row in rows:
            self.encoder.require_room(row, max_new_tokens)
        ends = end_tokens(self)
        made = generate(self.engine, rows, max_new_tokens, lambda _, tokens: tokens[-1] in ends, cache=cache)
        return [
            self.encoder.decode([token for token in tokens if token not in ends], after=row.ids)
            for row, tokens in zip(rows, made, strict=True)
        ]

    def describe(self) -> dict[str, Any]:
        """What this model is now: its name, settings, and fingerprints of its weights and tokenizer."""
        backend = self.engine.backend
        settings = backend.config.to_dict()
        return {
            "name": self.name,
            "revision": self.revision,
            "family": backend.config.model_type,
            "layers": self.n_layers,
            "d_model": self.d_model,
            "backend": backend.name,
            "device": backend.device.type,
            "dtype": str(backend.dtype).removeprefix("torch."),
            **backend.weights(),
            "config_fingerprint": digest(
                {key: str(value) for key, value in settings.items() if key[0] != "_" and key not in _IDLE_SETTINGS}
            )[:16],
            "tokenizer_fingerprint": self.encoder.fingerprint(),
            "leading_tokens": {"texts": list(self.encoder.text_lead), "facts": list(self.encoder.fact_lead)},
            "user_hooks": backend.has_user_hooks(),
        }


def end_tokens(model: Model) -> set[int]:
    configured = getattr(getattr(model.hf, "generation_config", None), "eos_token_id", None)
    listed = configured if isinstance(configured, list) else [configured]
    return {token for token in (*listed, model.tokenizer.eos_token_id) if token is not None}


def mean_embeddings(model: Model, spans: Sequence[Sequence[int]]) -> Float[Tensor, "span width"]:
    """The mean input embedding of each run of tokens: what a probe could know before any layer has run."""
    backend = model.engine.backend
    ids = torch.tensor([[token for span in spans for token in span]], device=backend.device)
    with backend.running():
        vectors = model.hf.get_input_embeddings()(ids)[0].float().cpu()
    return torch.stack([part.mean(0) for part in vectors.split([len(span) for span in spans])])
