"""Putting diagnoses to the test: fit interventions on one fold, and score them on the rest in another wording."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from jaxtyping import Bool

from lumos_mi.behavior.replies import Replies
from lumos_mi.core.claims import beats, is_above
from lumos_mi.core.errors import InputError, ModelError, require_choice
from lumos_mi.core.names import ALL, CUT_OFF, EXPRESSED, REPLY_TOKENS, UNKNOWN, by_stratum, ordered_strata
from lumos_mi.core.progress import notify, track
from lumos_mi.core.stats import top_hits
from lumos_mi.experiments.explain import outcomes
from lumos_mi.experiments.explain import treatments as interventions
from lumos_mi.experiments.explain.asked import FactRunner, Items
from lumos_mi.experiments.explain.repair import repair_table
from lumos_mi.experiments.explain.search import Tuned, tune
from lumos_mi.experiments.explain.shots import draw_shots
from lumos_mi.experiments.explain.story import knockout_window
from lumos_mi.facts.factset import FactSet
from lumos_mi.facts.templates import subject_comes_first
from lumos_mi.facts.trials import Trials, chosen_templates, commonest_said
from lumos_mi.models.model import Model
from lumos_mi.patching.examples import Example, fact_side
from lumos_mi.patching.knockout import knock_out
from lumos_mi.patching.pairs import align
from lumos_mi.probes.stores import answer_scores
from lumos_mi.prompts.prompt import Asked, Prompt
from lumos_mi.runs.tables import estimate, where
from lumos_mi.store.reader import Store

_MOST_FITTING = 512
_MOST_SEARCHED = 64
_FEWEST_SEARCHED = 16
_FEWEST_FITTING = 5
_KNOCKED_OUT = 24


@dataclass(frozen=True, eq=False)
class Split:
    """Rows by their part. Fold 0 fits; the other folds are held out, and share no subject with it.

    Attributes:
        searched: The fitting rows on which layers and strengths are chosen.
        scored: The held-out rows of the stratum under study.
        held_out: Those and the other strata's, on all of which a repair is scored.
    """

    stratum: str
    fitting: Items
    searched: Items
    scored: Items
    held_out: Items

    @classmethod
    def of(cls, trials: Trials, stratum: str | None, most: int, seed: int) -> "Split":
        frame = trials.frame[(trials.rows["prompt"] != "") & trials.testable].sample(frac=1, random_state=seed)
        strata = ordered_strata(frame["stratum"])
        stratum = stratum or (strata[0] if strata and strata[0] != UNKNOWN else ALL)
        require_choice("stratum", stratum, [*strata, ALL])
        frame = frame.assign(wanted=(frame["stratum"] == stratum) | (stratum == ALL))
        fitting = frame[frame["fold"] == 0].sort_values("wanted", ascending=False, kind="stable")[:_MOST_FITTING]
        held_out = frame[frame["fold"] != 0].groupby("wanted" if stratum == ALL else "stratum").head(most)
        if len(fitting) < _FEWEST_FITTING or not held_out["wanted"].any():
            raise InputError(
                f"Interventions need at least {5 * _FEWEST_FITTING} facts with a wording that puts the subject "
                f"first, some of them {stratum}; {trials.facts.name} has {len(frame)}. Hundreds give a verdict."
            )
        searched = fitting[: np.clip(fitting["wanted"].sum(), _FEWEST_SEARCHED, _MOST_SEARCHED)]
        parts = (fitting, searched, held_out[held_out["wanted"]], held_out)
        return cls(stratum, *(np.sort(part.index) for part in parts))

    def without(self, cut_off: Bool[np.ndarray, "row"]) -> "Split":
        """A reply that was cut off is neither said nor unsaid, so it cannot show a gain."""
        scored, held_out = (rows[~cut_off[rows]] for rows in (self.scored, self.held_out))
        if not len(scored):
            raise InputError("Every reply to test was cut off before an answer. Give a larger --max-new-tokens.")
        return replace(self, scored=scored, held_out=held_out)


def in_test_wording(facts: FactSet) -> FactSet:
    """Each fact with its second wording first, where it has a second that is a prompt."""
    turned = []
    for fact in facts:
        first, *rest = chosen_templates(fact, len(fact.templates))
        has_second = bool(rest) and subject_comes_first(rest[0])
        turned.append(replace(fact, templates=(rest[0], first, *rest[1:])) if has_second else fact)
    return replace(facts, facts=tuple(turned))


def put_to_test(
    model: Model, store: Store, diagnosed: pd.DataFrame, split: Split, controls: int, seed: int, knowing: set[str]
) -> tuple[dict[str, pd.DataFrame], list[str]]:
    """`store` holds the facts in the test wording, and `diagnosed` their diagnoses in the first. Tables and notes.

    Nothing is claimed outside the strata in `knowing`, where the model does better than guessing.
    """
    trials, logprobs, notes = store.trials, store.array("outputs/logprobs"), []
    groups, diagnoses = trials.rows["group"].to_numpy(), diagnosed.set_index("row")["diagnosis"]
    prompt, limit = Prompt.recorded(model, store.meta), store.meta["settings"].get("max_new_tokens", REPLY_TOKENS)
    runner = FactRunner(model, prompt, trials, limit=limit)
    shots = draw_shots(runner, split.fitting, np.r_[split.fitting, split.held_out], seed)
    primed, before = FactRunner(model, prompt, trials, shots, limit), Replies.of(store).says
    split = split.without(np.isnan(before) | (diagnoses.reindex(range(len(before))) == CUT_OFF).to_numpy())
    if same := (diagnosed.set_index("row")["template"][split.scored] == trials.rows["template"][split.scored]).sum():
        notes.append(f"{same} of {len(split.scored)} scored facts have no second wording, so are tested in the first.")

    notify("Fitting interventions.")
    planned = [
        interventions.few_shot_direction(runner, primed, split.fitting),
        interventions.subject_free_state(runner),
    ]
    demoted = split.fitting[diagnoses[split.fitting] == "overwritten"]
    demoted = demoted if len(demoted) >= _FEWEST_FITTING else split.fitting[top_hits(logprobs[split.fitting]) < 1]
    try:
        planned.append(interventions.late_ablation(runner, demoted, logprobs))
    except ModelError as error:
        notes.append(f"late_ablation was not run. {error}")
    planned.append(interventions.donor_wording(runner, np.r_[split.searched, split.scored]))
    planned.append(interventions.answer_set_direction(runner, split.fitting))

    results = []
    for intervention in track(planned, "Interventions and their controls", unit="intervention"):
        tuned = tune(runner, intervention, split.searched, controls, seed)
        said = runner.says(split.scored, [tuned.setting, *tuned.controls])
        results.append(outcomes.Trial(tuned, said[0], said[1:]))

    scored = (before[split.scored], diagnoses[split.scored].to_numpy(), groups[split.scored], seed)
    repairs = [result.tuned for result in results if not result.tuned.intervention.oracle]
    # By saying, not by the search's probability, which also rises when a few answers win everywhere.
    best = repairs[int(runner.says(split.fitting, [tuned.setting for tuned in repairs]).mean(1).argmax())]
    notify("Scoring the repairs.")
    full, rows = trials.rows["full_set"].to_numpy(), split.held_out
    probed = answer_scores(store, seed)
    probe = np.where(full & ~(np.isnan(probed) & (trials.candidates >= 0)).any(1), top_hits(probed), np.nan)
    base = outcomes.Baseline(before[rows], np.where(full, top_hits(logprobs), np.nan)[rows], probe[rows], groups[rows])
    knows = split.stratum in knowing
    verdicts = [outcomes.verdict_row(each, *scored, knows=knows) for each in results if each.tuned.intervention.treats]
    tables = {
        "interventions": pd.DataFrame([row for trial in results for row in outcomes.intervention_rows(trial, *scored)]),
        "verdicts": pd.DataFrame(verdicts),
        "repairs": _repairs(runner, primed, repairs, best, base, split, knowing, seed),
        "outcomes": outcomes.outcome_table(results, split.scored, *scored[:2]),
        "repair_edits": repair_table(runner, best.setting),
    }
    try:
        tables["knockouts"] = _knockouts(model, prompt, diagnosed[diagnosed["row"].isin(split.scored)], seed)
    except (ModelError, InputError) as error:
        notes.append(f"Knockout was not run. {error}")
    return tables, notes


def _repairs(
    runner: FactRunner,
    primed: FactRunner,
    repairs: list[Tuned],
    best: Tuned,
    base: outcomes.Baseline,
    split: Split,
    knowing: set[str],
    seed: int,
) -> pd.DataFrame:
    """Every repair, and plain few-shot prompting, on all held-out facts. Only the best repair's picks are scored.

    Pushing any model towards the answer set gains a lucky guess now and then, so a gain is claimed only if the model
    then says more than it would by always naming the commonest answer.
    """
    rows, table = split.held_out, []
    guessed = commonest_said(runner.trials)[rows, None]
    strata = by_stratum(runner.trials.frame["stratum"].to_numpy()[rows])
    for tuned in track([*repairs, None], "Repairs", unit="repair"):
        asker, setting = (primed, []) if tuned is None else (runner, tuned.setting)
        said, picks = asker.says(rows, [setting])[0], asker.picks(rows, setting) if tuned in (best, None) else None
        about = {"repair": tuned.intervention.name if tuned else "few_shot_prompt", "chosen": tuned is best}
        for name, chosen in strata.items():
            row = outcomes.repair_row(base, said, picks, chosen, seed)
            helps = is_above(estimate(row, "gain")) and beats(said[chosen], guessed[chosen], base.groups[chosen], seed)
            table.append(about | {"stratum": name} | row | {"claimed": helps and name in knowing})
    return pd.DataFrame(table)


def _knockouts(model: Model, prompt: Prompt, diagnosed: pd.DataFrame, seed: int) -> pd.DataFrame:
    """What cutting the last token off from the subject costs facts that were not moved, and facts that were said."""
    frames = []
    for diagnosis in ("not_moved", EXPRESSED):
        facts = diagnosed[diagnosed["diagnosis"] == diagnosis].sample(frac=1, random_state=seed)[:_KNOCKED_OUT]
        sides = {
            r.subject: fact_side(prompt, Asked(r.template, r.subject, r.relation), [r.object])
            for r in facts.itertuples()
        }
        if examples := [Example(align(model, side, side), {"subject": name}) for name, side in sides.items()]:
            result = knock_out(model, examples, range(model.n_layers), knockout_window(model), "logprob", seed)
            cells = where(result.to_frame(), role="subject").assign(diagnosis=diagnosis)
            frames.append(cells[["diagnosis", "layer", "effect", "effect_low", "effect_high", "n"]])
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()
