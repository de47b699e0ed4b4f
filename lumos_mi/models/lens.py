"""The logit lens: each layer's state through the final norm, with its own statistics, and the unembedding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from lumos_mi.core.errors import ModelError
from lumos_mi.models.engine import Engine
from lumos_mi.models.passes import Read, points
from lumos_mi.prompts.encoder import Encoder
from lumos_mi.prompts.rows import Row
from lumos_mi.views.explorer.rows import Path, by_layer, rows_view
from lumos_mi.views.explorer.view import Explorer
from lumos_mi.views.figure import Figure, display
from lumos_mi.views.lens import plot_lens
from lumos_mi.views.placing import Size, drawn

_ROWS_AT_ONCE = 256

# From each layer's states [point, layer, d_model] to what the last layer's are expected to be.
Translate = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True, eq=False, repr=False)
class Lens:
    """What each layer would say. The last layer's row is the model's real output."""

    _frame: pd.DataFrame

    def to_frame(self) -> pd.DataFrame:
        """One row per text and layer: `top_token` and `top_probability`; and, for an answer, the `probability`
        and `logprob` of all of it, and the `rank` of its worst-placed token, which is 1 only if greedy
        decoding would give it whole.
        """
        return self._frame.copy()

    def plot(self, *, ax: Any = None, size: Size = None) -> Figure:
        return drawn(lambda: plot_lens(self._frame), ax, size)

    def explore(self) -> Explorer:
        """An interactive view of each text's top token and answer by layer."""
        frame, about = (
            self._frame,
            {"rank": ("The answer's rank", "rank"), "top_probability": ("The top token's probability", "value")},
        )
        rows = frame.groupby("text").last().filter(["prompt", "answer", "top_token", "rank", "probability"])
        rows["top_tokens_by_layer"] = frame.groupby("text")["top_token"].agg(lambda own: " ".join(map(repr, own)))
        paths = {name: Path(*about[name], by_layer(frame, name, "text")) for name in about if name in frame}
        return rows_view("The lens", "text", rows, listed=rows.columns[:-1].tolist(), paths=paths)

    def __repr__(self) -> str:
        return repr(self._frame)

    def _repr_html_(self) -> str:
        return display(self.plot(), self._frame if self._frame["text"].nunique() == 1 else None)


def logit_lens(engine: Engine, encoder: Encoder, rows: Sequence[Row], translate: Translate | None) -> Lens:
    table = []
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        chunk = rows[start : start + _ROWS_AT_ONCE]
        spans = [range(row.prompt_length - 1, max(row.prompt_length, len(row.ids) - 1)) for row in chunk]
        at = points((index, position) for index, span in enumerate(spans) for position in span)
        (states,) = engine.run(chunk, [Read("resid_post", range(engine.n_layers), at)]).states
        if translate and not (states := translate(states)).isfinite().all():
            raise ModelError("The tuned lens gave non-finite states. Fit it again.")
        tokens = torch.tensor([(*chunk[row].ids, 0)[position + 1] for row, position in at.tolist()])
        tokens, step, found = tokens.repeat_interleave(engine.n_layers), engine.unembed_rows, []
        with engine.backend.running():
            for part, wanted in zip(states.flatten(0, 1).split(step), tokens.split(step), strict=True):
                logprobs = engine.backend.unembed(part).log_softmax(-1, dtype=engine.result_dtype).cpu()
                target = logprobs.gather(1, wanted[:, None])
                found.append(np.stack([*logprobs.max(1), target[:, 0], (logprobs > target).sum(1) + 1], 1))
        measures = np.concatenate(found).reshape(len(at), engine.n_layers, 4)
        for index, row in enumerate(chunk):
            for layer, (top, token, logprob, rank) in enumerate(measures[at[:, 0] == index].transpose(1, 2, 0)):
                line = {"text": start + index, "prompt": row.text[: row.offsets[row.prompt_length - 1][1]]}
                line |= {"layer": layer, "top_token": encoder.decode([int(token[0])], after=row.prompt.ids)}
                line["top_probability"] = np.exp(top[0])
                if row.scored:
                    line["answer"] = encoder.decode(row.ids[row.prompt_length :], after=row.prompt.ids)
                    line |= {"rank": int(rank.max()), "probability": np.exp(logprob.sum()), "logprob": logprob.sum()}
                table.append(line)
    return Lens(pd.DataFrame(table))
