import os

import pytest
from hypothesis import settings

os.environ["LUMOS_MI_QUIET"] = "1"
os.environ["MPLBACKEND"] = "Agg"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _blank_figure_files(request, monkeypatch):
    """Figures are still built and laid out. Only tests marked `renders` pay for their PDF, PNG and SVG."""
    if "renders" not in request.keywords:
        monkeypatch.setattr("lumos_mi.views.figure.Figure.render", lambda *_: b"")


@pytest.fixture(scope="session")
def pythia():
    """Real pythia-70m, whose huge activations and attention scores show faults that random weights hide."""
    import lumos_mi as mi

    return mi.load_model("pythia-70m", device="cpu")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "pythia" in item.fixturenames:
            item.add_marker("slow")


def pytest_terminal_summary(terminalreporter):
    """A skipped test has checked nothing, so each is named, by its reason."""
    by_reason = {}
    for report in terminalreporter.stats.get("skipped", []):
        name = report.nodeid.rpartition("::")[2].partition("[")[0]
        by_reason.setdefault(report.longrepr[2].removeprefix("Skipped: "), set()).add(name)
    if by_reason:
        listed = (f"{', '.join(sorted(names))} ({reason})" for reason, names in by_reason.items())
        terminalreporter.write_line(f"Skipped: {'; '.join(listed)}")
