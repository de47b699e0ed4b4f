"""`load_model`: from a name, a folder, or a model that another library has loaded."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoTokenizer

from lumos_mi.core.calls import remembered
from lumos_mi.core.errors import ModelError, require_choice, require_texts, some, suggestion, warn
from lumos_mi.core.progress import notify
from lumos_mi.models.backends.base import Backend
from lumos_mi.models.backends.bridge import BridgeBackend, bridged
from lumos_mi.models.backends.native import NativeBackend
from lumos_mi.models.backends.streamed import streamed_backend
from lumos_mi.models.backends.traced import RemoteBackend, TracedBackend, build_envoy, build_remote
from lumos_mi.models.backends.two_stacks import TwoStackBackend
from lumos_mi.models.engine.engine import Engine
from lumos_mi.models.engine.kernels import is_native
from lumos_mi.models.engine.threads import Turn
from lumos_mi.models.families import Family, family_of
from lumos_mi.models.loading.aliases import ALIASES, resolve_alias
from lumos_mi.models.loading.checks import check_model, check_tokenizer
from lumos_mi.models.loading.failures import explained, reason
from lumos_mi.models.loading.family_checks import check_family
from lumos_mi.models.loading.pretrained import (
    Adapter,
    Placement,
    add_adapter,
    find_adapter,
    load_weights,
    require_room_to_unmap,
    require_within_layers,
    unmap,
)
from lumos_mi.models.loading.revisions import known_fault
from lumos_mi.models.loading.weight_files import found_file
from lumos_mi.models.model import Model
from lumos_mi.prompts.chat import template_arguments
from lumos_mi.prompts.encoder import Encoder

BACKENDS = ("native", "transformer_lens", "nnsight")
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp64": "float64"}


def libraries_of(model: Any) -> set[str]:
    """By name, so that no library is imported for a user who has not imported it."""
    return {kind.__module__.partition(".")[0] for kind in type(model).__mro__}


def unwrapped(model: Any) -> Any:
    """It shares its modules with the wrapper, so an adapter that is switched there is switched here too."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    if isinstance(model, nn.Module) and "_orig_mod" in model._modules:
        return unwrapped(model._orig_mod)
    if libraries_of(model) & {"peft", "transformers"}:
        for name, config in getattr(model, "peft_config", {}).items():
            require_within_layers(name, config)
    if "peft" not in libraries_of(model):
        return model
    return unwrapped(model.get_base_model() if hasattr(type(model), "get_base_model") else model.base_model.model)


@remembered
def load_model(
    model: Any,
    *,
    revision: str | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    backend: str | None = None,
    bos: bool | None = None,
    tokenizer: Any = None,
    remote: bool | str = False,
    stream: bool | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    family: Family | None = None,
) -> Model:
    """Load a decoder-only language model or a T5, and check it against the family table.

    Args:
        model: An alias such as "pythia-160m" or "olmo2-7b", a hub id, a folder, or a model already loaded
            by transformers, TransformerLens or nnsight. The id or folder may be a PEFT adapter's. A loaded model is
            used where and as it is, and may be inside a PeftModel, torch.compile or DataParallel.
        revision: A hub branch or commit, such as Pythia's "step1000".
        device: By default CUDA, then MPS, then the CPU. "auto" spreads the model with accelerate.
        dtype: float32 by default, whatever the checkpoint holds, since float16 overflows on Pythia.
        backend: "native" (the fastest), "transformer_lens" or "nnsight". By default, the library that
            loaded the model.
        bos: Whether rows start with a leading token. None follows the tokenizer for raw texts, and gives
            facts one, since the state at position 0 is unlike any other.
        tokenizer: A tokenizer or its name, where the model's own cannot be found.
        remote: True runs on NDIF through nnsight, with no weights here. "local" is nnsight's dry run of that.
        stream: Whether to leave the blocks on disk, and read each when its turn comes. By default, that is done if
            the weights would not fit on the device.
        chat_template_kwargs: Arguments for the chat template, such as {"enable_thinking": True}.
        family: The module paths of an architecture that lumos_mi does not know.
    """
    # nnsight would take any other text as the address of a host.
    require_choice("value of remote", remote, (False, True, "local"))
    require_choice("value of stream", stream, (None, False, True))
    if stream and (remote or not isinstance(model, str | os.PathLike)):
        raise ModelError("Streaming reads a model's own files, so it needs a name or a folder, and no remote=.")
    require_texts(revision=revision)
    if backend is not None:
        require_choice("backend", backend, BACKENDS)
    if family is not None and (not isinstance(family, Family) or backend not in (None, "native") or remote):
        raise ModelError("family takes a mi.Family, and goes with the native backend.")
    arguments = template_arguments(chat_template_kwargs)
    if isinstance(model, Model):
        given = (revision, device, dtype, backend, bos, tokenizer, remote or None, chat_template_kwargs, family)
        if any(value is not None for value in given):
            raise ModelError("This model is already set up. To wrap its weights anew, pass model.hf.")
        return model
    if remote and (backend not in (None, "nnsight") or device or dtype or not isinstance(model, str | os.PathLike)):
        raise ModelError("A remote model is given by name and runs through nnsight. Its host sets device and dtype.")
    # Weights that were made in inference mode could never be used with gradients.
    with Turn(), torch.inference_mode(False):
        adapter = None
        if isinstance(model, str | os.PathLike):
            name, asked = _locate(os.fspath(model)), Placement(device, _dtype(dtype), stream, family)
            if revision is not None and not remote and Path(name).is_dir():
                raise ModelError(f"{name} is a folder, which has no revisions: leave out revision={revision!r}.")
            if fault := known_fault(name, revision):
                warn(fault)
            with explained(name, revision):
                adapter = find_adapter(name, revision)
            runner = (
                _remote(name, revision, remote, adapter) if remote else _load(name, revision, asked, backend, adapter)
            )
        else:
            runner = _adopt(model := unwrapped(model), "native" if family else backend, family)
            name = runner.hf.name_or_path or type(runner.hf).__name__
            _require_as_loaded(runner, device, dtype)
            require_room_to_unmap(runner.hf)
            unmap(runner.hf)
            tokenizer = _own_tokenizer(model, runner) if tokenizer is None else tokenizer
        if tokenizer is None:
            tokenizer = _adapters_tokenizer(adapter, runner.config) if adapter else _tokenizer(name, revision)
        elif isinstance(tokenizer, str | os.PathLike):
            tokenizer = as_tokenizer(tokenizer)
        if not remote and runner.device.type == "cpu" and not is_native(runner.dtype):
            warn(f"The model is {runner.dtype} on a CPU that has no instructions for it, so it is slower than float32.")
        context = getattr(runner.config, "max_position_embeddings", None)
        encoder = Encoder(tokenizer, bos, context, runner.separator, arguments)
        check_tokenizer(tokenizer, runner.config)
        engine = Engine(runner)
        ids = tokenizer.encode("The capital of France is Paris.", add_special_tokens=False)
        ids = [token for token in ids if token < runner.config.vocab_size][: min(8, context or 8)]
        (check_family if family else check_model)(engine, ids)
    engine.note_rows([], anew=True)
    return Model(engine, encoder, name, revision)


def as_model(model: Any) -> Model:
    """A model, a name, or a partial call of `load_model`, which lets a caller check its input first."""
    return model() if isinstance(model, partial) else load_model(model)


def require_findable(model: Any) -> None:
    """Refuse a wrong name now, where the model itself is to be loaded later."""
    name, revision = (model.args[0], model.keywords.get("revision")) if isinstance(model, partial) else (model, None)
    if isinstance(name, str | os.PathLike):
        with explained(name := _locate(os.fspath(name)), revision):
            if find_adapter(name, revision) is None:
                AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)


def as_tokenizer(given: Any) -> Any:
    """A tokenizer, a model's own, or that of a name or a folder."""
    if isinstance(given, str | os.PathLike):
        return _tokenizer(_locate(os.fspath(given)), None)
    if not getattr(tokenizer := getattr(given, "tokenizer", given), "is_fast", False):
        raise ModelError(f"The tokenizer must be a name, a folder or a fast tokenizer, not a {type(given).__name__}.")
    return tokenizer


def _locate(name: str) -> str:
    path = Path(name).expanduser()
    if any((path / file).is_file() for file in ("config.json", "adapter_config.json", "tokenizer.json")):
        return str(path)
    resolved = resolve_alias(name)
    if resolved == name and (path.is_absolute() or name.startswith(".") or path.exists()):
        raise ModelError(f"{name} is not a model folder: it has no config.json.")
    if resolved == name and name.lower().startswith(("pythia", "olmo")) and "/" not in name:
        family = [alias for alias in ALIASES if alias[:4] == name[:4].lower()]
        raise ModelError(f"There is no model {name!r}.{suggestion(name, ALIASES)} Aliases: {some(family, 10)}.")
    return resolved


def _dtype(dtype: str | torch.dtype | None) -> torch.dtype:
    name = str(dtype or "float32").removeprefix("torch.")
    name = _DTYPES.get(name, name)
    require_choice("dtype", name, _DTYPES.values())
    return getattr(torch, name)


def _config(name: str, revision: str | None, backend: str | None, family: Family | None = None) -> Any:
    with explained(name, revision):
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    _require_supported(config, backend, family)
    return config


def _remote(name: str, revision: str | None, remote: bool | str, adapter: Adapter | None) -> Backend:
    if adapter:
        raise ModelError(f"{name} holds an adapter, which a remote model would run without.")
    _config(name, revision, "nnsight")
    return RemoteBackend(build_remote(name, revision, _tokenizer(name, revision)), remote)


def _load(name: str, revision: str | None, asked: Placement, backend: str | None, adapter: Adapter | None) -> Backend:
    if adapter:
        notify(f"{name} holds an adapter, which goes on the model in {adapter.base}.")
        name, revision = adapter.base, adapter.base_revision
    config = _config(name, revision, backend, asked.family)
    if config.is_encoder_decoder or backend not in (None, "native"):
        if asked.stream:
            raise ModelError("Only a decoder-only model on the native backend can be streamed.")
        asked = asked._replace(stream=False)
    with explained(name, revision):
        hf, files = load_weights(name, revision, config, asked, adapter)
    if adapter:
        with explained(adapter.name, adapter.revision):
            add_adapter(hf, adapter)
        unmap(hf)
    runner = _wrap(hf, backend, asked.family, ours=True)
    runner.files = files
    if files is not None and runner.dtype.itemsize < 4 and runner.unembeds_in_float32:
        runner.wide.restore(hf, runner.readout(), files)
    return runner


def _adapters_tokenizer(adapter: Adapter, config: Any) -> Any:
    """Its own, if one was saved with it, and else the base model's."""
    if any(found_file(adapter.name, adapter.revision, file) for file in ("tokenizer_config.json", "tokenizer.json")):
        return _tokenizer(adapter.name, adapter.revision, config=config)
    return _tokenizer(adapter.base, adapter.base_revision)


def _tokenizer(name: str, revision: str | None, **given: Any) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False, **given)
    # The tokenizers library raises a bare Exception.
    except Exception as error:
        cause = reason(error, name)
        raise ModelError(f"Could not load a tokenizer from {name} ({cause}). Pass one as tokenizer=.") from error
    # Given a folder with no tokenizer files, transformers makes an empty tokenizer.
    if not tokenizer.encode("a", add_special_tokens=False) or len(tokenizer) < 8:
        raise ModelError(f"{name} holds no tokenizer. Save one there, or pass one as tokenizer=.")
    return tokenizer


def _own_tokenizer(model: Any, runner: Backend) -> Any:
    """TransformerLens turns BOS on in its tokenizer, so the original says what raw texts start with."""
    if (held := getattr(model, "tokenizer", None)) is None and not runner.hf.name_or_path:
        raise ModelError("This model has no name to find its tokenizer by. Pass one as tokenizer=.")
    if held is not None and isinstance(runner, BridgeBackend) and held.name_or_path:
        with suppress(ModelError):
            original = _tokenizer(held.name_or_path, None)
            return original if original.get_vocab() == held.get_vocab() else held
    return held


def _require_supported(config: Any, backend: str | None, family: Family | None) -> None:
    if config.is_encoder_decoder and (family or config.model_type != "t5" or backend not in (None, "native")):
        raise ModelError(
            f"{config.name_or_path or 'This'} is an encoder-decoder ({config.model_type}). Of those, only T5 and "
            "Flan-T5 load, and only on the native backend."
        )
    if backend != "transformer_lens" and not config.is_encoder_decoder and not family:
        family_of(config)


def _wrap(hf: Any, backend: str | None, family: Family | None, *, ours: bool) -> Backend:
    if (streamed := streamed_backend(hf)) is not None:
        if backend not in (None, "native"):
            raise ModelError("A streamed model runs only on the native backend.")
        return streamed
    if hf.config.is_encoder_decoder:
        _require_supported(hf.config, backend, family)
        return TwoStackBackend(hf)
    if backend == "transformer_lens":
        return bridged(hf, ours=ours)
    return TracedBackend(build_envoy(hf)) if backend == "nnsight" else NativeBackend(hf, family)


def _adopt(model: Any, backend: str | None, family: Family | None) -> Backend:
    libraries = libraries_of(model)
    if "transformer_lens" in libraries:
        if backend not in (None, "transformer_lens"):
            raise ModelError(
                f"TransformerLens has rewritten this model's modules, so it cannot run on the {backend} "
                "backend. Load it by name for that."
            )
        return BridgeBackend(model)
    if "nnsight" in libraries:
        if not getattr(model, "dispatched", True):
            model.dispatch()
        return (
            TracedBackend(model) if backend in (None, "nnsight") else _wrap(model._module, backend, family, ours=False)
        )
    if "transformers" not in libraries or not hasattr(model, "config") or model.get_output_embeddings() is None:
        raise ModelError(
            f"Cannot use a {type(model).__name__}. Give a name, a folder, a transformers causal language model "
            "(AutoModelForCausalLM), a TransformerBridge or an nnsight model."
        )
    _require_supported(model.config, backend, family)
    if any(name.endswith("_original_component") for name, _ in model.named_modules()):
        raise ModelError("TransformerLens has rewritten this model's modules. Pass its TransformerBridge instead.")
    return _wrap(model, backend, family, ours=False)


def _require_as_loaded(runner: Backend, device: str | torch.device | None, dtype: str | torch.dtype | None) -> None:
    """A loaded model belongs to its user, so it is never moved or cast."""
    if device is not None and str(device).split(":")[0] not in ("auto", runner.device.type):
        raise ModelError(f"The model is on {runner.device}. Move it yourself first, with .to({str(device)!r}).")
    if dtype is not None and _dtype(dtype) != runner.dtype:
        raise ModelError(f"The model is {runner.dtype}. Cast it yourself first, with .to({_dtype(dtype)}).")
