"""lumos_mi: find where a language model holds a fact, and why it does not say it.

The names in `__all__` are the public interface. Each loads on first use, so importing is quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lumos_mi.core.version import VERSION

if TYPE_CHECKING:
    from lumos_mi.core.errors import LumosError, LumosWarning
    from lumos_mi.experiments.compare.steps import compare
    from lumos_mi.experiments.diary.steps import diary
    from lumos_mi.experiments.explain.steps import explain
    from lumos_mi.experiments.exposure.steps import count_exposure, query_infinigram
    from lumos_mi.experiments.plant.steps import plant
    from lumos_mi.experiments.reflect.steps import reflect
    from lumos_mi.experiments.study.steps import study
    from lumos_mi.facts.fact import Fact
    from lumos_mi.facts.factset import FactSet
    from lumos_mi.facts.grading import grade
    from lumos_mi.facts.load import load_facts
    from lumos_mi.facts.questions import make_questions
    from lumos_mi.models.direct import DirectEffects
    from lumos_mi.models.edits import Edit
    from lumos_mi.models.lens import Lens
    from lumos_mi.models.loading import load_model
    from lumos_mi.models.model import Model
    from lumos_mi.patching.knockout import knockout
    from lumos_mi.patching.patch import patch
    from lumos_mi.patching.result import Patching
    from lumos_mi.probes.arrays import probe_layers
    from lumos_mi.probes.fitted import Probe, load_probe
    from lumos_mi.probes.stores import probe
    from lumos_mi.probes.sweep import ProbeSweep
    from lumos_mi.runs.run import Run, load_run
    from lumos_mi.store.capture import capture
    from lumos_mi.store.reader import Store, open_store

__version__ = VERSION

_HOMES = {
    "Model": "models.model",
    "FactSet": "facts.factset",
    "Store": "store.reader",
    "Run": "runs.run",
    "ProbeSweep": "probes.sweep",
    "Probe": "probes.fitted",
    "Patching": "patching.result",
    "Lens": "models.lens",
    "DirectEffects": "models.direct",
    "Edit": "models.edits",
    "Fact": "facts.fact",
    "LumosError": "core.errors",
    "LumosWarning": "core.errors",
    "capture": "store.capture",
    "compare": "experiments.compare.steps",
    "count_exposure": "experiments.exposure.steps",
    "diary": "experiments.diary.steps",
    "explain": "experiments.explain.steps",
    "grade": "facts.grading",
    "knockout": "patching.knockout",
    "load_facts": "facts.load",
    "load_model": "models.loading",
    "load_probe": "probes.fitted",
    "load_run": "runs.run",
    "make_questions": "facts.questions",
    "open_store": "store.reader",
    "patch": "patching.patch",
    "plant": "experiments.plant.steps",
    "probe": "probes.stores",
    "probe_layers": "probes.arrays",
    "query_infinigram": "experiments.exposure.steps",
    "reflect": "experiments.reflect.steps",
    "study": "experiments.study.steps",
}

__all__ = [
    "DirectEffects",
    "Edit",
    "Fact",
    "FactSet",
    "Lens",
    "LumosError",
    "LumosWarning",
    "Model",
    "Patching",
    "Probe",
    "ProbeSweep",
    "Run",
    "Store",
    "capture",
    "compare",
    "count_exposure",
    "diary",
    "explain",
    "grade",
    "knockout",
    "load_facts",
    "load_model",
    "load_probe",
    "load_run",
    "make_questions",
    "open_store",
    "patch",
    "plant",
    "probe",
    "probe_layers",
    "query_infinigram",
    "reflect",
    "study",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lumos_mi' has no attribute {name!r}")
    return getattr(import_module(f"lumos_mi.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
