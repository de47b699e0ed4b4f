"""The options that say which model training starts from. A saved request holds them as an `Origin`."""

from dataclasses import dataclass
from functools import partial

from lumos_mi.core.settings import Overwriting, option

MOST_LAYERS, MOST_BATCH = 256, 1_000_000

training = partial(option, saved=False, panel="Training")


@dataclass(frozen=True, kw_only=True)
class Starting(Overwriting):
    scratch: bool | None = training(None, "Keep a named model's shape, but not its weights.", flag="--scratch")
    revision: str | None = training(None, "A hub branch or commit, such as step1000.")
    device: str | None = training(None, "cpu, cuda, cuda:1 or mps. By default, the best one present.")
    layers: int | None = training(None, "The depth of a new model.", most=MOST_LAYERS)
    width: int | None = training(None, "The width of a new model: a multiple of 32.", most=8192)
