"""Leading tokens, spans and the join between a prompt and its answer, on Pythia's real tokenizer."""

import pytest
import torch

import lumos_mi as mi
from lumos_mi.models.loading.checks import check_tokenizer
from lumos_mi.prompts.encoder import Encoder
from lumos_mi.prompts.prompt import Asked, Prompt
from tests.support import BACKENDS, plain_score, tiny_hf, tiny_model, tiny_tokenizer

FRANCE = (510, 5347, 273, 6181, 310)


@pytest.mark.parametrize(("bos", "text", "fact"), [(None, (), (0,)), (True, (0,), (0,)), (False, (), ())])
def test_leading_token(pythia, bos, text, fact):
    encoder = Encoder(pythia.tokenizer, bos, None)
    assert encoder.encode(["The capital of France is"])[0].ids == text + FRANCE
    (row,) = Prompt(encoder).prompts([Asked("The capital of {subject} is {object}", "France")])
    assert (row.ids, row.subject) == (fact + FRANCE, (3 + len(fact), 4 + len(fact)))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("bos", "count"), [(None, 1), (True, 1), (False, 0)])
def test_a_tokenizer_that_adds_bos_gets_exactly_one(bos, count, backend):
    model = mi.load_model(tiny_hf("llama"), tokenizer=tiny_tokenizer(adds_bos=True), bos=bos, backend=backend)
    assert model.tokens("Paris is in").count("<|endoftext|>") == count
    assert model.tokens("<|endoftext|>Paris is in").count("<|endoftext|>") == 1
    (row,) = model.encoder.pairs(["Paris is in"], ["Italy"])
    assert model.tokenizer.decode(row.ids[row.prompt_length :]) == " Italy"


@pytest.mark.parametrize(
    ("template", "subject", "span"),
    [
        ("{subject} is in {object}", "Łódź", (0, 6)),
        ("{subject} is in {object}", "東京都", (0, 5)),
        ("{subject} sings {object}", "Beyonce\u0301", (0, 3)),
    ],
)
def test_subject_spans(pythia, template, subject, span):
    assert Prompt(Encoder(pythia.tokenizer, False, None)).prompts([Asked(template, subject)])[0].subject == span


def test_the_subject_is_its_slot_not_its_first_lookalike(pythia):
    (row,) = Prompt(pythia.encoder).prompts([Asked("Nigeria borders {subject} and {object}", "Niger")])
    assert pythia.tokenizer.decode(row.ids[slice(*row.subject)]) == " Niger"


def test_a_special_token_in_a_subject_is_only_text(pythia):
    (row,) = Prompt(pythia.encoder).prompts([Asked("{subject} is {object}", "<|endoftext|>")])
    assert row.ids.count(0) == 1


@pytest.mark.parametrize("prompt", ["The capital of France is", "The capital of France is "])
@pytest.mark.parametrize("answer", ["Paris", " Paris"])
def test_one_space_joins_prompt_and_answer(pythia, prompt, answer):
    assert pythia.score(prompt, answer).item() == pytest.approx(plain_score(pythia.hf, FRANCE, [7785]), abs=0.02)


def test_no_answer_is_ever_an_empty_sum(pythia):
    assert pythia.score("hello wor", "ld").item() < -1
    (row,) = pythia.encoder.pairs(["He said ("], ["..."])
    assert row.prompt_length < len(row.ids)
    for prompt, answer, message in [("Paris is", " ", "index 0 is empty"), ("", "Paris", "nothing predicts")]:
        with pytest.raises(mi.LumosError, match=message):
            pythia.score(prompt, answer)


def test_answers_that_share_a_first_token_differ(pythia):
    korea, africa = (pythia.tokenizer.encode(name) for name in (" South Korea", " South Africa"))
    assert korea[0] == africa[0]
    expected = [plain_score(pythia.hf, FRANCE, answer) for answer in (korea, africa)]
    found = pythia.score("The capital of France is", ["South Korea", "South Africa"])
    assert found.tolist() == pytest.approx(expected, abs=0.02)


def test_nothing_is_cut_to_fit_the_context():
    with pytest.raises(mi.LumosError, match="context is 128"):
        tiny_model().activations("word " * 200)


def test_olmo2_tokenizer_with_gpt2_splitting_is_refused():
    class Missplit:
        vocab_size = 100278

        def convert_tokens_to_ids(self, token):
            return 100257

        def encode(self, text, add_special_tokens):
            return [508, 1419]

    config = tiny_hf("olmo2").config
    config.vocab_size = 100352
    with pytest.raises(mi.LumosError, match=r"trained on \[2366, 18\]"):
        check_tokenizer(Missplit(), config)


def test_real_llama_style_model_matches_transformers():
    model = mi.load_model("smollm2-135m-instruct", device="cpu")
    encode = model.tokenizer.encode
    expected = [plain_score(model.hf, encode("Einstein was born in"), encode(a)) for a in (" 1879", " 1905")]
    torch.testing.assert_close(
        model.score("Einstein was born in", ["1879", "1905"]).tolist(), expected, atol=1e-3, rtol=0
    )
