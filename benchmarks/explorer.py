"""How long the interactive views take to make, to open and to answer. It needs Chromium.

python benchmarks/explorer.py [prompt] [report] [--model olmo2-1b-instruct] [--facts 10000]
"""

import argparse
import os
import shutil
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright
from scale import invented

import lumos_mi as mi
from lumos_mi.training.start import new_model

QUESTION = (
    "Last spring my sister and I took a slow train through the mountains, and we stopped for three nights in an old "
    "city that is full of wooden temples, quiet gardens and tea houses. Its name was Kyoto. Which country were we in?"
)
# From an event to the next frame that is drawn.
ANSWERING = """async ([target, kind]) => {
  const started = performance.now();
  document.querySelector(target).dispatchEvent(new Event(kind, { bubbles: true }));
  await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  return performance.now() - started;
}"""


def in_a_browser(path: Path, actions: dict[str, list[str]]) -> None:
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        started = time.perf_counter()
        page.goto(path.resolve().as_uri())
        page.wait_for_function("!document.querySelector('[data-view]:empty')")
        print(
            f"The page has {path.stat().st_size / 2**20:.1f} MiB, and opens in {time.perf_counter() - started:.1f} s."
        )
        for name, action in actions.items():
            print(f"{name} takes {page.evaluate(ANSWERING, action):.0f} ms.", flush=True)


def prompt(name: str) -> None:
    model, chat = mi.load_model(name, device="cpu"), [{"role": "user", "content": QUESTION}]
    started = time.perf_counter()
    (view := mi.explore(model, chat, answer="Japan")).save("prompt.html")
    print(f"{len(view.data['tokens'])} tokens on {name} are ready in {time.perf_counter() - started:.1f} s.")
    actions = {"Pointing": [".grid td", "pointerover"], "Drawing all heads": ["[role=tab] + [role=tab]", "click"]}
    in_a_browser(Path("prompt.html"), actions | {"Choosing a head": [".head + .head", "click"]})


def report(count: int) -> None:
    facts, tokenizer = invented(count)
    model = mi.load_model(new_model("olmo2", tokenizer, layers=16, width=32, seed=0), tokenizer=tokenizer)
    run = mi.study(model, facts, "run", max_answers=0)
    print(f"A report on {count:,} facts and 16 layers:")
    in_a_browser(run.path / "report.html", {"Listing a point's facts": ["circle", "click"]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["prompt", "report"])
    parser.add_argument("--model", default="olmo2-1b-instruct")
    parser.add_argument("--facts", type=int, default=10_000)
    args = parser.parse_args()
    os.environ["LUMOS_MI_QUIET"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        if "prompt" in args.parts:
            prompt(args.model)
        if "report" in args.parts:
            report(args.facts)


if __name__ == "__main__":
    main()
