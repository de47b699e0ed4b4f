"""A model as a graph of edges: their scores by integrated gradients, and real runs that keep only some of them."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lumos_mi.core.errors import InputError
from lumos_mi.core.sites import HEAD_INPUTS, HEADS
from lumos_mi.models.interventions import Intervention, Read, Write
from lumos_mi.models.metrics import States
from lumos_mi.models.model import Model
from lumos_mi.patching.examples import PatchExample
from lumos_mi.patching.metric import as_metric, for_pair
from lumos_mi.patching.pairs import Moved

Edges = Bool[np.ndarray, "receiver sender"]


@dataclass(frozen=True)
class Graph:
    """Senders are the embedding, then each layer's heads and its MLP.

    Receivers are each layer's queries, keys and values, head by head, and its MLP; and then the logits.
    """

    layers: int
    heads: int
    key_heads: int
    is_parallel: bool

    def first_sender(self, layer: int) -> int:
        """The number of a layer's first head, which is also how many senders come before the layer."""
        return 1 + layer * (self.heads + 1)

    def read_by_mlp(self, layer: int) -> int:
        return self.first_sender(layer) + (0 if self.is_parallel else self.heads)

    def rows(self, layer: int, site: str) -> slice:
        """The receivers of one layer's "q", "k", "v" or "mlp"."""
        edges = np.cumsum([0, self.heads, self.key_heads, self.key_heads, 1])
        index = (*HEAD_INPUTS, "mlp").index(site)
        return slice(int(layer * edges[-1] + edges[index]), int(layer * edges[-1] + edges[index + 1]))

    @property
    def senders(self) -> list[str]:
        each = [[*(f"head {layer}.{h}" for h in range(self.heads)), f"MLP {layer}"] for layer in range(self.layers)]
        return ["embedding", *(name for names in each for name in names)]

    @property
    def receivers(self) -> list[str]:
        names = []
        for layer in range(self.layers):
            for site, count in zip(HEAD_INPUTS, (self.heads, self.key_heads, self.key_heads), strict=True):
                names += [f"{site} of {layer}.{head}" for head in range(count)]
            names.append(f"MLP {layer}")
        return [*names, "logits"]

    def _empty(self) -> Edges:
        return np.zeros((self.rows(self.layers, "q").start + 1, self.first_sender(self.layers)), dtype=bool)

    @property
    def possible(self) -> Edges:
        found = self._empty()
        for layer in range(self.layers):
            found[self.rows(layer, "q").start :, : self.first_sender(layer)] = True
            found[self.rows(layer, "mlp"), : self.read_by_mlp(layer)] = True
        found[-1] = True
        return found

    @property
    def feeds(self) -> Edges:
        """Whether a receiver is an input of a sender. With grouped keys, several heads share their k and v."""
        found, heads = self._empty(), np.arange(self.heads)
        for layer in range(self.layers):
            for site in HEAD_INPUTS:
                own = heads if site == "q" else heads // (self.heads // self.key_heads)
                found[self.rows(layer, site).start + own, self.first_sender(layer) + heads] = True
            found[self.rows(layer, "mlp"), self.first_sender(layer) + self.heads] = True
        return found

    def grown(self, scores: Float[np.ndarray, "receiver sender"]) -> Int[np.ndarray, "edge 2"]:
        """Every edge, in greedy order: next is always the largest score that leads to the logits by those before."""
        possible, feeds, sizes = self.possible, self.feeds, np.abs(scores)
        waiting: list[tuple[float, int, int]] = []
        opened: set[int] = set()
        order, reached = [], set()

        def open_up(receivers: list[int]) -> None:
            for receiver in set(receivers) - opened:
                opened.add(receiver)
                for sender in np.flatnonzero(possible[receiver]).tolist():
                    heapq.heappush(waiting, (-float(sizes[receiver, sender]), receiver, sender))

        open_up([len(scores) - 1])
        while waiting:
            _, receiver, sender = heapq.heappop(waiting)
            order.append((receiver, sender))
            if sender not in reached:
                reached.add(sender)
                open_up(np.flatnonzero(feeds[:, sender]).tolist())
        return np.array(order)

    def pruned(self, listed: Int[np.ndarray, "edge 2"]) -> Edges:
        """Those of the edges that lie on some path from the embedding to the logits."""
        edges, feeds = self._empty(), self.feeds
        edges[tuple(listed.T)] = True
        while True:
            is_fed = np.r_[True, feeds[edges.any(1), 1:].any(0)]
            is_used = np.r_[feeds[:-1, edges.any(0)].any(1), True]
            if ((kept := edges & is_fed & is_used[:, None]) == edges).all():
                return edges
            edges = kept

    def random_edges(self, like: Edges, rng: np.random.Generator) -> Edges:
        found = self._empty()
        found.flat[rng.choice(np.flatnonzero(self.possible), like.sum(), replace=False)] = True
        return found

    def shuffled_heads(self, like: Edges, rng: np.random.Generator) -> Edges:
        """The same wiring, with random heads of each layer in place of its own. Its MLPs stay."""
        (receivers, senders), size = map(np.arange, like.shape), self.heads // self.key_heads
        for layer in range(self.layers):
            groups, first = rng.permutation(self.key_heads), self.first_sender(layer)
            heads = np.concatenate([size * group + rng.permutation(size) for group in groups])
            senders[first : first + self.heads] = first + heads
            for site in HEAD_INPUTS:
                receivers[self.rows(layer, site)] = self.rows(layer, site).start + (heads if site == "q" else groups)
        return like[np.ix_(receivers, senders)]


def graph_of(model: Model) -> Graph:
    with model.components() as components:
        return Graph(model.n_layers, model.n_heads, model.parts("k"), components.mlp_input == "resid_pre")


class EdgeRun:
    """A pair's two runs. An edge is ablated by giving its receiver what its sender adds in the corrupt run."""

    def __init__(self, model: Model, graph: Graph, example: PatchExample) -> None:
        pair, layers = example.pair, range(model.n_layers)
        self._model, self._graph, self._side, self._moved = model, graph, pair.corrupt, Moved.of(pair, restoring=True)
        self._score = for_pair(model, example.metric, pair.clean)
        self._metric = as_metric(model, self._score, pair.corrupt, len(pair.clean.rows))
        if self._metric.place:
            raise InputError(f"A circuit ends at the logits, so its metric cannot read {self._metric.place[1]}.")
        self._sites = ("resid_pre", "resid_pre" if graph.is_parallel else "resid_mid")
        sides = self._moved.sources, self._moved.targets
        reads = [Read(site, layers, at) for at in sides for site in (*self._sites, HEADS, "mlp_out")]
        final = Read("resid_post", layers[-1:], self._metric.at)
        self._run = model.baseline([*pair.clean.rows, *pair.corrupt.rows], [*reads, final])
        by_layer = [states.transpose(0, 1) for states in self._run.states]
        self._stream, self._mlp_input = by_layer[4:6]
        self._final, self._sent = by_layer[-1][0].to(self._stream), self._outputs(*by_layer[4:8])
        self._changes = self._outputs(*by_layer[:4]) - self._sent
        self.clean = float(self._run.measure([Intervention()], as_metric(model, self._score, pair.clean)))
        self.corrupt = float(self._run.measure([Intervention()], self._metric))

    def _outputs(self, stream: Tensor, _: Tensor, z: Tensor, mlp: Tensor) -> Float[Tensor, "sender point d_model"]:
        found = [stream[:1]]
        with self._model.components() as components:
            for layer in range(len(z)):
                found += [components.head_shares(layer, z[layer]).transpose(0, 1), mlp[layer, None]]
        return torch.cat(found)

    def scores(self, steps: int) -> Float[np.ndarray, "receiver sender"]:
        """EAP-IG (Hanna et al., arXiv 2403.17806): each sender's change, times the gradient at each receiver's input.

        The gradient is averaged over runs whose embeddings lie evenly between the corrupt ones and the clean ones.
        """
        graph, count = self._graph, len(self._moved.targets)
        *gradients, stream, mlp_input = self._gradients(steps)
        found, changes = torch.zeros(graph.possible.shape, dtype=stream.dtype), self._changes.flatten(1)

        def score(rows: slice, function: Callable[[Tensor], Tensor], inputs: Tensor, gradient: Tensor) -> None:
            with torch.enable_grad():
                inputs = inputs[:, None].repeat(1, rows.stop - rows.start, 1).requires_grad_()
                (pulled,) = torch.autograd.grad(function(inputs).flatten(1), inputs, gradient)
            found[rows] = (pulled.unflatten(0, (steps, count)).mean(0).transpose(0, 1).flatten(1) @ changes.T).cpu()

        with self._model.components() as components:
            for layer in range(graph.layers):
                for site, gradient in zip(HEAD_INPUTS, gradients, strict=False):
                    project = partial(components.project_each, layer, site)
                    score(graph.rows(layer, site), project, stream[:, layer], gradient[:, layer])
                mlp = partial(components.mlp, layer)
                score(graph.rows(layer, "mlp"), mlp, mlp_input[:, layer], gradients[3][:, layer])
        found[-1] = (changes @ gradients[3][:, -1].unflatten(0, (steps, count)).mean(0).flatten()).cpu()
        return np.where(graph.possible, found.double().numpy(), 0)

    def _gradients(self, steps: int) -> list[Float[Tensor, "point layer width"]]:
        """In each run in turn: the gradients at q, k, v and mlp_out, and the inputs of attention and of the MLP."""
        model, moved, size, count = self._model, self._moved, len(self._side.rows), len(self._moved.targets)
        shifts = [np.array([(step - 1) * size, 0]) for step in range(steps)]
        at, targets = (np.concatenate([own + shift for shift in shifts]) for own in (moved.at, moved.targets))
        which, layers = np.concatenate([moved.which + step * count for step in range(steps)]), range(model.n_layers)
        between = torch.cat([self._changes[0] * (step + 0.5) / steps for step in range(steps)])
        with torch.enable_grad():
            sites = (*HEAD_INPUTS, "mlp_out")
            nudges = [[between.new_zeros(len(between), model.width(s)).requires_grad_() for _ in layers] for s in sites]
            nudged = Write("resid_pre", 0, at, 1.0, between, which)
            writes = [
                replace(nudged, site=s, layer=i, values=own[i])
                for s, own in zip(sites, nudges, strict=True)
                for i in layers
            ]
            reads = [Read(site, layers, targets) for site in self._sites]
            run = model.baseline(self._side.rows * steps, reads, [nudged, *writes], gradients=True)
            metrics = [as_metric(model, self._score, self._side, step * size) for step in range(steps)]
            total = torch.cat([run.measure([Intervention()], metric) for metric in metrics]).sum()
            if not total.requires_grad:
                raise InputError("Edge attribution needs a metric made of differentiable torch operations.")
            found = iter(torch.autograd.grad(total, [nudge for own in nudges for nudge in own]))
        return [*(torch.stack([next(found) for _ in layers], 1) for _ in sites), *(own.detach() for own in run.states)]

    def kept(self, circuits: Sequence[Edges], memory: float) -> Float[np.ndarray, "circuit"]:
        """The score when each circuit's edges carry what their senders now add, and all others are ablated."""
        step = max(1, int(memory / 2 / self._changes.nbytes))
        chunks = (np.stack(circuits[start : start + step]) for start in range(0, len(circuits), step))
        return np.concatenate([self._kept(torch.from_numpy(chunk).to(self._changes)) for chunk in chunks])

    def _kept(self, edges: Float[Tensor, "circuit receiver sender"]) -> Float[np.ndarray, "circuit"]:
        graph, moved = self._graph, self._moved
        changes = self._changes.new_zeros(len(edges), *self._changes.shape)
        changes[:, 0] = self._changes[0]

        def received(rows: slice, senders: int) -> Float[Tensor, "circuit point receiver d_model"]:
            mixed = edges[:, rows, :senders] @ changes[:, :senders].flatten(2)
            return mixed.unflatten(2, changes.shape[2:]).transpose(1, 2)

        for layer in range(graph.layers):
            first = graph.first_sender(layer)
            cells: list[list[Write]] = [[] for _ in edges]
            for site in (site for site in HEAD_INPUTS if edges[:, graph.rows(layer, site)].any()):
                with self._model.components() as components:
                    inputs = self._stream[layer, :, None] + received(graph.rows(layer, site), first)
                    for writes, own in zip(cells, components.project_each(layer, site, inputs).flatten(2), strict=True):
                        writes.append(Write(site, layer, moved.at, 0.0, own, moved.which))
            if any(cells):
                z = self._run.measure(list(map(Intervention, cells)), States(moved.targets, (layer, HEADS)))
                with self._model.components() as components:
                    shares = components.head_shares(layer, z.to(changes)).transpose(1, 2)
                changes[:, first : first + graph.heads] = shares - self._sent[first : first + graph.heads]
            if edges[:, graph.rows(layer, "mlp")].any():
                inputs = self._mlp_input[layer] + received(graph.rows(layer, "mlp"), graph.read_by_mlp(layer))[:, :, 0]
                with self._model.components() as components:
                    changes[:, first + graph.heads] = components.mlp(layer, inputs) - self._sent[first + graph.heads]
        reaching = received(slice(-1, None), changes.shape[1])[:, :, 0]
        return self._model.measure(self._metric, self._final + moved.spread(reaching, self._metric.at)).numpy()
