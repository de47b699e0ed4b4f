"""Run the tests on the oldest and on the newest transformers, scikit-learn and ipywidgets that pyproject.toml allows.

python -m tests.version_ends [oldest] [newest] [-- ARGUMENTS FOR PYTEST]

Each end is installed in a folder under build/, in front of this environment, which stays as it is.
"""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
LIBRARIES = ("transformers", "scikit-learn", "ipywidgets")
PIP = [sys.executable, "-m", "pip", "install", "--quiet"]


def pins(end):
    """The exact versions of one end, and of whatever those need in place of what is installed."""
    declared = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    wanted = [own for own in declared if own.name in LIBRARIES]
    if end == "oldest":
        wanted = [f"{own.name}=={bound.version}" for own in wanted for bound in own.specifier if bound.operator == ">="]
    plan = subprocess.check_output([*PIP, "--dry-run", "--upgrade", "--report", "-", *map(str, wanted)])
    return [f"{own['metadata']['name']}=={own['metadata']['version']}" for own in json.loads(plan)["install"]]


def run(end, arguments):
    versions = pins(end)
    print(f"The {end} end: {', '.join(versions) or 'what is installed'}", flush=True)
    folder = ROOT / "build" / "-".join([end, *(pin for pin in versions if pin.startswith(LIBRARIES))])
    if versions and not folder.exists():
        subprocess.run([*PIP, "--no-deps", "--target", folder, *versions], check=True)
    # The libraries behind the folder would still announce their plugins to pytest.
    environment = os.environ | {"PYTHONPATH": str(folder), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "xdist.plugin", *(arguments or ["-n", "2", "--dist", "loadfile"])]
    return subprocess.call(command, cwd=ROOT, env=environment)


if __name__ == "__main__":
    given = sys.argv[1:]
    split = given.index("--") if "--" in given else len(given)
    sys.exit(max(run(end, given[split + 1 :]) for end in given[:split] or ["oldest", "newest"]))
