"""The options of `probe`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from lumos_mi.core.errors import InputError
from lumos_mi.core.settings import Seeded, option

ProbeMethod = Literal["ridge", "logistic", "mean_difference", "mlp"]


@dataclass(frozen=True, kw_only=True)
class Probing(Seeded):
    method: ProbeMethod | Any = option(
        "ridge", "The kind of probe. Ridge is fast. In Python, also any scikit-learn classifier.", flag_type=str
    )
    train: Any = option(None, "Train probes on this stratum alone, such as common, and score all.", flag_type=str)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.method, str) or hasattr(self.method, "fit")):
            raise InputError(f"method is one name, or a scikit-learn estimator, and not {str(self.method)[:60]}.")

    def saved(self) -> dict[str, Any]:
        train = self.train.tolist() if hasattr(self.train, "tolist") else self.train
        train = str(train) if isinstance(train, set | frozenset | range | slice) else train
        return super().saved() | {"method": str(self.method), "train": train}


@dataclass(frozen=True)
class ProbeSettings(Probing):
    store: Any
    _: KW_ONLY
    site: str | None = option(None, "By default resid_post, or the file's only site.")
    positions: int | str | Sequence[int | str] | None = option(
        None, "By default all that the file holds.", flag="--position", flag_type=list[str]
    )
    label: Any = option(None, "Classify this column of the facts instead, or these values.", flag_type=str)
    numeric: bool | None = option(
        None, "Regress on the label as a quantity. By default, if it is numbers that are too varied to be classes."
    )
    test: Any = option(None, "The rows to score, in one split instead of five. Python only.", flag=False, saved=False)
    untrained: Any = option(
        None, "The same capture with random weights, as a control. Python only.", flag=False, saved=False
    )
    chat: bool | None = option(None, "Refuse a file unless it was captured so.", saved=False)
    shots: int | None = option(
        None, "Refuse a file unless it has this many worked examples.", least=0, most=1000, saved=False
    )
    system: str | None = option(None, "Refuse a file unless it has this system text.", saved=False)
