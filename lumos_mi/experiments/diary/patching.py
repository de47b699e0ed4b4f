"""Patching between a diarist who stops after an entry and one who goes on, confirmed by generating."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lumos_mi.core.progress import track
from lumos_mi.core.stats import means, rates
from lumos_mi.experiments.diary.boundaries import EntryEnds
from lumos_mi.experiments.diary.contexts import ROLES, Context
from lumos_mi.experiments.diary.recall import Language
from lumos_mi.experiments.diary.score import is_entry, pieces_of
from lumos_mi.experiments.diary.world import TEST
from lumos_mi.models.interventions import Intervention, Read, Write, on_copies, points
from lumos_mi.models.metrics import States
from lumos_mi.models.model import Model
from lumos_mi.patching.metric import SMALLEST_GAPS


class Trio(NamedTuple):
    """After entry `number`, the donor decides otherwise than the target, and the control alike."""

    number: int
    target: Context
    donor: Context
    control: Context


def choose_trios(found: EntryEnds, count: int, seed: int, *, target_stops: bool) -> list[Trio]:
    """Test diarists whose own decision there is right, and clear. No diarist is a target twice."""
    rows = found.rows[found.rows["split"] == TEST].sample(frac=1, random_state=seed)
    rows = rows[np.where(rows["is_last"], 1, -1) * rows["margin"] > SMALLEST_GAPS["logprob"] / 2]
    rng = np.random.default_rng(seed)
    trios: list[Trio] = []
    for target in rows[rows["is_last"] == target_stops].drop_duplicates("text").itertuples():
        peers = rows[(rows["entry"] == target.entry) & (rows["text"] != target.text)]
        pools = [peers.loc[peers["is_last"] == stops, "text"] for stops in (not target_stops, target_stops)]
        if len(trios) < count and all(len(pool) for pool in pools):
            chosen = [target.text, *(rng.choice(pool) for pool in pools)]
            trios.append(Trio(target.entry, *(found.contexts[index] for index in chosen)))
    return trios


def _writes(model: Model, target: Context, donor: Context, number: int) -> list[Write]:
    """One write for each role and layer. Spans of unequal length are matched from their ends."""
    row = donor.row_to(number)
    read = Read("resid_post", range(model.n_layers), points((0, position) for position in range(len(row.ids))))
    states, writes = model.read([row], read), []
    for role in ROLES:
        spans = zip(target.spans(role, number), donor.spans(role, number), strict=True)
        pairs = [pair for a, b in spans for pair in zip(reversed(range(*a)), reversed(range(*b)), strict=False)]
        at, which = points((0, position) for position, _ in pairs), np.array([given for _, given in pairs])
        writes += [Write("resid_post", layer, at, 0.0, states[:, layer], which) for layer in range(model.n_layers)]
    return writes


def _margins(model: Model, language: Language, context: Context, number: int, writes: Sequence[Write]) -> np.ndarray:
    """The stop margin unpatched, and then under each write."""
    row = context.row_to(number)
    interventions = [Intervention(), *(Intervention([write]) for write in writes)]
    finals = model.intervene([row], interventions, States(points([(0, len(row.ids) - 1)])))
    return language.decision.margins(model, finals[:, 0])


def _flips(model: Model, language: Language, trio: Trio, writes: Sequence[Write], *, target_stops: bool) -> list[bool]:
    """Under each write, whether generation now stops at once; or, if it used to, writes a whole further entry."""
    copies = on_copies([[write] for write in writes], 1)

    def finished(_: int, tokens: Sequence[int]) -> bool:
        return tokens[-1] == language.stop or (tokens[-1] == language.entry and len(tokens) > 1)

    rows = [trio.target.row_to(trio.number)] * len(writes)
    made = model.continue_rows(rows, language.longest_entry + 1 if target_stops else 1, finished, copies)
    if not target_stops:
        return [tokens == [language.stop] for tokens in made]
    texts = [pieces_of(language.decode(tokens[:-1]))[-1] if finished(0, tokens) else "" for tokens in made]
    return list(map(is_entry, texts))


def patch_rows(model: Model, language: Language, found: EntryEnds, count: int, seed: int) -> list[dict[str, Any]]:
    """By layer and role: the share of the way that the margin moves to the donor's, and how often generation flips."""
    cells = pd.MultiIndex.from_product([ROLES, range(model.n_layers)])
    table = []
    for aim, target_stops in (("stop_early", False), ("invent_entry", True)):
        effects, flips = [], []
        for trio in track(choose_trios(found, count, seed, target_stops=target_stops), f"Patching: {aim}", unit="pair"):
            real, control = (_writes(model, trio.target, donor, trio.number) for donor in (trio.donor, trio.control))
            before, *after = _margins(model, language, trio.target, trio.number, real)
            (wanted,) = _margins(model, language, trio.donor, trio.number, [])
            effects.append((np.array(after) - before) / (wanted - before))
            flips.append(_flips(model, language, trio, [*real, *control], target_stops=target_stops))
        if not effects:
            continue
        pairs = np.arange(len(effects))
        flipped = rates(np.array(flips, dtype=float), pairs, seed)
        for index, ((role, layer), effect) in enumerate(zip(cells, means(np.array(effects), pairs, seed), strict=True)):
            row = {"aim": aim, "role": role, "layer": layer, "n": len(pairs)} | effect.columns("effect")
            table.append(row | flipped[index].columns("flipped") | flipped[len(cells) + index].columns("control"))
    return table
