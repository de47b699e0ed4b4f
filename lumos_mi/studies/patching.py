"""One patching sweep, saved as a run folder."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from lumos_mi.facts.factset import FactSet
from lumos_mi.models.loading import as_model
from lumos_mi.patching.result import Patching
from lumos_mi.report.patching import sweep_findings
from lumos_mi.studies.run import Run, check_folder, describe_facts, run_settings, save_run


def patch_run(
    sweep: Callable[..., Patching], model: Any, clean: str | FactSet, out: Path, *, overwrite: bool, **settings: Any
) -> Run:
    """`sweep` is `patch` or `knockout`, and `settings` are its keywords."""
    started = time.monotonic()
    request: dict[str, Any] = {"command": "patch", "sweep": sweep.__name__, "settings": settings}
    request |= {"facts": describe_facts(clean)} if isinstance(clean, FactSet) else {"prompt": clean}
    check_folder(out, request, overwrite=overwrite)

    def checked_model() -> Any:
        loaded = as_model(model)
        request["model"] = loaded.describe()
        check_folder(out, request, overwrite=overwrite)
        return loaded

    # The sweep checks its arguments before it asks for the model.
    result = sweep(partial(checked_model), clean, **settings)
    tables = {"patching": result.to_frame(), "agreement": result.agreement, "pairs": result.pairs}
    tables |= {"per_pair": result.to_frame(per_example=True), "confirmed": result.confirmed}
    return save_run(Run("patch", tables, tuple(sweep_findings(tables)), (), run_settings(request, started), out))
