import json
import math
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lumos_mi as mi
from lumos_mi.behavior.writing import Written
from lumos_mi.experiments.reason import steps
from lumos_mi.experiments.reason.problems import final_number, right_number
from lumos_mi.experiments.reason.tables import pass_at_k
from lumos_mi.runs.tables import one
from tests.support import DATA, needs_data, tiny_chat_model


@pytest.mark.parametrize(
    "solution, number",
    [
        ("2 + 3 = 5, so 5 * 250.\nAnswer: $1,250.00", 1250),
        ("She has 3 left.\n#### 3.5", 3.5),
        ("So it is \\( \\boxed{70,000} \\) after 2 years.", 70000),
        ("**Answer:** 18% of the 40 pupils", 18),
        ("Answer: 18 dollars\nThat is 9 times 2.", 18),
        ("It takes 10 - 4 = 6 hours.", 6),
        ("Tim paid $75 + $60 = $135. Answer: \\$135", 135),
        ("Answer: -4", -4),
        ("Answer: 1/2", 0.5),
        ("I cannot tell.", math.nan),
        ("Answer: 9^9^9^9", math.nan),
    ],
)
def test_answers_are_compared_as_numbers(solution, number):
    assert final_number(solution) == pytest.approx(number, nan_ok=True)


@given(st.lists(st.booleans(), min_size=1, max_size=7), st.integers(1, 7))
def test_pass_at_k_equals_brute_force(right, k):
    k = min(k, len(right))
    expected = np.mean([any(drawn) for drawn in combinations(right, k)])
    assert pass_at_k(np.array([sum(right)]), len(right), k) == pytest.approx([expected])


def problems(first, count):
    return [
        {"question": f"Twice {n}?", "answer": f"{n} | 2 = <<{n}*2={2 * n}>>{2 * n}\n#### {2 * n:,}"}
        for n in range(first, first + count)
    ]


def test_planted_solutions_are_counted_by_kind(monkeypatch):
    """Of four samples, a seen problem has three right and an unseen one one. The last is always cut off."""
    for name, first in (("seen", 500), ("unseen", 700)):
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, problems(first, 14))))

    def planted(model, prompts, *_):
        numbers = [int(prompt.text.split("Twice ")[1][:3]) for prompt in prompts]
        is_right = [index % 5 != 0 and (n < 700 or index % 5 in (1, 4)) for index, n in enumerate(numbers)]
        return [
            Written(f"Answer: ${2 * n * own}.00", list, [], index % 5 == 4)
            for index, (n, own) in enumerate(zip(numbers, is_right, strict=True))
        ]

    monkeypatch.setattr(steps, "write", planted)
    run = mi.reason(
        tiny_chat_model(), mi.load_facts(seen="seen.jsonl", unseen="unseen.jsonl"), "run", samples=4, problems=12
    )
    passes = mi.load_run("run").to_frame().set_index(["stratum", "k"])
    assert passes["value"]["seen"].to_dict() == pytest.approx({1: 0.75, 2: 1, 4: 1})
    assert passes["value"]["unseen"].to_dict() == pytest.approx({1: 0.25, 2: 0.5, 4: 1})
    assert passes.loc[("unseen", 1), ["n", "at_most"]].tolist() == pytest.approx([12, 0.5])
    unseen = one(run.to_frame("solving"), stratum="unseen")
    assert unseen[["greedy", "cut_off", "finished_accuracy", "consistency"]].tolist() == pytest.approx(
        [0, 0.25, 1 / 3, 2 / 3]
    )
    assert one(run.to_frame("contrasts"), measure="accuracy", between="seen - unseen")["value"] == 0.5
    assert "cut off 25% of the samples" in run.findings[1]
    assert "75% for seen problems and 25% for unseen problems" in run.findings[2]
    solutions = run.to_frame("per_solution")
    assert (solutions["p_correct"].isna() == (solutions["outcome"] == "cut_off")).all()


def test_the_greedy_solution_is_that_of_plain_transformers_and_examples_are_not_scored():
    model = tiny_chat_model()
    run = mi.reason(model, problems(1, 3), "run", samples=1, max_new_tokens=6, shots=1)
    asked = run.to_frame("per_problem")["model_input"]
    assert len(asked) == 2 and "<<" not in asked[0] and asked[0].count("Twice") == 2
    ids = model.tokenizer(asked[0], return_tensors="pt").input_ids
    with torch.no_grad():
        made = model.hf.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]
    assert run.to_frame("per_solution")["solution"][0] == model.tokenizer.decode(made, skip_special_tokens=True).strip()


def test_what_is_no_word_problem_is_refused_before_a_model_loads():
    for facts, message in (
        ("us_cities", "does not hold word problems"),
        ([{"question": "Who?", "answer": "Henry 8 of England"}], "must be a number"),
    ):
        with pytest.raises(mi.LumosError, match=message):
            mi.reason("no/such-model", facts)


@needs_data
def test_gsm8k_reads_as_published():
    path = DATA / "gsm8k/test.jsonl"
    expected = [
        float(json.loads(line)["answer"].split("####")[1].replace(",", "")) for line in path.read_text().splitlines()
    ]
    assert [right_number(fact) for fact in mi.load_facts(path)] == expected
