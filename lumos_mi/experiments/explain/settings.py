"""The options of `explain`."""

from dataclasses import dataclass

from lumos_mi.core.settings import OnFacts, option
from lumos_mi.store.settings import Answering


@dataclass(frozen=True, kw_only=True)
class ExplainSettings(OnFacts, Answering):
    """Diagnose each fact that is not said, test that, and offer a repair."""

    stratum: str | None = option(None, "Whose diagnoses to test: by default the least exposed stratum's; or all.")
    max_facts: int = option(
        400,
        "The most held-out facts of each stratum to test diagnoses and repairs on; 0 for none.",
        least=0,
        most=1_000_000,
    )
    controls: int = option(20, "Random controls for each intervention. They take most of the time.", least=1, most=1000)
    route_facts: int = option(
        64, "The most facts of a stratum on which to follow the answer's route; 0 for none.", least=0, most=100_000
    )
