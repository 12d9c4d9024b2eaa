"""Turning a data set's asserts into a script that runs them all, and that a wrong response cannot pass by chance."""

import ast
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_MODULES = {*sys.stdlib_module_names, "numpy", "solution"}
_DEFINITION = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_PRELUDE = Path(__file__).with_name("prelude.py").read_text()
_NO_MAIN = "\nimport unittest\nunittest.main = lambda *_, **__: None"  # it would exit


@dataclass(frozen=True)
class Asserts:
    """Code that runs after the response's, and raises if that is wrong."""

    scripts: list[str]
    needs: set[str]  # the names that it uses and does not define
    opening: str  # HumanEval's prompt: imports, helpers, and the head of the function


def read_asserts(source: str, entry: str | None, prompt: Any) -> Asserts:
    """Refuses tests that every response would pass, or none."""
    tree = parse(source)
    if missing := _imports(tree) - _MODULES:
        raise ValueError(f"they import {', '.join(sorted(missing))}, and have only the standard library and numpy")
    tree.body += parse("\n".join(_runners_calls(tree, entry))).body
    if not any(map(_is_check, ast.walk(tree))):
        raise ValueError("they assert nothing")
    checks, unused = _reach(tree)
    if skipped := [name for name in unused if name.lower().startswith("test")]:
        raise ValueError(f"nothing calls {skipped[0]}, which must be a TestCase or a plain function without arguments")
    if not checks:
        raise ValueError("nothing calls them; check(candidate) needs the column entry_point")
    needs = _free_names(tree)
    _guard_comparisons(tree)
    prelude = _PRELUDE + _NO_MAIN * ("unittest" in _imports(tree))
    return Asserts([prelude, ast.unparse(tree)], needs, prompt if entry and _is_python(prompt) else "")


def parse(source: str, mode: str = "exec") -> Any:
    with warnings.catch_warnings(action="ignore"):  # about escapes in strings
        return ast.parse(source, "tests", mode)


def _runners_calls(tree: ast.Module, entry: str | None) -> Iterator[str]:
    """Those that a test runner would make."""
    called = {
        ast.unparse(node.value.func)
        for node in tree.body
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
    }
    cases: set[str] = set()
    for node in tree.body:
        if isinstance(node, ast.ClassDef):
            if any(base.endswith("TestCase") or base in cases for base in map(ast.unparse, node.bases)):
                cases.add(node.name)
                yield f"_run_case({node.name})"
        elif isinstance(node, ast.FunctionDef) and node.name not in called:
            if node.name == "check" and entry:
                yield f"check({entry})"
            elif node.name.startswith("test") and not node.args.args:
                yield f"{node.name}()"


def _is_check(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):  # as of unittest and numpy.testing
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        return name.startswith("assert") or name == "fail"
    return isinstance(node, ast.Assert | ast.Raise)


def _reach(tree: ast.Module) -> tuple[bool, list[str]]:
    """Whether the code that runs leads to a check, and the definitions that it never leads to."""
    unused = {node.name: node for node in tree.body if isinstance(node, _DEFINITION)}
    pending, checks = [node for node in tree.body if not isinstance(node, _DEFINITION)], False
    while pending:
        for node in ast.walk(pending.pop()):
            checks = checks or _is_check(node)
            if isinstance(node, ast.Name) and node.id in unused:
                pending.append(unused.pop(node.id))
    return checks, [name for name, node in unused.items() if any(map(_is_check, ast.walk(node)))]


def _free_names(tree: ast.Module) -> set[str]:
    nodes = list(ast.walk(tree))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    own = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    own |= {node.name for node in nodes if isinstance(node, _DEFINITION)}
    own |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    return {node.id for node in names} - own


def _guard_comparisons(tree: ast.Module) -> None:
    """A policy soon finds that `__eq__` may simply return True."""

    def guarded(side: ast.expr) -> ast.expr:
        return side if isinstance(side, ast.Starred) else ast.Call(ast.Name("_compared"), [side], [])

    for node in list(ast.walk(tree)):
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Eq | ast.NotEq | ast.In | ast.NotIn):
            node.left, *node.comparators = map(guarded, [node.left, *node.comparators])
        elif isinstance(node, ast.Call) and _is_check(node):
            node.args = [guarded(argument) for argument in node.args]


def _imports(tree: ast.Module) -> set[str]:
    names = [alias.name for node in tree.body if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in tree.body if isinstance(node, ast.ImportFrom)]
    return {name.partition(".")[0] for name in names}


def _is_python(text: Any) -> bool:
    try:
        return not all(isinstance(node, ast.Expr | ast.AnnAssign) for node in parse(text).body)
    except (SyntaxError, ValueError, TypeError):
        return False
