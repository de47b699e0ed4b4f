"""Which heads and MLPs carry the count, which the entry's number, and which the decision made from the two.

One component's output is copied from a donor. Say that the target is at entry 2 of 3, and the donor at entry 1 of 2.
Both go on. The target now stops only if the component carried the count, since it is then at entry 2 of 2. Other pairs
single out the number and the decision in the same way, and in control pairs none of the three would change anything.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float

from lumos_mi.core.progress import track
from lumos_mi.core.stats import rates, wide
from lumos_mi.experiments.diary.boundaries import gather
from lumos_mi.experiments.diary.contexts import GROUPS, Context
from lumos_mi.experiments.diary.reading import count_scores, first_entry_states
from lumos_mi.experiments.diary.recall import Language
from lumos_mi.experiments.diary.world import TEST
from lumos_mi.models.interventions import Intervention, Read, Write, points
from lumos_mi.models.metrics import States
from lumos_mi.models.model import Model

VARIABLES = ("count", "number", "decision", "control")
_SITES = {"z": "head", "attn_out": "attention", "cross_attn_out": "cross-attention", "mlp_out": "MLP"}
_MOST_HEADS = 32


class Component(NamedTuple):
    """A sublayer's output, or one head's, at a group of places."""

    group: str
    layer: int
    site: str
    head: int | None = None

    def part(self, model: Model) -> slice:
        return slice(None) if self.head is None else slice(self.head * model.d_head, (self.head + 1) * model.d_head)


def components_of(model: Model) -> Iterator[Component]:
    """In the order that they run. Those of the last layer reach the decision only from the boundary itself."""
    heads = range(model.n_heads if model.n_heads * model.n_layers <= _MOST_HEADS else 0)
    for layer in range(model.n_layers):
        groups = ["boundary"] if layer == model.n_layers - 1 else ["names"] if layer < model.encoder_layers else GROUPS
        for group in groups:
            yield from (Component(group, layer, "z", head) for head in heads)
            yield Component(group, layer, "attn_out")
            if 0 < model.encoder_layers <= layer:
                yield Component(group, layer, "cross_attn_out")
            yield Component(group, layer, "mlp_out")


def choose_pairs(rows: pd.DataFrame, count: int, seed: int) -> dict[str, pd.DataFrame]:
    """For each variable, pairs of boundaries in which the donor's value of it, and of no other, flips the decision."""
    rows = rows[(rows["margin"] > 0) == rows["is_last"]][["text", "entry", "count", "is_last"]]
    pairs = rows.merge(rows, how="cross", suffixes=("", "_donor")).query("text != text_donor")
    stops = {
        "count": pairs["entry"] >= pairs["count_donor"],
        "number": pairs["entry_donor"] >= pairs["count"],
        "decision": pairs["is_last_donor"],
    }
    flips = pd.DataFrame(stops).ne(pairs["is_last"], axis=0)
    wanted = {name: flips[name] & (flips.sum(axis=1) == 1) for name in stops} | {"control": ~flips.any(axis=1)}
    return {
        name: pairs[fits].sample(frac=1, random_state=seed).drop_duplicates("text")[:count]
        for name, fits in wanted.items()
    }


def swapped_margins(
    model: Model,
    language: Language,
    components: Sequence[Component],
    target: tuple[Context, int],
    donor: tuple[Context, int],
) -> Float[np.ndarray, "component"]:
    """Each side is a context and an entry's number. Entries are matched from there backwards."""
    (ours, number), (theirs, given) = target, donor
    row, source = ours.row_to(number), theirs.row_to(given)
    everywhere = points((0, position) for position in range(len(source.ids)))
    sites = list(dict.fromkeys(component.site for component in components))
    read = model.baseline([source], [Read(site, range(model.n_layers), everywhere) for site in sites]).states
    cells = []
    for component in components:
        matched = {
            ours.position(place, number - back): theirs.position(place, max(given - back, 1))
            for place in GROUPS[component.group]
            for back in range(number)
        }
        states = read[sites.index(component.site)][:, component.layer].cpu()
        copied = torch.zeros(states.shape[1])
        copied[component.part(model)] = 1
        at, which = points((0, position) for position in matched), np.array(list(matched.values()))
        cells.append(Intervention([Write(component.site, component.layer, at, 1 - copied, states * copied, which)]))
    finals = model.intervene([row], cells, States(points([(0, len(row.ids) - 1)])))
    return language.decision.margins(model, finals[:, 0])


def component_rows(
    model: Model, language: Language, contexts: Sequence[Context], pairs: int, seed: int
) -> list[dict[str, Any]]:
    """For each component: how well a probe reads the count from it, and how often a swap flips each kind of pair."""
    components, people = list(components_of(model)), [context.diarist for context in contexts]
    counts, is_test = np.array([(len(own.entries), own.split == TEST) for own in people]).T
    tested = [context for context in contexts if context.diarist.split == TEST]
    hits, states = [], {}
    for component in components:
        place = "name" if component.layer < model.encoder_layers else GROUPS[component.group][-1]
        if (place, component.site) not in states:
            states[place, component.site] = first_entry_states(model, contexts, place, component.site)
        read = states[place, component.site][:, component.layer, component.part(model)]
        hits.append((count_scores(people, read, seed, "ridge").argmax(1) + 1 == counts)[is_test > 0])
    columns = {"reads_count": rates(np.array(hits, dtype=float).T, np.arange(len(tested)), seed)}
    found = gather(model, language, tested)
    assert found is not None
    for variable, chosen in choose_pairs(found.rows, pairs, seed).items():
        flips = [
            (
                swapped_margins(
                    model,
                    language,
                    components,
                    (tested[own.text], own.entry),
                    (tested[own.text_donor], own.entry_donor),
                )
                > 0
            )
            != own.is_last
            for own in track(list(chosen.itertuples()), f"Swapping: {variable}", unit="pair")
        ]
        flipped = np.array(flips, dtype=float).reshape(len(chosen), len(components))
        columns[variable] = rates(flipped, np.arange(len(chosen)), seed)
    table = []
    for index, (group, layer, site, head) in enumerate(components):
        name = _SITES[site] if head is None else f"head {head}"
        estimates = {column: own[index] for column, own in columns.items()}
        table.append({"place": group, "layer": layer, "component": name, "n": estimates["count"].n} | wide(estimates))
    return table
