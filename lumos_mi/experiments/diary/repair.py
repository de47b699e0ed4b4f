"""Carrying the count that a probe reads from the model's own state into its decisions to stop."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lumos_mi.core.stats import means, rate_columns, wide
from lumos_mi.experiments.diary import text
from lumos_mi.experiments.diary.reading import can_read
from lumos_mi.experiments.diary.recall import Language, Recall
from lumos_mi.experiments.diary.score import count_and_exact
from lumos_mi.experiments.diary.world import TEST, TRAINED, VALIDATION, Diarist
from lumos_mi.models.model import Model
from lumos_mi.probes.arrays import probe_layers


def count_prompts(model: Model, name: str) -> dict[str, str]:
    """Where the count might be read. Each needs only the name. The last is another prompt than the recall's."""
    question = model.encode([text.question(name)])[0].text
    return {
        "name": question[: question.index(name) + len(name)],
        "first_title": question + text.title_opening(name),
        "title_alone": text.title_opening(name),
    }


def recall_counted(
    model: Model, language: Language, diarists: Sequence[Diarist], counts: Sequence[int]
) -> list[Recall]:
    """Greedy generation, except that at each boundary the count decides whether to stop."""
    asked = model.encode([text.question(diarist.name) for diarist in diarists])
    made: list[list[int]] = [[] for _ in diarists]
    active, ends = list(range(len(diarists))), (language.stop, language.entry)
    for number in range(1, max(counts) + 1):
        rows = [asked[index].extended(made[index]) for index in active]
        going = []
        entries = model.continue_rows(rows, language.longest_entry, lambda _, ids: ids[-1] in ends)
        for index, tokens in zip(active, entries, strict=True):
            if tokens[-1] not in (ends[1:] if language.design.entry_end else ends):
                made[index] += tokens
                continue
            made[index] += tokens if language.design.entry_end else tokens[:-1]
            made[index].append(language.stop if number == counts[index] else language.go_on)
            going += [index] if number < counts[index] else []
        if not (active := going):
            break
    return [language.judged(diarist, tokens) for diarist, tokens in zip(diarists, made, strict=True)]


def _scores(recalls: Sequence[Recall]) -> np.ndarray:
    return count_and_exact(recall.verdict.outcome for recall in recalls)


def repair_rows(model: Model, language: Language, recalls: Sequence[Recall], seed: int) -> list[dict[str, Any]]:
    """Probes are fitted on trained diarists, the source is chosen on validation ones, and test diarists are scored."""
    splits = np.array([recall.diarist.split for recall in recalls])
    counts = np.array([len(recall.diarist.entries) for recall in recalls])
    fitting, tested = splits == TRAINED, [recall for recall in recalls if recall.diarist.split == TEST]
    if not can_read([recall.diarist for recall in recalls]):
        return []
    before, order = _scores(tested), np.arange(len(tested))
    prompts, table = [count_prompts(model, recall.diarist.name) for recall in recalls], []
    for source in prompts[0]:
        states = model.activations([by_source[source] for by_source in prompts]).numpy()
        sweep = probe_layers(states[fitting], counts[fitting], seed=seed)
        read = [sweep.fit(layer).predict(states[:, layer]) for layer in range(model.n_layers)]
        validated = [(predicted == counts)[splits == VALIDATION].mean() for predicted in read]
        layer = int(np.argmax(validated))
        carried = read[layer][splits == TEST]
        after = _scores(recall_counted(model, language, [recall.diarist for recall in tested], carried.tolist()))
        harm = np.where(before[:, 0], 1 - after[:, 0], np.nan)
        shares = {"read": carried == counts[splits == TEST], "count_before": before[:, 0], "exact_before": before[:, 1]}
        shares |= {"count_after": after[:, 0], "exact_after": after[:, 1], "harm": harm}
        count_gain, exact_gain = means(after - before, order, seed, bounds=(-1, 1))
        row = {"source": source, "layer": layer, "validation": validated[layer], "n": len(tested)}
        table.append(
            row | rate_columns(shares, order, seed) | wide({"count_gain": count_gain, "exact_gain": exact_gain})
        )
    best = max(table, key=lambda row: row["validation"])
    return [row | {"chosen": row is best} for row in table]
