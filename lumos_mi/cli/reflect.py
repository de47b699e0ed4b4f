"""The command for knowledge states and self-reflection."""

from typing import Annotated

from typer import Option

from lumos_mi.cli import options as o


def reflect(
    model: o.Model = "smollm2-135m-instruct",
    facts: o.Facts = None,
    out: o.Out = None,
    mode: Annotated[
        list[str] | None,
        Option(help="zero_shot (the default), few_shot, zero_shot_cot, few_shot_cot or all. Repeatable."),
    ] = None,
    samples: Annotated[int, Option(min=0, help="Sampled answers to each question, beside the greedy one.")] = 10,
    reasoning_samples: Annotated[
        int | None, Option(min=0, help="The same for a chain of thought, if it differs.")
    ] = None,
    reasoning_tokens: Annotated[int, Option(min=1, help="The longest chain of thought.")] = 128,
    temperature: Annotated[float, Option(help="For the samples.")] = 1.0,
    seed: o.Seed = 0,
    overwrite: o.Overwrite = False,
    *,
    asking: o.PromptFlags,
    reading: o.FactFlags,
    loading: o.ModelFlags,
) -> None:
    """Answer multiple-choice questions, place each in a knowledge state, and have the model judge its answers."""
    chosen = reading.read(facts, seed)
    from lumos_mi.studies.reflect import reflect

    run = reflect(
        loading.later(model),
        chosen,
        o.run_folder(out, model, chosen.name, "reflect"),
        modes=mode or "zero_shot",
        samples=samples,
        reasoning_samples=reasoning_samples,
        reasoning_tokens=reasoning_tokens,
        temperature=temperature,
        **vars(asking),
        seed=seed,
        overwrite=overwrite,
    )
    o.show(run)
