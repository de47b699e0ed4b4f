"""Ask for whole lists, score them, and find out whether the model knew better than to stop where it did."""

from collections import defaultdict
from collections.abc import Sequence

import pandas as pd

from lumos_mi.causal.stopping import signal_rows
from lumos_mi.core.alterations import alteration_notes
from lumos_mi.core.files import digest
from lumos_mi.experiments.lists import deciding, left_out
from lumos_mi.experiments.lists.reading import TrueList, chosen, read_lists
from lumos_mi.experiments.lists.report import REPORT
from lumos_mi.experiments.lists.roster import Roster
from lumos_mi.experiments.lists.scoring import Reply, matches, recall_tables
from lumos_mi.experiments.lists.settings import ListsSettings
from lumos_mi.experiments.lists.writing import FORCED_TOKENS, Lister, ListTokens, asking, named_items
from lumos_mi.models.model import Model
from lumos_mi.prompts.prompt import Prompt
from lumos_mi.prompts.rows import Text
from lumos_mi.runs.work import Analysis, Steps, Work, experiment

_LISTS_PER_PART, _NAMES_PER_PART = 200, 500


@experiment(ListsSettings, REPORT)
def lists(settings: ListsSettings, work: Work) -> Steps:
    """Ask for every member of each set, score the lists, and analyse where and why the model stops.

    Args:
        facts: Subjects with their objects: a file, LM-KBC's folder, a data frame, or a list of dicts such as
            {"subject": "Haiti", "objects": ["Dominican Republic"], "question": "Which countries border {subject}?"}.
    """
    read = read_lists(settings.facts, settings)
    scored, examples = chosen(read, settings.limit, settings.shots, settings.seed)
    may_be_empty = {own.relation for own in read.lists if not own.members}
    about = {
        "name": read.name,
        "count": len(scored),
        "fingerprint": digest([scored, examples, sorted(may_be_empty)])[:16],
    }
    groups, work.skipped = [read.groups[own.subject] for own in scored], list(read.skipped)
    work.open(settings.out, *read.files, facts=about)
    work.read(groups)
    model, shown = work.load(settings.model), defaultdict(list)
    prompt = model.prompt(settings.chat, settings.system, settings.shots)
    work.record(format=prompt.record())
    for own in examples:
        shown[own.relation].append(own)
    prompts = [asking(prompt, own, shown[own.relation], may_be_empty=own.relation in may_be_empty) for own in scored]
    return lambda: _analyse(model, prompt, scored, groups, prompts, settings, work)


def _analyse(
    model: Model,
    prompt: Prompt,
    truths: list[TrueList],
    groups: list[int],
    prompts: list[Text],
    settings: ListsSettings,
    work: Work,
) -> Analysis:
    seed, claims = settings.seed, work.claims
    lister = Lister(model, prompt.thought_marks)
    replies = _replies(model, lister, truths, groups, prompts, settings.max_new_tokens, work)
    tables = recall_tables(replies, seed)
    tables["per_list"]["said"] = [
        model.decode(tokens[: min(forced, default=len(tokens))], after=reply.row.ids)
        for reply in replies
        for tokens, forced in [reply.written]
    ]
    tables["per_list"]["model_input"] = [prompt.model_input(text) for text in prompts]

    names = left_out.candidates(replies, seed)
    asked = list(zip(names["list"].tolist(), names["name"], strict=True))

    def ask(some: Sequence[tuple[int, str]]) -> list[tuple[float, float]]:
        return left_out.ask(model, prompt, [(replies[index], name) for index, name in some])

    answers = work.in_parts("Asking about names", asked, _NAMES_PER_PART, ask)
    names = names.join(pd.DataFrame(answers, columns=["p_yes", "logprob"]))
    found = {"knowledge": left_out.knowledge_rows(names, claims), "forcing": left_out.forcing_rows(replies, claims)}
    tables["per_name"], notes = names.drop(columns="list"), list(alteration_notes(work.request["model"]))

    if (boundaries := deciding.read_boundaries(model, lister.decision, replies)) is not None:
        own = boundaries.rows[~boundaries.rows["forced"]]
        found["stop_signals"] = signal_rows(own.assign(subject=own["group"]), boundaries.states[own.index], claims)
        if settings.steered:
            found["steering"] = deciding.steering_rows(boundaries, replies, settings.steered, settings.controls, claims)
        tables["boundaries"] = boundaries.rows.drop(columns=["text", "position", "kind"])
        if differing := ((own["margin"] > 0) != own["stopped"]).sum():
            notes.append(
                f"At {differing:,} of {len(own):,} boundaries, the sign of the stop margin is not "
                "what the model then did. Steering goes by the margin, so compare it with its own strength 0."
            )
    if not found.get("stop_signals"):
        notes.append("Too few lists were whole, or too few were not, to probe for whether something is missing.")
    return Analysis(tables | {name: pd.DataFrame(rows) for name, rows in found.items() if rows}, notes)


def _replies(
    model: Model, lister: Lister, truths: list[TrueList], groups: list[int], prompts: list[Text], limit: int, work: Work
) -> list[Reply]:
    rows = model.encode(prompts)
    for row in rows:
        model.room(row, limit + FORCED_TOKENS)

    def write(some: Sequence[tuple[int, str]]) -> list[ListTokens]:
        return lister.write([rows[index] for index, _ in some], limit)

    numbered = [(index, text.text) for index, text in enumerate(prompts)]
    replies = []
    for index, saved in enumerate(work.in_parts("Listing", numbered, _LISTS_PER_PART, write)):
        written, roster = ListTokens(*saved), Roster(truths[index].members)
        items, own = named_items(*lister.items(rows[index], written), roster)
        found = matches([item.text for item in items], roster, own)
        replies.append(Reply(truths[index], groups[index], prompts[index], rows[index], written, items, own, found))
    return replies
