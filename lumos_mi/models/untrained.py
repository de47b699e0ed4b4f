"""Models with random weights: a start for training, and a control for probes."""

import copy
from typing import Any

import torch
import transformers as tf

from lumos_mi.models.loading import load_model
from lumos_mi.models.model import Model


def random_weights(config: Any, seed: int, dtype: torch.dtype = torch.float32) -> Any:
    kind = tf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else tf.AutoModelForCausalLM
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return kind.from_config(config, dtype=dtype)


def untrained_twin(model: Model, seed: int) -> Model:
    backend = model.engine.backend
    hf = random_weights(copy.deepcopy(model.hf.config), seed, backend.dtype).to(backend.device)
    twin = load_model(hf, tokenizer=model.tokenizer, backend=backend.name, bos=bool(model.encoder.fact_leading))
    twin.name = f"{model.name}-untrained"
    return twin
