"""Rules of the design that import-linter cannot see."""

import ast
import json
import os
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path
from typing import get_args

import pytest

import lumos_mi as mi
from lumos_mi.core.settings import Settings
from lumos_mi.core.sites import SITES, SiteName
from tests.support import child_path, tiny_hf, tiny_tokenizer, toy_rows

PACKAGE = Path(mi.__file__).parent
USING_THE_NEW_OPTION = """
import inspect, json, sys, lumos_mi as mi
from lumos_mi.cli.main import app
assert "colour" in inspect.signature(mi.study).parameters and "Paint it." in mi.study.__doc__
app(["sweep", "plan.toml", "--dry-run"], standalone_mode=False)
app("study --model tiny --facts toy.json --pairs 0 --out out --colour red".split(), standalone_mode=False)
"""


def test_only_models_and_store_reach_into_a_model():
    found = [
        f"{file.relative_to(PACKAGE)}:{node.lineno}"
        for file in PACKAGE.rglob("*.py")
        if file.relative_to(PACKAGE).parts[0] not in ("models", "store")
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        if isinstance(node, ast.Attribute) and node.attr in ("engine", "encoder")
        # The prompt layer is where the encoder is defined.
        if not (file.parent.name == "prompts" and ast.unparse(node) == "self.encoder")
    ]
    assert found == []


def test_every_site_has_its_name_in_the_type():
    assert tuple(SITES) == get_args(SiteName)


@pytest.mark.slow
def test_one_new_field_is_a_keyword_a_flag_a_sweep_key_and_a_saved_setting():
    shutil.copytree(PACKAGE, "lumos_mi")
    with Path("lumos_mi/experiments/study/settings.py").open("a") as file:
        file.write('    colour: str = option("blue", "Paint it.")\n')
    tiny_hf("olmo2").save_pretrained("tiny")
    tiny_tokenizer().save_pretrained("tiny")
    Path("toy.json").write_text(json.dumps(toy_rows(36)))
    Path("plan.toml").write_text('models = ["tiny"]\n[flags]\ncolour = "green"\n')
    environment = os.environ | {"PYTHONPATH": child_path(".")}
    done = subprocess.run([sys.executable, "-c", USING_THE_NEW_OPTION], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    assert "--colour=green" in done.stdout
    assert mi.load_run("out").settings["request"]["settings"]["colour"] == "red"


def test_every_size_has_a_limit():
    from lumos_mi.cli import commands  # noqa: F401  It imports every settings class.

    def subclasses(kind):
        return [kind, *(inner for own in kind.__subclasses__() for inner in subclasses(own))]

    numbers = {own for kind in subclasses(Settings) for own in fields(kind) if own.type in (int, int | None)}
    assert len(numbers) > 50
    assert {own.name for own in numbers if own.metadata["option"].most is None} == {"seed"}
