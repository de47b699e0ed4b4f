"""`find_circuit`: score every edge, keep a few, and measure what those do alone on other prompts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from lumos_mi.core.errors import InputError, warn
from lumos_mi.core.folds import split_subjects
from lumos_mi.core.progress import track
from lumos_mi.core.settings import takes
from lumos_mi.core.stats import ratio
from lumos_mi.models.loading.load import as_model
from lumos_mi.models.model import Model
from lumos_mi.patching.edges import EdgeRun, Edges, Graph, graph_of
from lumos_mi.patching.examples import PatchExample, checked_pairs, examples_of, one_to_one
from lumos_mi.patching.pairs import pair_groups, require_few_tokens
from lumos_mi.patching.settings import CircuitSettings
from lumos_mi.views.curves import plot_faithfulness
from lumos_mi.views.figure import Figure, Size, display
from lumos_mi.views.panels import drawn

_FEWEST_PAIRS = 4
_SIZES_AT_ONCE = 4
# In so small a model, doubling would pass over every size of interest.
_FEW_EDGES = 400


@dataclass(frozen=True, eq=False, repr=False)
class Circuit:
    """A few edges, and their faithfulness: the share of the clean score less the corrupt one that they give alone.

    Attributes:
        scores: Every edge of the model, with its `sender`, `receiver` and `score`, and whether it is `kept`.
        sizes: The faithfulness, on the fitting pairs, of each size that was tried.
        pairs: Each pair and its scores, whether it was `held_out`, and if so its score under the `circuit`.
    """

    scores: pd.DataFrame
    sizes: pd.DataFrame
    pairs: pd.DataFrame
    _tested: pd.DataFrame

    @property
    def edges(self) -> pd.DataFrame:
        """The circuit's own edges, the largest score first."""
        return self.scores[self.scores["kept"]].drop(columns="kept").reset_index(drop=True)

    @property
    def heads(self) -> list[tuple[int, int]]:
        """The circuit's heads, as (layer, head)."""
        found = self.edges["sender"].str.extract(r"head (\d+)\.(\d+)").dropna().astype(int)
        return sorted(set(found.itertuples(index=False, name=None)))

    @property
    def faithfulness(self) -> float:
        """On the held-out pairs."""
        return float(self._tested["faithfulness"].iloc[0])

    def to_frame(self) -> pd.DataFrame:
        """The faithfulness on the held-out pairs, with its 95% interval: of the circuit, and of each random one."""
        return self._tested.copy()

    def plot(self, *, ax: Any = None, size: Size = None) -> Figure:
        return drawn(lambda: plot_faithfulness(self.sizes, self._tested), ax, size)

    def __repr__(self) -> str:
        found, best = self._tested.iloc[0], self._tested["faithfulness"][1:].max()
        return (
            f"Circuit({found['edges']:,} of {len(self.scores):,} edges, with {len(self.heads)} heads; faithfulness "
            f"{self.faithfulness:.2f} ({found['low']:.2f} to {found['high']:.2f}) on {found['n']} held-out pairs; "
            f"the best of {len(self._tested) - 1} random circuits has {best:.2f})"
        )

    def _repr_html_(self) -> str:
        return display(self.plot(), self.edges.head(10), [repr(self)])


@takes(CircuitSettings)
def find_circuit(settings: CircuitSettings) -> Circuit:
    """Find a small circuit on half of the pairs, and test it on the others by really ablating every other edge.

    Args:
        clean: A list of prompts, or facts, as for `patch`.
        corrupt: A list of prompts, each of as many tokens as its clean one. Leave it out for facts.
    """
    source = checked_pairs(settings)
    if isinstance(source, list):
        _require_enough(len({str(pair.prompts[0]) for pair in source}))
    model, rng = as_model(settings.model), np.random.default_rng(settings.seed)
    graph, examples = graph_of(model), examples_of(model, source, settings, swap=True)
    examples = one_to_one(model, examples, source, "An edge is ablated at every position")
    for index, example in enumerate(examples):
        if example.pair.clean.prompt.ids == example.pair.corrupt.prompt.ids:
            raise InputError(f"The two prompts of pair {index} are the same, so nothing can be ablated.")
    counts = (own.pair.changed_tokens("restore") for own in examples)
    require_few_tokens(counts, "A circuit covers", "Shorten the prompts after the first token at which they differ.")
    pairs = pd.DataFrame([example.about for example in examples])
    groups = pair_groups(pairs)
    _require_enough(groups.max() + 1)
    is_held = ~split_subjects(groups, rng)
    fitting, held = ([examples[index] for index in np.flatnonzero(mask)] for mask in (~is_held, is_held))

    with model.memory_budget(settings.memory_mb):
        runs = (EdgeRun(model, graph, own) for own in track(fitting, "Scoring edges", unit="pair"))
        scores = np.asarray(sum(run.scores(settings.steps) for run in runs)) / len(fitting)
        circuit, sizes, fitted = _smallest(model, graph, scores, fitting, groups[~is_held], settings)
        kinds = {"random edges": graph.random_edges, "shuffled heads": graph.shuffled_heads}
        rivals = [(name, draw(circuit, rng)) for name, draw in kinds.items() for _ in range(settings.controls)]
        names, circuits = zip(("found", circuit), *rivals, strict=True)
        measured = _measure(model, graph, held, circuits, "Testing the circuit")
    tested = _faithfulness(measured, circuits, groups[is_held], settings.seed)
    tested.insert(0, "circuit", names)

    pairs["held_out"] = is_held
    pairs.loc[~is_held, ["clean", "corrupt"]], pairs.loc[is_held, ["clean", "corrupt"]] = fitted[:, :2], measured[:, :2]
    pairs.loc[is_held, "circuit"] = measured[:, 2]
    receiver, sender = np.nonzero(graph.possible)
    table = pd.DataFrame({"sender": np.array(graph.senders)[sender], "receiver": np.array(graph.receivers)[receiver]})
    table = table.assign(score=scores[receiver, sender], kept=circuit[receiver, sender])
    return Circuit(table.sort_values("score", key=abs, ascending=False, ignore_index=True), sizes, pairs, tested)


def _require_enough(count: int) -> None:
    if count < _FEWEST_PAIRS:
        raise InputError(
            f"A circuit is found on half of the pairs and tested on the rest, so it needs at least {_FEWEST_PAIRS} "
            f"different clean prompts, and there are {count}. Dozens give a useful interval. Pairs about one "
            "subject count once, and so do a pair and its mirror image."
        )


def _smallest(
    model: Model,
    graph: Graph,
    scores: Float[np.ndarray, "receiver sender"],
    fitting: Sequence[PatchExample],
    groups: Int[np.ndarray, "pair"],
    settings: CircuitSettings,
) -> tuple[Edges, pd.DataFrame, Float[np.ndarray, "pair column"]]:
    """The first circuit that is faithful enough, as the edges grow; the sizes tried; and the pairs' scores."""
    order, tables = graph.grown(scores), []
    counts = [25 * 2**power for power in range(len(order).bit_length())]
    if len(order) <= _FEW_EDGES:
        counts = [math.ceil(len(order) * share / 20) for share in range(1, 21)]
    counts = [settings.edges] if settings.edges else counts
    counts = list(dict.fromkeys(min(count, len(order)) for count in counts))
    for start in range(0, len(counts), _SIZES_AT_ONCE):
        circuits = [graph.pruned(order[:count]) for count in counts[start : start + _SIZES_AT_ONCE]]
        measured = _measure(model, graph, fitting, circuits, "Choosing a size")
        tables.append(_faithfulness(measured, circuits, groups, settings.seed))
        if (enough := np.flatnonzero(tables[-1]["faithfulness"] >= settings.faithfulness)).size:
            break
    if not enough.size and not settings.edges:
        warn(f"No circuit reaches a faithfulness of {settings.faithfulness}, so this one is the whole model.")
    return circuits[enough[0] if enough.size else -1], pd.concat(tables, ignore_index=True), measured


def _measure(
    model: Model,
    graph: Graph,
    examples: Sequence[PatchExample],
    circuits: Sequence[Edges],
    label: str,
) -> Float[np.ndarray, "pair 2+circuit"]:
    """Each pair's clean score, its corrupt score, and its score under each circuit."""
    runs = (EdgeRun(model, graph, example) for example in track(examples, label, unit="pair"))
    return np.array([[run.clean, run.corrupt, *run.kept(circuits, model.memory)] for run in runs])


def _faithfulness(
    measured: Float[np.ndarray, "pair 2+circuit"], circuits: Sequence[Edges], groups: Int[np.ndarray, "pair"], seed: int
) -> pd.DataFrame:
    # A score such as the KL divergence is lower in the clean run.
    gains = (measured - measured[:, 1:2]) * np.sign((measured[:, 0] - measured[:, 1]).mean())
    found = pd.DataFrame([ratio(own, gains[:, 0], groups, seed) for own in gains[:, 2:].T])
    if found["value"].isna().any():
        raise InputError(
            f"The clean and corrupt scores are not shown to differ ({measured[:, 0].mean():.3g} and "
            f"{measured[:, 1].mean():.3g}, over {len(measured)} pairs), so there is nothing for a circuit to explain."
        )
    found.insert(0, "edges", [int(circuit.sum()) for circuit in circuits])
    return found.rename(columns={"value": "faithfulness"})
