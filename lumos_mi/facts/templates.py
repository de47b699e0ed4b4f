"""Wordings: reading the common slot styles, and filling them without ever formatting user text."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from lumos_mi.core.errors import InputError
from lumos_mi.facts.mentions import is_unspaced, spans_of

# These are matched against the prompt's end and the answer's start, with a "|" at the join.
_UNSPACED = re.compile(
    r"""
    (?: ^ | [\n\t(\[{\u201c\u2018] | (?:^|\s)["'] ) \|     # after a line break, or an opening bracket or quote
    | \| (?: [\n\t] | [.,;:!?)\]}%] (?![^\W_]) )           # before a line break or punctuation
    | \w [-/_\u2010\u2011\u2013\u2014] \|                  # Stratford-upon-|Avon
    | (?:^|\s) [^\W\d_] ['\u2019] \| [^\W\d_]              # O'|Brien
    | \w \| [-\u2010\u2011] [^\W\d_]                       # Paris|-based
    | \w \| ['\u2019] (?:s|t|d|m|ll|re|ve) \b (?!-)        # Paris|'s, but in| 's-Hertogenbosch
    | [$\u00a3\u00a5\u20ac\u20b9\#] \| \d                  # $|5
    | (?: ^ | \n | (?: \b[^\W\dA-Z]+ | \b[A-Z][a-z] | [^\w\s.,] ) [ ]? | [.,][ ] )
      (?= [12][\d|]{4} (?![\d|]) ) \d{1,3} \|              # a year, unless it follows a name: ended in 17|58
    | \d \| (?:st|nd|rd|th|s) \b                           # 21|st
    """,
    re.VERBOSE,
)
# These may go on with a number, or begin another: "3.|14", "1,|000", "10:|30", "3|.14", "Boeing 747|400" and "is -|5".
_DOUBTFUL = re.compile(
    r"\d(?:[.^]\|\d|,\|\d{3}\b|:\|\d\d\b|\|[.,:/]\d)|(?<!\d)\d{1,3}\|\d|(?<![\w)])(?<!\d )[-+\u2212\u2013]\|\.?\d"
)
# Numbers that are listed with spaces show which it is.
_LISTED = re.compile(r"\d([.,:]) \d+\1\||\d \d+ \d+\|")
_NEAR = 40
Span = tuple[int, int]

_SLOT = re.compile(r"(\{(?:[Ss]ubject|[Oo]bject)\})")
_STYLES = {
    "{subject}": re.compile(r"(?i)\[(?:x|subj|subject)\]|\{ *(?:s|x|0|subj|subject) *\}|<(?:x|subj|subject)>"),
    "{object}": re.compile(
        r"(?i)\[(?:y|obj|object|mask)\]|\{ *(?:o|y|1|obj|object|answer|mask) *\}|<(?:y|obj|object|mask)>|\b_y_\b"
    ),
}
_DOUBLED = re.compile(r"(?i)\{\{ *(subject|object) *\}\}")
# TempLAMA marks the object with _X_, where others would mark the subject.
_UNDERLINED_X = re.compile(r"(?<![A-Za-z0-9_])_X_(?![A-Za-z0-9_])")
_BLANK = re.compile(
    rf"{_UNDERLINED_X.pattern}|(?i:[\[<{{(]blank[\]>}})])|<extra_id_0>|@placeholder"
    r"|[\[(]_+[\])]|(?<![A-Za-z0-9_\\])(?:_{2,}|(?:\\_){2,}|\uff3f+)(?![A-Za-z0-9_\\])|(?<!\S)_(?=[.,?!]?(?!\S))"
    # These are common in running text too, so they are a blank only at the end.
    r"|(?:\[ ?\?? ?\]|\( *\)|\uff08\s*\uff09|\bX{3,20}|[-*?]{3,20}|\.{3,20}|\u2026{1,20})(?= ?[.?\u3002]?$)"
)
# After a cue such as "Answer:", a blank is part of what is asked.
_CUE = re.compile(r"(?i)(?:[:=\uff1a]|\banswer is)$")
# What may stand between a prompt and its answer, and counts as one space: also no-break, thin and zero-width ones.
SPACES = " \u00a0\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a\u200b\u202f\ufeff"
_LATEX = r"\\[A-Za-z]+(?:[_^]?\{[^{}]*\})+|[_^]\{\w+\}"
_COLUMN_SLOT = re.compile(rf"{_LATEX}|{_SLOT.pattern}|\{{\{{? *(?P<name>\w[\w -]*|) *\}}\}}?")
# What other tools would inflect or choose between: [Y.Gen], [was;X-Gender=FEM], {subject:gen}, {is/are}.
_GRAMMAR = re.compile(
    r"\[[XY][.;:_-][^\[\]]+\]|\[[^\W\d]+[;|][^\[\]]*\]|\[[XYZxyz]\]|\{[^\W\d]+[.;:|/!][^\s{}]+\}"
    r"|(?i:\[(?:a/an|he/she|his/her|is/are|was/were|has/have)\])"
)
_OTHER_MARK = re.compile(r"(?s)\[([A-Z_]{2,})\](?!.*\[/\1\])|<[A-Za-z_]{2,}>(?=[.?!]?$)|%s\b|\$(?:object|obj)\b")
# A shell passes \n on as two characters. Before a small letter it may be LaTeX, as in \neq.
_TYPED_BREAK = re.compile(r"\\n(?![a-z])")
_QUESTIONS = (
    re.compile(r"(?s)(Q(?:uestion)?:\s*)(.+?)(\s+A(?:nswer)?: *)((?:(?!\sA(?:nswer)?:).)*\{[Oo]bject\}.*)"),
    re.compile(r"(?s)((?:Q(?:uestion)?:\s*)?)(.+[?\uff1f])(\s*(?:A(?:nswer)?: *)?)(.*\{[Oo]bject\}.*)"),
)
_CLOSING = " \t\r\n.!?\"')]\u3002\u201d\u2019"


def needs_space(prompt: str, answer: str, advice: str) -> bool:
    """Whether a space belongs between a prompt and an answer of which neither brings one.

    Where that is in doubt, the error ends in `advice`.
    """
    around = f"{prompt[-_NEAR:].replace('|', '~')}|{answer[:_NEAR].replace('|', '~')}"
    if is_unspaced(prompt[-1:]) or _UNSPACED.search(around):
        return False
    if _DOUBTFUL.search(around) and not _LISTED.search(around):
        raise InputError(
            f"After {prompt[-_NEAR:]!r}, the answer {answer[:_NEAR]!r} may continue the number or begin another. "
            f"{advice}"
        )
    return True


@dataclass(frozen=True)
class Statement:
    """A filled template, with half-open character spans.

    Attributes:
        subject: The subject's last mention before the object, or its first where the object comes first.
        end: Where the statement ends, closing punctuation aside.
        earlier: The subject's mentions before that one.
    """

    text: str
    subject: Span
    object: Span
    end: int
    earlier: tuple[Span, ...] = ()

    @property
    def prompt(self) -> str:
        """The text before the object. Empty where the object comes first, since nothing then asks for it."""
        return self.text[: self.object[0]].rstrip(" ") if self.subject < self.object else ""


def has_slot(text: str) -> bool:
    return bool("{}" in text or _SLOT.search(text) or _STYLES["{subject}"].search(text))


@lru_cache(maxsize=4096)
def _slotted(template: str) -> str:
    """The template with our own marks for the slots that it has."""
    # Pasted text has no-break spaces between words, which would be tokenised as no sentence is.
    text = re.sub(r"\u00a0(?=[^\W\d]|[{\[])", " ", _DOUBLED.sub(r"{\1}", template.strip()))
    for slot, style in _STYLES.items():
        if not _has(slot, text):
            text = style.sub(slot, text)
    for slot in _STYLES:
        if not _has(slot, text):
            text = text.replace("{}", slot, 1)
    if not _has("{subject}", text):
        text = _UNDERLINED_X.sub("{subject}", text)
    if not _has("{object}", text) and not _CUE.search(text):
        text = _BLANK.sub("{object}", text)
    return text


def _has(slot: str, text: str) -> bool:
    return slot in text or slot.title() in text


@lru_cache(maxsize=4096)
def _parsed(template: str, gap: str) -> tuple[str, str]:
    """The template in our own form, and what is wrong with it, if anything. `gap` goes before an added slot."""
    text = _slotted(template)
    stray = _GRAMMAR.search(re.sub(_LATEX, "", text))
    if not _has("{object}", text):
        # The object goes last, which would leave a mark that was meant for it in the prompt.
        stray = stray or (None if _CUE.search(text) else _OTHER_MARK.search(_SLOT.split(text)[-1]))
        text += gap + "{object}"
    slots = [slot.lower() for slot in _SLOT.findall(text)]
    if stray:
        return text, (
            f"has the mark {stray[0]}, which would reach the model as text. Write out the words that it stands for, "
            "and mark the slots with {subject} and {object}"
        )
    if "{subject}" not in slots:
        return text, "has no slot for the subject. Mark it with {subject}, [X] or {}"
    if slots.count("{object}") > 1:
        return text, "has two object slots or blanks. Mark the answer's one place with {object}"
    if "\n" not in text and _TYPED_BREAK.search(text):
        return text, "holds a backslash and an n, which the model would get as they are. Type a real line break"
    text = re.sub(rf"(?<![{SPACES}])[{SPACES}]+(?=\{{[Oo]bject\}})", " ", text)
    # LAMA's patterns are tokenised for BERT; "Paris ." is not how a decoder has seen sentences end.
    return re.sub(r"(?<! ) +\.$", ".", text), ""


def parse_template(template: str, place: str, answer: str = "x") -> str:
    """The template with `{subject}` and `{object}` slots. The object takes a blank, or else goes last."""
    if not isinstance(template, str):
        raise InputError(f"{place}: a template must be one text, not {str(template)[:60]}.")
    advice = f"In {place}, write {{object}} where the answer goes."
    is_spaced = _has("{object}", slotted := _slotted(template)) or needs_space(slotted, answer, advice)
    text, problem = _parsed(template, " " * is_spaced)
    if problem:
        raise InputError(f"{place}: the template {template[:200]!r} {problem}.")
    return text


def with_columns(template: str, value_of: Callable[[str], str | None], place: str) -> str:
    """A parsed template whose other slots, such as {year}, are filled from the fact's own columns."""
    if template.count("{") == len(_SLOT.findall(template)):
        return template

    def filled(found: re.Match[str]) -> str:
        if found["name"] is None:
            return found[0]
        if not (value := value_of(found["name"])):
            raise InputError(
                f"{place}: the template {template[:200]!r} has an unknown slot, {found[0]}, which no column fills. "
                "The slots are {subject}, {object}, and the name of any column that is not empty or the answer."
            )
        return value

    return parse_template(_COLUMN_SLOT.sub(filled, template), place)


def split_templates(text: str, place: str) -> list[str]:
    """The templates in one cell. A "|" parts them only if each part has a subject, and is otherwise text."""
    parts = [part.strip() for part in text.split("|") if part.strip()]
    objects = sum("{object}" in part.lower() or bool(_STYLES["{object}"].search(part)) for part in parts)
    are_templates = len(parts) > 1 and all(_has("{subject}", _slotted(part)) for part in parts)
    # "City: {subject} | {subject} is in {object}" may be one, whose only object comes last.
    may_be_one = objects == 1 and not any(_has("{object}", _slotted(part)) for part in parts[:-1])
    if are_templates and not may_be_one:
        return parts
    if are_templates or objects > 1:
        raise InputError(
            f'{place}: it is unclear whether each "|" in {text!r} parts two templates. Write them as a JSON list, '
            'such as ["{subject} | {object}"], in which "|" is always text.'
        )
    return parts if len(parts) == objects == 1 else [text][: len(parts)]


def template_of(prompt: str, subject: str, place: str, answer: str = "x") -> str:
    """Turn a prompt that spells out its subject into a template."""
    if spans := spans_of(subject, prompt):
        starts, ends = zip(*spans, strict=True)
        between = (prompt[start:end] for start, end in zip((0, *ends), (*starts, None), strict=True))
        return parse_template("{subject}".join(between), place, answer)
    if has_slot(prompt):
        return parse_template(prompt, place, answer)
    raise InputError(f"{place}: {prompt!r} holds neither its subject {subject!r} nor a {{subject}} slot.")


def with_subject(question: str, subject: str) -> str:
    """A question that has a slot in place of its subject, with that written out."""
    if subject in question:
        return question
    return re.sub(rf"{_STYLES['{subject}'].pattern}|\{{\}}", lambda _: subject, question)


def subject_comes_first(template: str) -> bool:
    return _SLOT.findall(template)[0].lower() == "{subject}"


@lru_cache(maxsize=4096)
def _question_parts(template: str) -> tuple[str, ...]:
    """A label such as "Q: ", the question, a label such as " A: ", and the reply. Nothing for a statement."""
    found = next(filter(None, (pattern.fullmatch(template) for pattern in _QUESTIONS)), None)
    return found.groups() if found and "{subject}" in found[2].lower() else ()


def is_question(template: str) -> bool:
    """Whether the wording is a question, followed at once by its answer."""
    return bool(parts := _question_parts(template)) and parts[3].lower().startswith("{object}")


def split_question(template: str, subject: str) -> tuple[Span | None, int]:
    """In the filled wording: the question, if it asks one, and where the reply to it begins."""
    if not (parts := _question_parts(template)):
        return None, 0
    label, question, between, _ = parts
    asked = fill(question + "{object}", subject, "").text
    end = len(label) + len(asked)
    return (end - len(asked.lstrip()), end), end + len(between)


def fill(template: str, subject: str, answer: str) -> Statement:
    """Fill a parsed template. `{Subject}` and `{Object}` capitalise the first letter."""
    text = ""
    subjects, target = [], (0, 0)
    for index, piece in enumerate(_SLOT.split(template)):
        if index % 2 == 0:
            text += piece
            continue
        is_subject = piece.lower() == "{subject}"
        value = subject if is_subject else answer.strip(SPACES)
        if piece[1].isupper():
            value = value[:1].upper() + value[1:]
        span = (len(text), len(text) + len(value))
        text += value
        if is_subject:
            subjects.append(span)
        else:
            target = span
    end = max(len(text.rstrip(_CLOSING)), target[1], subjects[-1][1])
    *earlier, last = [span for span in subjects if span < target] or subjects[:1]
    return Statement(text, last, target, end, tuple(earlier))
