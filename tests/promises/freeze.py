"""Have a release write one small file or folder of each kind, and keep them in released/COMMIT.tar.xz.

    PYTHONPATH=<a checkout of COMMIT> python tests/promises/freeze.py COMMIT

Pages and figures are left out, and every array of weights or states is replaced by `ramp`. So the archives hold
layouts, records and result tables only. An archive is never written again.
"""

import json
import math
import os
import shutil
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import transformers as tf
from safetensors import safe_open
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import from_numpy

import lumos_mi as mi
from lumos_mi.cli.main import app
from lumos_mi.training import checkpoints, trainer

RELEASED = Path(__file__).with_name("released")
FACTS = "--model tiny --facts facts.csv"
SHARED = {
    "study": f"study {FACTS} --pairs 2",
    "again": f"study {FACTS} --pairs 0 --seed 1",
    "probe": "probe facts.h5 --save-probes",
    "patch": f"patch {FACTS} --pairs 2 --min-gap 0",
    "explain": f"explain {FACTS} --controls 1 --max-facts 8",
    "reflect": f"reflect {FACTS} --as-questions --samples 1",
    "exposure": "exposure --facts facts.csv --corpus corpus.jsonl --workers 1",
    "diary": "diary --setup standard --diarists 30 --max-entries 2 --width 32 --epochs 1",
    "compare": "compare study again",
}
COMMANDS = {
    "bb3555f": SHARED,
    "21ecfa5": SHARED
    | {
        "reason": "reason --model tiny --facts sums.jsonl --samples 2 --max-new-tokens 4",
        "lists": "lists --model tiny --facts lists.jsonl --question {subject}? --controls 1 --max-new-tokens 12",
        "questions": "questions --model tiny --corpus town.txt --entities names.txt --scorer none --passages 1",
    },
}
# It is stopped at its third checkpoint.
PLANT = "plant --model tiny --facts-per-dose 20 --doses 0,2 --pairs 0 --batch-size 1000"
COLOURS = ["red", "green", "blue", "white"]
SUBJECTS = [f"{first}{second}" for first in ("Ka", "Lo", "Mi", "Zu", "Te", "Ra", "Vo", "Ni") for second in "bdfgkp"]


def ramp(shape):
    return (np.arange(math.prod(shape), dtype=np.float32).reshape(shape) % 16 + 1) / 64


def write_inputs():
    """The same on every machine, since a run knows its model and facts by their fingerprints."""
    letters = ["<e>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"\u0120{letter}" for letter in "ABCD")]
    merges = [("\u0120", letter) for letter in "ABCD"]
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<e>", eos_token="<e>").save_pretrained("tiny")
    size = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    hf = tf.LlamaForCausalLM(tf.LlamaConfig(vocab_size=len(letters), bos_token_id=0, eos_token_id=0, **size))
    rng = np.random.default_rng(0)
    for _, weight in sorted(hf.named_parameters()):
        weight.data = from_numpy(rng.integers(-8, 9, weight.shape).astype(np.float32) / 16) + (weight.ndim == 1)
    # After a colon it writes one letter and stops, so that some of its answers to questions are right.
    embedding, head = hf.model.embed_tokens.weight.data, hf.lm_head.weight.data
    embedding[letters.index(":"), 0] = embedding[-4:, 1] = 16
    head[-4:, 0] = head[0, 1] = 2
    hf.save_pretrained("tiny")

    facts = [(subject, COLOURS[number % 4], number) for number, subject in enumerate(SUBJECTS)]
    rows = [f"{subject},{colour},{{subject}} is {{object}},{count}" for subject, colour, count in facts]
    Path("facts.csv").write_text("\n".join(["subject,object,template,count", *rows]))
    records = {
        "corpus": [
            {"text": f"{subject} is {colour}, as all who have seen it say. " * 4} for subject, colour, _ in facts
        ],
        "sums": [{"question": f"What is twice {n}?", "answer": f"#### {2 * n}"} for n in range(3)],
        "lists": [{"subject": subject, "objects": COLOURS[: 1 + count % 3]} for subject, _, count in facts[:12]],
    }
    for name, listed in records.items():
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, listed)))
    Path("names.txt").write_text("Kalomi\n")
    Path("town.txt").write_text("The old town of Kalomi lies on a river, and it is known for its bridges. " * 3)


def run(command, out):
    app([*command.split(), "--out", out], standalone_mode=False)


def _stop_planting():
    real = checkpoints.save_checkpoint

    def save(*given):
        real(*given)
        if given[-1].step == 3:
            raise InterruptedError

    with (
        mock.patch.multiple(trainer, CHECKPOINT_SECONDS=0, CHECKPOINT_SPACING=0, create=True),
        mock.patch.object(checkpoints, "save_checkpoint", save),
        suppress(InterruptedError),
    ):
        run(PLANT, "plant")


def _blank(path):
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            about, tensors = file.metadata(), {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        save_file(
            {name: from_numpy(ramp(own.shape)) if own.ndim else own for name, own in tensors.items()}, path, about
        )
    elif path.suffix == ".npz":
        with np.load(path) as file:
            arrays = {name: ramp(own.shape) if own.dtype.kind == "f" else own for name, own in file.items()}
        np.savez(path, **arrays)
    elif path.suffix == ".h5":
        with h5py.File(path, "r+") as file:
            for dataset in [*file["activations/resid_post"].values(), *file["embeddings"].values()]:
                dataset[...] = ramp(dataset.shape)
    elif path.name == "detector.json":
        saved = json.loads(path.read_text())
        path.write_text(json.dumps(saved | {"weights": ramp([len(saved["weights"])]).tolist()}))
    elif path.suffix in (".csv", ".json", ".jsonl"):
        path.write_bytes(path.read_bytes().replace(os.fsencode(Path.cwd()), b"."))


def freeze(commit):
    write_inputs()
    inputs = set(Path().iterdir())
    run(f"capture {FACTS} --behavior", "facts.h5")
    for name, command in COMMANDS[commit].items():
        run(command, name)
    _stop_planting()
    if hasattr(mi, "fit_lens"):
        texts = [f"{subject} is {colour}." for subject in SUBJECTS for colour in COLOURS]
        mi.fit_lens(mi.load_model("tiny"), texts, steps=2).save("lens.safetensors")
        mi.load_run("reflect").detector().save("detector.json")
    for folder in ("tiny", "activations", *Path().glob("*/figures"), *Path().glob("diary/model-*")):
        shutil.rmtree(folder)
    with tarfile.open(RELEASED / f"{commit}.tar.xz", "x:xz") as archive:
        for path in sorted(Path().rglob("*")):
            if path.is_file() and path not in inputs and path.suffix != ".html":
                _blank(path)
                archive.add(path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        freeze(sys.argv[1])
