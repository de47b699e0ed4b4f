"""Each notebook's code, top to bottom, at a small size."""

import json
from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
SMALL = {"LIMIT": 96, "PAIRS": 3, "CONTROLS": 1}
SMALL["PLANTING"] = {"facts_per_dose": 40, "doses": [2, 8], "layers": 2, "width": 32, "batch_size": 128, "pairs": 0}
SMALL["DIARIES"] = {"diarists": 60, "max_entries": 2, "layers": 2, "width": 32, "epochs": 2, "setups": "standard"}
SMALL["ASKING"] = {"modes": ["few_shot", "few_shot_cot"], "samples": 0, "reasoning_tokens": 2}


@pytest.mark.filterwarnings("ignore::lumos_mi.LumosWarning")
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs(path):
    settings, *cells = ("".join(c["source"]) for c in json.loads(path.read_text())["cells"] if c["cell_type"] == "code")
    names = {}
    exec(settings, names)
    names |= SMALL | {"MODEL": "local" if "olmo2" in path.stem else "pythia-14m"}
    for cell in cells:
        exec(cell, names)
    assert (names["run"].path / "report.html").is_file()
    assert "<img" in names["run"]._repr_html_()
