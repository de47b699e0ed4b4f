"""One patching sweep, saved as a run folder."""

import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import pandas as pd

from lumos_mi.facts.factset import FactSet
from lumos_mi.models.generation import generate
from lumos_mi.models.loading import as_model
from lumos_mi.models.model import Model, end_tokens
from lumos_mi.patching.result import Patching
from lumos_mi.prompts.prompt import Prompt
from lumos_mi.report.patching import sweep_findings
from lumos_mi.studies.run import Run, check_folder, describe_facts, run_settings, save_run

_SHOWN_TOKENS = 16


def patch_run(
    sweep: Callable[..., Patching], model: Any, clean: str | FactSet, out: Path, *, overwrite: bool, **settings: Any
) -> Run:
    """`sweep` is `patch` or `knockout`, and `settings` are its keywords."""
    started = time.monotonic()
    request: dict[str, Any] = {"command": "patch", "sweep": sweep.__name__, "settings": settings}
    request |= {"facts": describe_facts(clean)} if isinstance(clean, FactSet) else {"prompt": clean}
    check_folder(out, request, overwrite=overwrite)

    @cache
    def checked_model() -> Model:
        loaded = as_model(model)
        request["model"] = loaded.describe()
        if isinstance(clean, FactSet):
            prompt = Prompt.of(loaded, settings.get("chat"), settings.get("system"), settings.get("shots", 0))
            request.update({"format": None} | prompt.request())
        check_folder(out, request, overwrite=overwrite)
        return loaded

    # The sweep checks its arguments before it asks for the model.
    result = sweep(partial(checked_model), clean, **settings)
    tables = {"patching": result.to_frame(), "agreement": result.agreement, "pairs": result.pairs}
    tables |= {"per_pair": result.to_frame(per_example=True), "confirmed": result.confirmed}
    tables["example"] = _example(checked_model(), result)
    return save_run(Run("patch", tables, tuple(sweep_findings(tables)), (), run_settings(request, started), out))


def _example(model: Model, result: Patching) -> pd.DataFrame:
    """The first clean prompt, with the model's reply to it."""
    row, pair, ends = result.first_prompt, result.pairs.iloc[0], end_tokens(model)
    assert row is not None
    most = min(_SHOWN_TOKENS, model.encoder.room(row) + 1)
    (tokens,) = generate(model.engine, [row], most, lambda _, made: made[-1] in ends)
    said = model.encoder.decode([token for token in tokens if token not in ends], after=row.ids)
    options = " | ".join(filter(None, [pair["object"], pair.get("foil")]))
    return pd.DataFrame(
        [{"model_input": model.encoder.decode(row.ids), "said": said, "object": pair["object"], "options": options}]
    )
