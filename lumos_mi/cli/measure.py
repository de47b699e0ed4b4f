"""The commands that measure: study, facts, capture and probe."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lumos_mi.cli import options as o
from lumos_mi.core.names import REPLY_TOKENS


def study(
    model: o.Model = "pythia-160m",
    facts: o.Facts = None,
    out: o.Out = None,
    store: Annotated[Path | None, Option(help="The activation file. By default, one in activations/.")] = None,
    wordings: o.Wordings = 1,
    options: o.Options = 4,
    max_answers: o.MaxAnswers = 100,
    whole_statements: o.WholeStatements = False,
    max_new_tokens: o.MaxNewTokens = REPLY_TOKENS,
    method: o.Method = "ridge",
    train: o.Train = None,
    untrained: Annotated[bool, Option("--untrained", help="Add a control with random weights.")] = False,
    pairs: Annotated[int, Option(min=0, help="Subject swaps to patch.")] = 32,
    seed: o.Seed = 0,
    overwrite: o.Overwrite = False,
    *,
    asking: o.PromptFlags,
    reading: o.FactFlags,
    loading: o.ModelFlags,
) -> None:
    """From facts to a report: capture, behaviour, probes, the gap ladder and patching."""
    chosen = reading.read(facts, seed)
    from lumos_mi.studies.study import study

    run = study(
        loading.later(model),
        chosen,
        o.run_folder(out, model, chosen.name),
        store=store,
        wordings=wordings,
        options=options,
        max_answers=max_answers,
        whole_statements=whole_statements,
        max_new_tokens=max_new_tokens,
        **vars(asking),
        method=method,
        train=train,
        untrained=untrained,
        pairs=pairs,
        seed=seed,
        overwrite=overwrite,
    )
    o.show(run)


def facts(
    source: Annotated[
        str | None, Argument(metavar="[FILE]", help="cities, us_cities, or a file or folder of facts.")
    ] = None,
    facts: Annotated[str | None, Option(help="The same as FILE.")] = None,
    seed: o.Seed = 0,
    *,
    reading: o.FactFlags,
) -> None:
    """Print what was read, as JSON lines."""
    from lumos_mi.core.files import plain

    chosen = reading.read(source or facts, seed)
    for row in chosen.to_frame().to_dict("records"):
        print(json.dumps(plain(row), ensure_ascii=not (sys.stdout.encoding or "").lower().startswith("utf")))


def capture(
    model: o.Model = "pythia-160m",
    facts: o.Facts = None,
    out: Annotated[Path | None, Option(help="The activation file. By default, one in activations/.")] = None,
    site: Annotated[list[str] | None, Option(help="resid_post by default. Repeatable.")] = None,
    layer: Annotated[list[int] | None, Option(help="All by default. Repeatable.")] = None,
    position: Annotated[list[str] | None, Option(help="A token role, such as prompt_last. Repeatable.")] = None,
    wordings: o.Wordings = 1,
    options: o.Options = 4,
    behavior: Annotated[bool, Option("--behavior", help="Also generate, and score whole answer sets.")] = False,
    max_answers: o.MaxAnswers = 100,
    whole_statements: o.WholeStatements = False,
    max_new_tokens: o.MaxNewTokens = REPLY_TOKENS,
    store_dtype: Annotated[str, Option(help="float32, or float16 for half the space.")] = "float32",
    seed: o.Seed = 0,
    overwrite: o.Overwrite = False,
    *,
    asking: o.PromptFlags,
    reading: o.FactFlags,
    loading: o.ModelFlags,
) -> None:
    """Store layerwise activations in an HDF5 file, and print its path."""
    chosen = reading.read(facts, seed)
    from lumos_mi.store.capture import capture

    store = capture(
        loading.later(model),
        chosen,
        out,
        sites=site or "resid_post",
        layers=layer or None,
        positions=position,
        wordings=wordings,
        options=options,
        behavior=behavior,
        max_answers=max_answers,
        whole_statements=whole_statements,
        max_new_tokens=max_new_tokens,
        **vars(asking),
        dtype=store_dtype,
        seed=seed,
        overwrite=overwrite,
    )
    print(store.path)


def probe(
    store: Annotated[Path, Argument(help="An activation file.")],
    out: o.Out = None,
    site: Annotated[str | None, Option(help="resid_post by default, or the file's only site.")] = None,
    position: Annotated[list[str] | None, Option(help="All that the file holds by default. Repeatable.")] = None,
    label: Annotated[str | None, Option(help="Classify this column of the facts instead.")] = None,
    method: o.Method = "ridge",
    train: o.Train = None,
    save_probes: Annotated[bool, Option("--save-probes", help="Also save the fitted probes.")] = False,
    chat: Annotated[bool | None, Option("--chat/--no-chat", help="Warn unless the file was captured so.")] = None,
    shots: Annotated[int | None, Option(min=0, help="Warn unless the file has this many worked examples.")] = None,
    system: Annotated[str | None, Option(help="Warn unless the file has this system text.")] = None,
    seed: o.Seed = 0,
    overwrite: o.Overwrite = False,
) -> None:
    """Probe every layer of an activation file. No model is loaded."""
    from lumos_mi.studies.probing import probe_run

    run = probe_run(
        store,
        o.run_folder(out, store.stem, "probes"),
        save_probes=save_probes,
        overwrite=overwrite,
        site=site,
        positions=position,
        label=label,
        method=method,
        train=train,
        chat=chat,
        shots=shots,
        system=system,
        seed=seed,
    )
    o.show(run)
