"""Lists and objects that were written into one cell of a table, as JSON or as Python and NumPy print them."""

import ast
import json
import re
from contextlib import suppress
from typing import Any
from warnings import catch_warnings

_QUOTED = "|".join(rf"{mark}(?:[^{mark}\\]|\\.)*{mark}" for mark in "'\"")
_SPACED_LIST = re.compile(rf"\[(?:\s*(?:{_QUOTED}|-?\d+\b))+\s*\]")
# Numbers in round brackets are a point or a loss, as in (3, 4) or (1,000), and no list.
_STRUCTURE = re.compile(r"\[\s*(?:(?:['\"\[{]|-?\d).*)?\]|\(\s*(?:['\"{].*)?\)|\{\s*['\"].*\}", re.DOTALL)


class _Arrays(ast.NodeTransformer):
    """Turns array([...], dtype=object) into its list."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_array = isinstance(node.func, ast.Name) and node.func.id == "array" and node.args
        return self.visit(node.args[0]) if is_array else node


def structure(value: Any) -> Any:
    """The list or object that a text spells out. Any other value stays as it is, and nothing is ever run."""
    if not isinstance(value, str) or not _STRUCTURE.fullmatch(text := value.strip()):
        return value
    if _SPACED_LIST.fullmatch(text):
        # NumPy prints a list without commas, and Python would join its texts into one.
        text = "[" + ",".join(re.findall(rf"{_QUOTED}|-?\d+", text)) + "]"
    # It prints a list of objects with a line break between them.
    text = text.replace("}\n {", "}, {")
    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_int=str, parse_float=str)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError), catch_warnings(action="ignore"):
        return ast.literal_eval(_Arrays().visit(ast.parse(text, mode="eval")))
    return value
