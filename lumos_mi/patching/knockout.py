"""Attention knockout: which tokens must the last one attend to, and in which layers?"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from lumos_mi.core.errors import InputError
from lumos_mi.core.names import resolve_layers
from lumos_mi.core.progress import track
from lumos_mi.core.settings import takes
from lumos_mi.models.interventions import Cut, Intervention, points
from lumos_mi.models.loading.load import as_model
from lumos_mi.models.model import Model
from lumos_mi.patching.examples import PatchExample, examples_of
from lumos_mi.patching.inputs import checked_prompt
from lumos_mi.patching.metric import as_metric, for_pair
from lumos_mi.patching.pair_run import in_chunks, window_of
from lumos_mi.patching.pairs import Side, require_few_tokens
from lumos_mi.patching.result import Patching
from lumos_mi.patching.settings import KnockoutSettings, Score

_GROUPS = ("before_subject", "subject", "after_subject", "prompt_last")


@takes(KnockoutSettings)
def knockout(settings: KnockoutSettings) -> Patching:
    """Stop the prompt's last token, and the answer's, from attending to earlier ones, a window of layers at a time.

    Args:
        prompt: One prompt, or facts.
    """
    source = checked_prompt(settings)
    model = as_model(settings.model)
    examples = examples_of(model, source, settings, swap=False)
    layers = resolve_layers(settings.layers, model.n_layers)
    return knock_out(model, examples, layers, settings.window, examples[0].metric, settings.seed)


def _key_groups(side: Side) -> list[list[int]]:
    length = side.prompt.prompt_length
    if side.prompt.subject is None:
        return [[position] for position in range(length)]
    return [[position for position in range(length) if side.is_among(position, [group])] for group in _GROUPS]


def knock_out(
    model: Model, examples: Sequence[PatchExample], layers: Sequence[int], window: int, metric: Score, seed: int
) -> Patching:
    counts = (len(_key_groups(own.pair.clean)) for own in examples)
    require_few_tokens(counts, "Knockout cuts, one at a time,", "Give subjects= (--subject), to cut groups of tokens.")
    values, pairs = [], []
    for example in track(examples, "Knockout", unit="prompt"):
        side = example.pair.clean
        rows, length, groups = side.rows, side.prompt.prompt_length, _key_groups(side)
        if any(len(group) == length for group in groups):
            raise InputError(f"Knockout would leave {rows[0].text!r} nothing to attend to. Use bos=True.")
        queries = points((index, p) for index, row in enumerate(rows) for p in range(length - 1, len(row.ids)))
        keys = [points((0, position) for position in group) for group in groups if group]
        cells = [
            Intervention(cuts=[Cut(cut, queries, at) for cut in window_of(layer, window, model.n_layers)])
            for layer in layers
            for at in keys
        ]
        measured = as_metric(model, for_pair(model, metric, side), side)
        run = model.baseline(rows)
        scores = np.concatenate([run.measure(own, measured) for own in in_chunks([Intervention(), *cells], length)])
        values.append(np.full((len(layers), len(groups)), np.nan))
        values[-1][:, [bool(group) for group in groups]] = scores[1:].reshape(len(layers), -1)
        pairs.append(example.about | {"clean": scores[0], "corrupt": np.nan, "flagged": False})
    axis, columns = ("role", list(_GROUPS)) if side.prompt.subject else ("position", model.pieces(side.prompt))
    settings = {"site": "attention", "direction": "knockout", "window": window, "metric": metric, "seed": seed}
    first = examples[0].pair.clean.prompt
    return Patching(np.stack(values), layers, columns, axis, pd.DataFrame(pairs), settings, first_prompt=first)
