"""The commands that intervene: patch and explain."""

from typing import Annotated, Any

from typer import Option

from lumos_mi.cli import options as o
from lumos_mi.core.errors import InputError, require_choice
from lumos_mi.core.names import REPLY_TOKENS


def patch(
    model: o.Model = "pythia-160m",
    clean: Annotated[str | None, Option(help="The prompt that has the answer. Or give --facts.")] = None,
    corrupt: Annotated[str | None, Option(help="The prompt that lacks it. Or give --noise.")] = None,
    answer: Annotated[str | None, Option(help="The continuation to score.")] = None,
    foil: Annotated[str | None, Option(help="The continuation to set against it.")] = None,
    subject: Annotated[list[str] | None, Option(help="The clean prompt's subject, then the corrupt one's.")] = None,
    site: Annotated[
        str, Option(help="resid_pre, resid_mid, resid_post, attn_out, mlp_out, or z for heads.")
    ] = "resid_pre",
    direction: Annotated[str, Option(help="restore or corrupt.")] = "restore",
    layer: Annotated[list[int] | None, Option(help="All by default. Repeatable.")] = None,
    window: Annotated[int, Option(min=1, help="Layers patched together.")] = 1,
    position: Annotated[list[str] | None, Option(help="Patch only this role or index. Repeatable.")] = None,
    noise: Annotated[float | None, Option(help="Corrupt with this many deviations of noise. ROME's is 3.")] = None,
    draws: Annotated[int, Option(min=1, help="Draws of noise.")] = 10,
    metric: Annotated[str, Option(help="logprob or probability.")] = "logprob",
    method: Annotated[str, Option(help="exact, attribution, or knockout to cut attention instead.")] = "exact",
    confirm: Annotated[int, Option(min=0, help="Top cells of attribution to patch for real.")] = 10,
    pairs: Annotated[int, Option(min=1, help="How many of the facts to patch.")] = 64,
    answered: Annotated[bool, Option("--answered", help="Only facts that the model says.")] = False,
    min_gap: Annotated[float | None, Option(help="Flag pairs whose two scores differ by less.")] = None,
    memory_mb: Annotated[int, Option(min=1, help="Working memory for a batch of patches.")] = 1024,
    out: o.Out = None,
    seed: o.Seed = 0,
    overwrite: o.Overwrite = False,
    facts: Annotated[str | None, Option(help="A built-in set, a file or a folder.", rich_help_panel="Facts")] = None,
    stratum: Annotated[str | None, Option(help="Keep only this stratum.", rich_help_panel="Facts")] = None,
    *,
    asking: o.PromptFlags,
    reading: o.FactFlags,
    loading: o.ModelFlags,
) -> None:
    """Sweep patches over layers by token, role or head: for one pair of prompts, or for facts."""
    has_facts = bool(facts or reading.seen or reading.unseen)
    if (clean is not None) == has_facts:
        raise InputError("Give either --clean, with --corrupt and --answer, or --facts.")
    require_choice("method", method, ("exact", "attribution", "knockout"))
    source: Any = clean
    if has_facts:
        source = reading.read(facts, seed)
        source = source.filter(stratum=stratum) if stratum else source
    from lumos_mi.core.files import digest
    from lumos_mi.patching.knockout import knockout
    from lumos_mi.patching.patch import patch
    from lumos_mi.studies.patching import patch_run

    settings: dict[str, Any] = {"answer": answer, "foil": foil, "layers": layer, "window": window, "metric": metric}
    settings |= {"pairs": pairs, "answered": answered, "seed": seed}
    # The default folder is named after the settings, so defaults stay out of them.
    settings |= {name: value for name, value in vars(asking).items() if value != getattr(o.PromptFlags, name)}
    if method == "knockout":
        if corrupt or noise or position or len(subject or ()) > 1:
            raise InputError("Knockout has one prompt and at most one --subject: no --corrupt, --noise or --position.")
        settings["subject"] = subject[0] if subject else None
    else:
        settings |= {"corrupt": corrupt, "subjects": subject, "site": site, "direction": direction, "noise": noise}
        settings |= {"draws": draws, "method": method, "confirm": confirm, "min_gap": min_gap, "memory_mb": memory_mb}
        settings["positions"] = position and [int(p) if p.lstrip("-").isdecimal() else p for p in position]
    run = patch_run(
        knockout if method == "knockout" else patch,
        loading.later(model),
        source,
        o.run_folder(
            out, model, source.name if has_facts else "prompt", "patch", digest([clean, stratum, settings])[:6]
        ),
        overwrite=overwrite,
        **settings,
    )
    o.show(run)


def explain(
    model: o.Model = "pythia-160m",
    facts: o.Facts = None,
    out: o.Out = None,
    stratum: Annotated[
        str | None, Option(help="Whose diagnoses to test: the least exposed by default, or all.")
    ] = None,
    max_facts: Annotated[int, Option(min=1, help="The most held-out facts of a stratum to intervene on.")] = 400,
    controls: Annotated[int, Option(min=1, help="Random controls for each intervention.")] = 20,
    max_answers: o.MaxAnswers = 100,
    max_new_tokens: o.MaxNewTokens = REPLY_TOKENS,
    seed: o.Seed = 0,
    overwrite: o.Overwrite = False,
    *,
    asking: o.PromptFlags,
    reading: o.FactFlags,
    loading: o.ModelFlags,
) -> None:
    """Diagnose each fact that the model does not say, test the diagnoses, and offer a repair."""
    chosen = reading.read(facts, seed)
    from lumos_mi.studies.explain import explain

    run = explain(
        loading.later(model),
        chosen,
        o.run_folder(out, model, chosen.name, "explain"),
        stratum=stratum,
        max_facts=max_facts,
        controls=controls,
        max_answers=max_answers,
        max_new_tokens=max_new_tokens,
        **vars(asking),
        seed=seed,
        overwrite=overwrite,
    )
    o.show(run)
