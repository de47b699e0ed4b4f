"""When two spellings name one answer."""

import re

from lumos_mi.core.text import comparable
from lumos_mi.facts.fact import Fact

_ARTICLE = re.compile(r"^(?:the|an|a) (?=\S)")


def name_key(name: str) -> str:
    """A name without case, accents or a leading article."""
    return _ARTICLE.sub("", comparable(name))


def true_names(fact: Fact) -> set[str]:
    return {name_key(name) for name in (fact.object, *fact.aliases)} - {""}
