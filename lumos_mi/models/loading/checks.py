"""Checks, made on loading, that the model behaves as the family table and the packer assume."""

from typing import Any

import torch
from torch import Tensor

from lumos_mi.core.errors import ModelError, warn
from lumos_mi.models.backends.native import NativeBackend
from lumos_mi.models.engine.baseline import Baseline
from lumos_mi.models.engine.engine import Engine
from lumos_mi.models.families import ADDITIVE_SITES
from lumos_mi.models.interventions import Intervention, Read, Write, points
from lumos_mi.models.metrics import States
from lumos_mi.prompts.rows import Row

_PARTS = ("resid_pre", "attn_out", "mlp_out")


def check_tokenizer(tokenizer: Any, config: Any) -> None:
    # Tokens that were added to the vocabulary are refused only where a text uses them.
    if tokenizer.vocab_size > config.vocab_size:
        raise ModelError(
            f"The tokenizer has {len(tokenizer)} tokens and the model only {config.vocab_size}. "
            "Pass the model's own as tokenizer=."
        )
    is_olmo2 = config.model_type == "olmo2" and tokenizer.convert_tokens_to_ids("<|endoftext|>") == 100257
    if is_olmo2 and (ids := tokenizer.encode("2023", add_special_tokens=False)) != [2366, 18]:
        raise ModelError(
            f"This tokenizer splits '2023' as {ids}, where OLMo 2 was trained on [2366, 18]. It was loaded or "
            "saved with GPT-2's splitting rules. Pass the original model's name as tokenizer=."
        )


def check_model(engine: Engine, ids: list[int]) -> None:
    """Compare the engine with the model's own forward pass, on two rows that share their opening."""
    backend = engine.backend
    if backend.has_user_hooks():
        return
    if backend.encoder_layers:
        _check_two_stacks(engine, ids)
        return
    other = ids[:2] + ids[:1:-1]
    rows = [Row(tuple(row), "the check made on loading", (), len(row)) for row in (ids, other)]
    at = points((row, position) for row in range(2) for position in range(len(ids)))
    sites = ["resid_post", *(() if "attn_out" in backend.missing else _PARTS)]
    reads = [Read(site, range(engine.n_layers), at) for site in sites]
    tolerance = backend.tolerance
    with backend.running():
        plain = torch.cat([backend.plain_logits(torch.tensor([row.ids])) for row in rows])

    def agrees() -> tuple[bool, list[Tensor]]:
        states = engine.run(rows, reads).states
        with backend.running():
            return backend.agree(backend.unembed(states[0][:, -1]), plain), states

    same, states = agrees()
    if not same and isinstance(backend, NativeBackend) and backend.can_pack(len(ids)):
        backend.packing_trusted = False
        same, states = agrees()
        if same:
            warn("Packed rows did not match plain ones on this model, so it will run unpacked, which is slower.")
    if not same:
        raise ModelError(
            f"The last layer's states do not unembed to this {backend.config.model_type} model's own logits on "
            f"the {backend.name} backend, so its scores would be wrong. The architecture is not supported."
        )
    if isinstance(backend, NativeBackend) and backend.can_pack(len(ids)) and not _replays(engine, rows[0], tolerance):
        backend.replay_trusted = False
        warn("Replayed patches did not match plain passes on this model, so patching will be slower.")
    post, *parts = states
    if parts and ((sum(parts) - post).norm(dim=-1) > tolerance * post.norm(dim=-1) + 1e-6).any():
        reason = "resid_pre + attn_out + mlp_out does not add up to resid_post on it"
        backend.missing |= dict.fromkeys(ADDITIVE_SITES, reason)
        warn(f"{', '.join(ADDITIVE_SITES)} cannot be used on this model: {reason}.")


def _check_two_stacks(engine: Engine, ids: list[int]) -> None:
    backend = engine.backend
    whole = (*ids, *backend.separator, *ids)
    at = points((0, position) for position in range(len(ids) + 1, len(whole)))
    row = Row(whole, "the check made on loading", (), len(whole))
    states = engine.final_states([row], at)
    with backend.running():
        plain, ours = backend.plain_logits(torch.tensor([whole])), backend.unembed(states)
    if not backend.agree(ours, plain):
        raise ModelError("The last layer's states do not unembed to this T5's own logits, so scores would be wrong.")


def _replays(engine: Engine, row: Row, tolerance: float) -> bool:
    """Whether a patch in the first layer gives the same last states by replay as by an ordinary pass."""
    at = points((0, position) for position in range(len(row.ids)))
    write = Write("resid_pre", 0, at[1:2], keep=0.5)
    plain = engine.final_states([row], at, [write])
    try:
        (replayed,) = Baseline(engine, [row], (), (), False).measure([Intervention([write])], States(at))
    except (TypeError, AttributeError):
        # The blocks need arguments that replay does not know of.
        return False
    return bool(((replayed.to(plain) - plain).norm(dim=-1) <= tolerance * plain.norm(dim=-1) + 1e-6).all())
