"""Each notebook's code, top to bottom, at a small size. Its results are then got again in another way."""

import ast
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import lumos_mi as mi
from tests.experiments.wording import assert_worded

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
SMALL = {"LIMIT": 96, "PAIRS": 3, "CONTROLS": 1}
SMALL["DIARIES"] = {"diarists": 60, "max_entries": 2, "layers": 2, "width": 32, "epochs": 2, "setups": "standard"}
SMALL["CONDITIONS"] = {"max_new_tokens": 3, "pairs": 3, "max_facts": 12, "controls": 2}
OWN_SETTINGS = {
    "00_start": {"LIMIT": 72},
    "01_patching": {"MODEL": "gpt2", "PAIRS": 4},
    "02_conditions": {"MODEL": "pythia-70m", "DTYPE": "float32", "LIMIT": 240},
    "04_features": {"CITIES": 600, "STEPS": 300},
}


def run_notebook(path):
    """Its variables, and under `shown` the value of each cell that ends in an expression."""
    settings, *cells = ("".join(c["source"]) for c in json.loads(path.read_text())["cells"] if c["cell_type"] == "code")
    names, shown = {}, []
    exec(settings, names)
    names |= SMALL | {"MODEL": "pythia-14m"} | OWN_SETTINGS.get(path.stem, {})
    for cell in cells:
        *opening, last = ast.parse(cell).body
        exec(ast.unparse(opening), names)
        if isinstance(last, ast.Expr):
            shown.append(eval(ast.unparse(last), names))
        else:
            exec(ast.unparse(last), names)
    return SimpleNamespace(**names, shown=shown)


def shown_of(notebook, kind):
    return [value for value in notebook.shown if isinstance(value, kind)]


def check_diaries(notebook):
    run, rows = notebook.run, notebook.run.to_frame("per_diarist")
    assert (rows["split"] != "never_seen").sum() == SMALL["DIARIES"]["diarists"]
    assert list(rows["truth"].str.count("diary entry")) == list(rows["entries"])
    assert set(rows["entries"]) == {1, 2}
    scores = {"exact_match": rows["recalled"] == rows["truth"]}
    scores["count_accuracy"] = rows["recalled_entries"] == rows["entries"]
    scores |= {name: rows["outcome"] == name for name in ("too_few", "too_many", "malformed", "cut_off")}
    expected = pd.DataFrame(scores).groupby(rows["split"]).mean()
    table = run.to_frame().set_index("split").loc[expected.index, expected.columns]
    assert table.to_numpy() == pytest.approx(expected.to_numpy())

    # The saved model, asked through the public interface, begins the recall that was scored.
    model, diarist = mi.load_model(run.path / "model-standard", bos=True), rows.query("split == 'test'").iloc[0]
    (opening,) = model.generate(f"Recall all of {diarist['name']}'s diary entries, in order.", 4)
    assert opening.strip()
    assert diarist["recalled"].strip().startswith(opening.strip())


def check_start(notebook):
    rows = notebook.run.to_frame("per_fact")
    picks = [bar.get_height() for bar in notebook.figure.axes[0].patches][3::6]
    assert picks == pytest.approx(rows.groupby("stratum")["picks"].mean()[["rare", "common"]].tolist())
    assert [view.data["kind"] for view in shown_of(notebook, mi.Explorer)] == ["prompt", "rows"]


def check_circuits(notebook):
    """Even four pairs show the strongest of each of Wang et al.'s groups."""
    assert {(9, 6), (9, 9)} <= set(notebook.name_movers)
    assert set(notebook.negative_movers) == {(10, 7), (11, 10)}
    assert len({(7, 3), (7, 9), (8, 6), (8, 10)} & set(notebook.inhibitors)) >= 2
    assert (9, 9) in notebook.circuit.heads
    assert notebook.circuit.faithfulness > 0.5 > notebook.circuit.to_frame()["faithfulness"][1:].max()


def check_conditions(notebook):
    model, rows = notebook.model, notebook.replies.query("condition == 'false_context'").dropna(subset="lost")
    texts = list(rows["model_input"])
    assert texts == [f"<|endoftext|>{notebook.ask(*pair)}" for pair in zip(rows["subject"], rows["hint"], strict=True)]
    lost = [
        not said.startswith(f" {state}") for said, state in zip(model.generate(texts, 2), rows["object"], strict=True)
    ]
    table = notebook.run.to_frame().set_index(["condition", "stratum"])
    assert table.loc[("false_context", "all"), ["known", "lost"]].tolist() == pytest.approx([len(lost), np.mean(lost)])


CHECKS = {
    "00_start": check_start,
    "01_patching": check_circuits,
    "02_conditions": check_conditions,
    "03_diaries": check_diaries,
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::lumos_mi.LumosWarning")
# test_recipes.py runs the notebook of features, whose dictionary it needs.
@pytest.mark.parametrize("path", [own for own in NOTEBOOKS if own.stem != "04_features"], ids=lambda path: path.stem)
def test_notebook_gives_the_right_values(path):
    notebook = run_notebook(path)
    if path.stem != "01_patching":
        assert (notebook.run.path / "report.html").is_file()
        assert "<img" in notebook.run._repr_html_()
        assert_worded(notebook.run)
    CHECKS[path.stem](notebook)
    assert any(Path().glob("*.pdf"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_small_and_has_its_output(path):
    cells = [cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]
    assert all(cell["execution_count"] for cell in cells) and path.stat().st_size < 400 * 1024
