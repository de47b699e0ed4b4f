"""Time and peak memory at scale: 50,000 facts, one large relation, and a few facts at OLMo-2-1B's dimensions.

python benchmarks/scale.py [facts] [relation] [olmo2]
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from typing import Any

import numpy as np
from harness import race

GIB = 2**30


def peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / GIB


def timed(work: Callable[[], Any]) -> Any:
    started = time.perf_counter()
    result = work()
    print(f" {time.perf_counter() - started:.0f} s, {peak():.1f} GiB |", end="", flush=True)
    return result


def invented(count: int, relations: int = 10) -> tuple[Any, Any]:
    """Facts in relations of 20 objects each, and a tokenizer that spells their subjects in syllables."""
    import lumos_mi as mi
    from lumos_mi.experiments.plant.planting import CITIES
    from lumos_mi.facts.invented import invent_names
    from lumos_mi.training.start import new_tokenizer

    names = invent_names(count, 1, np.random.default_rng(0))
    rows = [
        {"subject": name, "relation": f"r{n % relations}", "object": CITIES[n // relations % 20], "count": n}
        for n, name in enumerate(names)
    ]
    words = [*(name[at : at + 2] for name in names[:500] for at in (0, 2)), *(f" {city}" for city in CITIES), " is in"]
    return mi.load_facts(rows, templates="{subject} is in {object}"), new_tokenizer(words)


def many_facts(count: int) -> None:
    import lumos_mi as mi
    from lumos_mi.training.start import new_model

    print(f"| {count:,} facts |", end="")
    facts, tokenizer = timed(lambda: invented(count))
    model = mi.load_model(new_model("olmo2", tokenizer, layers=4, width=64, seed=0), tokenizer=tokenizer)
    store = timed(lambda: mi.capture(model, facts, "facts.h5", behavior=True))
    timed(lambda: mi.probe(store))
    timed(lambda: mi.study(model, facts, "run", store="facts.h5", pairs=0))
    print()


def one_relation() -> None:
    import lumos_mi as mi
    from lumos_mi.training.start import new_model

    runners = {}
    for count in (500, 5000):
        facts, tokenizer = invented(count, 1)
        model = mi.load_model(new_model("olmo2", tokenizer, layers=4, width=64, seed=0), tokenizer=tokenizer)
        runners[f"{count:,}"] = partial(mi.probe, mi.capture(model, facts))
    small, large = map(statistics.median, race(runners, 3, warm=False)[0].values())
    print(f"Probing 500 facts takes {small:.1f} s, and 5,000 take {large:.1f} s: {large / small:.1f} times as long.")


def olmo2() -> None:
    from transformers import Olmo2Config

    import lumos_mi as mi
    from lumos_mi.models.loading.untrained import random_weights

    facts, tokenizer = invented(2000)
    facts = facts.filter(relation="r0").sample(100)
    shape = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 16}
    config = Olmo2Config(**shape, vocab_size=100352, max_position_embeddings=4096, eos_token_id=0)
    print("| Loading | Capture | Probing | Patching |\n|---|---|---|---|\n|", end="")
    model = timed(lambda: mi.load_model(random_weights(config, 0), tokenizer=tokenizer))
    store = timed(lambda: mi.capture(model, facts, "olmo2.h5"))
    timed(lambda: mi.probe(store))
    timed(lambda: mi.patch(model, facts, pairs=2, min_gap=0))
    print(f"\n\n{model.describe()['parameters']:,} parameters, {len(facts)} facts\n")
    if peak() > 12:
        raise SystemExit("That took more than 12 GiB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["facts", "relation", "olmo2"])
    parser.add_argument("--one", help=argparse.SUPPRESS)
    args = parser.parse_args()
    os.environ["LUMOS_MI_QUIET"] = "1"
    if args.one:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            named = {"olmo2": olmo2, "relation": one_relation}
            return named[args.one]() if args.one in named else many_facts(int(args.one))
    for part in args.parts:
        if part == "facts":
            print(
                "| | Reading | Capture | Probing | Study and report, on that capture |\n|---|---|---|---|---|",
                flush=True,
            )
        # Peak memory only rises, so each size has a process of its own.
        for one in ["12500", "50000"] if part == "facts" else [part]:
            subprocess.run([sys.executable, __file__, "--one", one], check=True)


if __name__ == "__main__":
    main()
