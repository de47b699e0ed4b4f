"""What a diary run trains: the diaries, the model and the schedule, from a preset and the user's settings."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from math import isqrt
from typing import Any

from torch.nn import ModuleList

from lumos_mi.core.errors import InputError
from lumos_mi.core.names import NEVER_SEEN
from lumos_mi.experiments.diary import diaries
from lumos_mi.experiments.diary.diaries import ATTRIBUTES, Design, Diarist
from lumos_mi.experiments.diary.recall import Language
from lumos_mi.experiments.diary.settings import PRESETS
from lumos_mi.training.batches import Example, Mix
from lumos_mi.training.start import Origin
from lumos_mi.training.trainer import Recipe

# A saved request has these as None unless they are on, and older ones lack them.
_LATER = ("hold_last", "packed", "small_vocabulary")


@dataclass(frozen=True)
class Schedule:
    """As `diary` describes them. `compact` gives a new model one token for each phrase, and sequential blocks."""

    equal_exposure: bool = False
    recalls_per_step: int = 0
    recalls_from: float = 0.0
    checkpoints: bool = False
    compact: bool = False
    hold_last: bool = False
    packed: bool = False
    small_vocabulary: bool = False


@dataclass(frozen=True)
class Benchmark:
    """The diaries, the model to start from, how it is trained, and on which kinds of document."""

    design: Design
    origin: Origin
    recipe: Recipe
    setups: Sequence[str]
    schedule: Schedule
    keep_last: bool | None = None

    @classmethod
    def of(cls, given: dict[str, Any]) -> "Benchmark":
        """`given` has the settings that are not None."""
        chosen = PRESETS[given.get("preset", "shared-names")] | given
        if "max_attributes" in given and "attributes" not in given and given["max_attributes"] != 1:
            chosen["attributes"] = ATTRIBUTES
        if "max_attributes" not in given and isinstance(attributes := given.get("attributes"), Mapping):
            chosen["max_attributes"] = min(chosen["max_attributes"], len(attributes))
        if chosen.get("name_sharing", 1) is None:
            chosen["name_sharing"] = isqrt(max(int(chosen["diarists"]), 1))
        if not chosen.get("recalls_per_step") and chosen.pop("recalls_from", 0) and given.get("recalls_from"):
            raise InputError("recalls_from delays the recalls that recalls_per_step adds. Give that too, such as 8.")

        def made(kind: Any) -> Any:
            return kind(**{field.name: chosen[field.name] for field in fields(kind) if field.name in chosen})

        size = chosen.get("layers"), chosen.get("width")
        origin = Origin.of(
            chosen.get("model", "neox"), chosen.get("revision"), chosen.get("scratch", False), size, chosen["size"]
        )
        chosen.setdefault("checkpoints", chosen.get("compact", False) and origin.layers is not None)
        if not chosen.get("recalls_from") and chosen.pop("hold_last", False) and given.get("hold_last"):
            raise InputError("hold_last lasts until the recalls join. Set recalls_from and recalls_per_step above 0.")
        setups = [asked] if isinstance(asked := chosen.get("setups") or diaries.SETUPS, str) else asked
        listed = [setup for setup in diaries.SETUPS if setup in setups]
        return cls(made(Design), origin, made(Recipe), listed, made(Schedule), chosen.get("keep_last") or None)

    def record(self) -> dict[str, Any]:
        """What a saved request holds. A plain schedule is None."""
        schedule = asdict(self.schedule) | {name: getattr(self.schedule, name) or None for name in _LATER}
        return asdict(self) | {"schedule": None if self.schedule == Schedule() else schedule}

    def held_back(self, hf: Any) -> list[str]:
        """With `hold_last`, the names of the last block's weights."""
        if not self.schedule.hold_last:
            return []
        blocks = [
            own for own in hf.modules() if isinstance(own, ModuleList) and len(own) == hf.config.num_hidden_layers
        ]
        last = set(blocks[-1][-1].parameters())
        return [name for name, weight in hf.named_parameters() if weight in last]

    def lessons(self, language: Language, people: Sequence[Diarist], setup: str) -> tuple[list[Example], Mix | None]:
        """The examples that make an epoch, and how they are mixed."""
        late: list[Example] = []
        schedule, examples, weights = self.schedule, [], []
        for person in (person for person in people if person.split != NEVER_SEEN):
            own = language.examples([person], setup)
            count = len(person.entries) if setup == "standard" else 1
            recalls, diary = own[:-count], own[-count:]
            if schedule.recalls_per_step:
                late, recalls = late + recalls, []
            examples += recalls + diary
            weights += [1.0] * len(recalls) + [1 / count] * count
        if not (schedule.equal_exposure or schedule.recalls_per_step):
            return examples, None
        drawn = weights if schedule.equal_exposure else ()
        return examples, Mix(drawn, late, schedule.recalls_per_step, schedule.recalls_from)


def as_given(request: dict[str, Any]) -> dict[str, Any]:
    """The settings that would make a saved request again."""
    origin = {"model" if name == "name" else name: value for name, value in request["origin"].items()}
    schedule = request.get("schedule") or asdict(Schedule())
    schedule = schedule | {name: bool(schedule.get(name)) for name in _LATER}
    rest = {"setups": request["setups"], "keep_last": request.get("keep_last")}
    return request["design"] | request["recipe"] | origin | schedule | rest
