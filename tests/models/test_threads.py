"""Calls from several threads give the serial results, and what a block sets holds only in its own thread."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import lumos_mi as mi
from lumos_mi.core.files import atomic
from tests.models.test_checkpoints import WAYS, saved
from tests.models.test_elsewhere import PAIR
from tests.support import TEXTS, blocks_of, tiny_hf, tiny_model

A, B = mi.Edit.zero(layer=0, site="mlp_out"), mi.Edit.zero(layer=1, site="attn_out")


@pytest.fixture
def restless():
    """Python changes threads as often as it can."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)


def in_another_thread(call):
    return ThreadPoolExecutor(1).submit(call).result(timeout=120)


def scores(model):
    return model.score(TEXTS, "red").tolist()


def calls_on(model):
    def within(block):
        with block():
            return scores(model)

    return [
        partial(scores, model),
        partial(within, lambda: model.edit(A)),
        partial(within, lambda: model.memory_budget(1)),
        lambda: model.activations(TEXTS).tolist(),
        lambda: model.generate(TEXTS[:3], 3),
        lambda: mi.patch(model, **PAIR, layers=[1]).values.tobytes(),
        model.describe,
    ]


@pytest.mark.filterwarnings("ignore::lumos_mi.LumosWarning")
@pytest.mark.parametrize("way", WAYS)
def test_threads_get_the_serial_results(way, restless):
    folder = saved(tiny_hf("llama"))
    model = mi.load_model(folder, **WAYS[way])
    calls = [*calls_on(model), lambda: scores(mi.load_model(folder, dtype="bfloat16", stream=True))]
    if model.backend == "native":
        twin = mi.load_model(model.hf, tokenizer=model.tokenizer)
        calls += [*calls_on(twin), lambda: model.attention(TEXTS[0]).tolist()]
    serial = [call() for call in calls]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda call: call(), calls * 2)) == serial * 2
    assert torch.get_default_dtype() == torch.float32 and torch.backends.cuda.cudnn_sdp_enabled()


def test_a_call_that_ctrl_c_kept_from_ending_holds_up_no_other_thread():
    model = tiny_model()
    expected, block = scores(model), model.engine.backend.running()
    (lambda: block.__enter__())()
    assert in_another_thread(lambda: scores(model)) == expected
    block.__exit__(None, None, None)


def test_edits_may_end_in_any_order():
    model = tiny_model()
    unedited = scores(model)
    with model.edit(B):
        under_b = scores(model)
    first, second = model.edit(A), model.edit(B)
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert scores(model) == under_b != unedited
    second.__exit__(None, None, None)
    assert scores(model) == unedited and not model.edits


def test_an_edit_and_a_budget_hold_only_in_their_own_thread():
    model = tiny_model()
    usual = scores(model), model.engine.node_cap
    with model.edit(A), model.memory_budget(1):
        assert in_another_thread(lambda: (scores(model), model.engine.node_cap)) == usual
        assert scores(model) != usual[0] and model.engine.node_cap < usual[1]


def test_the_transformers_model_is_unedited_in_another_thread_in_the_midst_of_a_call():
    model, ids, seen = tiny_model(), torch.tensor([[5, 6, 7]]), []
    with model.edit(B):
        replies = model.generate(TEXTS, 2)
    expected, block = model.hf(ids).logits, blocks_of(model.hf)[0]

    def interrupted(*given, **named):
        del block.forward
        seen.append(in_another_thread(lambda: model.hf(ids).logits))
        return block.forward(*given, **named)

    block.forward = interrupted
    with model.edit(B):
        assert model.generate(TEXTS, 2) == replies
    torch.testing.assert_close(seen[0], expected)


def test_two_threads_that_write_one_file_do_not_share_a_temporary(tmp_path):
    def write():
        with atomic(tmp_path / "file") as theirs:
            theirs.write_text("theirs")

    with atomic(tmp_path / "file") as ours:
        ours.write_text("ours")
        in_another_thread(write)
    assert (tmp_path / "file").read_text() == "ours"


def test_an_edit_holds_in_its_own_asyncio_task_and_in_what_that_starts():
    model = tiny_model()

    def score():
        return float(model.score("Paris is in", "Italy"))

    async def editing(entered, scored):
        with model.edit(mi.Edit.zero(layer=0, site="mlp_out")):
            entered.set()
            await scored.wait()
            return score(), await asyncio.to_thread(score)

    async def beside(entered, scored):
        await entered.wait()
        scored.set()
        return score()

    async def both():
        events = asyncio.Event(), asyncio.Event()
        return await asyncio.gather(editing(*events), beside(*events))

    with ThreadPoolExecutor() as pool:  # A browser test may have left a loop running in this thread.
        (own, in_thread), other = pool.submit(asyncio.run, both()).result()
    assert own == in_thread != other == score()
