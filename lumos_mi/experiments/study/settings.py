"""The options of `study`. A field here is also a keyword, a flag, a key of sweep files and a saved setting."""

from dataclasses import dataclass

from lumos_mi.core.settings import OnFacts, PathLike, option
from lumos_mi.patching.settings import MOST_PAIRS
from lumos_mi.probes.settings import Probing
from lumos_mi.store.settings import Scoring


@dataclass(frozen=True, kw_only=True)
class StudySettings(OnFacts, Probing, Scoring):
    """From facts to a report: replies, probes, gaps and patching."""

    store: PathLike | None = option(None, "The activation file. By default, one in activations/.", saved=False)
    untrained: bool = option(False, "Add a control with random weights. It doubles the capture and the probing.")
    pairs: int = option(32, "How many subject swaps to patch; 0 for none.", least=0, most=MOST_PAIRS)
    samples: int = option(
        0, "Sampled replies to each fact, to test consistency as a predictor of errors.", least=0, most=1000
    )
    judge: bool = option(False, "Have the model judge its replies, to test its verdict as a predictor of errors.")
