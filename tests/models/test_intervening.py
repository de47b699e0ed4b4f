"""One function measures every intervention, by replay or by plain passes; and an interrupt leaves no hook."""

import gc
import random
import sys

import pytest
import torch

import lumos_mi as mi
from lumos_mi.models.interventions import Intervention, Write, points
from lumos_mi.models.metrics import AnswerScores, OfLogits, States
from tests.support import tiny_model


@pytest.mark.parametrize("count", [2, 12])
def test_each_metric_equals_the_same_edit_by_the_public_interface(count):
    """Two rows are replayed, and twelve are run plainly."""
    model, vector = tiny_model(), torch.randn(32, generator=torch.Generator().manual_seed(0))
    prompts = [f"{number} Paris is in" for number in range(count)]
    rows = model.encode(prompts, ["South Korea"] * count)
    ends = points((index, row.prompt_length - 1) for index, row in enumerate(rows))
    added = [Intervention([Write("resid_post", 0, ends, 1.0, vector[None])])]
    with model.edit(mi.Edit.add(vector, layer=0, position="prompt_last")):
        scores, states = model.score(prompts, "South Korea"), model.activations(prompts, "mlp_out", layers=1)
        logits = model.logits(model.activations(prompts[0], layers=-1)[:, 0], [5])
    for metric, wanted in (
        (AnswerScores(rows), scores),
        (States(ends, (1, "mlp_out")), states[:, 0]),
        (OfLogits(ends[:1], lambda found: found[:, 5]), logits[0, 0]),
    ):
        torch.testing.assert_close(model.intervene(rows, added, metric)[0].float(), wanted, atol=1e-4, rtol=1e-4)


def interrupted(call, at):
    """Raise KeyboardInterrupt before the `at`-th line that attaches or removes hooks. The lines run, and the error."""
    seen = 0

    def trace(frame, event, argument):
        nonlocal seen
        if not frame.f_code.co_filename.endswith(("native.py", "replay.py", "contextlib.py", "hooks.py")):
            return None
        if (seen := seen + (event == "line")) == at and event == "line":
            raise KeyboardInterrupt
        return trace

    # Collecting an earlier interruption's generators would run lines that are not this call's.
    gc.disable()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt as error:
        return seen, error
    finally:
        sys.settrace(None)
        gc.enable()
    return seen, None


@pytest.mark.filterwarnings("ignore::lumos_mi.LumosWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", ["activations", "patch"])
def test_ctrl_c_at_any_line_leaves_no_hook_on_the_model(name):
    model = tiny_model()
    call = {
        "activations": lambda: model.activations("Paris is in"),
        "patch": lambda: mi.patch(model, "Paris", "The", answer="Italy", layers=1),
    }[name]

    def hooks():
        return sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.hf.modules())

    # Until it is collected, an earlier interruption's torch function mode adds lines to each call.
    gc.collect()
    call()
    before, (lines, _) = hooks(), interrupted(call, 0)
    try:
        for at in random.Random(0).sample(range(1, lines), 100):
            # A notebook keeps the last error, and with it every frame that garbage collection would have tidied.
            _, error = interrupted(call, at)
            assert error is not None and hooks() == before, at
    finally:
        torch.set_grad_enabled(True)
    del error
    gc.collect()
    call()
    assert not torch.overrides._get_current_function_mode_stack()
