import json
import math
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lumos_mi as mi
from lumos_mi.behavior.generation import Written
from lumos_mi.experiments.reason import steps
from lumos_mi.experiments.reason.problems import checked_answers
from lumos_mi.experiments.reason.solutions import final_number, is_right
from lumos_mi.experiments.reason.tables import pass_at_k
from lumos_mi.runs.words import one
from tests.experiments.wording import assert_worded, claimed
from tests.support import DATA, needs_data, tiny_chat_model
from tests.views.legible import assert_fit_a_column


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
        ("Answer: 3 1/2", 3.5),
        ("Answer: 7{,}200", 7200),
        ("Answer: \u22124", -4),
        ("Answer: -$5", -5),
        ("Answer: 1.5 million", 1_500_000),
        ("Answer: twelve", 12),
        ("Answer: 2,5", 2.5),
        ("Answer: 18 (that is 20 - 2)", 18),
        ("Answer: 18 - the eggs from 3 days", 18),
        ("Answer: 7 apples, since 7 - 4 = 3", 7),
        ("Answer: 7 apples, leaving 3", 7),
        ("Answer: 18, not 20", 18),
        ("Answer: 5 out of 12", 5),
        ("Answer: 9 * 2 = 18 dollars for 3 days", 18),
        ("Answer: 20 - 2", 18),
        ("Answer: (4 + 5) * 2", 18),
        ("Answer: 24 cm^2", 24),
        ("**Answer:** After 3 days, she has 18 eggs.", 18),
        ("Answer: She has 18 eggs after 3 days.", 18),
        ("Answer: It takes 3 hours to paint 2 walls.", 3),
        ("Answer: One box costs Mr. Li $5.", 5),
        ("Answer: 4 boxes hold **18** eggs and 2 lids.", 18),
        ("Answer: Ann has 16 eggs. She eats 7.\nSo she has 9 left.", 9),
        ("2 * 9 = 18\n### Final Answer\n\\[\n18\n\\]\nCheck: 18 / 2 = 9", 18),
        ("#### Step 1: add 2\n#### 2. Double it\nShe has 18 eggs after 3 days.", 18),
        ("The answer is 18. That took 2 steps.", 18),
        ("3 + 2 = 5\nAnswer: 5\nNo, wait.\nAnswer: 7", 7),
        ("<answer>18</answer> in 2 steps", 18),
        ("So there are 4.\nThere is no 'Answer:' in the problem.", 4),
        ("\\boxed{0.\\overline{3}}", math.nan),
        ("Answer: 18. Wait, no, it is 20.", 20),
        ("\\boxed{18}\nActually, it is 20.", 20),
        ("Answer: 18. No, that is wrong.", math.nan),
        ("Answer: 18. Wait, let me check: 20 - 18 = 2.", 18),
        ("Answer: not 18", math.nan),
        ("Answer: It isn't $18, but $20.", 20),
        ("Answer: more than 18", math.nan),
        ("\\boxed{\\text{fewer than } 18}", math.nan),
        ("So it cannot be 18.", math.nan),
        ("Answer: She needs at least 18 boxes.", 18),
        ("Answer: The number who did not come is 18.", 18),
        ("Answer: She has 18 more than Bo.", 18),
        ("Answer: 5 or 7", math.nan),
        ("Answer: 5-7", math.nan),
        ("Answer: 3:45", math.nan),
        ("2 + 3 = 5\nAnswer: It cannot be known.", math.nan),
        ("<think>\\boxed{5}, or is it? No.</think>\nAnswer: 7", 7),
        ("<think>Answer: 5</think>I cannot tell.", math.nan),
        ("<think>Answer: 5", math.nan),
        ("\\boxed{x = 12}", 12),
        ("\\boxed{5}. No, I erred: \\boxed{7}", 7),
        ("\\boxed{5}. No, I erred.\nAnswer: 7", 7),
        ("\\boxed{7}, put in \\boxed{} as asked", 7),
        ("$\\boxed{\\$1,\\!250.50}$", 1250.5),
        ("\\boxed{18 \\text{ eggs in 3 days}}", 18),
        ("\\boxed{\\textbf{18}}", 18),
        ("\\boxed{3\\tfrac{1}{2}}", 3.5),
        ("\\boxed{-\\dfrac34}", -0.75),
        ("\\boxed{45^\\circ}", 45),
        ("\\boxed{2\\sqrt{3}}", 2 * 3**0.5),
        ("\\boxed{\\frac{3\\pi}{2}}", 1.5 * math.pi),
        ("\\boxed{1.5 \\times 10^{6}}", 1_500_000),
        ("\\boxed{2x + 1}", math.nan),
        ("\\boxed{x + 1}", math.nan),
        ("\\boxed{(3, 4)}", math.nan),
        ("\\boxed{\\sin 30}", math.nan),
        ("\\boxed{\\frac{1}{0}}", math.nan),
        ("It is 5, or \\boxed{1E9999999}", math.nan),
        ("\\boxed{2 * 10^{10^{10}}}", math.nan),
    ],
)
def test_answers_are_compared_as_numbers(solution, number):
    assert final_number(solution) == pytest.approx(number, nan_ok=True)


def test_the_numbers_of_the_problem_are_the_last_to_be_taken():
    assert final_number("Answer: 3 books cost $18", "What do 3 books cost?") == 18
    assert final_number("She pays $18 to get home 3 times.", "What do 3 rides cost?") == 18
    assert final_number("Answer: 3", "Ann has 3 books, and loses none.") == 3


def test_a_solution_may_use_the_files_decimal_comma_or_keep_to_english():
    solutions = ("Answer: 11.500", "Answer: 11,500", "Answer: 1,125", "Twice 562.5\nAnswer: 1,125", "Answer: 2.5")
    assert [final_number(own, decimal="comma") for own in solutions] == [11_500, 11_500, 1.125, 1125, 2.5]


def test_a_large_number_must_be_right_to_its_last_digit():
    assert is_right(0.3333333, 1 / 3) and not is_right(final_number("Answer: 12,345,678,901"), 12_345_678_900)
    assert is_right(4e6, 4, "It spends $28 million of $32 million.") and not is_right(4e6, 4, "It spends $28 of $32.")


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.sampled_from([*"019 .,-*/^(){}=\n", "\\frac", "\\sqrt", "\\boxed{", "Answer: ", "E99"])))
def test_any_text_gives_a_finite_number_or_none(pieces):
    assert not math.isinf(final_number("".join(pieces)))


def numbers_of(*answers, name="mine.csv", **keywords):
    rows = pd.DataFrame({"question": [f"Sum {n}?" for n in range(len(answers))], "answer": answers})
    Path(name).write_text(rows.to_csv(index=False) if name.endswith("csv") else rows.to_json(orient="records"))
    facts = mi.load_facts(name, **keywords)
    return list(map(checked_answers(facts).number, facts))


ANSWERS = {
    "3 1/2": 3.5,
    "42 (jugs)": 42,
    "1/2 (cup)": 0.5,
    "[1.0]": 1,
    "[-4.0]": -4,
    "5 million": 5e6,
    "3k": 3000,
    "1,00,000": 1e5,
    "2,125": 2125,
    "1.250,5": 1250.5,
    "1 250,5 €": 1250.5,
    "-$5": -5,
    "18%": 18,
    "60 km/h": 60,
    "24 cm^2": 24,
    "3.5e-05": 3.5e-5,
    "twelve": 12,
    "x = 12": 12,
    "\\frac{3}{4}": 0.75,
    "90^\\circ": 90,
    "3\\sqrt{4}": 6,
    "5.4 \\text{ cents}": 5.4,
    "As $|x| = 2$, it is $\\boxed{\\dfrac{1}{2}}$.": 0.5,
    "5 + 6 = 11. The answer is 11.": 11,
    "5 + 6 = 11\n#### 11\nThe answer is: 11": 11,
}


def test_a_files_answer_is_the_number_that_a_person_would_read():
    assert {answer: numbers_of(answer)[0] for answer in ANSWERS} == ANSWERS


@pytest.mark.parametrize(
    "answer",
    [
        "1250.75-",
        "1/2/2020",
        "2020-01-02",
        "3:45",
        "5-7",
        "5 or more",
        "(4)",
        "5M",
        "2x",
        "5 Mio.",
        "3万",
        "1.2.3",
        "3, 4",
        "[3, 4]",
        "2 h 20 min",
        "1E9999999",
    ],
)
def test_an_answer_that_is_not_one_number_is_refused_by_its_cell(answer):
    with pytest.raises(mi.LumosError, match=r"mine\.csv, line 3"):
        numbers_of("7", answer)


def test_the_decimal_mark_is_stated_or_shown_and_never_guessed():
    assert numbers_of("7", "11.500", "2,5", "-1.250,75") == [7, 11_500, 2.5, -1250.75]
    assert numbers_of("11.500", "1,125", decimal="comma") == [11_500, 1.125]
    assert numbers_of("11.500", "1,125", decimal="point") == numbers_of("11.500", "1,125", "0.5")[:2] == [11.5, 1125]
    assert numbers_of(7, 1.125, name="typed.json") == [7, 1.125]
    for answers in (("7", "11.500"), ("2,5", "1,125", "2.5")):
        with pytest.raises(mi.LumosError, match=r"line 3: the answer .* could be .* --decimal comma"):
            numbers_of(*answers)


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
        are_right = [index % 5 != 0 and (n < 700 or index % 5 in (1, 4)) for index, n in enumerate(numbers)]
        return [
            Written(f"Answer: ${2 * n * own}.00", list, [], index % 5 == 4)
            for index, (n, own) in enumerate(zip(numbers, are_right, strict=True))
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
    assert_worded(run)
    assert "accuracy_differs" in claimed(run) and "The difference is 50 points" in run.findings[2]
    solutions = run.to_frame("per_solution")
    assert (solutions["p_correct"].isna() == (solutions["outcome"] == "cut_off")).all()
    assert_fit_a_column(run)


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
        ([{"question": "What is number0 and number1?", "numbers": "3 4", "answer": 7}], "number0 in place of a number"),
    ):
        with pytest.raises(mi.LumosError, match=message):
            mi.reason("no/such-model", facts)


@needs_data
@pytest.mark.parametrize("split", ["train", "test"])
def test_gsm8k_reads_as_published(split):
    facts = mi.load_facts(path := DATA / f"gsm8k/{split}.jsonl")
    rows, answers = [json.loads(line) for line in path.read_text().splitlines()], checked_answers(facts)
    expected = [float(row["answer"].split("####")[1].replace(",", "")) for row in rows]
    assert [answers.number(fact) for fact in facts] == expected
    assert [final_number(row["answer"], row["question"]) for row in rows] == expected
    assert [final_number(answers.worked_solution(fact)) for fact in facts] == expected
