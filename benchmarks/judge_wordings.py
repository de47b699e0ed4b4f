"""Which wording gets the most out of a model as a judge.

python benchmarks/judge_wordings.py BEAR bear_wikipedia_counts.csv arc_easy/validation.jsonl

Each question is judged with its right option and with one wrong one. The BEAR facts are common ones. Of their
relations, docs/results.md uses only P20, and it uses ARC-Easy's training split and not this one.
"""

import argparse

import numpy as np
import pandas as pd

import lumos_mi as mi
from lumos_mi.behavior.prompts import Prompter, posed
from lumos_mi.behavior.verdicts import judge
from lumos_mi.behavior.wordings import Wording
from lumos_mi.core import metrics
from lumos_mi.core.stats import bootstrap

RELATIONS = ["P20", "P30", "P36", "P37", "P176", "P178", "P641"]
OPENING = "Question: {question}\n{reasoning}\nProposed answer: {answer}\n"
CORRECT = "Is the proposed answer correct? Say {verdicts}."
CANDIDATES = {
    "yes or no": Wording(judge_prompt=OPENING + CORRECT),
    "yes or no, with the options": Wording(judge_prompt=OPENING.replace("{reasoning}", "{options}") + CORRECT),
    "true or false": Wording(judge_prompt=OPENING + "Is the proposed answer {verdicts}?", verdicts="True,False"),
    "grading a guess": Wording(
        judge_prompt=OPENING + "That may be a wrong guess. Grade it as {verdicts}.", verdicts="Correct,Incorrect"
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("bear", "counts", "arc"):
        parser.add_argument(name)
    parser.add_argument("--model", default="olmo2-1b-instruct")
    parser.add_argument("--each", type=int, default=40, help="questions from each of the two sets")
    given = parser.parse_args()
    bear = mi.make_questions(mi.load_facts(given.bear, counts=given.counts).filter(relation=RELATIONS))
    sets = bear.filter(stratum="common"), mi.load_facts(given.arc)
    questions = [question for facts in sets for question in posed(facts.sample(given.each), 0)]
    pairs = [(question, question.options[question.right - wrong]) for question in questions for wrong in (0, 1)]
    right, groups = np.arange(len(pairs)) % 2 == 0, np.arange(len(pairs)) // 2
    model = mi.load_model(given.model)
    print("| Wording | AUROC | Balanced accuracy | Says that it is right | Neither verdict |\n|---|---|---|---|---|")
    for name, wordings in CANDIDATES.items():
        prompter = Prompter(model.prompt(), wordings)
        with judge(model, [prompter.judge(q, 0, "", answer) for q, answer in pairs], wordings.verdict_words) as found:
            print(f"| {name} | {cells(found.scores, right, groups)} |", flush=True)


def cells(scores: pd.DataFrame, right: np.ndarray, groups: np.ndarray) -> str:
    yes, no, chance = scores.to_numpy().T

    def statistics(weights: np.ndarray) -> dict[str, np.ndarray]:
        balanced = metrics.verdict_scores(weights, right, yes, no)["balanced_accuracy"]
        return {"auroc": metrics.auroc(weights, right, chance), "balanced": balanced}

    found = bootstrap(statistics, groups, 0, bounds=(0, 1)).values()
    shown = [f"{each.value:.2f} [{each.low:.2f}, {each.high:.2f}]" for each in found]
    return " | ".join([*shown, f"{yes.mean():.2f}", f"{1 - yes.mean() - no.mean():.2f}"])


if __name__ == "__main__":
    main()
