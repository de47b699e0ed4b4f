"""What a run with diagnoses can do beyond its tables. Opening one needs no torch."""

import json
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from lumos_mi.core.errors import InputError, require_choice, some, warn
from lumos_mi.prompts.rows import Format
from lumos_mi.runs.run import Run
from lumos_mi.runs.words import each
from lumos_mi.views.figure import Figure, Size
from lumos_mi.views.panels import Names, drawn

if TYPE_CHECKING:
    from lumos_mi.models.edits import Edit


class DiagnosedRun(Run):
    """The result of `study` or `plant`."""

    def story(
        self, subject: str, relation: str | None = None, *, model: Any = None, size: Size = None, panels: Names = None
    ) -> Figure:
        """One fact's story: what was said, its diagnosis, and its probe and lens trajectories.

        Given the run's model, it adds the answer's rank among all tokens, a causal trace and a knockout.
        """
        from lumos_mi.experiments.explain.story import tell

        if "per_diagnosis" not in self.tables:
            raise InputError("This run has no diagnoses, since its questions have no options.")
        return drawn(
            lambda: tell(self.tables, self.settings["request"], subject, relation, model), None, size, panels=panels
        )


class ExplainRun(DiagnosedRun):
    """The result of `explain`."""

    def repair(self, relation: str | None = None) -> list["Edit"]:
        """The best repair that does no damage to unrelated text, as edits for `model.edit`; or else no edits.

        They warn if used in another format than the run's.
        """
        from lumos_mi.models.edits import Edit

        if "repair_edits" not in self.tables:
            raise InputError("This run has no repair, since max_facts was 0.")
        table, edits = self.tables["repair_edits"], []
        if table.empty:
            warn("No repair is offered, since every one damages unrelated text. See the table 'repairs'.")
            return []
        if not self.tables["repairs"].query("chosen")["claimed"].any():
            warn("This repair is not shown to help on any stratum. See the table 'repairs'.")
        if relation is None and len(relations := table["relation"].unique()) > 1:
            raise InputError(f"Each relation has its own repair. Give relation=, one of {some(relations)}.")
        require_choice("relation", name := relation or table["relation"].iloc[0], table["relation"].unique())
        for step in each(table, relation=name):
            place = {"layer": int(step["layer"]), "site": step["site"], "position": "prompt_last"}
            vector, head = json.loads(step["vector"]), None if np.isnan(step["head"]) else int(step["head"])
            edits.append(Edit.add(vector, **place) if vector else Edit.zero(head=head, **place))
        return [replace(edit, fitted_on=Format.recorded(self.settings["request"])) for edit in edits]
