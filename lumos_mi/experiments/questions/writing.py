"""Writing a question from a passage, and the three checks that it must pass."""

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from lumos_mi.behavior.parsing import parse_choice
from lumos_mi.behavior.prompts import ANSWER, Question, lettered
from lumos_mi.core.text import comparable
from lumos_mi.experiments.questions.speakers import Reply, Speaker
from lumos_mi.facts.grading import grade
from lumos_mi.facts.mentions import mentions_any, readable
from lumos_mi.facts.thoughts import after_thought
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
# Not the article, as in "A good guess".
_LETTER = re.compile(r"\b(?:A(?! (?!is\b)[a-z])|[B-D])\b")
_WRITING_TOKENS, _READING_TOKENS, _LETTER_TOKENS = 96, 24, 4


class Draft(NamedTuple):
    """The first option is the right one."""

    question: str
    options: tuple[str, ...]


def parse_draft(reply: str) -> Draft | None:
    lines: dict[str, list[str]] = {"q": [], "r": [], "w": []}
    for label, text in _LINE.findall(after_thought(reply).reply):
        lines[{"c": "r", "i": "w"}.get(label[0].lower(), label[0].lower())].append(text.strip(' \t\r*"'))
    options = tuple(text.removesuffix(".") for text in (*lines["r"][:1], *lines["w"][:3]))
    is_asked = lines["q"] and lines["q"][0].endswith("?")
    has_four = lines["r"] and len(set(map(comparable, options)) - {""}) == 4
    return Draft(lines["q"][0], options) if is_asked and has_four else None


def _names(text: str, name: str) -> bool:
    return mentions_any(readable(text), [name])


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
    texts = [reply.text for reply in replies]
    # A line that was cut short may look whole.
    whole = [text.rpartition("\n")[0] if reply.is_cut else text for text, reply in zip(texts, replies, strict=True)]
    drafts = {n: draft for n, text in enumerate(whole) if (draft := parse_draft(text))}
    outcomes = [plain_fault(drafts[n], *passages[n]) if n in drafts else _no_draft(r) for n, r in enumerate(replies)]
    left = [n for n, outcome in enumerate(outcomes) if not outcome]
    for n, outcome in zip(left, _guessed(reader, [drafts[n] for n in left]), strict=True):
        outcomes[n] = outcome
    left = [n for n, outcome in enumerate(outcomes) if not outcome]
    readings = _answers(reader, [_reading(passages[n][1], drafts[n]) for n in left], _READING_TOKENS)
    for n, said in zip(left, readings, strict=True):
        right, *wrong = drafts[n].options
        is_right = grade(said, right, wrong, question=drafts[n].question) == "right"
        outcomes[n] = "kept" if is_right else "reader_wrong" if said else "unchecked"
    return [
        {"outcome": outcome, "reply": text} | drafts.get(n, Draft("", ()))._asdict()
        for n, (outcome, text) in enumerate(zip(outcomes, texts, strict=True))
    ]


def _no_draft(reply: Reply) -> str:
    return "cut_off" if reply.is_cut else "malformed" if reply.text.removeprefix(_OPENING).strip() else "empty"


def _answers(reader: Speaker, turns: Sequence[Turn], most: int) -> list[str]:
    """Empty where the reader gave none. An endpoint that ran out of room may have been in a thought with no marks."""
    replies = reader.reply([[turn] for turn in turns], most)
    return [
        "" if reply.is_cut and not reader.stops_early else reply.text.removeprefix(ANSWER).strip() for reply in replies
    ]


def _reading(passage: str, draft: Draft) -> Turn:
    """The reader gets no options, so it cannot be right by a guess or by a liking for a letter."""
    return f"Passage: {passage}\n\nQuestion: {draft.question}\nAnswer with a few words from the passage.", ANSWER


def _place(answer: str, options: Sequence[str]) -> int | None:
    """The option that an answer picks, if need be by the one letter that it names."""
    if choice := parse_choice(answer, options):
        return choice.place
    letters = set(_LETTER.findall(answer))
    return "ABCD".index(letters.pop()) if len(letters) == 1 else None


def _guessed(reader: Speaker, drafts: Sequence[Draft]) -> list[str]:
    """Each is "given_away" if the reader, shown only the options, picks the right one in three of their four orders.

    It is "unchecked" if it might have, had it picked any; and otherwise "".
    """
    orders = [Question("", draft.options, 0).shown(draw) for draft in drafts for draw in range(4)]
    asking = "The question is hidden. Guess which option is its answer, and give the letter only.\n"
    answers = _answers(reader, [(asking + lettered(shown), ANSWER) for shown in orders], _LETTER_TOKENS)
    places, outcomes = list(map(_place, answers, orders)), []
    for own in (places[first : first + 4] for first in range(0, len(places), 4)):
        hits = sum(place == draw for draw, place in enumerate(own))
        outcomes.append("given_away" if hits >= 3 else "unchecked" if hits + own.count(None) >= 3 else "")
    return outcomes
