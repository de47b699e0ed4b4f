"""The findings and the page of `sources`."""

from collections.abc import Iterator

import pandas as pd

from lumos_mi.core.errors import counted
from lumos_mi.runs.findings import backed
from lumos_mi.runs.page import Section
from lumos_mi.runs.report import Report, Results
from lumos_mi.runs.run import Run
from lumos_mi.runs.words import one, where
from lumos_mi.views.explorer.rows import table_view
from lumos_mi.views.figure import Figure
from lumos_mi.views.marks import tidy
from lumos_mi.views.panels import legend_below, new_figure

_METHODS = {"gradient": "By gradient", "bm25": "By BM25"}
_LISTED = ("subject", "answer", "method", "rank", "text", "score")


def findings(results: Results) -> Iterator[str]:
    facts, found = results["per_fact"], results["per_source"]
    first, named = where(found, rank=1), where(found, names_subject=True)
    for method, words in _METHODS.items():
        if len(own := where(first, method=method)):
            both = int((own["names_subject"] & own["names_answer"]).sum())
            text = (
                f"{words}, the top source names the subject for {own['names_subject'].sum():,}, the answer for "
                f"{own['names_answer'].sum():,}, and both for {both:,}."
            )
            yield from backed(text, method=method, rank=1)
    yield (
        f"The corpus has {counted(results.settings['sentences'], 'sentence')}. A source names the subject for "
        f"{len(named.drop_duplicates(['subject', 'relation'])):,} of {counted(len(facts), 'fact')}, and the model says "
        f"{(facts['outcome'] == 'right').sum():,} of them rightly."
    )
    if (top := one(first.sort_values("names_subject", ascending=False, kind="stable"), method="gradient")) is not None:
        yield f"For example, {top['answer']!r} for {top['subject']!r} is raised most by {top['text']!r}."
    yield (
        "This is an estimate of influence, and not a record. It says what training on a sentence would do now, and a "
        "pretrained model may never have seen this corpus."
    )


def _plot_named(found: pd.DataFrame) -> Figure:
    first = where(found, rank=1)
    named = pd.DataFrame({"the subject": first["names_subject"], "the answer": first["names_answer"]}).astype(bool)
    shares, (figure, axes) = named.assign(both=named.all(axis=1)).groupby(first["method"]).mean(), new_figure(4.6, 2.8)
    shares.T.plot.bar(ax=axes, rot=0, ylim=(0, 1), color=["0.55", "#0072B2", "#009E73"], legend=False)
    tidy(axes, across="the top sentence names", up="share of facts")
    figure.data = {"named": shares.reset_index()}
    return legend_below(figure, 3)


def _sections(results: Results) -> Iterator[Section]:
    text = "Scores compare only within one fact and one method. A sentence that names neither party is seldom a source."
    yield Section(
        "The sentences", [text], ["named"], view=table_view("per_source", results["per_source"], _LISTED, "sentence")
    )
    yield Section("The answers that are traced", view=table_view("per_fact", results["per_fact"], noun="fact"))


REPORT = Report(
    result=Run,
    title="Which sentences raise the answers of {model[name]}?",
    question="Which sentences of a corpus teach each fact?",
    method={
        "per_source": (
            "For each fact, BM25 shortlisted {shortlist:sentence} of {corpus}. They were ranked by how far a "
            "gradient step on each would raise the answer, and the first {top} were kept."
        ),
    },
    lead={
        "named": "How often each method's top sentence names the fact's subject and its answer.",
    },
    main="per_source",
    tables={},
    rows={
        "per_source": "Each fact's top sentences by gradient and by BM25, with their file, line and step",
        "per_fact": "Each fact's reply, and the answer that is traced",
    },
    findings=findings,
    figures={"named": (_plot_named, "per_source")},
    sections=_sections,
)
