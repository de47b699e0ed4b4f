"""MARS against TruthTorchLM's, with a stand-in for the importance model: a BERT token classifier with random weights.

pip install --no-deps --target build/truthtorch TruthTorchLM==0.1.19
python benchmarks/mars_agreement.py build/truthtorch

Only its MARS class is loaded, since the rest of it needs other versions of our dependencies. It fails if they disagree.
"""

import argparse
import importlib.util
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import transformers as tf

import lumos_mi as mi
from lumos_mi.behavior.mars import Importance, mars_scores

PAIRS = [
    ("What is the capital of Japan?", "The capital of Japan is Tokyo."),
    ("Who wrote Emma?", "Jane Austen"),
    ("When did the war end?", "It ended in 1945, after six years."),
    ("Which river runs through Cairo?", "the Nile (the world's longest)"),
    ("What does a thermometer measure?", "temperature"),
    ("Who painted Guernica?", "Pablo Picasso, a Spanish painter"),
]


def their_class(folder: Path) -> Any:
    stubs = {
        "TruthTorchLM": SimpleNamespace(),
        "TruthTorchLM.error_handler": SimpleNamespace(handle_logprobs_error=lambda function: function),
        "methods": SimpleNamespace(),
        "methods.truth_method": SimpleNamespace(TruthMethod=object),
    }
    sys.modules.update(stubs)
    spec = importlib.util.spec_from_file_location("methods.mars", folder / "TruthTorchLM/truth_methods/mars.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.MARS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("truthtorch", type=Path)
    theirs_of, model, errors, spreads = their_class(parser.parse_args().truthtorch), mi.load_model("pythia-14m"), [], []
    words = tf.AutoTokenizer.from_pretrained("cross-encoder/ms-marco-MiniLM-L6-v2")
    words.encode_plus = words.__call__
    size = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
    for seed in range(10):
        torch.manual_seed(seed)
        stand_in = tf.BertForTokenClassification(tf.BertConfig(num_labels=3, initializer_range=0.3, **size)).eval()
        with tempfile.TemporaryDirectory() as folder:
            stand_in.save_pretrained(folder), words.save_pretrained(folder)
            importance = Importance(folder)
        theirs = theirs_of(mars_model=stand_in, mars_tokenizer=words)
        for question, answer in PAIRS:
            prompt = model.prompt().dialogue([(f"Question: {question}", "Answer:")])
            (row,) = model.encode([prompt], [answer])
            (ours,) = mars_scores(model, importance, [prompt], [question], [answer])
            own = model.token_scores([row])[0].tolist()
            tokens = [model.tokenizer.decode(row.ids[at]) for at in row.scored]
            expected = theirs.forward_api("", [], answer, question, logprobs=own, generated_tokens=tokens)[
                "truth_value"
            ]
            errors.append(abs(ours - expected))
            spreads.append(abs(expected - np.mean(own)))
    print(f"Over {len(errors)} scores the largest difference is {max(errors):.0e} nats.")
    print(f"The plain mean log-probability differs from MARS by up to {max(spreads):.1f}.")
    if max(errors) > 1e-4:
        raise SystemExit("They disagree.")


if __name__ == "__main__":
    main()
