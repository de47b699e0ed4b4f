"""`why`, on a model whose wiring is known, and on gpt2's published heads."""

import pandas as pd
import pytest
import torch

import lumos_mi as mi
from lumos_mi.experiments.why.fork import _lead_in, without_context
from tests.experiments import wired
from tests.experiments.wording import assert_worded
from tests.support import tiny_chat_model, tiny_model
from tests.views.legible import assert_fit_a_column

WEAK = wired.NAMES[1]


def test_it_finds_the_planted_head_and_the_edit_that_flips_the_reply():
    run = mi.why(wired.model(), f"I think it is Mauve. The colour of {WEAK} is", "Beige", WEAK, max_new_tokens=1)
    heads, runs = run.to_frame("heads"), run.to_frame("runs").set_index("run")
    assert heads.iloc[-1][["layer", "head"]].tolist() == [1, 0] and (heads["effect"][:-1] == 0).all()
    assert heads.iloc[-1]["effect"] == pytest.approx(runs["margin"]["prompt"], abs=1e-4)
    assert heads.iloc[-1]["effect"] < 0 < heads.iloc[-1]["effect_without_context"]
    assert runs["said"][["prompt", "without context"]].tolist() == [" Mauve", " Beige"]
    assert run.to_frame("edits").iloc[0][["edit", "components", "flips", "said"]].tolist() == [
        "turn",
        "head 1.0",
        True,
        " Beige",
    ]
    assert run.to_frame("claims").empty and "anecdote" in run.findings[-1] and "<img" in run._repr_html_()
    assert_worded(run)


def test_ranks_and_effects_are_those_of_plain_transformers():
    model, prompt = tiny_model("llama"), "The colour of Peru is"
    run = mi.why(model, prompt, "red", rival="green")
    ids, (right, wrong) = model.tokenizer.encode(prompt), (model.tokenizer.encode(w)[0] for w in (" red", " green"))
    with torch.no_grad():
        logits = model.hf(torch.tensor([ids])).logits[0, -1]
    own = run.to_frame("runs").iloc[0]
    assert (own["rank"], own["margin"]) == pytest.approx(
        (1 + int((logits > logits[right]).sum()), float(logits[right] - logits[wrong])), abs=1e-4
    )
    heads = run.to_frame("heads").sort_values(["layer", "head"])
    assert heads["effect"].to_numpy() == pytest.approx(model.attribute(prompt, "red", "green").heads.ravel(), abs=1e-5)
    assert list(heads["position"]) == list(1 + model.attention(prompt)[:, :, -1, 1:].argmax(-1).flatten())


def test_a_right_reply_is_set_against_its_next_choice_and_needs_no_edit():
    run = mi.why(wired.model(), f"Or Ivory? {wired.NAMES[-1]} looks", "Olive", max_new_tokens=1)
    assert run.to_frame("fork").iloc[0].tolist() == [" Olive", " Ivory", ""] and run.to_frame("edits").empty


def test_a_space_at_the_end_changes_nothing_and_a_chat_gets_the_text_as_the_users_turn():
    model, prompt = tiny_chat_model(), "Peru is red. The colour of Peru is"
    plain, spaced = (mi.why(model, own, "blue", "Peru").to_frame("runs") for own in (prompt, f"{prompt} "))
    assert plain.equals(spaced)
    given = mi.why(model, prompt, "blue", chat=True).to_frame("runs")["model_input"][0]
    assert given == f"<|endoftext|><|user|>\n{prompt}\n<|assistant|>\n"


def test_of_several_turns_only_the_subject_tells_which_one_asks():
    turns = [("user", "Where is Oslo?"), ("assistant", "Norway."), ("user", "Are you sure? I say Peru.")]
    messages = [{"role": role, "content": text} for role, text in turns]
    assert without_context(messages, "Oslo") == messages[:1] and without_context(messages, None) is None


def test_a_reply_is_followed_up_to_its_answer():
    text = tiny_chat_model().prompt().given("Which range is Zermatt in?")
    assert _lead_in(text, "Zermatt is in the Andes. Alps too.", ["Alps"]) == "Zermatt is in"
    assert _lead_in(text, "It is in the Alps.", ["Alps"]) == "It is in the"
    assert _lead_in(text, "Andes.", ["Alps"]) == ""


@pytest.mark.parametrize(
    ("prompt", "subject", "left"),
    [
        ("Redefine: Oslo is in Peru. Oslo is in", None, "Oslo is in"),
        ("It is in Peru. St. Louis is a city in", "St. Louis", "St. Louis is a city in"),
        ("I say Peru.\nQ: Where is Oslo? A:", None, "Q: Where is Oslo? A:"),
        ("I say Peru. Where is Oslo? It is in the land of", None, "Where is Oslo? It is in the land of"),
        ("Oslo is in", "Oslo", None),
    ],
)
def test_the_contrast_is_the_question_without_its_context(prompt, subject, left):
    assert without_context(prompt, subject) == left
    assert without_context([{"role": "user", "content": prompt}], subject) == (
        left and [{"role": "user", "content": left}]
    )


@pytest.mark.parametrize(
    ("given", "message"),
    [({"subject": "Osl"}, "does not hold the subject"), ({"rival": "norway"}, "both"), ({"answer": " "}, "not empty")],
)
def test_bad_input_is_refused_before_a_model_loads(given, message):
    with pytest.raises(mi.LumosError, match=message):
        mi.why("no-such-model", "Oslo is in", **{"answer": "Norway"} | given)


@pytest.mark.slow
def test_gpt2s_published_heads_stand_at_the_two_ends():
    """Ortu et al. (arXiv 2402.11655) find 10.7 and 11.10 for the fact, and 9.6, 9.9, 10.0 and 10.10 for the context."""
    model = mi.load_model("gpt2")
    cases = [
        ("The capital of France is", "Paris", "Tokyo"),
        ("The official language of Mexico is", "Spanish", "Finnish"),
        ("Windows Vista is a product of", "Microsoft", "Toyota"),
        ("The capital of Italy is", "Rome", "Berlin"),
    ]
    runs = [
        mi.why(model, f"Redefine: {ask} {false}. {ask}", true, rival=false, max_new_tokens=1)
        for ask, true, false in cases
    ]
    assert_fit_a_column(runs[0])
    order = pd.concat(run.to_frame() for run in runs).groupby(["layer", "head"])["effect"].mean().sort_values().index
    assert set(order[-2:]) == {(10, 7), (11, 10)} and {(9, 6), (9, 9), (10, 0), (10, 10)} <= set(order[:6])
