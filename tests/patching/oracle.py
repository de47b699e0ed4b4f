"""Patching by brute force: one plain forward pass with hooks for every cell, sharing no code with lumos_mi."""

from contextlib import ExitStack, contextmanager
from functools import partial

import torch

from tests.support import blocks_of, plain_score

MODULES = {
    "olmo2": {"attn_out": "post_attention_layernorm", "mlp_out": "post_feedforward_layernorm", "z": "self_attn.o_proj"},
    "gpt_neox": {"attn_out": "attention.dense", "mlp_out": "mlp.dense_4h_to_h", "z": "attention.dense"},
    "gpt2": {"attn_out": "attn.c_proj", "mlp_out": "mlp.c_proj", "z": "attn.c_proj"},
    "llama": {"attn_out": "self_attn.o_proj", "mlp_out": "mlp.down_proj", "z": "self_attn.o_proj"},
    "opt": {"attn_out": "self_attn.out_proj", "mlp_out": "fc2", "z": "self_attn.out_proj"},
}
_GATED = {"q": "self_attn.q_proj", "k": "self_attn.k_proj", "v": "self_attn.v_proj", "neurons": "mlp.down_proj"}
_NORMED = _GATED | {"q": "self_attn.q_norm", "k": "self_attn.k_norm"}
MODULES["olmo2"] |= _NORMED
MODULES["qwen3"] = MODULES["llama"] | _NORMED
MODULES["llama"] |= _GATED
MODULES["opt"] |= _GATED | {"neurons": "fc2"}
MODULES["gpt_neox"] |= dict.fromkeys("qkv", "attention.query_key_value") | {"neurons": "mlp.dense_4h_to_h"}
MODULES["gpt2"] |= dict.fromkeys("qkv", "attn.c_attn") | {"neurons": "mlp.c_proj"}


def columns_of(hf, site, width):
    """Where a site's states lie in its module's output."""
    heads, every = hf.config.num_attention_heads, torch.arange(width)
    if site in ("q", "k", "v") and hf.config.model_type == "gpt_neox":
        return every.view(heads, 3, -1)[:, "qkv".index(site)].flatten()
    return every.view(3, -1)["qkv".index(site)] if site in ("q", "k", "v") and hf.config.model_type == "gpt2" else every


def parts_of(hf, site):
    heads = hf.config.num_attention_heads
    return getattr(hf.config, "num_key_value_heads", heads) if site in ("k", "v") else heads


@contextmanager
def touching_pattern(hf, layer, touch):
    """Eager attention's softmax, as [query, head * key], during one layer's attention."""
    attention = blocks_of(hf)[layer].get_submodule(MODULES[hf.config.model_type]["z"].rpartition(".")[0])
    softmax, usual = torch.nn.functional.softmax, hf.config._attn_implementation

    def touched(*given, **options):
        weights = softmax(*given, **options)[0].transpose(0, 1).contiguous()
        touch(weights.view(len(weights), -1))
        return weights.transpose(0, 1)[None]

    def use(function, *_):
        torch.nn.functional.softmax = function

    hf.config._attn_implementation = "eager"
    with (
        attention.register_forward_pre_hook(partial(use, touched)),
        attention.register_forward_hook(partial(use, softmax)),
    ):
        yield
    hf.config._attn_implementation = usual


@contextmanager
def touching(hf, site, layer, touch):
    """Call `touch` on the site's [position, width] states, which it may change in place."""
    block = blocks_of(hf)[layer]

    def changed(tensor):
        flat = tensor.clone().view(tensor.shape[:2].numel() if tensor.ndim > 2 else len(tensor), -1)
        columns = columns_of(hf, site, flat.shape[1])
        touch(states := flat[:, columns])
        flat[:, columns] = states
        return flat.view(tensor.shape)

    if site == "pattern":
        with touching_pattern(hf, layer, touch):
            yield
        return
    if site == "resid_mid":
        before = []

        def at_attention(states):
            mid = before[-1] + states
            touch(mid)
            states.copy_(mid - before[-1])

        with touching(hf, "resid_pre", layer, before.append), touching(hf, "attn_out", layer, at_attention):
            yield
        return
    module = block if site.startswith("resid") else block.get_submodule(MODULES[hf.config.model_type][site])
    if site in ("resid_pre", "z", "neurons"):
        handle = module.register_forward_pre_hook(lambda _, args: (changed(args[0]), *args[1:]))
    else:
        handle = module.register_forward_hook(lambda _, __, output: changed(output))
    with handle:
        yield


@torch.no_grad()
def states_of(hf, ids, site):
    found = []
    with ExitStack() as hooks:
        for layer in range(hf.config.num_hidden_layers):
            hooks.enter_context(touching(hf, site, layer, lambda states: found.append(states.clone())))
        hf(torch.tensor([ids]))
    return found


def lead(hf, prompt, answer, foil):
    return plain_score(hf, prompt, answer) - (plain_score(hf, prompt, foil) if foil else 0)


def brute_force(hf, source, target, answer, foil, site, *, window=1, matched=None, only=None):
    """[layer, position] or [layer, head]. `source` is ids or states; `matched` maps target to source positions."""
    states = states_of(hf, source, site) if isinstance(source[0], int) else source
    count, by_part = hf.config.num_hidden_layers, site in ("z", "q", "k", "v", "pattern", "neurons")
    heads = states[0].shape[1] if site == "neurons" else parts_of(hf, site)
    matched = matched or {position: position for position in range(len(target))}
    values = torch.full((count, heads if by_part else len(target)), torch.nan, dtype=torch.float64)
    for layer in range(count):
        for column in only or (range(heads) if by_part else matched):
            size = states[0].shape[1] // heads
            part = slice(column * size, (column + 1) * size) if by_part else slice(None)
            with ExitStack() as hooks:
                for own in range(max(0, layer - window // 2), min(count, layer - (-window // 2))):

                    def put(into, own=own, part=part, column=column):
                        for position in matched if by_part else [column]:
                            given = states[own][matched[position], part]
                            if site == "pattern":
                                into.view(len(into), heads, -1)[position, column, : len(given)] = given
                            else:
                                into[position, part] = given

                    hooks.enter_context(touching(hf, site, own, put))
                values[layer, column] = lead(hf, target, answer, foil)
    return values.numpy()


def setting(values, part=slice(None)):
    def put(into):
        into[:, part] = values[:, part]

    return put


def head_part(hf, site, head, width):
    size = width // parts_of(hf, site)
    return slice(head * size, (head + 1) * size)


def head_results(hf, layer, z):
    """[position, head, d_model], without the bias."""
    project = blocks_of(hf)[layer].get_submodule(MODULES[hf.config.model_type]["z"])
    masks = torch.eye(hf.config.num_attention_heads).repeat_interleave(z.shape[1] // hf.config.num_attention_heads, 1)
    with torch.no_grad():
        return project(z[:, None] * masks) - project(0 * z)[:, None]


def patched_path(hf, source, target, answer, sender, receivers, through_mlps):
    """Wang et al.'s passes for one sender, which is (layer, head) or (layer, None). The answer's log-probability."""
    ids, other = [*target, *answer], [*source, *answer]
    frozen = {site: states_of(hf, ids, site) for site in ("z", "mlp_out")}
    site = "mlp_out" if sender[1] is None else "z"
    sent = states_of(hf, other, site)[sender[0]]
    with ExitStack() as hooks:
        for own in ("z",) if through_mlps else frozen:
            for layer, states in enumerate(frozen[own]):
                hooks.enter_context(touching(hf, own, layer, setting(states)))
        part = slice(None) if sender[1] is None else head_part(hf, "z", sender[1], sent.shape[1])
        hooks.enter_context(touching(hf, site, sender[0], setting(sent, part)))
        if not receivers:
            return plain_score(hf, target, answer)
        received = {own: states_of(hf, ids, own) for own, _, _ in receivers}
    with ExitStack() as hooks:
        for own, layer, head in receivers:
            states = received[own][layer]
            hooks.enter_context(touching(hf, own, layer, setting(states, head_part(hf, own, head, states.shape[1]))))
        return plain_score(hf, target, answer)
