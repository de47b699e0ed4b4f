"""Attention knockout: which tokens must the last one attend to, and in which layers?"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from lumos_mi.core.errors import InputError, require_at_least
from lumos_mi.core.names import resolve_layers
from lumos_mi.core.progress import track
from lumos_mi.facts.factset import FactSet
from lumos_mi.models.loading import as_model
from lumos_mi.models.model import Model
from lumos_mi.models.passes import points
from lumos_mi.models.replay import Cell, Cut, base_run, require_replay
from lumos_mi.patching.examples import Example, prompt_example, required_examples
from lumos_mi.patching.metric import Metric, Scorer
from lumos_mi.patching.pairs import Side
from lumos_mi.patching.patch import check_scoring, checked_source
from lumos_mi.patching.result import Patching
from lumos_mi.patching.sweep import window_of
from lumos_mi.prompts.encoder import Given
from lumos_mi.prompts.prompt import Prompt

_GROUPS = ("before_subject", "subject", "after_subject", "prompt_last")


def knockout(
    model: Any,
    prompt: Given | FactSet,
    *,
    answer: str | None = None,
    foil: str | None = None,
    subject: str | None = None,
    layers: int | Iterable[int] | None = None,
    window: int = 1,
    metric: Metric = "logprob",
    pairs: int | None = None,
    answered: bool = False,
    chat: bool | None = None,
    shots: int = 0,
    system: str | None = None,
    seed: int = 0,
) -> Patching:
    """Stop the prompt's last token, and the answer's, from attending to earlier ones, a window of layers at a time.

    Columns are single tokens. With a `subject`, or for facts, they are groups cut together: the tokens before
    the subject, the subject, those after it, and the last itself. The other arguments are `patch`'s.
    """
    require_at_least("window", window, 1)
    require_at_least("seed", seed, 0)
    check_scoring(prompt, answer, foil, metric)
    prompt, shown = checked_source(prompt, chat, shots, system, seed)
    model = as_model(model)
    if isinstance(prompt, FactSet):
        asking = Prompt.of(model, chat, system, shots, shown)
        examples = required_examples(model, asking, prompt, pairs, seed, swap=False, answered=answered)
    else:
        examples = [prompt_example(model, (prompt, prompt), answer, foil, (subject, subject), chat=chat, system=system)]
    return knock_out(model, examples, resolve_layers(layers, model.n_layers), window, metric, seed)


def _key_groups(side: Side) -> list[list[int]]:
    length = side.prompt.prompt_length
    if side.prompt.subject is None:
        return [[position] for position in range(length)]
    return [[position for position in range(length) if side.is_among(position, [group])] for group in _GROUPS]


def knock_out(
    model: Model, examples: Sequence[Example], layers: Sequence[int], window: int, metric: Metric, seed: int
) -> Patching:
    engine, values, pairs = model.engine, [], []
    with engine.backend.running():
        for example in track(examples, "Knockout", unit="prompt"):
            side = example.pair.clean
            rows, length, groups = side.rows, side.prompt.prompt_length, _key_groups(side)
            require_replay(engine, rows, "knock out attention")
            if any(len(group) == length for group in groups):
                raise InputError(f"Knockout would leave {rows[0].text!r} nothing to attend to. Use bos=True.")
            queries = points((index, p) for index, row in enumerate(rows) for p in range(length - 1, len(row.ids)))
            cells = [
                Cell(
                    cuts=[
                        Cut(cut, queries, points((0, p) for p in group))
                        for cut in window_of(layer, window, model.n_layers)
                    ]
                )
                for layer in layers
                for group in groups
                if group
            ]
            scorer = Scorer(engine, rows, 0, metric)
            scores = scorer(base_run(engine, rows, [], []).finals([Cell(), *cells], scorer.at)).numpy()
            values.append(np.full((len(layers), len(groups)), np.nan))
            values[-1][:, [bool(group) for group in groups]] = scores[1:].reshape(len(layers), -1)
            pairs.append(example.about | {"clean": scores[0], "corrupt": np.nan, "flagged": False})
    axis, columns = ("role", list(_GROUPS)) if side.prompt.subject else ("position", model.encoder.pieces(side.prompt))
    settings = {"site": "attention", "direction": "knockout", "window": window, "metric": metric, "seed": seed}
    return Patching(
        np.stack(values),
        layers,
        columns,
        axis,
        pd.DataFrame(pairs),
        settings,
        first_prompt=examples[0].pair.clean.prompt,
    )
