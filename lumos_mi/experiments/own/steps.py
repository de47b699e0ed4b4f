"""`report`: claims and tables of the user's own, saved as a run."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import pandas as pd

from lumos_mi.core.claims import Claim
from lumos_mi.core.errors import InputError
from lumos_mi.core.files import digest
from lumos_mi.core.settings import Overwriting, PathLike, option
from lumos_mi.experiments.own.report import REPORT
from lumos_mi.runs.report import SHARED_ROWS
from lumos_mi.runs.run import NOT_TABLES
from lumos_mi.runs.work import Analysis, Steps, Work, experiment


@dataclass(frozen=True)
class OwnSettings(Overwriting):
    claims: Claim | Sequence[Claim]
    out: PathLike | None = None
    _: KW_ONLY
    title: str = option("An experiment", "The page's title.", saved=False)
    tables: Mapping[str, pd.DataFrame] | None = option(None, "More results, by name.", saved=False)
    model: Any = option(None, "The model, whose name and fingerprints are then recorded.", saved=False)


@experiment(OwnSettings, REPORT)
def report(settings: OwnSettings, work: Work) -> Steps:
    """Save claims as a run, with a report that words and draws them.

    Args:
        claims: From `evaluate_edits`, `Claim.paired` or a probe sweep.
    """
    claims, tables = [settings.claims] if isinstance(settings.claims, Claim) else settings.claims, settings.tables or {}
    if not isinstance(claims, Sequence) or not all(isinstance(claim, Claim) for claim in claims):
        raise InputError("report takes a Claim, such as evaluate_edits gives, or a list of them.")
    for name, table in tables.items():
        if name in (*NOT_TABLES, *SHARED_ROWS) or not isinstance(table, pd.DataFrame):
            raise InputError(f"The table {name!r} must be a data frame, under a name that no run uses for itself.")
    # A saved table has no index, so one that labels the rows becomes columns.
    tables = {name: table.reset_index(drop=not any(table.index.names)) for name, table in tables.items()}
    work.claims.tested += claims
    findings, saved = list(map(str, claims)), digest([work.claims.to_frame(), dict(tables)])[:16]
    work.open(settings.out, title=settings.title, findings=findings, results=saved)
    if settings.model is not None:
        work.load(settings.model)
    return lambda: Analysis(dict(tables))
