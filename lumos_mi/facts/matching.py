"""Does a continuation say the answer?"""

import re
import unicodedata
from bisect import bisect_left
from functools import lru_cache

from lumos_mi.core.text import comparable
from lumos_mi.facts.fact import Fact
from lumos_mi.facts.mentions import stands_alone, without_thousands

_ARTICLE = re.compile(r"^(?:the|an|a) (?=\S)")


def name_key(name: str) -> str:
    """A name without case, accents or a leading article."""
    return _ARTICLE.sub("", comparable(name))


def true_names(fact: Fact) -> set[str]:
    return {name_key(name) for name in (fact.object, *fact.aliases)} - {""}


@lru_cache(maxsize=256)
def _sorted_keys(answers: tuple[str, ...]) -> list[str]:
    return sorted(name_key(answer) for answer in answers)


def _begins_with(text: str, name: str) -> bool:
    text, name = without_thousands(text), without_thousands(name)
    if not name or not text.startswith(name):
        return False
    # `comparable` takes Korean syllables apart, and their boundaries need them whole.
    return stands_alone(unicodedata.normalize("NFC", text), 0, len(unicodedata.normalize("NFC", name)))


class AnswerMatcher:
    """Judges continuations of one fact's prompt."""

    def __init__(self, fact: Fact) -> None:
        self._names = true_names(fact)
        keys = _sorted_keys(fact.answers)
        # Wrong answers that begin with the right one, as "Guinea-Bissau" does with "Guinea".
        self._rivals = {
            key
            for name in self._names
            for key in keys[bisect_left(keys, name) : bisect_left(keys, name + "\U0010ffff")]
        } - self._names
        self.longest = max(len(name.encode()) for name in (fact.object, *fact.aliases, *self._rivals))

    def says(self, continuation: str) -> bool:
        """Whether it begins with the answer or an alias, up to a word boundary."""
        texts = {comparable(continuation), name_key(continuation)}
        begun = [name for name in self._names | self._rivals if any(_begins_with(t, name) for t in texts)]
        return bool(begun) and max(begun, key=len) in self._names

    def settled(self, continuation: str) -> bool:
        """Whether no further token can change the verdict."""
        # A character may take several tokens, and decodes as U+FFFD until it is whole.
        text = comparable(continuation.rstrip("\ufffd"))
        if any(article.startswith(text) for article in ("the", "an")):
            return False
        openings = {text, name_key(text)}
        openings |= {opening[:-1] for opening in openings if re.search(r"\d[.,/:]$|\w\+$", opening)}
        openings |= {re.sub(r"(?<=\d),", "", opening) for opening in openings}
        names = {form for name in self._names | self._rivals for form in (name, without_thousands(name))}
        # A Korean particle may yet follow the name, or what follows may yet become one.
        if re.search(r"[\u1100-\u11ff]$", text) and any(
            text.startswith(n) and " " not in text[len(n) :] for n in names
        ):
            return False
        return not any(name.startswith(opening) for name in names for opening in openings)
