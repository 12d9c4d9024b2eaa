"""A row's tests, from the forms in which public data sets have them."""

import ast
import json
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlhf_trainer.rewards.outcomes import CallFailed
from rlhf_trainer.rewards.rows import GROUND_TRUTH, cell

_COLUMNS = ("test", "test_list", "tests", "test_cases", "input_output", "verification_info.test_cases")
_CONTEST_COLUMNS = ("public_tests", "private_tests", "generated_tests")  # CodeContests', which count together
_MODULES = {*sys.stdlib_module_names, "numpy", "solution"}
_DEFINITIONS = ast.FunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom | ast.Assign
_RUN_UNITTEST = """
_suite = unittest.defaultTestLoader.loadTestsFromTestCase({})
_result = _suite.run(unittest.TestResult())
assert _result.wasSuccessful() and not _result.skipped
"""
_COMPARED = """
def _compared(value, depth=0):
    try:
        equals_anything = (value == object()) is True
    except Exception:
        equals_anything = False
    assert not equals_anything, "an object that equals anything is no answer"
    if depth < 5 and isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            _compared(item, depth + 1)
    return value
"""


@dataclass(frozen=True)
class Asserts:
    """Code that runs after the response's, and raises if that is wrong."""

    script: str
    opening: str = ""  # HumanEval's prompt: imports, helpers, and the head of the function


@dataclass(frozen=True)
class Exchange:
    stdin: str
    stdout: str


@dataclass(frozen=True)
class Call:
    function: str
    arguments: list[Any]
    accepted: list[Any]


Case = Asserts | Exchange | Call


def columns_of_tests(chosen: str | None, label_column: str) -> tuple[str, ...]:
    return (chosen,) if chosen else (*_COLUMNS, *_CONTEST_COLUMNS, label_column, GROUND_TRUTH)


def read_cases(row: Mapping[str, Any], columns: Sequence[str]) -> list[Case]:
    """From the first of `columns` that the row fills. There is at least one case."""
    filled = [column for column in columns if cell(row, column) not in (None, "", [])]
    if not filled:
        raise CallFailed(f"found no tests in the column {' or '.join(columns)}")
    used = [column for column in filled if column in _CONTEST_COLUMNS] if filled[0] in _CONTEST_COLUMNS else filled[:1]
    try:
        if cases := [case for column in used for case in _cases(cell(row, column), row)]:
            return cases
        raise ValueError("there are none")
    except (ValueError, TypeError, SyntaxError, RecursionError) as error:
        raise CallFailed(f"could not read the tests in the column {used[0]!r}: {error}") from None


def _cases(tests: Any, row: Mapping[str, Any]) -> list[Case]:
    if isinstance(tests, str):
        tests = _decoded(tests) if tests.lstrip().startswith(("[", "{")) else [tests]
    if isinstance(tests, Mapping):
        inputs, outputs = cell(tests, "inputs", "input"), cell(tests, "outputs", "output")
        if isinstance(inputs, list) and isinstance(outputs, list):
            if len(inputs) != len(outputs):
                raise ValueError(f"{len(inputs)} input(s) have {len(outputs)} output(s)")
            return [_pair(*pair, tests.get("fn_name")) for pair in zip(inputs, outputs, strict=True)]
        tests = [tests]
    if isinstance(tests, list) and all(isinstance(test, Mapping) and {"input", "output"} <= {*test} for test in tests):
        if any(test.get("testtype") == "functional" and not test.get("fn_name") for test in tests):
            raise ValueError("a functional test needs fn_name")
        return [_pair(test["input"], test["output"], test.get("fn_name")) for test in tests]
    if isinstance(tests, list) and all(isinstance(test, str) for test in tests):
        return [_asserts(tests, row)]
    raise ValueError("expected code with asserts, a list of asserts, or inputs and outputs")


def _decoded(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return ast.literal_eval(_parse(text.strip(), "eval"))  # pandas writes a list to a table as Python does


def _pair(given: Any, expected: Any, function: str | None) -> Case:
    if not function:
        return Exchange(_lines(given), _lines(expected))
    if isinstance(given, str):  # a line of JSON for each argument
        return Call(function, [json.loads(line) for line in given.splitlines()], [json.loads(expected)])
    is_wrapped = isinstance(expected, list) and len(expected) == 1  # as some of APPS's are
    return Call(function, json.loads(json.dumps(list(given))), [expected, *(expected if is_wrapped else ())])


def _lines(value: Any) -> str:
    if value is None:
        raise ValueError("an input or an output is null")
    return "\n".join(map(str, value)) + "\n" if isinstance(value, list) else str(value)


def _asserts(tests: list[str], row: Mapping[str, Any]) -> Asserts:
    imports = cell(row, "test_imports") or []
    imports = _decoded(imports) if isinstance(imports, str) else imports
    script = "\n".join([*imports, cell(row, "test_setup_code") or "", *tests])
    entry, opening = cell(row, "entry_point"), cell(row, "prompt")
    tree = _parse(script)
    if missing := _imports(tree) - _MODULES:
        raise ValueError(f"they import {', '.join(sorted(missing))}, and have only the standard library and numpy")
    script += "".join(f"\n{call}" for call in _missing_calls(tree, entry))
    if "unittest" in _imports(tree):  # its main() would exit
        script = f"import unittest; unittest.main = lambda *_, **__: None\n{script}"
    # Such tests would pass every response.
    if "assert" not in script and "raise" not in script:
        raise ValueError("they assert nothing")
    tree = _parse(script)
    if all(isinstance(node, _DEFINITIONS) for node in tree.body):
        raise ValueError("nothing calls them; check(candidate) needs the column entry_point")
    for node in ast.walk(tree):  # a policy soon finds that `__eq__` may simply return True
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Eq | ast.In):
            node.left, node.comparators[0] = (
                ast.Call(ast.Name("_compared"), [side], []) for side in (node.left, node.comparators[0])
            )
    return Asserts(_COMPARED + ast.unparse(tree), opening if entry and _is_python(opening) else "")


def _missing_calls(tree: ast.Module, entry: str | None) -> list[str]:
    """Those that a test runner would make."""
    called = {
        ast.unparse(node.value.func)
        for node in tree.body
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
    }
    calls = []
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and any(ast.unparse(base).endswith("TestCase") for base in node.bases):
            calls.append(_RUN_UNITTEST.format(node.name))
        elif isinstance(node, ast.FunctionDef) and node.name not in called:
            if node.name == "check" and entry:
                calls.append(f"check({entry})")
            elif node.name.startswith("test") and not node.args.args:
                calls.append(f"{node.name}()")
    return calls


def _imports(tree: ast.Module) -> set[str]:
    names = [alias.name for node in tree.body if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in tree.body if isinstance(node, ast.ImportFrom)]
    return {name.partition(".")[0] for name in names}


def _parse(source: str, mode: str = "exec") -> Any:
    with warnings.catch_warnings(action="ignore"):  # about escapes in strings
        return ast.parse(source, "tests", mode)


def _is_python(text: Any) -> bool:
    try:
        return any(isinstance(node, _DEFINITIONS) for node in _parse(text).body)
    except (SyntaxError, ValueError, TypeError):
        return False
