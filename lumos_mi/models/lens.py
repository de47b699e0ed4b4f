"""The logit lens, and the tuned lens (Belrose et al., arXiv 2303.08112): what each layer's state would say."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from lumos_mi.core.errors import InputError, ModelError
from lumos_mi.core.files import FileFormat, PathLike, as_path, atomic, plain
from lumos_mi.models.engine.engine import Engine
from lumos_mi.models.interventions import Read, points
from lumos_mi.prompts.encoder import Encoder
from lumos_mi.prompts.rows import Row
from lumos_mi.views.curves import plot_divergence, plot_lens
from lumos_mi.views.explorer.rows import Path, by_layer, rows_view
from lumos_mi.views.explorer.view import Explorer
from lumos_mi.views.figure import Figure, Size, display
from lumos_mi.views.panels import Names, drawn

_ROWS_AT_ONCE = 256

# From each layer's states [point, layer, d_model] to what the last layer's are expected to be.
Translate = Callable[[torch.Tensor], torch.Tensor]
_FORMAT = FileFormat("lens")


@dataclass(frozen=True, eq=False, repr=False)
class Lens:
    """What each layer would say. The last layer's row is the model's real output."""

    _frame: pd.DataFrame
    _notes: Sequence[str] = ()

    def to_frame(self) -> pd.DataFrame:
        """One row per text and layer: `top_token` and `top_probability`; and, for an answer, the `probability`
        and `logprob` of all of it, and the `rank` of its worst-placed token, which is 1 only if greedy
        decoding would give it whole.
        """
        return self._frame.copy()

    def plot(self, *, ax: Any = None, size: Size = None, panels: Names = None) -> Figure:
        return drawn(lambda: plot_lens(self._frame), ax, size, panels=panels)

    def explore(self) -> Explorer:
        """An interactive view of each text's top token and answer by layer."""
        frame = self._frame
        about = {"rank": ("The answer's rank", "rank"), "top_probability": ("The top token's probability", "value")}
        rows = frame.groupby("text").last().filter(["prompt", "answer", "top_token", "rank", "probability"])
        rows["top_tokens_by_layer"] = frame.groupby("text")["top_token"].agg(lambda own: " ".join(map(repr, own)))
        paths = {name: Path(*about[name], by_layer(frame, name, "text")) for name in about if name in frame}
        return rows_view("The lens", "text", rows, listed=rows.columns[:-1].tolist(), paths=paths).noting(self._notes)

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
                logprobs = engine.backend.unembed(part).log_softmax(-1, dtype=engine.result_dtype)
                target = logprobs.gather(1, wanted[:, None].to(logprobs.device))
                measured = *logprobs.max(1), target[:, 0], (logprobs > target).sum(1) + 1
                found.append(np.stack([own.cpu() for own in measured], 1))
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


@dataclass(frozen=True, eq=False, repr=False)
class TunedLens:
    """Give it to `model.lens(prompts, lens=...)`. The last layer needs no map.

    Attributes:
        meta: The `model` that it was fitted on, by name and fingerprint, and the settings.
    """

    weights: Float[Tensor, "layer d_model d_model"]
    biases: Float[Tensor, "layer d_model"]
    meta: dict[str, Any]

    def __call__(self, states: Float[Tensor, "n layer d_model"]) -> Float[Tensor, "n layer d_model"]:
        """From every layer's resid_post, to the states that the final norm and the unembedding are given."""
        mapped = (states[:, :-1].transpose(0, 1) @ self.weights.to(states)).transpose(0, 1) + self.biases.to(states)
        return torch.cat([mapped, states[:, -1:]], 1)

    def require_model(self, name: str, fingerprint: str) -> None:
        if fingerprint != self.meta["model"]["fingerprint"]:
            raise InputError(
                f"This lens was fitted on {self.meta['model']['name']}, and {name} has other weights, or another "
                "dtype. Fit a lens for it with fit_lens."
            )

    def to_frame(self) -> pd.DataFrame:
        """By layer, the KL divergence in nats from the model's output to the `tuned` lens and to the `logit` lens.

        It is measured on texts that had no part in the fitting. `gain` is the difference, and intervals resample texts.
        """
        return pd.DataFrame(self.meta["divergence"])

    def plot(self, *, ax: Any = None, size: Size = None) -> Figure:
        return drawn(lambda: plot_divergence(self.to_frame()), ax, size)

    def save(self, path: PathLike) -> None:
        """Write a safetensors file."""
        about = _FORMAT.header | {"meta": self.meta}
        with atomic(as_path(path)) as temporary:
            tensors = {"weights": self.weights.contiguous(), "biases": self.biases.contiguous()}
            save_file(tensors, temporary, {"about": json.dumps(plain(about))})

    def __repr__(self) -> str:
        table = self.to_frame()[["layer", "tuned", "logit"]].round(2).to_string(index=False)
        return f"TunedLens({self.meta['model']['name']!r}), with its held-out KL divergence:\n{table}"

    def _repr_html_(self) -> str:
        return display(self.plot())


def load_lens(path: PathLike) -> TunedLens:
    """Read a lens that `TunedLens.save` wrote."""
    with _FORMAT.opening(path, SafetensorError) as file, safe_open(file, "pt") as saved:
        about = _FORMAT.checked(json.loads(saved.metadata()["about"]), path)
        return TunedLens(saved.get_tensor("weights").clone(), saved.get_tensor("biases").clone(), about["meta"])
