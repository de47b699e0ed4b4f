"""Rules of the design that import-linter cannot see."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from typing import get_args

import pytest

import lumos_mi as mi
from lumos_mi.core.settings import Settings
from lumos_mi.core.sites import SITES, SiteName
from tests.support import child_path, tiny_hf, tiny_tokenizer, toy_rows

PACKAGE = Path(mi.__file__).parent
PROTOCOL = ("experiments", "diagnosis", "causal")


@pytest.fixture(scope="module")
def sources():
    return {file.relative_to(PACKAGE).as_posix(): ast.parse(file.read_bytes()) for file in PACKAGE.rglob("*.py")}


def test_only_models_and_store_reach_into_a_model(sources):
    found = [
        f"{name}:{node.lineno}"
        for name, tree in sources.items()
        if not name.startswith(("models/", "store/"))
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and node.attr in ("engine", "encoder")
        # The prompt layer is where the encoder is defined.
        if not (name.startswith("prompts/") and ast.unparse(node) == "self.encoder")
    ]
    assert found == []


def test_every_site_has_its_name_in_the_type():
    assert tuple(SITES) == get_args(SiteName)


def word_of(node):
    """What an expression is called: `low` for `row.low`, `row["low"]` and `row["low"].to_numpy()[rows]` alike."""
    match node:
        case ast.Name(id=word) | ast.Attribute(attr=word) | ast.Subscript(slice=ast.Constant(value=str(word))):
            return word
        case ast.Subscript(slice=ast.JoinedStr(values=[*_, ast.Constant(value=word)])):
            return word
        case ast.Call(func=ast.Attribute(value=inner, attr="to_numpy" | "item" | "min" | "max" | "astype")):
            return word_of(inner)
        case ast.Subscript(value=inner):
            return word_of(inner)
    return ""


def comparisons(tree):
    """Each comparison with its operands, whether it is an operator, a method such as `gt`, or in a table's query."""
    for node in ast.walk(tree):
        match node:
            case ast.Compare(ops=[first, *_]) if not isinstance(first, ast.Is | ast.IsNot):
                yield node, [node.left, *node.comparators]
            case ast.Call(func=ast.Attribute(attr="gt" | "ge" | "lt" | "le" | "between" | "isin" | "sign", value=left)):
                yield node, [left, *node.args]
            case ast.Call(func=ast.Attribute(attr="query" | "eval"), args=[ast.Constant(value=str(text))]):
                yield from ((node, operands) for _, operands in comparisons(ast.parse(text.replace("@", ""))))


def compared_ends(tree):
    for node, operands in comparisons(tree):
        if any(re.fullmatch(r"(\w*_)?(low|high)", word_of(part)) for own in operands for part in ast.walk(own)):
            yield node


def assignments(tree):
    """Each name, key or keyword that is given a value."""
    for node in ast.walk(tree):
        match node:
            case ast.Assign(targets=[target], value=value) | ast.NamedExpr(target=target, value=value):
                is_several = isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple)
                targets, values = (target.elts, value.elts) if is_several else ([target], [value])
                yield from zip(map(word_of, targets), values, strict=False)
            case ast.AugAssign(target=target, value=value):
                yield word_of(target), value
            case ast.keyword(arg=name, value=value):
                yield name, value
            case ast.Dict(keys=keys, values=values):
                yield from ((getattr(key, "value", ""), value) for key, value in zip(keys, values, strict=True))


def verdicts_without_a_claim(tree):
    given = list(assignments(tree))

    def is_from_a_claim(node):
        match node:
            case (
                ast.Attribute(attr="test" | "beats" | "add" | "claimed")
                | ast.Subscript(slice=ast.Constant(value="claimed"))
            ):
                return True
            case ast.Call(func=ast.Name(id="partial"), args=[function]) | ast.Call(func=function):
                return is_from_a_claim(function)
            case ast.BoolOp(op=ast.And(), values=values):
                return any(map(is_from_a_claim, values))
            case ast.Name(id=wanted):
                values = [value for name, value in given if name == wanted and word_of(value) != wanted]
                return bool(values) and all(map(is_from_a_claim, values))
        return False

    for name, value in given:
        is_fixed = isinstance(value, ast.Constant) or word_of(value) == "bool"
        if name == "claimed" and not is_fixed and not is_from_a_claim(value):
            yield value


def normal_draws(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and re.fullmatch(r"(\w+_)?normal_?|randn(_like)?|gauss", word_of(node.func)):
            yield node


def own_splits(tree):
    """Cross-validation sets one fold against the others in turn, and fixes no fitting side."""
    for node, operands in comparisons(tree):
        words = list(map(word_of, operands))
        is_in_turn = isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Eq | ast.NotEq)
        if {"fold", "folds"} & set(words) and not (is_in_turn and set(words) <= {"fold", "folds"}):
            yield node
    for node in (own for own in ast.walk(tree) if isinstance(own, ast.Call)):
        is_drawn = word_of(node.func) in ("permutation", "permuted", "shuffle", "choice", "random", "integers")
        of_subjects = any(re.fullmatch("(group|subject)s?", word_of(part)) for part in ast.walk(node))
        if (is_drawn and of_subjects) or re.fullmatch(r"train_test_split|\w*ShuffleSplit", word_of(node.func)):
            yield node


# Each rule, the folders where it holds, the files that may break it, and code that does.
RULES = {
    compared_ends: (
        PROTOCOL,
        # That is a check of the instrument against a permutation range, which claims nothing of a model.
        {"experiments/plant/null.py"},
        [
            "gain.low > 0",
            'row["gain_low"] - row["control"] >= 0',
            'table[f"{name}_high"].to_numpy() < bar',
            'table["low"].gt(0)',
            'table.query("low > @chance")',
        ],
    ),
    verdicts_without_a_claim: (
        ("",),
        # Old run folders keep the verdicts of the rule that made them.
        {"runs/migrations.py"},
        [
            '{"claimed": gain > 0}',
            'row["claimed"] = is_clear(gain)',
            "table.assign(claimed=gains > 0)",
            "claimed = claims.test('gain', gain) or gain > 0",
            "won = gain > 0\nrow = dict(claimed=won)",
        ],
    ),
    normal_draws: (
        PROTOCOL,
        {"causal/controls.py"},
        ["rng.standard_normal(8)", "np.random.normal(size=8)", "torch.randn_like(real)", "vector.normal_()"],
    ),
    own_splits: (
        PROTOCOL,
        # It draws one row of each subject, and splits nothing.
        {"diagnosis/guarantee.py"},
        [
            'rows["fold"].to_numpy() < 2',
            "task.splits.folds == 0",
            'frame["fold"].isin([0, 1])',
            'frame.query("fold > 0")',
            "rng.permutation(groups.max() + 1)[groups] % 2",
            'rng.choice(rows["subject"].unique(), 10)',
            "train_test_split(rows)",
        ],
    ),
}


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.__name__)
def test_the_protocol_is_written_once(rule, sources):
    """Only core/claims.py reaches a verdict, causal/controls.py draws directions, and `split_subjects` splits."""
    folders, allowed, planted = RULES[rule]
    assert [code for code in planted if not list(rule(ast.parse(code)))] == []
    found = [
        (name, node.lineno, ast.unparse(node))
        for name, tree in sources.items()
        if name.startswith(folders)
        for node in rule(tree)
    ]
    assert [own for own in found if own[0] not in allowed] == []
    assert {name for name, *_ in found} == allowed


def python(*arguments, first=None):
    environment = os.environ | {"PYTHONPATH": child_path(first)}
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment)


def heavy_imports(*arguments):
    done = python("-X", "importtime", *arguments)
    assert done.returncode == 0, done.stderr
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    return imported & {"torch", "pandas", "numpy", "matplotlib"}, done.stdout


def test_help_imports_nothing_heavy():
    heavy, shown = heavy_imports("-m", "lumos_mi", "--help")
    assert not heavy and "reflect" in shown
    Path("torch.py").touch()
    assert heavy_imports("-c", "import torch")[0] == {"torch"}


TYPED = """import lumos_mi as mi
model, facts = mi.load_model("tiny"), mi.load_facts("cities")
mi.study(model, facts, out="out", pairs=2).story("Kyoto")
mi.study(model, facts, pairz=2)
mi.study(model, facts, pairs="2")
mi.study(model, facts).repair()
mi.capture(model, facts, out="states.h5")
"""


@pytest.mark.slow
def test_mypy_sees_every_keyword(monkeypatch):
    """Without the other libraries' types, it needs no cache to be quick."""
    monkeypatch.setenv("MYPYPATH", str(PACKAGE.parent))
    flags = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent", f"--cache-dir={os.devnull}"]
    Path("mine.py").write_text(TYPED)
    done = python("-m", "mypy", *flags, "mine.py")
    errors = re.findall(r"(?m)^mine\.py:(\d+): error: .*\[(.+)\]$", done.stdout)
    assert errors == [("4", "call-arg"), ("5", "arg-type"), ("6", "attr-defined")], done.stdout + done.stderr


NEW_EXPERIMENT = {
    "__init__": "",
    "settings": """
from dataclasses import dataclass
from lumos_mi.core.settings import OnFacts, Seeded, option

@dataclass(frozen=True, kw_only=True)
class SpellSettings(OnFacts, Seeded):
    'Count the letters.'
    least: int = option(1, "The length to beat.")
""",
    "steps": """
import numpy as np
from lumos_mi.experiments.spell.report import REPORT
from lumos_mi.experiments.spell.settings import SpellSettings
from lumos_mi.runs.work import Analysis, experiment

@experiment(SpellSettings, REPORT)
def spell(settings, work):
    work.open(settings.out, settings.facts)
    lengths = settings.facts.to_frame()["subject"].str.len()
    work.claims.beats("long", lengths, {"least": settings.least}, np.arange(len(lengths)))
    return lambda: Analysis({"lengths": lengths.to_frame("letters")})
""",
    "report": """
from lumos_mi.runs.report import Report
from lumos_mi.runs.run import Run

def findings(results):
    yield "Names are long." if results.holds("long") else "Names are not shown to be long."

REPORT = Report(result=Run, title="Spelling", tables={"lengths": "Each name's letters"}, findings=findings)
""",
}
USING_WHAT_IS_NEW = """
import inspect, subprocess, lumos_mi as mi
from lumos_mi.cli.main import app
assert "colour" in inspect.signature(mi.study).parameters and "Paint it." in mi.study.__doc__
app(["sweep", "plan.toml", "--dry-run"], standalone_mode=False)
app("study --model tiny --facts open.json --max-new-tokens 1 --out out --colour red".split(), standalone_mode=False)

app("spell --facts toy.json --out spelt".split(), standalone_mode=False)
# The cell runs in this process, which has imported everything already.
subprocess.call = lambda arguments, **_: app(arguments[3:], standalone_mode=False) or 0
app(["sweep", "spelling.toml"], standalone_mode=False)
run = mi.load_run("runs/spelling/tiny-seed0")
assert run.findings == ("Names are not shown to be long.",) and run.to_frame()["letters"].tolist() == [6] * 36
assert run.to_frame("claims")[["value", "control", "n"]].to_numpy().tolist() == [[6, 9, 36]]
"""


@pytest.mark.slow
def test_a_new_option_takes_one_field_and_a_new_experiment_one_folder_and_one_line():
    """They become a keyword, a flag, a sweep key and a saved setting; and a command, a sweep, a report and a run."""
    shutil.copytree(PACKAGE, "lumos_mi")
    with Path("lumos_mi/experiments/study/settings.py").open("a") as file:
        file.write('    colour: str = option("blue", "Paint it.")\n')
    Path("lumos_mi/experiments/spell").mkdir()
    for name, code in NEW_EXPERIMENT.items():
        Path(f"lumos_mi/experiments/spell/{name}.py").write_text(code)
    with Path("lumos_mi/__init__.pyi").open("a") as file:
        file.write("from .experiments.spell.steps import spell as spell\n")
    tiny_hf("olmo2").save_pretrained("tiny")
    tiny_tokenizer().save_pretrained("tiny")
    Path("toy.json").write_text(json.dumps(toy_rows(36)))
    Path("open.json").write_text('[{"question": "who wrote emma", "answer": "Austen"}]')
    Path("plan.toml").write_text('models = ["tiny"]\n[flags]\ncolour = "green"\n')
    Path("spelling.toml").write_text('command = "spell"\nmodels = ["tiny"]\n[flags]\nfacts = "toy.json"\nleast = 9\n')
    done = python("-c", USING_WHAT_IS_NEW, first=str(Path.cwd()))
    assert done.returncode == 0, done.stderr
    assert "--colour=green" in done.stdout
    assert mi.load_run("out").settings["request"]["settings"]["colour"] == "red"
    assert all(text in Path("spelt/report.html").read_text() for text in (">Names are long.<", "What was tested"))


def test_every_size_has_a_limit(sources):
    for name, tree in sources.items():
        if any(isinstance(node, ast.Name) and node.id == "option" for node in ast.walk(tree)):
            import_module(f"lumos_mi.{name.removesuffix('.py').replace('/', '.')}")

    def subclasses(kind):
        return [kind, *(inner for own in kind.__subclasses__() for inner in subclasses(own))]

    numbers = {own for kind in subclasses(Settings) for own in fields(kind) if own.type in (int, int | None)}
    assert len(numbers) > 50
    assert {own.name for own in numbers if own.metadata["option"].most is None} == {"seed"}
