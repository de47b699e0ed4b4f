"""Every command that runs a model, in a process that has the simulated devices.

python -m tests.devices.commands [LAYOUT:NAME ...]

The layout is cpu, one (the second device alone), two (a model split over both) or streamed (onto the first).
LUMOS_MI_TEST_DEVICE names a real device to use instead, as `make test-gpu` does.
"""

import gc
import json
import os
import shutil
import sys
import traceback
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pandas as pd
import torch
import transformers as tf

import lumos_mi as mi
from lumos_mi.cli.main import app
from lumos_mi.core import stats
from lumos_mi.models import devices
from lumos_mi.models.families import family_of
from lumos_mi.probes import placement
from lumos_mi.runs.report import Report
from tests.devices import simulated
from tests.support import TEXTS

PATCH = "patch --model pythia --facts toy.csv --pairs 2 --min-gap 0"
DIARY = "diary --setup standard --diarists 30 --max-entries 2 --max-attributes 1 --width 32 --no-checkpoints"
ON_A_MODEL = {
    "study": "study --model olmo2 --facts toy.csv --pairs 1 --max-new-tokens 3 --untrained",
    "capture": "capture --model olmo2 --facts toy.csv --site resid_mid --site z",
    "patch": f"{PATCH} --site z",
    "noise": "patch --model olmo2 --facts toy.csv --pairs 1 --noise 3 --draws 2 --site resid_mid",
    "attribution": f"{PATCH} --method attribution",
    "knockout": f"{PATCH} --method knockout",
    "explain": "explain --model pythia --facts toy.csv --controls 1 --max-facts 4 --route-facts 4 --max-new-tokens 6",
    "reflect": "reflect --model letters --facts toy.csv --limit 36 --as-questions --samples 1 --pairs 1 --controls 1",
    "reason": "reason --model olmo2 --facts sums.jsonl --samples 2 --max-new-tokens 4",
    "questions": "questions --model olmo2 --corpus corpus.txt --entities names.txt --scorer none --passages 1",
    "lists": "lists --model lists --facts lists.json --controls 1 --steered 4 --max-new-tokens 8 --question",
}
TRAINING = {
    "plant": "plant --model neox --layers 2 --width 32 --facts-per-dose 20 --doses 0,2 --pairs 1 --batch-size 2000",
    "diary": f"{DIARY} --epochs 2",
    "t5": f"{DIARY} --epochs 1 --model t5",
    "mechanism": "diary --stage analyse --pairs 1 --controls 1",
}
RUNS = {
    "cpu": [*ON_A_MODEL, *TRAINING, "library", "fitting"],
    "one": [*ON_A_MODEL, *TRAINING, "library", "fitting"],
    "two": [*ON_A_MODEL, "library"],
    "streamed": ["capture", "patch", "reason", "library"],
}
if REAL := os.environ.get("LUMOS_MI_TEST_DEVICE"):
    del RUNS["two"]
_DEVICES = {"cpu": "cpu", "one": "sim:1", "two": "auto", "streamed": "sim"}


def _split_when_auto():
    """accelerate plans only for real GPUs, so it is given a plan, which parts the model after its first block."""
    real = tf.AutoModelForCausalLM.from_pretrained

    def split(name, device_map=None, offload_folder=None, **more):
        if device_map == "auto":
            hf = real(name)
            blocks = family_of(hf.config).blocks
            parts = [f"{hf.base_model_prefix}.{own}" for own, _ in hf.base_model.named_children()]
            parts += [own for own, _ in hf.named_children() if own != hf.base_model_prefix]
            parts += [f"{blocks}.{layer}" for layer in range(hf.config.num_hidden_layers)]
            parts.remove(blocks)
            device_map = {
                own: "sim:0" if "embed_in" in own or "tokens" in own or ".0" in own else "sim:1" for own in parts
            }
        return real(name, device_map=device_map, **more)

    tf.AutoModelForCausalLM.from_pretrained = split


def _library(layout, out):
    """What only a notebook calls."""
    found = {}
    for name in ("olmo2", "pythia"):
        where = {"device": _DEVICES[layout], "stream": layout == "streamed"}
        model = mi.load_model(name, **where)
        with model.edit(mi.Edit.project_out(torch.ones(32), layer=0), mi.Edit.zero(layer=1, head=1)):
            simulated.BACKEND.most_fetched = 0
            found[f"{name} samples"] = " ".join(model.sample(TEXTS[0], 3, 4)[0] + model.generate(TEXTS, 3))
            assert simulated.BACKEND.most_fetched < 400, "a row of logits left the device"
            found[f"{name} lens"] = model.lens(TEXTS, "red").to_frame()["logprob"].mean()
        found[f"{name} attention"] = float(model.attention(TEXTS[0]).std())
        found[f"{name} attribute"] = model.attribute(TEXTS[0], "red", "blue").heads.std()
        pairs = [f"The capital of {own} is" for own in ("Peru", "Korea", "Italy", "Lima", "Peru")]
        given = {"clean": pairs[:2], "corrupt": pairs[1:3], "metric": "kl"}
        for site in ("k", "pattern", "neurons"):
            found[f"{name} {site}"] = mi.patch(model, **given, site=site, layers=1).effects.std()
        paths = mi.trace_paths(model, **given, receiver="v", heads=[(1, 1)], through_mlps=True)
        found[f"{name} paths"] = paths.effects.std() + mi.trace_paths(model, **given).effects.std()
        if layout != "streamed":
            assert (
                mi.find_circuit(model, pairs[:-1], pairs[1:], metric="kl", edges=999, controls=1, steps=1).faithfulness
                > 0.99
            )
        found[f"{name} explore"] = mi.explore(model, TEXTS[0], max_new_tokens=1).data["rank"][-1][0]
        half = mi.load_model(name, dtype="bfloat16", **where)
        assert (half.score(TEXTS, "red") - model.score(TEXTS, "red")).abs().max() < 0.5
        assert 0 < half.rounding_error().mean < 0.2
    out.mkdir(parents=True)
    pd.DataFrame([found]).to_csv(out / "found.csv")


def _fitting(layout, out):
    """Probes and a tuned lens, on a device that has float64."""
    model, facts = mi.load_model("olmo2", device=_DEVICES[layout]), mi.load_facts("toy.csv")
    states, texts = model.activations(facts), [f"{fact.subject} is {fact.object}, or else red" for fact in facts]
    with (
        mock.patch.multiple(placement, _FEWEST_NUMBERS=1, _SHORTEST_SIDE=1),
        mock.patch.object(devices, "has_float64", return_value=True) if not REAL else nullcontext(),
        mock.patch.object(simulated.BACKEND, "has_float64", True),
        placement.fitting_on(model.device),
    ):
        assert (placement.gpu_for(states[:, 0].numpy()) is None) == (layout == "cpu")
        labels = [fact.object < "h" for fact in facts]
        found = [mi.probe_layers(own, labels).held_out()["score"] for own in (states, states[..., :8])]
        found.append(mi.fit_lens(model, texts, steps=3).to_frame()["tuned"])
    out.mkdir(parents=True)
    pd.concat(found).to_csv(out / "found.csv")


def _logs():
    """What the device does for one batch: in a capture with edits at every layer, and for three generated tokens."""
    model, found = mi.load_model("olmo2", device="sim:0"), {}
    edits = mi.Edit.add(torch.ones(32), layer=None), mi.Edit.project_out(torch.ones(32), layer=None, site="mlp_out")
    calls = {"capture": lambda: model.activations(TEXTS)}
    many = [f"{n} is in Peru" for n in range(60)]
    calls["bands"] = lambda: model.activations(many)
    calls["generation"] = lambda: model.continue_rows(model.encode(TEXTS), 3, lambda *_: False)
    for name, call in calls.items():
        with model.edit(*edits, mi.Edit.zero(layer=1, head=1)):
            found[name] = simulated.BACKEND.log = []
            call()
    for count in (1, 4):
        found[f"{count} pairs"] = simulated.BACKEND.log = []
        pairs = [[f"{n}: the capital of {own} is" for n in range(count)] for own in ("Peru", "Italy")]
        mi.patch(model, *pairs, answer="red", site="z", min_gap=0)
    simulated.BACKEND.log = None
    return found


def _run(layout, name):
    out = Path(layout) / name
    if name in ("library", "fitting"):
        return (_library if name == "library" else _fitting)(layout, out)
    if name == "mechanism":
        shutil.copytree("learned", out)
    arguments = (ON_A_MODEL | TRAINING)[name].split() + (["Who knows {subject}?"] if name == "lists" else [])
    arguments += ["--device", _DEVICES[layout], "--out", f"{out}.h5" if name == "capture" else str(out)]
    return app([*arguments, *(["--stream"] if layout == "streamed" else [])], standalone_mode=False)


def main(*chosen):
    # This process is short, and sweeping the libraries' objects would take a sixth of its time.
    gc.disable()
    if REAL:
        _DEVICES.update(one=REAL, streamed=REAL)
    else:
        simulated.install()
        devices.ACCELERATORS.append("sim")
        _split_when_auto()
    # Reports are made from tables alone, so no device has a part in them.
    Report.files = lambda *_: {}
    stats.RESAMPLES = 100
    outcomes = {} if REAL else {"logs": _logs()}
    for run in chosen or [f"{layout}:{name}" for layout, names in RUNS.items() for name in names]:
        simulated.BACKEND.products.clear()
        # With this little room, the untrained control of a split model must be split too.
        simulated.BACKEND.free = [200_000] * 2 if run == "two:study" else [2**34] * 2
        try:
            _run(*run.split(":"))
            outcomes[run] = sorted(device for device in +simulated.BACKEND.products if device != "cpu")
        except Exception:
            outcomes[run] = traceback.format_exc()
    Path("outcomes.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
