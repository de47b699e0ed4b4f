"""A model as a graph. An edge runs from what a sender adds to the stream to what one receiver reads there."""

import heapq
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from lumos_mi.core.sites import HEAD_INPUTS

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
