"""Every command and public call that does real work: cold and warm on a small input, and then on a large one.

python benchmarks/everything.py --c4 FILE --gsm8k FILE --lm-kbc FOLDER [--only NAME ...]

Each has a process of its own. Cold includes Python's start, the imports and loading the model. Warm is the same work
again in that process, where a command loads its model again and a call does not.
"""

import argparse
import gzip
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cache, partial
from itertools import count, islice
from pathlib import Path
from typing import Any

import lumos_mi as mi

ON_FACTS = "--model pythia-70m --facts cities --seed 7"
# Each has what it counts, a small and a large number of them, and its flags. Later ones read what earlier ones wrote.
COMMANDS = {
    "facts": ("facts", 100, 1400, "cities --limit {n}"),
    "capture": ("facts", 100, 1000, ON_FACTS + " --limit {n} --out {out}.h5"),
    "probe": ("facts", 100, 1000, "capture-{n}-0.h5 --out {out}"),
    "study": ("facts", 100, 1000, ON_FACTS + " --limit {n} --out {out}"),
    "compare": ("facts", 100, 1000, "study-{n}-0 other-{n} --out {out}"),
    "explain": ("facts", 100, 400, ON_FACTS + " --limit {n} --out {out}"),
    "patch": ("pairs", 4, 200, ON_FACTS + " --pairs {n} --out {out}"),
    "reflect": ("questions", 40, 200, ON_FACTS + " --limit {n} --out {out}"),
    "reason": ("problems", 2, 16, "--model pythia-70m --facts {gsm8k} --problems {n} --samples 4 --out {out}"),
    "lists": (
        "lists",
        8,
        32,
        "--model pythia-70m --facts {lm_kbc} --relation CountryBordersCountry --shots 2 --limit {n} --out {out}",
    ),
    "exposure": ("facts", 100, 1400, "--facts cities --limit {n} --corpus {c4} --out {out}"),
    "questions": (
        "passages",
        1,
        8,
        "--model pythia-70m --corpus {c4} --entities names.txt --scorer none --passages {n} --out {out}",
    ),
    "plant": ("facts a dose", 20, 100, "--doses 0,4,16 --facts-per-dose {n} --out {out}"),
    "diary": ("diarists", 100, 800, "--setup standard --epochs 4 --diarists {n} --out {out}"),
    "sweep": ("cells", 1, 4, "sweep-{n}-{turn}.toml"),
}


@cache
def model() -> Any:
    return mi.load_model("pythia-70m")


@cache
def facts(n: int) -> Any:
    return mi.load_facts("cities").sample(n, seed=7)


def prompts(n: int) -> list[str]:
    return [f"The town of {fact.subject} lies in" for fact in facts(n)]


def paragraphs(n: int) -> list[str]:
    with gzip.open(os.environ["C4"], "rt") as lines:
        return [json.loads(line)["text"][:1000] for line in islice(lines, n)]


def long_prompt(words: int) -> str:
    return " ".join([*" ".join(paragraphs(20)).split()[: words - 4], "The capital of France"])


@cache
def states(n: int) -> Any:
    return model().activations(facts(n))


def removals() -> list[Any]:
    return [mi.Edit.project_out(model().activations("France")[0, layer], layer=layer) for layer in range(3)]


CALLS: dict[str, tuple[str, int, int, Callable[[int], Any]]] = {
    "load_facts": ("facts", 100, 1400, lambda n: mi.load_facts("cities").sample(n)),
    "make_questions": ("facts", 100, 1400, lambda n: mi.make_questions(facts(n))),
    "grade": ("replies", 1, 1400, lambda n: [mi.grade(f"{f.subject} is in Peru.", [f.object]) for f in facts(n)]),
    "load_model": ("million weights", 70, 410, lambda n: mi.load_model(f"pythia-{n}m")),
    "Model.activations": ("prompts", 1, 1400, lambda n: model().activations(prompts(n))),
    "Model.score": ("prompts", 1, 1400, lambda n: model().score(prompts(n), "South Africa")),
    "Model.generate": ("prompts", 1, 500, lambda n: model().generate(prompts(n))),
    "Model.sample": ("prompts", 1, 32, lambda n: model().sample(prompts(n), 8, 48)),
    "Model.lens": ("prompts", 1, 500, lambda n: model().lens(prompts(n), "Peru")),
    "Model.attention": ("words", 10, 600, lambda n: model().attention(long_prompt(n))),
    "Model.attribute": ("words", 10, 600, lambda n: model().attribute(long_prompt(n), "is", "was")),
    "explore": ("words", 10, 300, lambda n: mi.explore(model(), long_prompt(n))),
    "knockout": ("facts", 4, 200, lambda n: mi.knockout(model(), facts(1000), pairs=n)),
    "trace_paths": ("pairs", 4, 200, lambda n: mi.trace_paths(model(), facts(1000), pairs=n)),
    "find_circuit": ("pairs", 8, 32, lambda n: mi.find_circuit(model(), facts(1000), pairs=n)),
    "probe_layers": ("rows", 100, 1400, lambda n: mi.probe_layers(states(n), [f.object < "J" for f in facts(n)])),
    "fit_lens": ("paragraphs", 20, 200, lambda n: mi.fit_lens(model(), paragraphs(n))),
    "evaluate_edits": ("facts", 40, 400, lambda n: mi.evaluate_edits(model(), facts(n), removals())),
    "open_store": ("facts", 100, 1000, lambda n: mi.open_store(f"capture-{n}-0.h5").to_arrays()),
    "load_run": ("facts", 100, 1000, lambda n: mi.load_run(f"study-{n}-0").to_frame()),
}


def command(name: str, paths: dict[str, str], n: int) -> None:
    from lumos_mi.cli.main import main

    turn = next(turn for turn in count() if not list(Path().glob(f"{name}-{n}-{turn}*")))
    out = f"{name}-{n}-{turn}"
    if name == "sweep":
        cells = f'command = "study"\nout = "{out}"\nmodels = ["pythia-70m"]\nseeds = {[*range(n)]}\n'
        Path(f"{out}.toml").write_text(cells + '[flags]\nfacts = "cities"\nlimit = 100\n')
    sys.argv = ["lumos-mi", name, *shlex.split(COMMANDS[name][3].format(n=n, out=out, turn=turn, **paths))]
    try:
        main()
    except SystemExit as end:
        if end.code:
            raise


def measure(name: str, paths: dict[str, str], started: float) -> list[float]:
    _, small, large, how = (COMMANDS | CALLS)[name]
    seconds = []
    for n in (small, small, large):
        (partial(command, name, paths) if name in COMMANDS else how)(n)
        seconds.append(time.time() - started)
        started = time.time()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--c4", "--gsm8k", "--lm-kbc"):
        parser.add_argument(flag, type=os.path.abspath, required=True)
    parser.add_argument("--only", nargs="*", choices=[*COMMANDS, *CALLS], default=[*COMMANDS, *CALLS])
    parser.add_argument("--folder", help="where the results stay, for a later --only")
    parser.add_argument("--started", type=float, help=argparse.SUPPRESS)
    args = parser.parse_args()
    paths = {name: getattr(args, name) for name in ("c4", "gsm8k", "lm_kbc")}
    if args.started:
        with redirect_stdout(sys.stderr):
            seconds = measure(args.only[0], paths, args.started)
        return print(json.dumps(seconds))
    environment = os.environ | {"LUMOS_MI_QUIET": "1", "C4": args.c4}
    flags = [f"--{name.replace('_', '-')}={path}" for name, path in paths.items()]
    print("|Work|Small|Cold|Warm|Large input|Large, warm|\n|-|-|-|-|-|-|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(args.folder or scratch)
        (folder / "names.txt").write_text("Paris\nLondon\nChina\nTexas\nIndia\nCanada\nGoogle\nJapan\n")
        for name in args.only:
            for n in COMMANDS[name][1:3] if name == "compare" else ():
                other = f"study {ON_FACTS.replace('70m', '14m')} --limit {n} --out other-{n}"
                subprocess.run([sys.executable, "-m", "lumos_mi", *other.split()], cwd=folder, capture_output=True)
            line = [sys.executable, Path(__file__).resolve(), *flags, "--only", name, "--started", str(time.time())]
            done = subprocess.run(line, cwd=folder, env=environment, capture_output=True, text=True)
            if done.returncode:
                print(f"{name} failed: {done.stderr[-600:]}", file=sys.stderr, flush=True)
                continue
            unit, small, large, _ = (COMMANDS | CALLS)[name]
            cold, warm, most = (
                f"{own:.{0 if own >= 10 else 1 if own >= 1 else 2}f}" for own in json.loads(done.stdout)
            )
            print(
                f"|`{'lumos-mi ' * (name in COMMANDS)}{name}`|{small}|{cold}|{warm}|{large:,} {unit}|{most}|",
                flush=True,
            )
    return None


if __name__ == "__main__":
    main()
