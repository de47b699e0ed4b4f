"""Write options.md and tables.md from the code: python docs/generate.py"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import Field
from pathlib import Path

import lumos_mi as mi
from lumos_mi.cli.options import FactFlags, ModelFlags
from lumos_mi.core.settings import Settings, choices_of
from lumos_mi.runs.registry import COMMANDS, report_of
from lumos_mi.runs.report import SHARED_ROWS

_HEADER = "\n|Option|Default|Limit|Meaning|\n|-|-|-|-|"
_NOTE = "`python docs/generate.py` writes this page from the code."


def _row(declared: Field) -> str:
    about = declared.metadata["option"]
    words = [about.help.replace("|", "\\|")]
    if choices := dict.fromkeys(choices_of(declared.type)):
        words.append(f"One of {', '.join(choices)}.")
    default = "" if declared.default is None else f"`{declared.default!r}`"
    flag = f" (`{about.flag}`)" if isinstance(about.flag, str) and about.flag[2:] != declared.name else ""
    return f"|`{declared.name}`{flag}|{default}|{'' if about.most is None else f'{about.most:,}'}|{' '.join(words)}|"


def options() -> Iterator[str]:
    yield f"# Options\n\nEach is a keyword in Python. Most are also hyphenated flags and sweep file keys. {_NOTE}"
    kinds: dict[str, type[Settings]] = {"load_model": ModelFlags, "Facts, on the command line": FactFlags}
    functions = (getattr(mi, name) for name in mi.__all__)
    kinds |= {own.__name__: own.settings for own in functions if "settings" in vars(own)}
    uses = Counter(own for kind in kinds.values() for own in kind.declared())
    yield f"\n## Shared\n{_HEADER}"
    yield from (_row(own) for own in sorted(uses, key=lambda own: own.name) if uses[own] > 1)
    for name, kind in kinds.items():
        yield f"\n## {name}"
        if shared := [f"`{own.name}`" for own in kind.declared() if uses[own] > 1]:
            yield f"\nShared: {', '.join(shared)}."
        if rows := [_row(own) for own in kind.declared() if uses[own] == 1]:
            yield from (_HEADER, *rows)


def tables() -> Iterator[str]:
    yield f"# Tables\n\n`run.to_frame(name)` gives a table, and `run.plot(name)` a figure. {_NOTE}"
    yield "\nAn estimate `x` has its 95% interval in `x_low` and `x_high`, or in `low` and `high`. Any run may have:\n"
    yield from (f"- `{name}`: {heading}." for name, heading in SHARED_ROWS.items())
    listed: dict[tuple[str, str], str] = {}
    for command in sorted((name for name in COMMANDS if name != "own"), key=lambda name: name != "study"):
        report = report_of(command)
        yield f"\n## {command}\n"
        same: dict[str, list[str]] = {}
        for name, heading in (report.tables | report.rows).items():
            if (first := listed.setdefault((name, heading), command)) == command:
                yield f"- `{name}`: {heading}."
            else:
                same.setdefault(first, []).append(f"`{name}`")
        yield from (f"- As in {first}: {', '.join(names)}." for first, names in same.items())
        yield from [f"\nFigures: {', '.join(report.figures)}."] if report.figures else ()


PAGES = {"options.md": options, "tables.md": tables}

if __name__ == "__main__":
    for name, lines in PAGES.items():
        Path(__file__).with_name(name).write_text("\n".join(lines()) + "\n", encoding="utf-8")
