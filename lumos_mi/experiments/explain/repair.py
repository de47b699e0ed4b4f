"""The chosen repair as a table that a run folder keeps, and that table as edits."""

import json
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from lumos_mi.core.errors import InputError, require_choice, some
from lumos_mi.experiments.explain.asked import FactRunner, Setting
from lumos_mi.models.edits import Edit
from lumos_mi.prompts.rows import Format


def repair_table(runner: FactRunner, setting: Setting) -> pd.DataFrame:
    """A row for each step and relation: a vector to add, or a head or MLP to zero."""
    frame, table = runner.trials.frame, []
    for item, fact in frame[frame["prompt"] != ""].drop_duplicates("relation").iterrows():
        for step in setting:
            head = int(step.keep.argmin()) // runner.model.d_head if isinstance(step.keep, Tensor) else np.nan
            vector = [] if step.values is None or step.which is None else step.values[step.which[item]].tolist()
            table.append((fact["relation"], fact["template"], step.site, step.layer, head, json.dumps(vector)))
    return pd.DataFrame(table, columns=["relation", "template", "site", "layer", "head", "vector"])


def repair_edits(table: pd.DataFrame, relation: str | None, request: dict[str, Any]) -> list[Edit]:
    relations = table["relation"].unique()
    if relation is None and len(relations) > 1:
        raise InputError(f"Each relation has its own repair. Give relation=, one of {some(relations)}.")
    require_choice("relation", name := relation or relations[0], relations)
    edits = []
    for step in table[table["relation"] == name].itertuples():
        where = {"layer": int(step.layer), "site": step.site, "position": "prompt_last"}
        vector = json.loads(step.vector)
        head = None if np.isnan(step.head) else int(step.head)
        edits.append(Edit.add(vector, **where) if vector else Edit.zero(head=head, **where))
    return [replace(edit, fitted_on=Format.recorded(request)) for edit in edits]
