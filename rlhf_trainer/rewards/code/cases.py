"""A row's tests, from the forms in which public data sets have them."""

import ast
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlhf_trainer.rewards.code.asserts import Asserts, parse, read_asserts
from rlhf_trainer.rewards.outcomes import CallFailed
from rlhf_trainer.rewards.rows import GROUND_TRUTH, cell

_COLUMNS = ("test", "test_list", "tests", "test_cases", "input_output", "verification_info.test_cases")
_CONTEST_COLUMNS = ("public_tests", "private_tests", "generated_tests")  # CodeContests', which count together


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
        return ast.literal_eval(parse(text.strip(), "eval"))  # pandas writes a list to a table as Python does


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
    return read_asserts(script, cell(row, "entry_point"), cell(row, "prompt"))
