"""Tables for papers. A view's script makes its own from `rules`, so both escape text alike."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import pandas as pd

_SPECIAL = {own: f"\\{own}" for own in "&%$#_{}"}
_NAMED = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater", "|": "bar"}
_SPECIAL |= {own: f"\\text{name}{{}}" for own, name in (_NAMED | {'"': "quotedbl", "`": "asciigrave"}).items()}
_GREEK = "alpha beta gamma delta epsilon zeta eta theta kappa lambda mu nu xi pi rho sigma tau phi chi psi omega"
_MATHS = {unicodedata.lookup(f"GREEK SMALL LETTER {own.replace('lambda', 'lamda')}"): own for own in _GREEK.split()}
_MATHS |= {"≥": "geq", "≤": "leq", "≠": "neq", "≈": "approx", "∞": "infty", "Δ": "Delta"}
_SPECIAL |= {own: f"$\\{name}$" for own, name in _MATHS.items()} | {"\N{MINUS SIGN}": "$-$"}
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0327\u0328\u0331",
        "`'^~=u.\"rHvdckb",
        strict=True,
    )
)
# What each of these patterns becomes, once the characters are escaped: a minus sign, pairs that TeX would join, and
# a first character that would be read as part of the last row's end.
_MENDED = {r"(?<![^ \[])-(?=\d)": "$-$", "-(?=-)": "-{}", ",(?=,)": ",{}", r"^(?= *[\[*])": "{}"}
_HEAD = "{<columns>}\n\\toprule\n<header>\n\\midrule\n"
_SHORT = f"\\begin{{tabular}}{_HEAD}<rows>\n\\bottomrule\n\\end{{tabular}}\n"
_LONG = "% This needs \\usepackage{longtable}.\n" + _SHORT.replace("tabular", "longtable").replace(
    "<rows>", "\\endhead\n<rows>"
)
_LONGEST = 45


def _character(own: str) -> str:
    """pdfLaTeX knows few letters with two accents or with one below, so those are spelled as commands."""
    if own.isspace() or not own.isprintable():
        return " " if own.isspace() else ""
    base, *marks = list(unicodedata.normalize("NFD", own))
    if ord(own) < 0x180 or not (marks and base.isascii() and set(marks) <= _ACCENTS.keys()):
        return _SPECIAL.get(own, own)
    for mark in marks:
        base = f"\\{_ACCENTS[mark]}{{{base}}}"
    return base


def escaped(text: str) -> str:
    text = "".join(map(_character, unicodedata.normalize("NFC", text)))
    for pattern, written in _MENDED.items():
        text = re.sub(pattern, written, text)
    return text


def rules(texts: Iterable[str]) -> dict[str, Any]:
    """What the script needs to write these texts as a table."""
    met = {*_SPECIAL, *unicodedata.normalize("NFC", "".join(texts))}
    characters = {own: written for own in sorted(met) if (written := _character(own)) != own}
    return {"characters": characters, "mended": _MENDED, "short": _SHORT, "long": _LONG, "longest": _LONGEST}


def _cell(value: Any) -> str:
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    return escaped(f"{value:.3f}" if isinstance(value, float) else str(value))


def latex(table: pd.DataFrame, *, may_break: bool = False) -> str:
    """A booktabs table, with numbers on the right. With `may_break`, a long one runs over several pages."""
    # Layers and counts become floats where some are missing.
    gapped = [name for name, own in table.items() if own.dtype.kind == "f" and own.hasnans and not (own % 1 > 0).any()]
    table = table.astype(dict.fromkeys((name for name in gapped if table[name].abs().max() < 1e15), "Int64"))
    lines = [list(map(_cell, line)) for line in (table.columns, *table.astype(object).itertuples(index=False))]
    header, *rows = (" & ".join(line) + r" \\" for line in lines)
    columns = "".join("r" if kind.kind in "iuf" else "l" for kind in table.dtypes)
    parts = {"columns": columns, "header": header, "rows": "\n".join(rows)}
    frame = _LONG if may_break and len(rows) > _LONGEST else _SHORT
    return re.sub("<(columns|header|rows)>", lambda found: parts[found[1]], frame)
