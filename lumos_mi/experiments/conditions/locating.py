"""Where is it lost? Patches from the plain run, and the components that carry the fact and its rival.

Everything here is measured at the reply's first token, on the lost facts that go wrong there. The rival is the token
that the model writes instead.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int

from lumos_mi.causal.controls import numbered, other_parts, random_like
from lumos_mi.causal.heads import setting
from lumos_mi.causal.runner import Items, Setting, Step, last_points
from lumos_mi.core.claims import FEWEST_SUBJECTS, Claims
from lumos_mi.core.names import by_stratum
from lumos_mi.core.progress import track
from lumos_mi.core.sites import HEADS
from lumos_mi.core.stats import means, rates
from lumos_mi.core.text import shared_length
from lumos_mi.experiments.conditions.posing import Posed
from lumos_mi.models.interventions import Read, points
from lumos_mi.patching.donor import Cell, donated, final_states
from lumos_mi.prompts.rows import Row
from lumos_mi.runs.words import Tables, grouped

# Components are the fewest that have this part of the direct effect of all of their kind.
_ENOUGH = 0.8
_CARRIED = ("fact", "rival")


@dataclass(frozen=True, eq=False)
class Failures:
    """`tokens` has, for each item, the answer's first token, the rival, and that of an answer which is neither."""

    posed: Posed
    items: Items
    tokens: Int[np.ndarray, "item 3"]

    @classmethod
    def among(cls, posed: Posed, lost: Items, most: int, rng: np.random.Generator) -> "Failures":
        asked, lost, found = posed.asked, lost[: 2 * most], {}
        rivals = asked.model.logits(asked.next_states(lost, [[]])[0]).argmax(-1).tolist() if len(lost) else []
        for item, rival in zip(lost.tolist(), rivals, strict=True):
            own = asked.first_tokens(item)
            others = sorted({row.ids[row.prompt_length] for row in asked.candidates(item)} - {rival, *own})
            if rival not in own:
                # With two answers there is no third, and any other token is a fair zero.
                found[item] = own[0], rival, rng.choice(others or asked.row(item).prompt.ids)
        return cls(posed, np.array(list(found)[:most], dtype=int), np.array(list(found.values())[:most], dtype=int))

    def about(self) -> pd.DataFrame:
        return self.posed.plain.trials.frame.loc[self.items, ["subject", "stratum", "group"]].reset_index(drop=True)

    def leads(self, settings: Sequence[Setting]) -> Float[np.ndarray, "setting item 2"]:
        """The logits of the answer and of the rival, each less that of the third answer."""
        model, states = self.posed.asked.model, self.posed.asked.next_states(self.items, settings)
        logits = np.stack([model.logits(states[:, i], own).numpy() for i, own in enumerate(self.tokens.tolist())], 1)
        return logits[..., :2] - logits[..., 2:]


def _donors(posed: Posed, item: int, target: Row) -> Iterator[tuple[str, Row, dict[int, int]]]:
    """Each place, its donor, and their tokens. The plain run has no context, so the neutral one gives that."""
    plain, direct, neutral = (own.prompts(np.array([item]))[0] for own in (posed.plain, posed.direct, posed.neutral))
    if posed.condition.context:
        start, end = shared_length(target.ids, neutral.ids), shared_length(target.ids[::-1], neutral.ids[::-1])
        own, given = (range(start, len(row.ids) - end)[::-1] for row in (target, neutral))
        yield "context", neutral, dict(zip(own, given, strict=False))
    yield "subject", plain, {target.position("subject_last"): plain.position("subject_last")}
    yield "last token", direct, {len(target.ids) - 1: len(direct.ids) - 1}


def _patched(failures: Failures) -> tuple[pd.DataFrame, Float[np.ndarray, "item layer head+1"]]:
    """The stream's patches by place and layer; and the margin that each head's and MLP's patch gives back."""
    posed, model, table, effects = failures.posed, failures.posed.asked.model, list[dict[str, Any]](), []
    layers, about = range(model.n_layers), failures.about().to_dict("records")
    each = list(zip(failures.items, failures.tokens.tolist(), about, strict=True))
    for item, tokens, fact in track(each, "Patching", unit="fact"):
        (target,), writes, cells = posed.asked.prompts(np.array([item])), [], list[tuple[str, int]]()
        for place, donor, aligned in _donors(posed, item, target):
            own = [Cell("resid_post", layer, aligned) for layer in layers]
            cells += product([place], layers)
            for layer in layers if place == "last token" else ():
                own += [Cell(HEADS, layer, aligned, head) for head in range(model.n_heads)]
                own.append(Cell("mlp_out", layer, aligned))
            writes += donated(model, donor, own)
        states = final_states(model, target, writes)
        gains = -np.diff(model.logits(states, tokens[:2]).numpy())[:, 0]
        right = [*posed.asked.first_tokens(item), *posed.direct.first_tokens(item)]
        is_right = np.isin(model.logits(states[1 : 1 + len(cells)]).argmax(-1), right)
        for (place, layer), restored, gain in zip(cells, is_right, gains[1:] - gains[0], strict=False):
            table.append(fact | {"place": place, "layer": layer, "restored": float(restored), "gain": gain})
        effects.append((gains[1 + len(cells) :] - gains[0]).reshape(len(layers), -1))
    return pd.DataFrame(table), np.array(effects)


def _at_subject(failures: Failures, layer: int, controls: int, rng: np.random.Generator) -> pd.DataFrame:
    """Whether a patch at the subject's last token restores each fact, and random changes as large.

    It must do so from the plain run and from the neutral one. Any shorter prompt may give a stronger state.
    """
    posed, items, states = failures.posed, failures.items, []
    for rows in (own.prompts(items) for own in (posed.asked, posed.plain, posed.neutral)):
        at = points((index, row.position("subject_last")) for index, row in enumerate(rows))
        states.append(posed.asked.model.read(rows, Read("resid_post", [layer], at))[:, 0])
    which, real = np.full(len(posed.source), -1), [donor - states[0] for donor in states[1:]]
    which[items] = np.arange(len(items))
    changes = [*real, *(torch.from_numpy(random_like(real[0], rng)) for _ in range(controls))]
    settings = [[Step("resid_post", layer, 1.0, change, which, "subject_last")] for change in changes]
    plain, neutral, *others = posed.asked.begins_right(items, settings)
    return failures.about().assign(layer=layer, restored=plain * neutral, **numbered(others))


def _fewest(effects: Float[np.ndarray, "*layer part"], most: int) -> Bool[np.ndarray, "*layer part"]:
    order = np.argsort(-effects, axis=None)
    count = min(1 + int(np.argmax(effects.flat[order].cumsum() >= _ENOUGH * effects.sum())), max(most, 1))
    return order.argsort().reshape(effects.shape) < count


def _components(
    fitting: Failures, held: Failures, patched: np.ndarray, controls: int, rng: np.random.Generator
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Chosen by their direct effects. On other subjects, their outputs are then set to their mean over the first."""
    model, rows = fitting.posed.asked.model, fitting.posed.asked.prompts(fitting.items)
    direct = [model.direct_effects(rows, fitting.tokens[:, [own, 2]]).mean(0) for own in range(len(_CARRIED))]
    reads = [Read(site, range(model.n_layers), last_points(rows)) for site in (HEADS, "mlp_out")]
    z, mlp = (own.cpu().mean(0, keepdim=True) for own in model.baseline(rows, reads).states)

    def ablated(chosen: np.ndarray) -> Setting:
        if chosen.ndim == 1:
            return [Step("mlp_out", layer, 0.0, mlp[:, layer]) for layer in np.flatnonzero(chosen).tolist()]
        return setting(chosen, z.unflatten(2, (model.n_heads, -1)), np.zeros(len(fitting.posed.source), dtype=int))

    layer, part = np.indices(direct[0].shape).reshape(2, -1)
    table = pd.DataFrame(
        {"layer": layer, "component": np.where(part < model.n_heads, np.char.mod("head %d", part), "MLP")}
    )
    sets: dict[tuple[str, str], np.ndarray] = {}
    for name, own in zip(_CARRIED, direct, strict=True):
        heads, mlps = _fewest(own[:, :-1], model.n_heads // 2), _fewest(own[:, -1], model.n_layers // 2)
        table[name], table[f"carries_{name}"] = own.ravel(), np.c_[heads, mlps].ravel()
        sets |= {(name, "heads"): heads, (name, "MLPs"): mlps}
    tried = [ablated(other_parts(own, rng) if n else own) for own in sets.values() for n in range(1 + controls)]
    leads = held.leads([[], *tried])
    ablations, falls = [], np.split(leads[0] - leads[1:], len(sets))
    for (name, parts), fall in zip(sets, falls, strict=True):
        (own, *others), before = fall[..., _CARRIED.index(name)], leads[0, :, _CARRIED.index(name)]
        ablations.append(held.about().assign(carried=name, parts=parts, lead=before, fall=own, **numbered(others)))
    return table.assign(patch=patched.mean(0).ravel()), pd.concat(ablations)


def locate(posed: Posed, fitting: Items, held_out: Items, pairs: int, controls: int, seed: int) -> Tables:
    """Layers and components are chosen on `pairs` of the fitting facts, and tested on twice as many held-out ones."""
    rng = np.random.default_rng(seed)
    first, held = Failures.among(posed, fitting, pairs, rng), Failures.among(posed, held_out, 2 * pairs, rng)
    if min(len(first.items), len(held.items)) < min(pairs, FEWEST_SUBJECTS // 2):
        return {}
    patches, effects = _patched(first)
    by_layer = patches[patches["place"] == "subject"].groupby("layer")[["restored", "gain"]].mean()
    layer = int(by_layer.sort_values(["restored", "gain"]).index[-1])
    components, ablations = _components(first, held, effects, controls, rng)
    found = {"per_patch": patches, "per_subject_patch": _at_subject(held, layer, controls, rng)}
    return found | {"components": components, "per_ablation": ablations}


def controls_in(rows: pd.DataFrame) -> dict[str, Any]:
    return {"no edit": 0} | dict(rows.filter(regex=r"^control \d+$").items())


def location_tables(found: Tables, needs: dict[str, bool], claims: Claims) -> Tables:
    """The tables `patches` and `ablations`, from those of `locate`."""
    patches, ablations, seed = [], [], claims.seed
    for (place, layer), rows in grouped(found["per_patch"], ["place", "layer"]):
        for stratum, own in by_stratum(rows["stratum"].to_numpy()).items():
            (rate,) = rates(rows.loc[own, ["restored"]].to_numpy(), rows["group"].to_numpy()[own], seed)
            about = {"stratum": stratum, "place": place, "layer": layer}
            patches.append(about | rate._asdict() | {"gain": rows["gain"][own].mean()})
    rows = found["per_subject_patch"]
    here = claims.at(layer=rows["layer"].iloc[0])
    here.beats("lost_at_subject", rows["restored"], controls_in(rows), rows["group"].to_numpy(), needs=needs)
    for (carried, parts), rows in grouped(found["per_ablation"], ["carried", "parts"]):
        groups, here = rows["group"].to_numpy(), claims.at(parts=parts)
        lead, fall = means(rows[["lead", "fall"]].to_numpy(), groups, seed)
        is_large = {"a quarter of the lead": fall.value >= lead.value / 4 > 0}
        row = {"carried": carried, "parts": parts, "n": fall.n} | lead.columns("lead") | fall.columns("fall")
        claimed = here.beats(f"carries_{carried}", rows["fall"], controls_in(rows), groups, needs=needs | is_large)
        ablations.append(row | {"control": rows.filter(like="control").mean().max(), "claimed": claimed})
    return {"patches": pd.DataFrame(patches), "ablations": pd.DataFrame(ablations)}
