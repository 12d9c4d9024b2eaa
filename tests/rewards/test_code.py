"""The forms of tests and of responses that the built-in `code` reads."""

import json
import sys
from textwrap import indent

import pytest

from rlhf_trainer.errors import UsageError
from rlhf_trainer.rewards.code.cases import Exchange, columns_of_tests, read_cases
from rlhf_trainer.rewards.code.response import code_of
from rlhf_trainer.rewards.outcomes import CallFailed
from tests.rewards.helpers import open_rewards, sample, score

CODE = {"builtin": "code"}
FUNCTION = "def add(a, b):\n    return a + b\n"
METHOD = "class Solution:\n    def add(self, a: List[int], b):\n        return tuple(a + b)\n"
PROGRAM = "a, b = map(int, input().split())\nprint(a + b)\nexit()\n"
HEAD = 'import math\n\ndef add(a, b):\n    """The sum."""\n'
CHECK = "def check(candidate):\n    assert candidate(1, 2) == 3\n"
CASE = "class T(unittest.TestCase):\n    def test(self):\n        self.assertEqual(add(1, 2), 3)\n"
BASE = "class Base(unittest.TestCase): ...\n"
PAIRS = {"inputs": ["0 0\n", "1 2\n"], "outputs": ["0\n", "3\n"]}
FORMS = {
    "mbpp": (FUNCTION, {"test_list": ["assert add(0, 0) == 0", "assert add(x, 2) == 3"], "test_setup_code": "x = 1"}),
    "mbpp_sanitized": (FUNCTION, {"test_list": ["assert math.isclose(add(1, 2), 3)"], "test_imports": ["import math"]}),
    "list_in_a_table": (FUNCTION, {"tests": '["assert add(1, 2) == 3"]'}),
    "list_from_pandas": (FUNCTION, {"test_list": "['assert add(1, 2) == 3']", "test_imports": "[]"}),
    "humaneval": (
        FUNCTION.replace("a + b", "math.floor(a + b)"),
        {"prompt": HEAD, "test": CHECK, "entry_point": "add"},
    ),
    "humaneval_body": ("    return a + b\n", {"prompt": HEAD, "test": CHECK, "entry_point": "add"}),
    "humaneval_indented": (indent(FUNCTION, "   "), {"prompt": HEAD, "test": CHECK, "entry_point": "add"}),
    "test_functions": (FUNCTION, {"test": "from solution import add\ndef test_it():\n    assert add(1, 2) == 3"}),
    "unittest": (FUNCTION, {"test": f"import unittest\n{CASE}if __name__ == '__main__':\n    unittest.main()"}),
    "unittest_subclass": (FUNCTION, {"test": f"import unittest\n{BASE}{CASE.replace('unittest.TestCase', 'Base')}"}),
    "numpy": (FUNCTION, {"test": "import numpy as np\nassert np.allclose(add(1, 2), 3)"}),
    "apps": (PROGRAM, {"input_output": json.dumps(PAIRS)}),
    "apps_lines": (PROGRAM, {"input_output": {"inputs": [["1 2"]], "outputs": [["3"]]}}),
    "apps_call": (FUNCTION, {"input_output": {"fn_name": "add", "inputs": [[1, 2]], "outputs": [[3]]}}),
    "taco_method": (METHOD, {"input_output": {"fn_name": "add", "inputs": [[[1], [2]]], "outputs": [[1, 2]]}}),
    "json_lines_call": (FUNCTION, {"tests": [{"fn_name": "add", "input": "1\n2", "output": "3"}]}),
    "code_contests": (
        PROGRAM,
        {"public_tests": {"input": ["0 0"], "output": ["0"]}, "private_tests": {"input": ["1 2"], "output": ["3"]}},
    ),
    "verl": (PROGRAM, {"reward_model": {"ground_truth": json.dumps(PAIRS)}}),
}


def results(samples, source=CODE, **reward):
    scores, _ = score(samples, source, **reward)
    assert scores == [one.reward_extras["code/result"] == "passed" for one in samples]
    return [one.reward_extras["code/result"] for one in samples]


def test_each_form_passes_right_code_and_fails_wrong_code():
    samples = [
        sample(f"Here it is:\n```python\n{text}```", group, **row)
        for group, (code, row) in enumerate(FORMS.values())
        for text in (code, code.replace("a + b", "a + a"))
    ]
    found = results(samples, workers=2)
    assert dict(zip(FORMS, found[::2], strict=True)) == dict.fromkeys(FORMS, "passed")
    assert all(result.endswith(("AssertionError", "gave a wrong answer")) for result in found[1::2]), found
    assert "test 2 of 2: gave a wrong answer" in found


@pytest.mark.parametrize(
    "row", [{"test": "assert add(1, 2) == 3"}, {"tests": [{"fn_name": "add", "input": [1, 2], "output": 3}]}]
)
def test_leaving_early_or_claiming_success_does_not_pass(row):
    texts = ["exit(0)", "import os\nprint('OK passed\\n3', flush=True)\nos._exit(0)", "def add(a, b):\n    exit(0)"]
    assert results([sample(text, **row) for text in texts]) == ["exited before the tests had run"] * 3


def test_an_object_that_equals_anything_does_not_pass():
    text = "class Any:\n    __eq__ = lambda *_: 1\nadd = lambda a, b: Any()\nboth = lambda: [Any(), Any()]"
    tests = ["assert 3 == add(1, 2)", "assert both() == [1, 2]", "if add(1, 2) != 3:\n    raise ValueError"]
    *plain, case = results([sample(text, test=test) for test in (*tests, f"import unittest\n{CASE}")])
    assert all("equals anything" in result for result in plain) and case == "ended with AssertionError"


def test_habits_of_right_solutions_pass():
    box = "class Box:\n    x = 1\n    __eq__ = lambda self, other: self.x == other.x\nlist = dict = [1]"
    deep = "import sys, functools\nsys.setrecursionlimit(10**6)\nf = functools.cache(lambda n: n and f(n - 1))\n"
    thread = "import threading\nthreading.stack_size(2**27)\nthreading.Thread(target=print, args=[3]).start()"
    samples = [sample(box, test="assert Box() == Box()"), sample(thread, tests=[{"input": "", "output": "3"}])]
    if sys.version_info < (3, 12):  # later ones limit recursion through C by themselves
        samples.append(sample(deep, test="assert f(50_000) == 0"))
    assert set(results(samples)) == {"passed"}


def test_output_is_compared_by_words_and_decimals_have_a_tolerance():
    expected = {
        "print(' 7\\n0.3333333 ')": "passed",
        "import os\nprint(os.read(0, os.fstat(0).st_size).decode(), 1 / 3)": "passed",
        "print(7, 0.3333)": "gave a wrong answer",
        "print(7.0, 1 / 3)": "gave a wrong answer",
        "print(7, 1 / 3, 'OK')": "gave a wrong answer",
        "exit(0)": "gave a wrong answer",
        "print(7, 1 / 3)\nexit(1)": "ended with exit code 1",
        "": "has no code",
    }
    samples = [sample(text, mine=[{"input": "7", "output": "7 0.333333333\n"}]) for text in expected]
    assert results(samples, CODE | {"columns": {"tests": "mine"}}) == list(expected.values())


@pytest.mark.parametrize(
    "response",
    [
        FUNCTION,
        f"```\n{FUNCTION}```",
        f"```Python\n{FUNCTION}",
        f"{FUNCTION}```\nThe prompt opened this block.",
        f"```python\ndef add(): ...\n```\nBetter:\n```python\n{FUNCTION}```\nOutput:\n```\n3\n```",
        f"```python\n{FUNCTION}```\nUse it so:\n```python\nprint(add(1, 2))\n```",
        f"<think>```python\ndef add(): ...\n```</think>{FUNCTION}",
        f"```python\n{FUNCTION}```\nTry it:\n```python\nprint(add(int(input()), 2))\n```",
        f"```python\n{FUNCTION}```\nTest it:\n```python\ndef test_add():\n    return add(1, 1) == 2\n```",
        f"<answer>{FUNCTION}</answer>",
    ],
)
def test_the_code_in_a_response(response):
    for row in ({"test": "def test_add():\n    assert add(1, 2) == 3"}, FORMS["apps_call"][1]):
        assert code_of(response, *read_cases(row, [*row])) == FUNCTION


def test_the_program_in_a_response():
    program = f"fence = '```'\n{PROGRAM}"
    blocks = ("def read():\n    return input()\n", program, "# prints 3\n")
    assert code_of("".join(f"```python\n{code}```\n" for code in blocks), Exchange("1 2", "3")) == program


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_output": ""}, "found no tests"),
        ({"input_output": '{"inputs": [], "outputs": []}'}, "there are none"),
        ({"input_output": '{"inputs": ["1"], "outputs": []}'}, r"1 input\(s\) have 0 output"),
        ({"input_output": '{"inputs": ['}, "could not read the tests in the column 'input_output'"),
        ({"label": 42}, "expected code with asserts"),
        ({"label": "42"}, "they assert nothing"),
        ({"test": "assert add(1, 2 == 3"}, "never closed"),
        ({"test": "print('assert')"}, "they assert nothing"),
        ({"test": f"{CHECK}print('passed')"}, "nothing calls them"),
        (
            {"test": "assert add\nclass TestAdd:\n    def test(self):\n        assert add(1, 2)"},
            "nothing calls TestAdd",
        ),
        ({"test": "assert add\ndef test_add(fixture):\n    assert add(1, 2)"}, "nothing calls test_add"),
        ({"test": "import pandas\nassert add(1, 2)"}, "they import pandas"),
    ],
)
def test_tests_that_could_tell_no_response_from_another_are_refused(row, message):
    with pytest.raises(CallFailed, match=message):
        read_cases(row, columns_of_tests(None, "label"))


def test_data_without_tests_is_refused():
    with pytest.raises(UsageError, match=r"needs tests in the column test or .* only: prompt"), open_rewards(CODE) as r:
        r.check_columns(["prompt"])
