"""`trace_paths`: path patching (Wang et al., arXiv 2211.00593), from every head and MLP to some receivers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from lumos_mi.core.errors import InputError
from lumos_mi.core.names import resolve_layers
from lumos_mi.core.progress import track
from lumos_mi.core.settings import takes
from lumos_mi.core.sites import HEADS
from lumos_mi.models.attribution import Components
from lumos_mi.models.interventions import Intervention, Read, Write
from lumos_mi.models.loading.load import as_model
from lumos_mi.models.model import Model
from lumos_mi.patching.examples import PatchExample, checked_pairs, checked_positions, examples_of
from lumos_mi.patching.metric import as_metric, for_pair
from lumos_mi.patching.pairs import Moved, require_few_tokens
from lumos_mi.patching.result import Patching, warn_of_weak_pairs
from lumos_mi.patching.settings import PathSettings

# The heads that receive at each layer and site.
Receivers = dict[tuple[int, str], list[int]]


@dataclass(frozen=True, eq=False, repr=False)
class Paths(Patching):
    """The score when one sender's path to the receivers is patched.

    `values`, `effects` and `normalized` are [layer, head]. `examples`, the frame and the plot have each layer's MLP
    too, after its heads.
    """

    def _shown(self, values: Float[np.ndarray, "layer head+1"]) -> Float[np.ndarray, "layer head"]:
        return values[:, :-1]

    @property
    def mlps(self) -> Float[np.ndarray, "layer"]:
        """`values`, for the MLPs."""
        return self.examples[:, :, -1].mean(0)


@takes(PathSettings)
def trace_paths(settings: PathSettings) -> Paths:
    """Change what one head or MLP sends straight to some receivers, with all that lies between them frozen.

    The model then runs on from the receivers as usual.

    Args:
        clean: A prompt, a list of prompts, or facts, as for `patch`.
        corrupt: The prompt that lacks the answer, or a list of them. Leave it out for facts.
    """
    sites = _checked_sites(settings)
    source = checked_pairs(settings)
    positions = checked_positions(settings.positions, source)

    model = as_model(settings.model)
    with model.components():
        receivers = _receivers(model, sites, () if settings.heads is None else settings.heads)
    examples, values, pairs = examples_of(model, source, settings, swap=True), [], []
    if receivers:
        counts = (own.pair.changed_tokens(settings.direction, positions) for own in examples)
        require_few_tokens(counts, "Paths to heads are traced at", "Choose some with positions=, such as -1.")
    with model.memory_budget(settings.memory_mb):
        for example in track(examples, "Tracing paths", unit="pair"):
            found, before, after = _trace(model, example, receivers, positions, settings)
            values.append(found)
            pairs.append(example.scored(before, after, settings.min_gap))
    if np.isnan(values).all():
        raise InputError(f"No token of the prompt is at {positions}. Roles need subjects=.")
    ends = ", ".join(f"{site} of {layer}.{head}" for (layer, site), heads in receivers.items() for head in heads)
    about = {name: getattr(settings, name) for name in ("direction", "seed", "through_mlps")}
    about |= {"site": f"paths to {ends or 'the logits'}", "positions": positions, "metric": examples[0].metric}
    columns, first = [*(f"head {head}" for head in range(model.n_heads)), "MLP"], examples[0].pair.clean.prompt
    result = Paths(
        np.stack(values),
        range(model.n_layers),
        columns,
        "sender",
        pd.DataFrame(pairs),
        about,
        first_prompt=first,
        notes=model.alterations(),
    )
    warn_of_weak_pairs(result)
    return result


def _checked_sites(settings: PathSettings) -> list[str]:
    sites: list[str] = [settings.receiver] if isinstance(settings.receiver, str) else list(settings.receiver)
    has_heads = settings.heads is not None and len(settings.heads) > 0
    if not sites or ("logits" in sites) == has_heads or ("logits" in sites and len(sites) > 1):
        raise InputError('Give receiver="logits" alone; or "q", "k" or "v" with heads=[(layer, head), ...].')
    for head in settings.heads if settings.heads is not None else ():
        if np.shape(head) != (2,) or not all(isinstance(number, Integral) for number in head):
            raise InputError(f"heads is a list of (layer, head), such as [(9, 6), (9, 9)], and it holds {head!r}.")
    return sites


def _receivers(model: Model, sites: Sequence[str], heads: Sequence[tuple[int, int]]) -> Receivers:
    found = defaultdict(list)
    for layer, head in heads:
        for site in sites:
            if not 0 <= head < model.parts(site):
                grouped = ", since several queries share each" if model.parts(site) < model.n_heads else ""
                raise InputError(
                    f"Unknown head {head}: at {site}, the heads are 0 to {model.parts(site) - 1}{grouped}."
                )
            found[resolve_layers(layer, model.n_layers)[0], site].append(int(head))
    return dict(found)


def _trace(
    model: Model,
    example: PatchExample,
    receivers: Receivers,
    positions: Sequence[int | str] | None,
    settings: PathSettings,
) -> tuple[Float[np.ndarray, "layer head+1"], float, float]:
    """One pair's score under each sender's patch, and its clean and corrupt scores."""
    pair, score = example.pair, for_pair(model, example.metric, example.pair.clean)
    metrics = [as_metric(model, score, pair.clean), as_metric(model, score, pair.corrupt, len(pair.clean.rows))]
    restoring = settings.direction == "restore"
    metric, moved = metrics[restoring], Moved.of(pair, restoring, positions)
    if not receivers and metric.place:
        raise InputError(f"A path to the logits cannot change {metric.place[1]}, which the metric reads.")
    is_covered, layers = moved.is_covered, range(model.n_layers)
    moved = moved if receivers else moved.only(metric.at)
    with model.components() as components:
        sites = (HEADS, "mlp_out", "resid_pre", components.mlp_input)
    reads = [Read(site, layers, moved.targets) for site in sites] + [Read(s, layers, moved.sources) for s in sites[:2]]
    run = model.baseline([*pair.clean.rows, *pair.corrupt.rows], [*reads, Read("resid_post", layers[-1:], metric.at)])
    scores = [float(run.measure([Intervention()], own)) for own in metrics]
    values = np.full(model.n_layers * (model.n_heads + 1), scores[restoring] if is_covered else np.nan)
    if len(moved.targets):
        *states, final = run.states
        with model.components() as components:
            inputs = dict(_changed_inputs(components, states, receivers, model.n_heads, settings.through_mlps))
        if receivers:
            found = run.measure(_cells(model, inputs, receivers, moved), metric) if inputs else torch.empty(0)
        else:
            changes = moved.spread(inputs[model.n_layers, "logits"], metric.at)
            found = model.measure(metric, final[:, 0].to(changes) + changes)
        values[: len(found)] = found.numpy()
    return values.reshape(model.n_layers, -1), scores[0], scores[1]


def _changed_inputs(
    components: Components, states: Sequence[Tensor], receivers: Receivers, heads: int, through_mlps: bool
) -> Iterator[tuple[tuple[int, str], Float[Tensor, "sender point width"]]]:
    """What each receiver gets when one of the senders before it is patched; for the logits, the stream's change."""
    z, mlp, stream, mlp_input, other_z, other_mlp = (own.transpose(0, 1) for own in states)
    last = max((layer for layer, _ in receivers), default=len(z))
    changes = stream.new_empty(last * (heads + 1), *stream.shape[1:])
    for layer in range(last + 1):
        before = layer * (heads + 1)
        for site in (site for own, site in receivers if own == layer and before):
            yield (layer, site), components.project(layer, site, stream[layer] + changes[:before])
        if layer == last:
            break
        changes[before : before + heads] = components.head_changes(layer, z[layer], other_z[layer]).transpose(0, 1)
        if through_mlps and (seen := before + heads * (components.mlp_input == "resid_mid")):
            changes[:seen] += components.mlp(layer, mlp_input[layer] + changes[:seen]) - mlp[layer]
        changes[before + heads] = other_mlp[layer] - mlp[layer]
    if not receivers:
        yield (last, "logits"), changes


def _cells(
    model: Model, inputs: dict[tuple[int, str], Tensor], receivers: Receivers, moved: Moved
) -> list[Intervention]:
    """For each sender, its receivers' queries, keys or values, with those of the other heads left alone."""
    cells: list[list[Write]] = [[] for _ in range(max(map(len, inputs.values())))]
    for (layer, site), states in inputs.items():
        keep = states.new_ones(model.parts(site), model.d_head)
        keep[receivers[layer, site]] = 0
        for writes, own in zip(cells, states.mul_(1 - keep.flatten()), strict=False):
            writes.append(Write(site, layer, moved.at, keep.flatten(), own, moved.which))
    return list(map(Intervention, cells))
