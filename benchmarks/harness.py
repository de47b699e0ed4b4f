"""Timing rivals in turn, so that a busy moment on the machine falls on all of them alike."""

import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any


def race(
    runners: Mapping[str, Callable[[], Any]],
    repeats: int,
    *,
    warm: bool = True,
    between: Callable[[], Any] = lambda: None,
) -> tuple[dict[str, list[float]], dict[str, Any]]:
    """Each runner's times and its result. With `warm`, a first round warms up. Neither it nor `between` is timed."""
    results = {name: run() for name, run in runners.items() if warm}
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(repeats):
        for name, run in runners.items():
            between()
            started = time.perf_counter()
            results[name] = run()
            times[name].append(time.perf_counter() - started)
    return times, results


def report(times: Mapping[str, list[float]], errors: Mapping[str, float], tolerance: float) -> None:
    """Print a Markdown table against the first runner, and fail if any result disagrees."""
    ours = statistics.median(next(iter(times.values())))
    print("| | Median | Range | Against the first | Largest difference |\n|---|---|---|---|---|")
    for name, own in times.items():
        median = statistics.median(own)
        print(
            f"| {name} | {median:.3f} s | {min(own):.3f} to {max(own):.3f} | {median / ours:.1f} | {errors[name]:.0e} |"
        )
    print(flush=True)
    if wrong := [name for name, error in errors.items() if not error <= tolerance]:
        raise SystemExit(f"Results differ by more than {tolerance}: {wrong}")


def best_product_rate(width: int) -> float:
    """The operations a second of one linear layer on 1,024 rows, on the best of the kernels that lumos_mi has."""
    # Imported here, since some scripts measure the memory of steps that need no torch.
    import torch

    layer, states = torch.nn.Linear(width, 4 * width), torch.randn(1024, width)

    def onednn(weight: torch.Tensor) -> None:
        torch.ops.mkldnn._linear_pointwise(states, weight, layer.bias, "none", [], "")

    with torch.no_grad():
        packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight, len(states))
        ways = {
            "default": lambda: layer(states),
            "oneDNN": lambda: onednn(layer.weight),
            "packed": lambda: onednn(packed),
        }
        times, _ = race(ways, 2 + 2**24 // width**2)
    return 2 * 1024 * layer.weight.numel() / min(map(statistics.median, times.values()))


@contextmanager
def default_kernels() -> Iterator[None]:
    """Run lumos_mi on the same matrix kernels as its rivals, to show what its design alone gains."""
    os.environ["LUMOS_MI_ONEDNN"] = "0"
    try:
        yield
    finally:
        del os.environ["LUMOS_MI_ONEDNN"]
