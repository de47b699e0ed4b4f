"""Wordings: reading the common slot styles, and filling them without ever formatting user text."""

import re
from dataclasses import dataclass
from functools import lru_cache

from lumos_mi.core.errors import InputError, warn
from lumos_mi.facts.mentions import is_unspaced, spans_of

Span = tuple[int, int]

_SLOT = re.compile(r"(\{(?:[Ss]ubject|[Oo]bject)\})")
_STYLES = {
    "{subject}": re.compile(r"\[X\]|\{(?:s|x|X|0|subj|SUBJECT)\}|<subject>"),
    "{object}": re.compile(r"\[Y\]|\[MASK\]|<mask>|\{(?:o|y|Y|1|obj|answer|OBJECT)\}|<object>"),
}
# What may stand between a prompt and its answer, and counts as one space: also no-break, thin and zero-width ones.
SPACES = " \u00a0\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a\u200b\u202f\ufeff"
_STRAY = re.compile(r"\{ *\w+ *\}|\[[xyZ]\]")
_QUESTIONS = (
    re.compile(r"(?s)(Q(?:uestion)?:\s*)(.+?)(\s+A(?:nswer)?: *)((?:(?!\sA(?:nswer)?:).)*\{[Oo]bject\}.*)"),
    re.compile(r"(?s)((?:Q(?:uestion)?:\s*)?)(.+[?\uff1f])(\s*(?:A(?:nswer)?: *)?)(.*\{[Oo]bject\}.*)"),
)
_CLOSING = " \t\r\n.!?\"')]\u3002\u201d\u2019"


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

    @property
    def ends_in_object(self) -> bool:
        return self.end == self.object[1]


def has_slot(text: str) -> bool:
    return bool("{}" in text or _SLOT.search(text) or _STYLES["{subject}"].search(text))


@lru_cache(maxsize=4096)
def _canonical(template: str) -> str:
    text = template.strip()
    for slot, style in _STYLES.items():
        if slot not in text.lower():
            text = style.sub(slot, text)
    for slot in _STYLES:
        if slot not in text.lower():
            text = text.replace("{}", slot, 1)
    if "{object}" not in text.lower():
        text += "{object}" if is_unspaced(text[-1:]) else " {object}"
    text = re.sub(rf"[{SPACES}]+(?=\{{[Oo]bject\}})", " ", text)
    # LAMA's patterns are tokenised for BERT; "Paris ." is not how a decoder has seen sentences end.
    return re.sub(r" +\.$", ".", text)


def parse_template(template: str, place: str) -> str:
    """The template with `{subject}` and `{object}` slots. Without an object slot, the object goes last."""
    if not isinstance(template, str):
        raise InputError(f"{place}: a template must be one text, not {str(template)[:60]}.")
    text = _canonical(template)
    slots = [slot.lower() for slot in _SLOT.findall(text)]
    if "{subject}" not in slots:
        raise InputError(
            f"{place}: the template {template!r} has no slot for the subject. Mark it with {{subject}}, [X] or {{}}."
        )
    # Without a slot of its own the object goes last, which would leave a misspelt one in the prompt.
    if text.endswith("{object}") and "{object}" not in template and (stray := _STRAY.search(_SLOT.sub("", text))):
        raise InputError(
            f"{place}: the template {template!r} has an unknown slot, {stray[0]}. The slots are {{subject}} and "
            "{object}; with both written out, other braces stay text."
        )
    if slots.count("{object}") > 1:
        raise InputError(f"{place}: the template {template!r} has two object slots, so it shows the answer.")
    return text


def split_templates(text: str, place: str) -> list[str]:
    """The templates in one cell. A "|" parts them only if each part has a subject, and is otherwise text."""
    parts = [part.strip() for part in text.split("|") if part.strip()]
    objects = sum("{object}" in part.lower() or bool(_STYLES["{object}"].search(part)) for part in parts)
    advice = 'Write them as a JSON list, such as ["{subject} | {object}"], in which "|" is always text.'
    if len(parts) > 1 and all("{subject}" in _canonical(part).lower() for part in parts):
        if 0 < objects < len(parts):
            warn(f"{place}: {text!r} is read as {len(parts)} templates. Is it one? {advice}")
        return parts
    if objects > 1:
        raise InputError(f'{place}: it is unclear which "|" in {text!r} parts two templates. {advice}')
    return parts if len(parts) == objects == 1 else [text][: len(parts)]


def template_of(prompt: str, subject: str, place: str) -> str:
    """Turn a prompt that spells out its subject into a template."""
    if spans := spans_of(subject, prompt):
        starts, ends = zip(*spans, strict=True)
        between = (prompt[start:end] for start, end in zip((0, *ends), (*starts, None), strict=True))
        return parse_template("{subject}".join(between), place)
    if has_slot(prompt):
        return parse_template(prompt, place)
    raise InputError(f"{place}: {prompt!r} holds neither its subject {subject!r} nor a {{subject}} slot.")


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
