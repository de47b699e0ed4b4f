"""A layer sweep of answer probes: lumos_mi's ridge, and a loop over scikit-learn's LogisticRegressionCV.

python benchmarks/probes.py [--model pythia-70m] [--limit 720]
"""

import argparse
import os
import warnings

import numpy as np
from harness import race, report
from sklearn.linear_model import LogisticRegressionCV
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.parallel import Parallel, delayed
from threadpoolctl import threadpool_limits

import lumos_mi as mi
from lumos_mi.facts.templates import fill


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="pythia-70m")
    parser.add_argument("--limit", type=int, default=720)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    os.environ["LUMOS_MI_QUIET"] = "1"

    model, facts = mi.load_model(args.model, device="cpu", bos=True), mi.load_facts("cities").sample(args.limit)
    x = model.activations([fill(fact.templates[0], fact.subject, fact.object).prompt for fact in facts]).numpy()
    labels = np.array([fact.object for fact in facts])

    def ours() -> np.ndarray:
        return mi.probe_layers(x, labels).to_frame()["accuracy"].to_numpy()

    def theirs(jobs: int) -> np.ndarray:
        """Nested as ours is: five outer folds, each choosing its penalty on four inner ones.

        BLAS has one thread. With its default, a fit can take ten times as long, which would flatter lumos_mi.
        """
        probe = make_pipeline(StandardScaler(), LogisticRegressionCV(cv=4))
        folds = StratifiedKFold(5, shuffle=True, random_state=0)
        with warnings.catch_warnings(action="ignore"), threadpool_limits(1):
            layers = x.swapaxes(0, 1)
            return np.array(Parallel(jobs)(delayed(cross_val_score)(probe, z, labels, cv=folds) for z in layers)).mean(
                1
            )

    runners = {
        "`mi.probe_layers`, with its shuffled control and intervals": ours,
        "a loop over LogisticRegressionCV": lambda: theirs(1),
        "the same, with a process for each core": lambda: theirs(-1),
    }
    times, results = race(runners, args.repeats, warm=False)
    print(f"{args.model}: {x.shape[0]} rows, {x.shape[1]} layers of {x.shape[2]}, {len(set(labels))} classes\n")
    for name, accuracies in results.items():
        print(f"{name}: {accuracies.round(3).tolist()}, mean {accuracies.mean():.3f}\n")
    rival = results["a loop over LogisticRegressionCV"].mean()
    report(times, {name: max(0.0, rival - own.mean()) for name, own in results.items()}, 0.01)


if __name__ == "__main__":
    main()
