"""The model that training starts from: a small one made here, or a published one with or without its weights."""

import copy
import os
from collections.abc import Callable, Iterable
from typing import Any

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from lumos_mi.core.errors import InputError, ModelError, require_at_least
from lumos_mi.models.loading import load_model

END, PAD = "<|endoftext|>", "<|pad|>"
_HEAD_WIDTH = 32
_CONTEXT = 1024

ARCHITECTURES: dict[str, Callable[..., Any]] = {
    "olmo2": lambda width, **size: tf.Olmo2Config(intermediate_size=3 * width, **size),
    "neox": lambda width, **size: tf.GPTNeoXConfig(intermediate_size=4 * width, **size),
    "opt": lambda width, **size: tf.OPTConfig(ffn_dim=4 * width, word_embed_proj_dim=width, dropout=0.0, **size),
}


def architecture_of(model: Any) -> str | None:
    """The architecture that a name asks for, if it names no particular model."""
    key = model.lower().replace("-", "").replace("_", "") if isinstance(model, str) else ""
    key = {"gptneox": "neox", "pythia": "neox"}.get(key, key)
    return key if key in ARCHITECTURES else None


def require_size(layers: int, width: int) -> None:
    require_at_least("layers", layers, 2)
    if width < _HEAD_WIDTH or width % _HEAD_WIDTH:
        raise InputError(f"The width must be a multiple of {_HEAD_WIDTH}, which is one head's, not {width}.")


def new_tokenizer(vocabulary: Iterable[str]) -> Any:
    """Byte-level BPE in which every word of `vocabulary` is one token. Any other text can still be spelled."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=10**6, special_tokens=[END, PAD], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(sorted(set(vocabulary)), trainer)
    return tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=END, eos_token=END, pad_token=PAD)


def new_model(architecture: str, tokenizer: Any, *, layers: int, width: int, seed: int) -> Any:
    config = ARCHITECTURES[architecture](
        width,
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=width // _HEAD_WIDTH,
        max_position_embeddings=_CONTEXT,
        vocab_size=len(tokenizer),
        **{f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")},
    )
    return _random(config, seed)


def _random(config: Any, seed: int) -> Any:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return tf.AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def existing_model(model: Any, *, revision: str | None, scratch: bool, seed: int) -> tuple[Any, Any]:
    """A model that `load_model` takes, and its tokenizer. One that was already loaded is copied, and left untrained."""
    is_name = isinstance(model, str | os.PathLike)
    loaded = load_model(model, revision=revision, device="cpu" if is_name else None)
    if loaded.engine.backend.name != "native":
        raise ModelError("Only a name, a folder or a transformers model can be trained.")
    if scratch:
        return _random(copy.deepcopy(loaded.hf.config), seed), loaded.tokenizer
    return loaded.hf if is_name else copy.deepcopy(loaded.hf).float(), loaded.tokenizer
