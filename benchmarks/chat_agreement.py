"""A real chat model's replies, states and scores, against plain transformers, TransformerLens and nnsight.

python benchmarks/chat_agreement.py [--model olmo2-1b-instruct]

It fails if any disagree. The default model needs about 13 GiB, since TransformerLens gets a copy of it.
"""

import argparse
import copy
from typing import Any

import nnsight
import torch
from torch import Tensor
from transformer_lens.model_bridge.sources import build_bridge_from_module

import lumos_mi as mi
from lumos_mi.prompts.prompt import REQUEST

TOKENS = 16
SYSTEM = "Answer briefly."
STATE_TOLERANCE, SCORE_TOLERANCE = 1e-3, 1e-2
# Each fact, with the messages that the prompt layer should make of it, spelled out.
CASES = [
    (
        mi.Fact("Akron", "state", "Ohio", templates=("The city of {subject} is in the US state of {object}",)),
        [("user", REQUEST), ("assistant", "The city of Akron is in the US state of")],
        " Ohio",
    ),
    (
        mi.Fact("Łódź", "country", "Poland", templates=("Q: Which country is {subject} in? A: {object}",)),
        [("user", "Which country is Łódź in?")],
        "Poland",
    ),
    (
        mi.Fact("Einstein", "year", "1879", templates=("When was {subject} born? In {object}",)),
        [("user", "When was Einstein born?"), ("assistant", "In")],
        " 1879",
    ),
]


def summed(logits: Tensor, ids: list[int], start: int) -> float:
    logprobs = logits[0, start - 1 : -1].log_softmax(-1)
    return float(logprobs[range(len(ids) - start), ids[start:]].sum())


def plain(hf: Any, ids: Tensor) -> tuple[Tensor, Tensor]:
    states: list[Tensor] = []
    hooks = [block.register_forward_hook(lambda _, __, out: states.append(out[0])) for block in hf.model.layers]
    logits = hf(ids).logits
    for hook in hooks:
        hook.remove()
    return torch.stack(states, 1), logits


def traced(envoy: Any, ids: Tensor) -> tuple[Tensor, Tensor]:
    states = []
    with envoy.trace(ids):
        for block in envoy.model.layers:
            states.append(block.output[0].save())
        logits = envoy.lm_head.output.save()
    return torch.stack(states, 1), logits


def bridged(bridge: Any, ids: Tensor) -> tuple[Tensor, Tensor]:
    logits, cache = bridge.run_with_cache(ids, names_filter=lambda name: name.endswith("hook_resid_post"))
    return torch.stack([cache[f"blocks.{layer}.hook_resid_post"][0] for layer in range(bridge.cfg.n_layers)], 1), logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="olmo2-1b-instruct")
    torch.set_grad_enabled(False)
    model = mi.load_model(parser.parse_args().model, device="cpu")
    hf, tokenizer = model.hf, model.tokenizer
    store = mi.capture(model, [fact for fact, *_ in CASES], behavior=True, system=SYSTEM, max_new_tokens=TOKENS)
    chats = [[{"role": role, "content": text} for role, text in [("system", SYSTEM), *own]] for _, own, _ in CASES]
    replies, answers = model.generate(chats, TOKENS), [answer for *_, answer in CASES]
    states = [torch.from_numpy(store.to_arrays("prompt_last")["resid_post"]), model.activations(chats)]
    scores = [torch.from_numpy(store.array("outputs/logprobs")[:, 0]), model.score(chats, answers)]

    prompts, failed = [], []
    for chat, ours, stored in zip(chats, replies, store.array("outputs/said"), strict=True):
        is_open = chat[-1]["role"] == "assistant"
        how = {"continue_final_message": is_open, "add_generation_prompt": not is_open, "return_dict": False}
        prompts.append(list(tokenizer.apply_chat_template(chat, **how)))
        made = hf.generate(torch.tensor(prompts[-1:]), max_new_tokens=TOKENS, do_sample=False)[0, len(prompts[-1]) :]
        theirs = tokenizer.decode(made, skip_special_tokens=True)
        print(f"{'Equal' if ours == stored == theirs else 'DIFFERENT'}: {theirs!r}")
        failed += [] if ours == stored == theirs else ["generate"]

    def transformer_lens() -> Any:
        return build_bridge_from_module(copy.deepcopy(hf), type(hf).__name__, hf_config=hf.config)

    print("\n| Against | Largest relative error of a state | Largest error of a score, in nats |\n|---|---|---|")
    rivals = {"transformers": (plain, lambda: hf), "TransformerLens": (bridged, transformer_lens)}
    for name, (run, make) in (rivals | {"nnsight": (traced, lambda: nnsight.NNsight(hf))}).items():
        runner, state_error, score_error = make(), 0.0, 0.0
        for row, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
            ids = prompt + tokenizer.encode(answer, add_special_tokens=False)
            theirs, logits = run(runner, torch.tensor([ids]))
            last, score = theirs[len(prompt) - 1], summed(logits, ids, len(prompt))
            errors = (float(((own[row] - last).norm(dim=-1) / last.norm(dim=-1)).max()) for own in states)
            state_error = max(state_error, *errors)
            score_error = max(score_error, *(abs(float(own[row]) - score) for own in scores))
        print(f"| {name} | {state_error:.0e} | {score_error:.0e} |", flush=True)
        failed += [] if state_error < STATE_TOLERANCE and score_error < SCORE_TOLERANCE else [name]
    if failed:
        raise SystemExit(f"Results differ from: {', '.join(failed)}")


if __name__ == "__main__":
    main()
