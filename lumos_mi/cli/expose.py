"""The commands that find out, or fix, how often a model met each fact: exposure and plant."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from lumos_mi.cli import options as o
from lumos_mi.core.errors import InputError, LumosError

_scan = partial(Option, rich_help_panel="Scanning a corpus")
_ask = partial(Option, rich_help_panel="Asking infini-gram")


def exposure(
    more: Annotated[
        list[str] | None, Argument(metavar="[FILES]...", help="More of the corpus, as a shell's glob gives.")
    ] = None,
    facts: o.Facts = None,
    model: Annotated[str | None, Option(help="Whose training data this is. It chooses the index.")] = None,
    window: Annotated[
        int | None, Option(help="How close two names must be: 400 characters in a scan, 100 tokens for infini-gram.")
    ] = None,
    out: o.Out = None,
    seed: o.Seed = 0,
    overwrite: o.Overwrite = False,
    relation: o.Relation = None,
    strata_within: o.StrataWithin = None,
    bins: o.Bins = None,
    limit: o.Limit = None,
    corpus: Annotated[list[str] | None, _scan(help="A file, folder, glob or fsspec URL. Repeatable.")] = None,
    ignore_case: Annotated[bool, _scan("--ignore-case", help='Let "reading" match "Reading".')] = False,
    share: Annotated[
        float | None, _scan(help="How much of the model's training data the corpus is. With 1, a zero is unseen.")
    ] = None,
    sample: Annotated[float | None, _scan(help="Count only this share of the documents, and estimate.")] = None,
    passages: Annotated[int | None, _scan(help="Passages to keep for each fact: 3 by default.")] = None,
    text_field: Annotated[str | None, _scan(help="The field or column with the text: text by default.")] = None,
    text_unit: Annotated[
        str | None, _scan(help="A document of plain text: line (the default), paragraph or file.")
    ] = None,
    workers: Annotated[int | None, _scan(help="Local processes: by default one for each core.")] = None,
    scheduler: Annotated[str | None, _scan(help="A Dask scheduler's address, to scan on its workers.")] = None,
    index: Annotated[str | None, _ask(help="An index's name, or auto for the one that fits --model.")] = None,
    api_url: Annotated[str | None, _ask(help="The service. By default, the public one.")] = None,
    cache: Annotated[Path | None, _ask(help="The file of cached answers: by default in ~/.cache/lumos_mi.")] = None,
) -> None:
    """Count how often each fact appears, in a corpus or through infini-gram. Give the result to --counts."""
    paths = [*(corpus or ()), *(more or ())]
    if bool(paths) == (index is not None):
        raise InputError("Give either --corpus, with files to scan, or --index, with an infini-gram index or auto.")
    scanning = _given(ignore_case=ignore_case or None, share=share, sample=sample, passages=passages)
    scanning |= _given(text_field=text_field, text_unit=text_unit, workers=workers, scheduler=scheduler)
    if stray := list(_given(api_url=api_url, cache=cache) if paths else scanning):
        raise InputError(f"--{stray[0].replace('_', '-')} does not go with {'--corpus' if paths else '--index'}.")
    chosen = o.FactFlags(relation=relation, limit=limit).read(facts, seed)
    from lumos_mi.studies.exposure import count_exposure, query_infinigram

    shared = _given(model=model, window=window, bins=bins, strata_within=strata_within, overwrite=overwrite)
    shared["out"] = o.run_folder(out, chosen.name, "exposure")
    if index is None:
        run = count_exposure(chosen, paths, seed=seed, **scanning, **shared)
    else:
        run = query_infinigram(chosen, index, **_given(url=api_url, cache=cache), **shared)
    o.show(run)
    print(f"Counts: {shared['out'] / 'exposure.csv'}")
    if not run.to_frame()["complete"].all():
        raise LumosError("The counts were written, but are incomplete. Mend what the notes name, and run this again.")


def _given(**flags: Any) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def plant(
    model: Annotated[
        str, Option(help="olmo2, neox or opt for a small new model, or one to train further, such as pythia-14m.")
    ] = "olmo2",
    out: o.Out = None,
    facts_per_dose: Annotated[int, Option(help="They are shared equally among up to 20 cities.")] = 200,
    doses: Annotated[str, Option(help="How many sentences state a fact, for each stratum.")] = "0,1,2,4,8,16,32,64",
    scratch: Annotated[bool, Option("--scratch", help="Keep a named model's shape, but not its weights.")] = False,
    revision: Annotated[str | None, Option(help="A hub branch or commit, such as step1000.")] = None,
    layers: Annotated[int | None, Option(help="Of a new model: 4 by default.")] = None,
    width: Annotated[int | None, Option(help="Of a new model: 128 by default.")] = None,
    learning_rate: Annotated[float, Option(help="AdamW's highest rate.")] = 1e-3,
    batch_size: Annotated[int, Option(help="Sentences in a step, over all processes.")] = 32,
    verify: Annotated[bool, Option("--verify", help="Also teach it to answer and to judge, for reflect.")] = False,
    pairs: Annotated[int, Option(min=0, help="Subject swaps to patch.")] = 32,
    seed: o.Seed = 0,
    overwrite: o.Overwrite = False,
) -> None:
    """Invent facts, train them into a model at known doses, and study them by dose."""
    numbers = [dose.strip() for dose in doses.split(",")]
    if not all(dose.isdecimal() for dose in numbers):
        raise InputError(f"--doses takes whole numbers with commas between them, such as 0,4,16, not {doses!r}.")
    o.quiet_transformers()
    from lumos_mi.studies.plant import plant

    run = plant(
        model,
        out,
        facts_per_dose=facts_per_dose,
        doses=list(map(int, numbers)),
        scratch=scratch,
        revision=revision,
        layers=layers,
        width=width,
        learning_rate=learning_rate,
        batch_size=batch_size,
        verify=verify,
        pairs=pairs,
        seed=seed,
        overwrite=overwrite,
    )
    o.show(run)
