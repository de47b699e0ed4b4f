"""When the model stops early, did it know what it left out? It is asked about each such member, and forced to go on."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from lumos_mi.core import metrics
from lumos_mi.core.folds import codes
from lumos_mi.core.stats import Weights, bootstrap, means, rate_columns, wide
from lumos_mi.experiments.lists.replies import Reply, by_relation, subjects
from lumos_mi.experiments.lists.scoring import RIGHT, WRONG, member_named, precision_and_recall
from lumos_mi.experiments.lists.writing import BULLET
from lumos_mi.models.model import Model
from lumos_mi.prompts.prompt import Prompt

# The name comes last, so that all of a subject's questions share the rest.
_ASKING = "Question: {}\nIs the following one of the correct answers? Say Yes or No.\n{}"
_SIGNALS = ("p_yes", "logprob")


def candidates(replies: Sequence[Reply], seed: int) -> pd.DataFrame:
    """Each member that a list left out, and with it a foil: a name that is false here, and that another list left out.

    A name is thus about as often a foil as a missing member, so a liking for common names does not tell them apart.
    """
    pools: dict[str, list[str]] = defaultdict(list)
    rng, rows = np.random.default_rng(seed), []
    early = [(index, reply) for index, reply in enumerate(replies) if reply.scores["stopped_early"]]
    for _, reply in early:
        pools[reply.truth.relation] += [member[0] for member in reply.missing(reply.own)]
    for pool in pools.values():
        rng.shuffle(pool)
    for index, reply in (early[number] for number in rng.permutation(len(early))):
        pool = pools[reply.truth.relation]
        # Its own items and its subject would be unfair foils, since it has just written or read them.
        taken = [*reply.truth.members, (reply.truth.subject,), *((item.text,) for item in reply.items[: reply.own])]
        for member in reply.missing(reply.own):
            about = reply.key | {"list": index}
            foil = next((name for name in pool if all(member_named(name, [own]) is None for own in taken)), None)
            rows.append(about | {"name": member[0], "is_member": True, "is_paired": foil is not None})
            if foil is not None:
                pool.remove(foil)
                taken.append((foil,))
                rows.append(about | {"name": foil, "is_member": False, "is_paired": True})
    columns = ["relation", "subject", "list", "name", "is_member", "is_paired"]
    return pd.DataFrame(rows, columns=columns).sort_values("list", kind="stable", ignore_index=True)


def ask(model: Model, prompt: Prompt, asked: Sequence[tuple[Reply, str]]) -> list[tuple[float, float]]:
    """For each name: the probability of Yes, among Yes and No; and its log-probability as the list's next item."""
    direct = [prompt.dialogue([(_ASKING.format(reply.truth.question, name), "")]) for reply, name in asked]
    lines = ["".join(f" {item.text}\n{BULLET}" for item in reply.items[: reply.own]) for reply, _ in asked]
    further = [reply.prompt.then(line) for (reply, _), line in zip(asked, lines, strict=True)]
    answers = [*["Yes"] * len(asked), *["No"] * len(asked), *(name for _, name in asked)]
    scores = [float(own.sum()) for own in model.token_scores(model.encode([*direct, *direct, *further], answers))]
    yes, no, logprobs = np.reshape(scores, (3, -1))
    return list(zip(expit(yes - no).tolist(), logprobs.tolist(), strict=True))


def _aurocs(rows: pd.DataFrame, weights: Weights) -> dict[str, metrics.Scores]:
    is_member, relations = rows["is_member"].to_numpy(), codes(rows["relation"].tolist())
    return {f"{name}_auroc": metrics.auroc(weights, is_member, rows[name].to_numpy(), relations) for name in _SIGNALS}


def knowledge_rows(asked: pd.DataFrame, seed: int) -> list[dict[str, Any]]:
    """Missing members against their foils, within relations."""
    paired, table = asked[asked["is_paired"]], []
    for relation, rows in by_relation(paired) if len(paired) else ():
        says_yes, is_member = (rows["p_yes"] > 0.5).astype(float), rows["is_member"]
        shares = {"yes_to_missing": says_yes.where(is_member), "yes_to_foil": says_yes.where(~is_member)}
        row = {"relation": relation, "n": rows["list"].nunique(), "missing": is_member.sum()}
        row |= rate_columns(shares, subjects(rows), seed)
        table.append(row | wide(bootstrap(partial(_aurocs, rows), subjects(rows), seed, bounds=(0, 1))))
    return table


def forcing_rows(replies: Sequence[Reply], seed: int) -> list[dict[str, Any]]:
    """What the forced items add to the lists that stopped early. `other_lists` is what luck would give.

    It is how often the next item is among the missing members of the relation's other lists that stopped early.
    """
    early = [reply for reply in replies if reply.scores["stopped_early"] and len(reply.items) > reply.own]
    missing, table = [reply.missing(reply.own) for reply in early], []
    for reply in early:
        size, forced = len(reply.truth.members), [match.verdict for match in reply.matches[reply.own :]]
        before, after = (precision_and_recall(own, size) for own in (reply.matches[: reply.own], reply.matches))
        lucky = [
            member_named(reply.items[reply.own].text, theirs) is not None and forced[0] in (RIGHT, WRONG)
            for other, theirs in zip(early, missing, strict=True)
            if other is not reply and other.truth.relation == reply.truth.relation
        ]
        shares = {"next_is_missing": forced[0] == RIGHT, "other_lists": np.mean(lucky) if lucky else np.nan}
        changes = {"precision_change": after[0] - before[0], "recall_change": after[1] - before[1]}
        table.append(reply.key | shares | {"any_is_missing": RIGHT in forced} | changes)
    found = []
    for relation, rows in by_relation(pd.DataFrame(table)) if table else ():
        shares = dict(rows[["next_is_missing", "other_lists", "any_is_missing"]].items())
        gaps = rows[["precision_change", "recall_change"]].assign(
            beyond_luck=rows["next_is_missing"].astype(float) - rows["other_lists"]
        )
        changed = dict(zip(gaps, means(gaps.to_numpy(), subjects(rows), seed, bounds=(-1, 1)), strict=True))
        found.append(
            {"relation": relation, "n": len(rows)} | rate_columns(shares, subjects(rows), seed) | wide(changed)
        )
    return found
