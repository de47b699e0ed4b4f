"""`probe`: the layer sweep on a store."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from lumos_mi.core.alterations import alteration_notes
from lumos_mi.core.errors import InputError, require_choice
from lumos_mi.core.folds import linked
from lumos_mi.core.names import ALL, unpooled
from lumos_mi.core.settings import takes
from lumos_mi.core.stats import margins
from lumos_mi.facts.trials import Trials, with_subjects_whole
from lumos_mi.probes.arrays import own_task, per_row, row_mask
from lumos_mi.probes.controls import ridge_features, spelling_controls
from lumos_mi.probes.estimators import require_method
from lumos_mi.probes.fact_tasks import answer_parts, on_candidates, relation_rows, trial_splits, truth_part
from lumos_mi.probes.readout import Part, ReadLayer, Readout, probe_each_layer
from lumos_mi.probes.repeats import equal_rows, token_groups, with_near_copies
from lumos_mi.probes.settings import ProbeSettings
from lumos_mi.probes.sweep import ProbeSweep
from lumos_mi.probes.tasks import FEWEST_PER_CLASS, Mask
from lumos_mi.prompts.places import as_list
from lumos_mi.store.layout import LAST
from lumos_mi.store.reader import Store, open_store


@dataclass(frozen=True, eq=False)
class Trajectory:
    """The right answer's held-out margin by layer, and each candidate's at the layer that inner folds chose.

    `is_sound` is whether the probe reliably beats its controls, on all facts or in some stratum. `reading` is
    the answer that an answer probe names at that layer.
    """

    by_layer: Float[np.ndarray, "row layer"]
    nested: Float[np.ndarray, "row candidate"]
    is_sound: bool = True
    reading: np.ndarray | None = None

    @classmethod
    def of(cls, trials: Trials, readout: Readout, summary: pd.DataFrame) -> "Trajectory":
        by_layer, nested = np.full(readout.hits.shape, np.nan), np.full(trials.candidates.shape, np.nan)
        reading = np.full(len(trials.rows), "", dtype=object)
        for index, part in enumerate(readout.parts):
            found, items = margins(readout.scaled_scores(index)), np.arange(len(part.rows))
            by_layer[part.rows], chosen = found[items, :, part.task.right[0]], found[items, readout.chosen[part.rows]]
            if readout.probe == "truth":
                nested[part.rows, : trials.n_options] = chosen
            else:
                nested[part.rows] = on_candidates(trials, part, chosen)
                reading[part.rows] = np.array(part.task.choices, dtype=object)[chosen.argmax(1)]
        pooled = summary[(summary["position"] == readout.position) & (summary["relation"] == ALL)]
        return cls(by_layer, nested, bool(pooled["beats_controls"].any()), reading)


@dataclass(frozen=True, eq=False)
class FactProbes:
    """A sweep over trials, with the held-out scores that a ladder compares. NaN where there are none."""

    sweep: ProbeSweep
    spelling: Float[np.ndarray, "row candidate"]
    answer: Float[np.ndarray, "row candidate"]
    truth: Float[np.ndarray, "row candidate"]
    trajectories: dict[str, Trajectory]
    readouts: dict[str, Readout]


@dataclass(frozen=True)
class Prober:
    """The settings of one sweep over one store."""

    store: Store
    site: str
    positions: Sequence[str]
    method: Any = "ridge"
    seed: int = 0
    untrained: Store | None = None

    @cached_property
    def _trials(self) -> Trials:
        return with_subjects_whole(self.store.trials, self.seed)

    @cached_property
    def _rows(self) -> pd.DataFrame:
        """The store's rows, in groups that hold every repeat of a subject or a text."""
        if self.store.holds_facts:
            return self._trials.frame
        rows = self.store.rows
        groups = token_groups(rows)
        for states in self._inside.values():
            # Texts that differ only after the chosen token are the same to the model.
            groups = linked(groups, equal_rows(states))
        return rows.assign(group=groups)

    @cached_property
    def _inside(self) -> dict[str, Float[np.ndarray, "row 1 d_model"]]:
        """The last layer's states, at each position that may lie before a raw text's end."""
        inside = set(() if self.store.holds_facts else self.positions) - {"prompt_last", LAST, "all"}
        return {name: self.store.read(self.site, self.store.layers[-1], name)[:, None] for name in sorted(inside)}

    def _sweep(self, probe: str, position: str, parts: Sequence[Part]) -> Readout:
        def run(store: Store) -> Readout:
            read = partial(store.read_layer if probe == "truth" else store.read, self.site, position=position)
            return probe_each_layer(probe, position, parts, read, self.store.layers, len(store), self.method, self.seed)

        readout = run(self.store)
        if self.untrained is not None:
            readout.controls["untrained"] = run(self.untrained).hits
        return readout

    def _result(self, readouts: Sequence[Readout], notes: Sequence[str] = ()) -> ProbeSweep:
        model = {key: self.store.meta["model"][key] for key in ("name", "fingerprint")}
        meta = {"method": self.method, "seed": self.seed, "site": self.site, "model": model}
        meta["format"] = self.store.format._asdict()
        alterations = tuple(alteration_notes(self.store.meta["model"]))
        return replace(ProbeSweep.of(readouts, self._rows, meta, notes), _alterations=alterations)

    def _from_embeddings(self, x: np.ndarray, parts: Sequence[Part]) -> dict[Part, np.ndarray]:
        return {part: part.task.held_out(x[part.rows], self.method, seed=self.seed).scores[0] for part in parts}

    def facts(self, train: Mask = None, test: Mask = None) -> FactProbes:
        """Answer probes at the prompt's positions, and the truth probe at the statements' ends."""
        require_method(self.method, numeric=False)
        trials = self._trials
        splits = trial_splits(trials, train, test)
        subjects = self.store.array("embeddings/subject")
        answer, truth = np.full((2, *trials.candidates.shape), np.nan)
        readouts, notes = [], []
        if not trials.rows["fold"].equals(self.store.trials.rows["fold"]):
            notes.append("The file's own folds part some subjects' facts, so the folds were dealt again.")

        prompt_positions = [position for position in self.positions if position != "answer_last"]
        parts = answer_parts(trials, splits, self.seed) if prompt_positions else []
        if prompt_positions and (left := int(trials.testable.sum()) - sum(len(part.rows) for part in parts)):
            notes.append(
                f"{left} of {len(trials.rows)} rows have no answer probe, which needs a wording that puts the "
                f"subject first, and at least 2 objects with {FEWEST_PER_CLASS} subjects each in the relation."
            )
        embedded = self._from_embeddings(subjects, parts)
        spelling, spelled = spelling_controls(trials, splits, parts)
        for position in prompt_positions if parts else ():
            readout = self._sweep("answer", position, parts)
            readout.add_control("embedding", embedded)
            readout.add_control("spelling", spelled)
            readouts.append(readout)
            for index, part in enumerate(parts if position == "prompt_last" else ()):
                if len(part.rows) == len(relation_rows(trials)[part.name]):
                    answer[part.rows] = on_candidates(trials, part, readout.nested_scores(index))

        if "answer_last" in self.positions:
            part, options = truth_part(trials, splits, self.seed), slice(trials.n_options)
            readout = self._sweep("truth", "answer_last", [part])
            # The subject's embedding is the same for every option; its product with the answer's is not.
            products = subjects[:, None] * self.store.array("embeddings/answer")
            readout.add_control("embedding", self._from_embeddings(products, [part]))
            readout.add_control("spelling", {part: np.where(trials.is_option, spelling, np.nan)[part.rows, options]})
            readouts.append(readout)
            truth[part.rows, options] = readout.nested_scores(0)
        if not readouts:
            raise InputError(f"Nothing can be probed: {notes[0]} A truth probe needs the position answer_last.")
        if alone := int((~trials.testable).sum()):
            notes.append(f"{alone} rows are left out, since their relation has no other object to offer.")
        sweep = self._result(readouts, notes)
        trajectories = {readout.position: Trajectory.of(trials, readout, sweep.summary) for readout in readouts}
        return FactProbes(sweep, spelling, answer, truth, trajectories, {own.position: own for own in readouts})

    def labels(self, labels: np.ndarray, train: Mask, test: Mask, numeric: bool | None) -> ProbeSweep:
        """One probe of the user's own labels at each position."""
        table, readouts = self._rows, []
        for position in self.positions:
            rows = np.flatnonzero(~np.isnan(self.store.read(self.site, self.store.layers[0], position)[:, 0]))
            masks = [None if mask is None else mask[rows] for mask in (train, test)]
            task_of = partial(own_task, labels[rows], method=self.method, numeric=numeric, seed=self.seed)
            task = task_of(groups := table["group"].to_numpy()[rows], *masks)
            states = self._inside.get(position)
            if states is not None and (joined := with_near_copies(groups, states, task)) is not groups:
                table["group"], task = joined, task_of(joined, *masks)
            part = Part(ALL, rows, task)
            readout = self._sweep("label", position, [part])
            if self.store.holds_facts:
                embedded = self._from_embeddings(self.store.array("embeddings/subject"), [part])
                spelled = task.held_out(ridge_features(self._trials.varying_text[rows].tolist()), scale=False)
                readout.add_control("embedding", embedded)
                readout.add_control("spelling", {part: spelled.scores[0]})
            readouts.append(readout)
        return self._result(readouts)


def answer_scores(store: Store, seed: int) -> Float[np.ndarray, "row candidate"]:
    """The nested answer probe at prompt_last alone, without controls. NaN where there is none."""
    read = partial(store.read, "resid_post", position="prompt_last")
    return _nested_scores(store.trials, read, store.layers, seed)


def nested_answer_scores(
    trials: Trials, states: Float[np.ndarray, "row layer width"], seed: int
) -> Float[np.ndarray, "row candidate"]:
    """The same, for states in memory."""
    return _nested_scores(trials, lambda layer: states[:, layer], range(states.shape[1]), seed)


def _nested_scores(
    trials: Trials, read: ReadLayer, layers: Sequence[int], seed: int
) -> Float[np.ndarray, "row candidate"]:
    scores = np.full(trials.candidates.shape, np.nan)
    if parts := answer_parts(trials, trial_splits(trials), None):
        readout = probe_each_layer("answer", "prompt_last", parts, read, layers, len(scores), "ridge", seed)
        for index, part in enumerate(parts):
            scores[part.rows] = on_candidates(trials, part, readout.nested_scores(index))
    return scores


@takes(ProbeSettings)
def probe(settings: ProbeSettings) -> ProbeSweep:
    """Probe every layer of a store, with nested cross-validation and controls.

    Facts get an answer probe at each of the prompt's positions, and the truth probe at answer_last. They keep the
    folds of their capture. `train` and `test` each take a stratum's name, a mask or indices.

    Args:
        store: An activation file, or its path.
    """
    store = settings.store if isinstance(settings.store, Store) else open_store(settings.store)
    site, positions, label, untrained = settings.site, settings.positions, settings.label, settings.untrained
    site = site or ("resid_post" if "resid_post" in store.sites else store.sites[0])
    require_choice("site for this store", site, store.sites)
    chosen = [store.position(own) for own in as_list(positions) if own is not None] or store.positions
    for position in chosen:
        require_choice("position for this store", position, store.positions)
    if untrained is not None:
        untrained = untrained if isinstance(untrained, Store) else open_store(untrained)
        options = {each.meta["settings"].get("options") for each in (untrained, store)}
        if not untrained.rows.equals(store.rows) or len(options) > 1:
            raise InputError(f"{untrained.path} does not hold the same rows and options as {store.path}.")
        if untrained.format != store.format:
            raise InputError(
                f"{untrained.path} holds {untrained.format}, and {store.path} {store.format}, so they do not compare. "
                "Capture the control in the same format."
            )
    stated = {name: getattr(settings, name) for name in ("chat", "shots", "system")}
    if other := [name for name, value in stated.items() if value not in (None, getattr(store.format, name))]:
        raise InputError(
            f"{store.path} was captured as {store.format}, and can be probed only as that. For {other[0]}="
            f"{stated[other[0]]!r}, capture it again with that."
        )

    rows = store.rows
    masks = [stratum_mask(rows, getattr(settings, name), name) for name in ("train", "test")]
    prober = Prober(store, site, chosen, settings.method, settings.seed, untrained)
    if label is None and settings.numeric:
        raise InputError("numeric=True is for a label of your own. Give label=, such as a column of the facts.")
    if label is None:
        return prober.facts(*masks).sweep
    if isinstance(label, str):
        require_choice("label column", label, rows.columns)
        label = rows[label]
    return prober.labels(per_row(label, len(rows), "label"), masks[0], masks[1], settings.numeric)


def stratum_mask(rows: pd.DataFrame, given: Any, name: str) -> Mask:
    """Rows chosen by a stratum's name, a mask or indices."""
    if isinstance(given, str):
        given = unpooled(given)
        require_choice("stratum", given, rows["stratum"].unique() if "stratum" in rows else ())
        given = rows["stratum"] == given
    return row_mask(given, len(rows), name)
