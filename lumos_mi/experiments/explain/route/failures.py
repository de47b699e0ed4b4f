"""At which step does a fact fail: in the subject's state, on its way to the last token, or in being read out?"""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from lumos_mi.core.names import by_stratum
from lumos_mi.core.stats import rate_columns, share_table
from lumos_mi.experiments.explain.asked import FactRunner, Items
from lumos_mi.experiments.explain.route.subject_terms import Heads, SubjectTerms, setting
from lumos_mi.facts.trials import Trials
from lumos_mi.probes.stores import FactProbes

STEPS = ("subject_state", "transport", "read_out")


def step_tables(
    trials: Trials, probes: FactProbes, says: Float[np.ndarray, "row"], seed: int
) -> dict[str, pd.DataFrame]:
    """`steps`, with the share of facts that pass each step; and `failed_steps`, with where the unsaid ones stop.

    Both go by the held-out answer probes, which choose among all of a relation's answers.
    """
    if not {"subject_last", "prompt_last"} <= probes.trajectories.keys():
        return {}
    subject, last = (probes.trajectories[place].nested[:, 0] for place in ("subject_last", "prompt_last"))
    usable = ~np.isnan(subject + last + says)
    frame, groups = trials.frame[usable], trials.rows["group"].to_numpy()[usable]
    at_subject, at_last, said = subject[usable] > 0, last[usable] > 0, says[usable] > 0
    passed = {"at_subject": at_subject, "at_last": at_last, "said": said}
    passed |= {"moved": np.where(at_subject, at_last, np.nan), "read_out": np.where(at_last, said, np.nan)}
    table = [
        {"stratum": name, "n": chosen.sum()}
        | rate_columns({k: v[chosen] for k, v in passed.items()}, groups[chosen], seed)
        for name, chosen in by_stratum(frame["stratum"].to_numpy()).items()
    ]
    failed = frame.assign(step=np.select([at_last, at_subject], STEPS[:0:-1], STEPS[0]))[~said]
    return {"steps": pd.DataFrame(table), "failed_steps": share_table(failed, "step", STEPS, groups[~said], seed)}


def transplants(runner: FactRunner, heads: Heads, failed: Items, donors: Items, seed: int) -> pd.DataFrame:
    """Give the carrying heads of unsaid facts one thing at a time from a said fact with the same answer.

    The donor's values stand for a better state at the subject, and hold the answer. Its attention stands for better
    transport of the fact's own state.
    """
    model, count = runner.model, len(failed)
    prompts = [runner.row(item).prompt for item in (*failed, *donors)]
    reads = SubjectTerms.reads(dict(enumerate(prompts)), model.n_layers)
    terms = SubjectTerms.of(prompts, model.baseline(prompts, reads).states, model.n_heads)
    own, donor, which = terms[:count], terms[count:], np.full(len(runner.trials.rows), -1)
    which[failed] = np.arange(count)
    given = {"values": own.taking(own, donor), "attention": own.taking(donor, own), "both": own.taking(donor, donor)}
    said = runner.says(failed, [setting(heads, outputs, which) for outputs in given.values()])
    groups, table = runner.trials.rows["group"].to_numpy()[failed], []
    attention = {name: float(some.attention[:, heads].mean()) for name, some in (("own", own), ("donor", donor))}
    for name, hits in zip(given, said, strict=True):
        row: dict[str, Any] = {"given": name, "n": count} | rate_columns({"said": hits}, groups, seed)
        table.append(row | {f"{whose}_attention": share for whose, share in attention.items()})
    return pd.DataFrame(table)
