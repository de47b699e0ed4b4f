"""Where did a fact come from? A shortlist by BM25, and then each sentence's influence on the answer."""

from collections.abc import Sequence
from itertools import filterfalse
from typing import Any

import numpy as np
import pandas as pd

from lumos_mi.causal.runner import FactRunner
from lumos_mi.core.alterations import alteration_notes
from lumos_mi.core.credentials import is_url, public
from lumos_mi.core.errors import InputError, ModelError, some
from lumos_mi.core.progress import notify, track
from lumos_mi.experiments.sources.report import REPORT
from lumos_mi.experiments.sources.settings import SourcesSettings
from lumos_mi.experiments.sources.shortlist import shortlists
from lumos_mi.exposure.corpus import Corpus
from lumos_mi.exposure.shards import patterns_of
from lumos_mi.facts.load import as_facts
from lumos_mi.facts.mentions import mentions_any, readable
from lumos_mi.facts.trials import make_trials
from lumos_mi.models.model import Model
from lumos_mi.prompts.prompt import example_notes, set_aside
from lumos_mi.runs.folder import own_paths
from lumos_mi.runs.work import Analysis, Steps, Work, experiment
from lumos_mi.training.batches import Example
from lumos_mi.training.influence import Curvature

_CURVATURE_TOKENS = 8192
_COLUMNS = "subject method rank text score file line step names_subject names_answer relation answer"


@experiment(SourcesSettings, REPORT)
def sources(settings: SourcesSettings, work: Work) -> Steps:
    """Rank a corpus's sentences by how much training on them would raise each fact's answer, beside BM25.

    On a pretrained model this is an estimate of influence, and not a record of what taught it.

    Args:
        facts: Anything that `load_facts` takes. To trace a wrong answer, give it as the object, or answer="said".
        corpus: Files, folders, globs or fsspec URLs, as for `count_exposure`.
    """
    facts, examples = set_aside(given := as_facts(settings.facts), settings.shots, settings.seed)
    trials, patterns = make_trials(facts, seed=settings.seed), patterns_of(settings.corpus)
    if backwards := [facts[row].describe() for row in np.flatnonzero(trials.rows["prompt"] == "").tolist()]:
        raise InputError(f"An answer is traced from a prompt, and these have the object first: {some(backwards, 3)}.")
    corpus = Corpus.of(patterns, settings, own_paths(settings.out, REPORT))
    work.open(
        settings.out, facts, *filterfalse(is_url, patterns), corpus=list(map(public, patterns)), **corpus.record()
    )
    work.read(corpus.fingerprint())
    model = work.load(settings.model)
    if model.encoder_layers or model.backend != "native" or model.is_streamed or model.is_edited:
        raise ModelError("sources needs gradients of a decoder-only model: native, not streamed, and with no edits.")
    prompt = model.prompt(settings.chat, settings.system, settings.shots, examples)
    work.record(format=prompt.record())

    def steps() -> Analysis:
        runner = FactRunner(model, prompt, trials)
        table, notes = _answers(runner, settings.answer), [*example_notes(given, facts), *corpus.left_out.notes()]
        # The subject alone finds the sentences that give the answer under another name.
        names = [" ".join([fact.subject, *fact.subject_aliases]) for fact in facts]
        queries = [*(table["prompt"] + " " + table["answer"]), *names]
        listed = shortlists(corpus.sentences(), queries, max(settings.shortlist, settings.top), settings.seed)
        if not listed.total:
            raise InputError("The corpus holds no sentences.")
        notify("Estimating the curvature.")
        sample = _examples(model, listed.sample)
        enough = np.searchsorted(np.cumsum([len(own.ids) for own in sample]), _CURVATURE_TOKENS) + 1
        curvature, rows = Curvature.fit(model.hf, sample[:enough], settings.seed), list[dict[str, Any]]()
        for item, fact in enumerate(track(facts, "Tracing", unit="fact", total=len(facts))):
            lexical, about, answer = listed.found[item], listed.found[len(facts) + item], table["answer"][item]
            turns = (
                pair[1]
                for rank in range(settings.shortlist)
                for own in (lexical, about)
                for pair in own[rank : rank + 1]
            )
            candidates = list({own.text: own for own in turns}.values())[: settings.shortlist]
            (row,) = prompt.answers(runner.asked[item], [answer])
            texts = _examples(model, [own.text for own in candidates])
            through = row.subject_tokens() if settings.through == "subject" else None
            scores = curvature.influence(Example(row.ids, row.prompt_length), texts, through).tolist() if texts else []
            ranked = sorted(zip(scores, candidates, strict=True), key=lambda pair: -pair[0])
            for method, own in (("gradient", ranked), ("bm25", lexical)):
                for rank, (score, sentence) in enumerate(own[: settings.top], 1):
                    text = readable(sentence.text)
                    named = {"names_subject": mentions_any(text, [fact.subject, *fact.subject_aliases])}
                    named["names_answer"] = mentions_any(text, [answer, *fact.aliases * (answer == fact.object)])
                    place = {"subject": fact.subject, "relation": fact.relation, "answer": answer, "method": method}
                    rows.append(place | {"rank": rank, "score": score} | sentence._asdict() | named)
        tables = {"per_source": pd.DataFrame(rows, columns=_COLUMNS.split()), "per_fact": table}
        return Analysis(tables, [*notes, *alteration_notes(work.request["model"])], {"sentences": listed.total})

    return steps


def _answers(runner: FactRunner, which: str) -> pd.DataFrame:
    """What each fact's reply was, and the answer that is traced. A reply that names none is traced as it stands."""
    replies, table = runner.replies(), runner.trials.frame[["subject", "relation", "object", "prompt"]]
    said = zip(replies.outcome, replies.own_answer, replies.said, table["object"], strict=True)
    own = [right if outcome == "right" else named or text.strip() or right for outcome, named, text, right in said]
    return table.assign(said=replies.said, outcome=replies.outcome, answer=own if which == "said" else table["object"])


def _examples(model: Model, texts: Sequence[str]) -> list[Example]:
    """Each as a document of its own."""
    prompt = model.prompt(chat=False)
    rows = model.encode([prompt.like_a_fact(text) for text in texts])
    # Without a leading token, a sentence of one token has nothing to predict.
    return [Example(row.ids if len(row.ids) > 1 else row.ids * 2) for row in rows]
