"""Whether a space goes between a prompt and its answer, and the scores that follow, against plain transformers."""

from functools import cache

import pytest
import transformers as tf

import lumos_mi as mi
from lumos_mi.prompts.encoder import join
from tests.support import plain_score, tiny_model

model = cache(tiny_model)


@pytest.mark.parametrize(
    "joined",
    [
        *("ended in 17|58", "Stratford-upon-|Avon", "and/|or", "Conan O'|Brien", "It costs $|5", "Paris|'s", "21|st"),
        *("Paris|-based", "about 40|%", "He said (|yes", 'called "|Rome', "東京|都", "A:\n|B", "one|\ntwo", "Rome|."),
        *("Kyoto is in| Japan", "in 2020| 1921", "on May 4,| 1921", "Question 1:| Paris", "1 2 3| 4", "1, 2,| 300"),
        *("7 -| 5", "the Joneses'| house", "option 'A'| is", "Apollo 11| landed", "written in| .NET", "is| -4"),
        *("She lives in| 's-Hertogenbosch", "In 19|58", "on May 4, 19|58", "in 175|8", "1914-19|18", "Apples -| red"),
    ],
)
def test_a_space_is_put_in_only_where_one_belongs(joined):
    prompt, answer = joined.split("|")
    assert join(prompt, answer.lstrip(" ")) == prompt + answer
    assert (
        join(prompt, answer.lstrip(" "), space=True) == join(f"{prompt}  ", answer) == f"{prompt} {answer.lstrip(' ')}"
    )
    assert join(prompt, answer.lstrip(" "), space=False) == prompt + answer.lstrip(" ")


@pytest.mark.parametrize(
    "joined",
    [
        *("pi is 3.|14", "about 1,|000", "at 10:|30", "on May 4 19|58", "pi is 3|.14", "about 1|,000", "is 2^|8"),
        *("It is -|5", "x=-|5", "Apollo 11|1969", "Apollo 11|12", "Boeing 747|400", "he scored 3|5"),
    ],
)
def test_a_doubtful_join_must_be_settled(joined):
    with pytest.raises(mi.LumosError, match="space=False or space=True"):
        model().score(*joined.split("|"))


@pytest.mark.parametrize(
    ("prompt", "answer", "space"), [("ended in 17", "58", None), ("The capi", "tal", False), ("It is 3.", " 14", True)]
)
def test_the_answer_follows_the_prompts_own_tokens(prompt, answer, space):
    ids, tail = (model().tokenizer.encode(text) for text in (prompt, answer))
    expected = pytest.approx(plain_score(model().hf, ids, tail), abs=1e-3)
    assert model().score(prompt, answer.strip(), space=space).item() == expected
    assert model().lens(prompt, answer.strip(), space=space).to_frame()["logprob"].iloc[-1] == expected


@pytest.mark.parametrize("column", ["prompt", "template"])
@pytest.mark.parametrize("joined", ["Orm fell in 17|58", "Orm lies upon-|Avon", "Orm fell in| 1758"])
def test_a_fact_with_no_slot_for_its_answer_is_joined_likewise(column, joined):
    prompt, answer = joined.split("|")
    wording = prompt.replace("Orm", "{subject}")
    (fact,) = mi.load_facts([{"subject": "Orm", "object": answer, column: prompt if column == "prompt" else wording}])
    assert fact.templates == (wording + answer.replace(answer.strip(), "{object}"),)


def test_every_year_of_a_century_is_scored_after_the_same_tokens(pythia):
    prompt, years = "The war began in 1941 and ended in 19", [f"{year:02}" for year in range(100)]
    ids = tuple(pythia.tokenizer.encode(prompt))
    assert any(tuple(pythia.tokenizer.encode(prompt + year))[: len(ids)] != ids for year in years)
    rows = pythia.encode([prompt] * 100, years)
    assert {row.prompt.ids for row in rows} == {ids}
    assert [pythia.decode(row.ids[len(ids) :]) for row in rows] == years


def test_an_answer_that_the_tokenizer_cannot_spell_is_refused():
    letters = [(chr(code), -3.0) for code in range(33, 127)]
    vocabulary = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), ("\u2581", -2.0), *letters]
    size = {"vocab_size": 128, "d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 4}
    hf = tf.T5ForConditionalGeneration(tf.T5Config(**size, decoder_start_token_id=0)).eval()
    t5 = mi.load_model(hf, tokenizer=tf.T5Tokenizer(vocab=vocabulary, extra_ids=0))
    with pytest.raises(mi.LumosError, match="no token for 'ó', so the answer 'Kraków' cannot"):
        t5.score("It is in", ["Oslo", "Kraków"])
    with pytest.warns(mi.LumosWarning, match="no token for 'ó', so the model gets <unk>"):
        t5.score("Kraków is in", "Poland")


def test_asking_for_all_tokens_names_the_call_that_gives_them():
    text = "all of Paris is in"
    for keywords in ({"position": "all"}, {"at": "all"}):
        with pytest.raises(mi.LumosError, match=r'mi.capture\(model, texts, positions="all"\)'):
            model().activations(text, **keywords)
    assert len(mi.capture(model(), [text], positions="all")) == len(model().tokens(text))
    assert model().activations(text, at=["all"]).equal(model().activations(text, at=len(model().tokens("all")) - 1))
