import json
import math
import os
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["LUMOS_MI_QUIET"] = "1"
os.environ["MPLBACKEND"] = "Agg"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.experiments.wording")

# How long each test file takes. `make test-seconds` measures it again.
SECONDS = Path(__file__).with_name("seconds.json")


def pytest_addoption(parser):
    parser.addoption("--record-seconds", action="store_true", help=f"Write each file's seconds to {SECONDS.name}.")


def pytest_configure(config):
    # As --no-loadscope-reorder. xdist would otherwise start with the files that have the most tests.
    config.option.loadscopereorder = False


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Figures are always built. Only tests marked `renders` pay for a report's layout, PDF, PNG and SVG."""
    with pytest.MonkeyPatch.context() as patched:
        if "renders" not in item.keywords:
            patched.setattr("lumos_mi.views.figure.Figure.render", lambda *_: b"")
            patched.setattr("lumos_mi.runs.report.fit", lambda figure: True)
        return (yield)


@pytest.fixture(autouse=True)
def _every_claim_has_a_twin(monkeypatch):
    """Of whatever run a test makes, but for one of a user's own claims."""
    from lumos_mi.runs.work import Work

    def checked(work, steps, analysed=Work._analysed):
        from calibration.case import kind
        from calibration.cases import CALIBRATED

        run = analysed(work, steps)
        lacking = {kind(claim.name) for claim in work.claims.tested} - CALIBRATED
        assert run.command == "own" or not lacking, f"Give {lacking} a null twin and a planted cause in calibration/."
        return run

    monkeypatch.setattr(Work, "_analysed", checked)


@pytest.fixture(scope="session")
def pythia():
    """Real pythia-70m, whose huge activations and attention scores show faults that random weights hide."""
    import lumos_mi as mi

    return mi.load_model("pythia-70m", device="cpu")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "pythia" in item.fixturenames:
            item.add_marker("slow")
    if hasattr(config, "workerinput"):
        # With the longest files first, the workers finish together. A new file may be long.
        seconds = json.loads(SECONDS.read_text())
        items.sort(key=lambda item: -seconds.get(item.nodeid.partition("::")[0], math.inf))


def pytest_sessionfinish(session):
    """Files that were not run keep their old figures."""
    config, measured = session.config, Counter()
    if config.option.record_seconds and not hasattr(config, "workerinput"):
        for reports in config.pluginmanager.get_plugin("terminalreporter").stats.values():
            for report in (own for own in reports if isinstance(own, pytest.TestReport)):
                measured[report.nodeid.partition("::")[0]] += report.duration
        seconds = json.loads(SECONDS.read_text()) | measured
        kept = {name: round(seconds[name]) for name in sorted(seconds) if (config.rootpath / name).exists()}
        SECONDS.write_text(json.dumps(kept, indent=0) + "\n")


def pytest_terminal_summary(terminalreporter):
    """A skipped test has checked nothing, so each is named, by its reason."""
    by_reason = {}
    for report in terminalreporter.stats.get("skipped", []):
        name = report.nodeid.rpartition("::")[2].partition("[")[0]
        by_reason.setdefault(report.longrepr[2].removeprefix("Skipped: "), set()).add(name)
    if by_reason:
        listed = (f"{', '.join(sorted(names))} ({reason})" for reason, names in by_reason.items())
        terminalreporter.write_line(f"Skipped: {'; '.join(listed)}")
