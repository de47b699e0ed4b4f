"""What erasure leaves for a fresh probe, and how close each lens is to the output. Nothing here is a race.

python benchmarks/lenses.py C4.json.gz [--model pythia-70m] [--layer 4]
"""

import argparse
import os
import time

import numpy as np
import pandas as pd

import lumos_mi as mi


def erasure(model: mi.Model, layer: int) -> None:
    facts = mi.load_facts("cities")
    texts = [f"The city of {fact.subject} is located in the country of" for fact in facts]
    labels, is_held = np.array([fact.object for fact in facts]), np.random.default_rng(0).random(len(facts)) < 0.4
    states = model.activations(texts, layers=layer)
    probe = mi.probe_layers(states[~is_held], labels[~is_held]).fit()
    edits = {
        "nothing": [],
        "`project_out`": mi.Edit.project_out(probe, layer=layer, position=-1),
        "`erase`": mi.Edit.erase(states[~is_held], labels[~is_held], layer=layer, position=-1),
    }
    print(f"Layer {layer}; {is_held.sum()} held-out cities in {len(set(labels))} countries\n")
    print(
        "| After | A probe trained on the edit's own cities | A probe trained on other held-out cities |\n|---|---|---|"
    )
    for name, edit in edits.items():
        with model.edit(edit):
            edited = model.activations(texts, layers=layer)
        sweeps = mi.probe_layers(edited, labels, test=is_held), mi.probe_layers(edited[is_held], labels[is_held])
        cells = (
            "{accuracy:.2f} ({low:.2f} to {high:.2f}), chance {chance:.2f}".format(**own.summary.iloc[0])
            for own in sweeps
        )
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("documents")
    parser.add_argument("--model", default="pythia-70m")
    parser.add_argument("--layer", type=int, default=4)
    args = parser.parse_args()
    os.environ["LUMOS_MI_QUIET"] = "1"
    model = mi.load_model(args.model, device="cpu", bos=True)
    erasure(model, args.layer)
    started = time.perf_counter()
    lens = mi.fit_lens(model, pd.read_json(args.documents, lines=True, nrows=200)["text"].tolist())
    print(f"\nThe lens took {time.perf_counter() - started:.0f} s.\n{lens.to_frame().round(2).to_string(index=False)}")
    if not (lens.to_frame()["gain"] > 0).all():
        raise SystemExit("The tuned lens is not closer at every layer.")


if __name__ == "__main__":
    main()
