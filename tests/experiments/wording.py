"""Checks that a run's findings are readable, and that they only word its table `claims`."""

import base64
import gzip
import json
import re
from dataclasses import replace

from bs4 import BeautifulSoup

from lumos_mi.core.names import CAUSES
from lumos_mi.runs.findings import Finding
from lumos_mi.runs.registry import report_of
from lumos_mi.runs.report import Results
from lumos_mi.runs.words import where

COLUMNS = ["name", "stratum", "value", "low", "high", "control", "n", "claimed"]
MOST_WORDS = 40
# The words that state a result, by the name of the claim that must hold for them.
WORDS = {
    "separable": r"become separable",
    "deeper|shallower": r"facts lie (deeper|less deep)",
    "fewer_read": r"The probe reads fewer",
    "causal_depth_differs": r"at another depth",
    "found_inside": r"The answer is found inside",
    **{cause: f'shown to be "{cause.replace("_", " ")}"' for cause in CAUSES},
    "fails_in_transport|fails_in_read_out": r"A probe reads unsaid answers",
    "judging_differs": r"The two AUROCs differ",
    "says_differs|accuracy_differs": r"The difference is \d",
    "surfacing_gap": r"This surfacing gap is",
    "retrieval_gap": r"This retrieval gap is",
    "expression_gap": r"This expression gap is",
    "hidden_knowledge": r"There is evidence of hidden knowledge",
    "probe_beats_controls": r"That beats chance",
    "patch_effect": r"the score most in layer \d+, by \S+ \(95% interval",
    "borne_out": r'bears out "',
    "repair": r"A repair that never sees the answer helps",
    "repair_gains": r"in the prompt help|takes saying from",
    "heads_carry": r"A set of \d+ of its \d+ heads is shown",
    "different_heads": r"use partly different heads",
    "erasure_lowers_saying": r", lowers saying",
    "answers_beat_guessing": r"reliably better than guessing",
    "judges_itself": r"tells right ones from wrong ones",
    "predicts_errors": r"best predicted by",
    "adds_to_confidence": r"A probe adds to",
    "letter_repair": r"An edit that never sees the answer",
    "counts_entries": r"That beats guessing",
    "carries_count": r"The count is looked up|The count reaches",
    "carries_decision": r"compares the count with",
    "obeys_written_count": r"That beats the best random direction",
    "stored_out_of_reach": r"out of the recall's reach",
    "stop_circuit": r"It beats random circuits",
    "carried_count_repairs": r"into the recall raises",
    "patch_flips": r"from another diarist changes",
    "knows_what_it_left_out": r"It tells the two apart",
    "tells_the_end": r"a probe tells whether something|to stop tells it",
    "forcing_beats_luck": r"That beats luck",
    "steering_changes_length": r"items to a list, more than any random",
    "lost_beyond_neutral": r"of the lost, it gives",
    "loss_differs": r"that is a difference of",
    "weaker_signal_explains": r"plain run accounts for",
    "still_held": r"answers are still held",
    "held_beyond_output": r"outputs give away less",
    "lost_at_subject": r"is changed for the worse",
    "carries_fact": r"The fact is carried in part by",
    "carries_rival": r"The rival is carried in part by",
    "repair_restores": r"With its gate, it costs",
    "repair_beats_telling": r"which is less\.",
    "first_hop_too_late": r"comes too late for some",
    "read_before_said": r"Facts are readable before they are said",
    "picked_before_said": r"Facts are picked before",
    "read_before_picked": r"Facts are readable before they are picked",
    "forgets": r"no longer met are forgotten",
    "variety_matters": r"Varied wordings teach",
    "tells_familiar": r"last token tells the facts",
    "familiarity_grows": r"It grows with exposure",
    "steering_refuses": r"unfamiliar makes it refuse",
    "only_suppressed": r"So the answer is still held",
    "damages_others": r"The change does damage",
    r"\w+_changes": r"That is a change of",
}


def claimed(run, **place):
    """The names of the claims that hold."""
    return set(where(run.tables["claims"], claimed=True, **place)["name"])


def stated(run):
    """The keys of WORDS that the findings state."""
    return {name for name, words in WORDS.items() if re.search(words, " ".join(run.findings))}


def assert_short(findings):
    for finding in findings:
        assert finding.endswith(".") and not re.search(r"\b[nN]a[nN]\b|<NA>", finding), finding
        for sentence in re.split(r"(?<=\.) (?=[A-Z\d])", finding):
            assert len(sentence.split()) <= MOST_WORDS, sentence


def assert_worded(run):
    """Short sentences, which state nothing that the table `claims` does not claim."""
    assert list(run.to_frame("claims"))[: len(COLUMNS)] == COLUMNS
    assert_short(run.findings)
    for key in stated(run):
        assert any(re.fullmatch(key, name) for name in claimed(run)), f"{key} is stated, and is not claimed"
    # A saved run's findings are plain text, so they are made again for their links.
    for finding in report_of(run.command).findings(run.results):
        linked = finding.claims_in(run.tables["claims"]) if isinstance(finding, Finding) else run.tables["claims"][:0]
        for key in (key for key, words in WORDS.items() if re.search(words, finding)):
            assert linked["name"][linked["claimed"]].str.fullmatch(key).any(), f"No link to {key} from: {finding}"


def assert_readable(run):
    """At most five findings, no missing number in any sentence of the page, and no empty panel. Gives the page."""
    assert_worded(run)
    assert 1 <= len(run.findings) <= 5
    page = report_of(run.command).files(run.results, run.findings, run.notes)["report.html"]
    page, figures = BeautifulSoup(page.decode(), "html.parser"), run.figures()
    for sentence in page.select("p, li, dd"):
        assert not re.search(r"(?i)\bnan\b|<NA>|\bNone\b", sentence.text.replace("none", "")), sentence.text
    assert all(axes.has_data() for figure in figures.values() for axes in figure.axes)
    return page


def reworded(run, **tables):
    """The run with some tables replaced, and the findings that follow from them."""
    run = replace(run, tables=run.tables | tables)
    return replace(run, findings=tuple(report_of(run.command).findings(run.results)))


def results_of(command, tables, claims, **request):
    """Tables and a ledger of claims as a report reads them, without a run."""
    settings = {"request": {"command": command, **request}}
    return Results(tables | {"claims": claims.to_frame()}, settings, report_of(command).headings)


def data_of(page, name):
    """The data of one of a page's views."""
    return json.loads(gzip.decompress(base64.b64decode(page.find(id=name)["data-view"])))
