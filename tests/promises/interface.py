"""The public interface as data. `python -m tests.promises.interface` adds what is new to the record."""

import inspect
from pathlib import Path

import typer

import lumos_mi as mi
from lumos_mi.cli.main import app

RECORD = Path(__file__).with_name("interface.txt")

# The methods and properties that the docs show.
MEMBERS = {
    mi.Circuit: "edges faithfulness heads plot to_frame",
    mi.DirectEffects: "plot to_frame",
    mi.Edit: "add erase mean project_out replace resample zero",
    mi.Explorer: "save widget",
    mi.FactSet: "filter sample to_frame",
    mi.Lens: "explore plot to_frame",
    mi.Model: "activations attention attribute describe edit generate lens logits parts sample score tokens width",
    mi.Patching: "explore plot to_frame",
    mi.Paths: "mlps",
    mi.Probe: "bias directions format predict save scores",
    mi.ProbeSweep: "explore fit fit_all held_out plot r2 to_frame",
    mi.Run: "explore figures plot repair story to_frame",
    mi.Store: "close facts format read rows scores to_activation_cache to_arrays",
    mi.TunedLens: "plot save to_frame",
}


def described(name, member):
    """`1:path?` is the second positional argument and is optional; `seed?` is by keyword only."""
    # Of the exported classes, users construct only Fact.
    if not callable(member) or (isinstance(member, type) and member is not mi.Fact):
        return name, set()
    own = [p for p in inspect.signature(member).parameters.values() if p.name != "self"]
    return name, {
        f"{index}:" * (p.kind < p.KEYWORD_ONLY) + p.name + "?" * (p.default is not p.empty or "VAR" in p.kind.name)
        for index, p in enumerate(own)
    }


def current():
    found = dict(described(f"mi.{name}", getattr(mi, name)) for name in mi.__all__)
    for owner, names in MEMBERS.items():
        found |= dict(described(f"{owner.__name__}.{name}", getattr(owner, name)) for name in names.split())
    for name, command in typer.main.get_command(app).commands.items():
        flags = {flag + "?" * (not p.required) for p in command.params for flag in (*p.opts, *p.secondary_opts)}
        found[f"lumos-mi {name}"] = flags
    return found


def recorded():
    lines = (line.partition(" =") for line in RECORD.read_text().splitlines())
    return {name: set(arguments.split()) for name, _, arguments in lines}


def breaks(old, new):
    """What a program written for `old` could trip over."""
    found = [f"{name} is gone" for name in old.keys() - new.keys()]
    for name in old.keys() & new.keys():
        found += [f"{name} lost {own}" for own in old[name] if not {own, f"{own}?"} & new[name]]
        found += [f"{name} now needs {own}" for own in new[name] - old[name] if not own.endswith("?")]
    return found


if __name__ == "__main__":
    if problems := breaks(recorded(), current()):
        raise SystemExit("\n".join(problems))
    RECORD.write_text("".join(" ".join([name, "=", *sorted(own)]) + "\n" for name, own in sorted(current().items())))
