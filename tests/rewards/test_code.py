"""The forms of tests and of responses that the built-in `code` reads."""

import json

import pytest

from rlhf_trainer.errors import UsageError
from rlhf_trainer.rewards.code.cases import columns_of_tests, read_cases
from rlhf_trainer.rewards.code.scorer import code_of
from rlhf_trainer.rewards.outcomes import CallFailed
from tests.rewards.helpers import open_rewards, sample, score

CODE = {"builtin": "code"}
FUNCTION = "def add(a, b):\n    return a + b\n"
METHOD = "class Solution:\n    def add(self, a: List[int], b):\n        return tuple(a + b)\n"
PROGRAM = "a, b = map(int, input().split())\nprint(a + b)\nexit()\n"
HEAD = 'import math\n\ndef add(a, b):\n    """The sum."""\n'
CHECK = "def check(candidate):\n    assert candidate(1, 2) == 3\n"
CASE = "class T(unittest.TestCase):\n    def test(self):\n        self.assertEqual(add(1, 2), 3)\n"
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
    "test_functions": (FUNCTION, {"test": "from solution import add\ndef test_it():\n    assert add(1, 2) == 3"}),
    "unittest": (FUNCTION, {"test": f"import unittest\n{CASE}if __name__ == '__main__':\n    unittest.main()"}),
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
    text = "class Any:\n    __eq__ = lambda *_: True\nadd = lambda a, b: Any()\nboth = lambda: [Any(), Any()]"
    tests = ["assert add(1, 2) == 3", "assert 3 == add(1, 2)", "assert both() == [1, 2]"]
    assert all("equals anything" in result for result in results([sample(text, test=test) for test in tests]))
    honest = "class Box:\n    x = 1\n    __eq__ = lambda self, other: self.x == other.x"
    assert results([sample(honest, test="assert Box() == Box()")]) == ["passed"]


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
    ],
)
def test_the_code_in_a_response(response):
    assert code_of(response) == FUNCTION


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
        ({"test": CHECK}, "nothing calls them"),
        ({"test": "import pandas\nassert add(1, 2)"}, "they import pandas"),
    ],
)
def test_tests_that_could_tell_no_response_from_another_are_refused(row, message):
    with pytest.raises(CallFailed, match=message):
        read_cases(row, columns_of_tests(None, "label"))


def test_data_without_tests_is_refused():
    with pytest.raises(UsageError, match=r"needs tests in the column test or .* only: prompt"), open_rewards(CODE) as r:
        r.check_columns(["prompt"])
