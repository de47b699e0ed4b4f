"""Patching by brute force: one plain forward pass with hooks for every cell, sharing no code with lumos_mi."""

from contextlib import ExitStack, contextmanager

import torch

from tests.support import blocks_of, plain_score

MODULES = {
    "olmo2": {"attn_out": "post_attention_layernorm", "mlp_out": "post_feedforward_layernorm", "z": "self_attn.o_proj"},
    "gpt_neox": {"attn_out": "attention.dense", "mlp_out": "mlp.dense_4h_to_h", "z": "attention.dense"},
    "gpt2": {"attn_out": "attn.c_proj", "mlp_out": "mlp.c_proj", "z": "attn.c_proj"},
    "llama": {"attn_out": "self_attn.o_proj", "mlp_out": "mlp.down_proj", "z": "self_attn.o_proj"},
    "opt": {"attn_out": "self_attn.out_proj", "mlp_out": "fc2", "z": "self_attn.out_proj"},
}


@contextmanager
def touching(hf, site, layer, touch):
    """Call `touch` on the site's [position, width] states, which it may change in place."""
    block = blocks_of(hf)[layer]

    def changed(tensor):
        tensor = tensor.clone()
        touch(tensor.view(-1, tensor.shape[-1]))
        return tensor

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
    if site in ("resid_pre", "z"):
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


def brute_force(hf, source, target, answer, foil, site, *, window=1, matched=None):
    """[layer, position] or [layer, head]. `source` is ids or states; `matched` maps target to source positions."""
    states = states_of(hf, source, site) if isinstance(source[0], int) else source
    count, heads = hf.config.num_hidden_layers, hf.config.num_attention_heads
    matched = matched or {position: position for position in range(len(target))}
    values = torch.full((count, heads if site == "z" else len(target)), torch.nan, dtype=torch.float64)
    for layer in range(count):
        for column in range(heads) if site == "z" else matched:
            size = states[0].shape[1] // heads
            part = slice(column * size, (column + 1) * size) if site == "z" else slice(None)
            with ExitStack() as hooks:
                for own in range(max(0, layer - window // 2), min(count, layer - (-window // 2))):

                    def put(into, own=own, part=part, column=column):
                        for position in matched if site == "z" else [column]:
                            into[position, part] = states[own][matched[position], part]

                    hooks.enter_context(touching(hf, site, own, put))
                values[layer, column] = lead(hf, target, answer, foil)
    return values.numpy()
