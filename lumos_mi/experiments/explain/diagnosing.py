"""From a capture and its probes to the diagnosis of each fact, for `explain` and for `study`."""

import numpy as np
import pandas as pd

from lumos_mi.behavior.replies import Replies
from lumos_mi.core.claims import beats
from lumos_mi.core.names import ALL
from lumos_mi.core.stats import top_hits
from lumos_mi.experiments.explain.classify import diagnose
from lumos_mi.experiments.explain.evidence import gather_margins
from lumos_mi.facts.trials import guesses
from lumos_mi.models.model import Model
from lumos_mi.probes.stores import FactProbes
from lumos_mi.prompts.prompt import Prompt
from lumos_mi.store.reader import Store


def knowing_strata(store: Store, probes: FactProbes, seed: int) -> set[str]:
    """The strata in which the model's picks, or a probe, reliably beat chance, the commonest answer and spelling."""
    trials, summary = store.trials, probes.sweep.summary
    offered = trials.is_option & trials.testable[:, None]
    picks = top_hits(np.where(offered, store.array("outputs/logprobs"), np.nan))
    floors, strata = guesses(trials, trials.is_option, probes.spelling), trials.frame["stratum"].to_numpy()
    found = set(summary["stratum"][summary["beats_controls"] & (summary["relation"] == ALL)])
    for name in {ALL, *strata} - found:
        in_stratum = (strata == name) | (name == ALL)
        if beats(picks[in_stratum], floors[in_stratum], trials.rows["group"].to_numpy()[in_stratum], seed):
            found.add(name)
    return found


def diagnosis_tables(
    model: Model, store: Store, replies: Replies, probes: FactProbes, seed: int
) -> tuple[dict[str, pd.DataFrame], list[str]]:
    """The diagnoses of a capture with behaviour, and notes on their limits."""
    trials, margins = store.trials, gather_margins(model, store, probes, replies.own_answer.tolist())
    tables = diagnose(trials, margins, replies, seed)
    facts, notes = tables["per_diagnosis"], []
    facts["options"] = [trials.listed_options(row) for row in facts["row"]]
    facts["model_input"] = Prompt.recorded(model, store.meta).model_inputs(trials, facts["row"].tolist())
    if count := int(facts["subject_probe_lead"].isna().sum()):
        notes.append(
            f"{count} of {len(facts)} rows have no probe at the subject, so they cannot be diagnosed as not moved."
        )
    if count := int((~trials.rows["full_set"][facts["row"]]).sum()):
        notes.append(f"{count} of {len(facts)} rows are diagnosed against a sample of their answer set, not all of it.")
    return tables, notes
