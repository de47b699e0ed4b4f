"""Users' text: when two spellings are the same name, and showing it as it was typed."""

import re
import unicodedata

# Latin, Greek and Cyrillic accents only: marks in other scripts tell words apart.
_ACCENTS = re.compile("[\u0300-\u036f]")
# Letters with a stroke have no decomposition.
_PLAIN = str.maketrans("łøđħıŁØĐĦ\u2018\u2019", "lodhiLODH''")


def unaccented(text: str) -> str:
    return _ACCENTS.sub("", unicodedata.normalize("NFKD", text)).translate(_PLAIN)


def comparable(text: str) -> str:
    """The text without case, accents or spare white space."""
    return " ".join(unaccented(text.casefold()).split())


def as_typed(markup: str) -> str:
    """HTML for a notebook's cell. Jupyter would otherwise typeset whatever lies between two dollar signs."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{markup}</div>'
