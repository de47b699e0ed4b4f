"""Writing a question from a passage, and the three checks that it must pass."""

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from lumos_mi.behavior.parsing import parse_choice
from lumos_mi.behavior.prompts import ANSWER, Question, lettered
from lumos_mi.core.text import comparable
from lumos_mi.experiments.questions.speakers import Speaker
from lumos_mi.facts.grading import grade
from lumos_mi.facts.mentions import find_mentions, readable
from lumos_mi.prompts.prompt import Turn

# A small writer keeps its answer short, and true to the passage, if it has to name that answer first.
_REQUEST = (
    "Passage: {passage}\n\nCopy one name, place, date or number from the passage as the right answer. Then write a "
    "question that names {entity} and has that answer, and three wrong answers of the same kind."
)
_OPENING = "Right answer:"
EXAMPLES = [
    (
        _REQUEST.format(entity=entity, passage=passage),
        f"{_OPENING} {right}\nQuestion: {question}" + "".join(f"\nWrong answer: {other}" for other in wrong),
    )
    for entity, passage, question, right, *wrong in (
        (
            "Orlen Bridge",
            "Orlen Bridge is built of granite, and was designed by Marta Voss. It is now open only to walkers.",
            "Who designed Orlen Bridge?",
            *("Marta Voss", "Peter Lind", "Clara Holm", "Anton Reuss"),
        ),
        (
            "Kestrel Foods",
            "We love soup! Since Kestrel Foods opened its first kitchen in Leeds, our customers have kept coming back.",
            "In which city did Kestrel Foods open its first kitchen?",
            *("Leeds", "Bristol", "Glasgow", "Cardiff"),
        ),
    )
]
_SENTENCES = re.compile(r"(?<=[.!?])\s+(?=[^a-z])|\s*\n\s*")
_LINE = re.compile(
    r"(?im)^[\s*#\d.)-]*(question|(?:right|correct) answer|(?:wrong|incorrect) answer)[ \d]*\**:\**[ \t]*(.*)"
)
_OF_PASSAGE = re.compile(
    r"(?i)\b(?:the|this) (?:passage|text|article|author|excerpt|post|writer|speaker)\b|\bmentioned\b"
)
_WRITING_TOKENS, _READING_TOKENS, _LETTER_TOKENS = 96, 24, 4


class Draft(NamedTuple):
    """The first option is the right one."""

    question: str
    options: tuple[str, ...]


def parse_draft(reply: str) -> Draft | None:
    lines: dict[str, list[str]] = {"q": [], "r": [], "w": []}
    for label, text in _LINE.findall(reply.rpartition("</think>")[2]):
        lines[{"c": "r", "i": "w"}.get(label[0].lower(), label[0].lower())].append(text.strip(' \t\r*"'))
    options = tuple(text.removesuffix(".") for text in (*lines["r"][:1], *lines["w"][:3]))
    if (
        not lines["q"]
        or not lines["r"]
        or not lines["q"][0].endswith("?")
        or len(set(map(comparable, options)) - {""}) != 4
    ):
        return None
    return Draft(lines["q"][0], options)


def _names(text: str, name: str) -> bool:
    return bool(find_mentions(readable(text), (name,), ()))


def excerpt(passage: str, entity: str, most: int) -> str:
    """The whole sentences, of `most` characters at most, that open with a mention and hold most names and numbers."""
    sentences, runs = _SENTENCES.split(passage), []
    for first, sentence in enumerate(sentences):
        if _names(sentence, entity):
            runs += [run for run in accumulate(sentences[first:], "{} {}".format) if len(run) <= most][-1:]
    return max(runs, key=lambda run: len(set(re.findall(r"(?<=[a-z,] )[A-Z\d]\w+", run))), default=passage)


def plain_fault(draft: Draft, entity: str, passage: str) -> str:
    """What is wrong with a draft, of all that needs no model to see; or ""."""
    right, *wrong = draft.options
    if _OF_PASSAGE.search(draft.question) or not (_names(draft.question, entity) or _names(right, entity)):
        return "needs_passage"
    if not _names(passage, right):
        return "not_in_passage"
    if any(_names(a, b) for other in wrong for a, b in ((right, other), (other, right))):
        return "malformed"
    is_odd_one = all(any(map(str.isdigit, other)) != any(map(str.isdigit, right)) for other in wrong)
    is_longest = len(right) > 2 * max(map(len, wrong))
    return "given_away" if _names(draft.question, right) or is_odd_one or is_longest else ""


def written(writer: Speaker, reader: Speaker, passages: Sequence[tuple[str, str]]) -> list[dict[str, Any]]:
    """For each entity and passage: the writer's reply, its draft, and the first check that the draft fails."""
    requests = [[*EXAMPLES, (_REQUEST.format(entity=entity, passage=text), _OPENING)] for entity, text in passages]
    replies = writer.reply(requests, _WRITING_TOKENS)
    drafts = {n: draft for n, reply in enumerate(replies) if (draft := parse_draft(reply))}
    outcomes = [
        plain_fault(drafts[n], *passages[n])
        if n in drafts
        else "malformed"
        if reply.removeprefix(_OPENING).strip()
        else "empty"
        for n, reply in enumerate(replies)
    ]
    left = [n for n, outcome in enumerate(outcomes) if not outcome]
    for n, is_guessed in zip(left, _guessed(reader, [drafts[n] for n in left]), strict=True):
        outcomes[n] = "given_away" if is_guessed else ""
    left = [n for n, outcome in enumerate(outcomes) if not outcome]
    readings = reader.reply([[_reading(passages[n][1], drafts[n])] for n in left], _READING_TOKENS)
    for n, reading in zip(left, readings, strict=True):
        (right, *wrong), said = drafts[n].options, reading.removeprefix(ANSWER).strip()
        outcomes[n] = "kept" if grade(said, right, wrong, question=drafts[n].question) == "right" else "reader_wrong"
    return [
        {"outcome": outcome, "reply": reply} | drafts.get(n, Draft("", ()))._asdict()
        for n, (outcome, reply) in enumerate(zip(outcomes, replies, strict=True))
    ]


def _reading(passage: str, draft: Draft) -> Turn:
    """The reader gets no options, so it cannot be right by a guess or by a liking for a letter."""
    return f"Passage: {passage}\n\nQuestion: {draft.question}\nAnswer with a few words from the passage.", ANSWER


def _guessed(reader: Speaker, drafts: Sequence[Draft]) -> list[bool]:
    """Whether the reader, shown only the options, picks the right one in three of their four orders."""
    orders = [Question("", draft.options, 0).shown(draw) for draft in drafts for draw in range(4)]
    asking = "The question is hidden. Guess which option is its answer, and give the letter only.\n"
    replies = reader.reply([[(asking + lettered(shown), ANSWER)] for shown in orders], _LETTER_TOKENS)
    choices = [
        parse_choice(reply.removeprefix(ANSWER).strip()[:2], shown)
        for reply, shown in zip(replies, orders, strict=True)
    ]
    hits = [choice is not None and choice.place == number % 4 for number, choice in enumerate(choices)]
    return [sum(hits[first : first + 4]) >= 3 for first in range(0, len(hits), 4)]
