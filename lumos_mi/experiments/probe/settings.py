"""The options of the command `probe`, beside those of the function."""

from dataclasses import dataclass

from lumos_mi.core.settings import Overwriting, PathLike, option
from lumos_mi.probes.settings import ProbeSettings


@dataclass(frozen=True, kw_only=True)
class ProbeRunSettings(ProbeSettings, Overwriting):
    out: PathLike | None = None
    save_probes: bool = option(False, "Also save the fitted probes.", saved=False)
