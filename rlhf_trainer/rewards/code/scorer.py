"""A response's score: 1 if its code passes all of the row's tests."""

import json
import textwrap
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from math import isclose
from typing import Any

from rlhf_trainer.config.rewards import RewardSource
from rlhf_trainer.errors import UsageError
from rlhf_trainer.rewards.code.asserts import Asserts
from rlhf_trainer.rewards.code.cases import Call, Case, columns_of_tests, read_cases
from rlhf_trainer.rewards.code.response import code_of, fits
from rlhf_trainer.rewards.code.sandbox import Result, Sandbox
from rlhf_trainer.rewards.outcomes import Outcome
from rlhf_trainer.rewards.rows import has_column
from rlhf_trainer.rewards.runners import TrainerState
from rlhf_trainer.supervision.countdown import Countdown
from rlhf_trainer.types import Trajectory

BUDGET_SHARE = 0.8  # of reward.timeout_s, so that a slow response is wrong, and no failure of the source
_TOLERANCE = 1e-6
_TYPING = "from typing import *"  # LeetCode's signatures use List without importing it
_CALL = """
_json = __import__("json")
_owner = Solution() if "Solution" in globals() else __import__("solution")
_value = getattr(_owner, {name!r})(*_json.loads({arguments!r}))
print("\\n" + _json.dumps(_value, default=lambda value: value.tolist() if hasattr(value, "tolist") else [*value]))
"""


class CodeScorer:
    def __init__(self, source: RewardSource, key: str, label_column: str, timeout_s: float) -> None:
        self._key, self._columns = key, columns_of_tests(source.columns.get("tests"), label_column)
        self._sandbox = Sandbox(key, source.time_limit_s, source.memory_limit_mb)
        self._budget_s = BUDGET_SHARE * timeout_s

    def check_columns(self, columns: Collection[str]) -> None:
        if not any(has_column(columns, path) for path in self._columns):
            raise UsageError(
                f"{self._key} needs tests in the column {' or '.join(self._columns)}, but the data has only: "
                f"{', '.join(columns)}. Name theirs with columns: {{tests: COLUMN}}."
            )

    def score(self, samples: list[Trajectory], state: TrainerState) -> list[Outcome]:
        return [self._score(sample) for sample in samples]

    def _score(self, sample: Trajectory) -> Outcome:
        budget, cases = Countdown(self._budget_s), read_cases(sample.prompt.columns, self._columns)
        code = code_of(sample.text, cases[0])
        if not code.strip():
            return Outcome(0.0, {"timed_out": 0.0}, {"result": "has no code"})
        for number, case in enumerate(cases, 1):
            result = self._run(code, case, budget)
            if result.problem:
                place = f"test {number} of {len(cases)}: " if len(cases) > 1 else ""
                return Outcome(0.0, {"timed_out": float(result.timed_out)}, {"result": place + result.problem})
        return Outcome(1.0, {"timed_out": 0.0}, {"result": "passed"})

    def _run(self, code: str, case: Case, budget: Countdown) -> Result:
        """What an output should be never enters the sandbox."""
        if budget.expired():
            return Result("", "ran out of time", timed_out=True)
        if isinstance(case, Asserts):
            continues = case.opening and code.lstrip("\n")[:1].isspace() and not fits(code, case)
            sources = [f"{case.opening}\n{code}"] if continues else [case.opening, textwrap.dedent(code)]
            return self._sandbox.run([_TYPING, *sources], case.scripts, budget=budget)
        if isinstance(case, Call):
            call = _CALL.format(name=case.function, arguments=json.dumps(case.arguments))
            result = self._sandbox.run([_TYPING, textwrap.dedent(code)], [call], budget=budget)
            right = _returns(result.output, case.accepted)
        else:
            result = self._sandbox.run([textwrap.dedent(code)], stdin=case.stdin, budget=budget)
            right = _prints(result.output, case.stdout)
        return result if right or result.problem else replace(result, problem="gave a wrong answer")


def _prints(output: str, expected: str) -> bool:
    wanted = expected.split()
    words = output.split(maxsplit=len(wanted))
    return len(words) == len(wanted) and all(map(_same_word, words, wanted))


def _same_word(word: str, wanted: str) -> bool:
    with suppress(ValueError):
        if "." in wanted and _same(float(word), float(wanted)):
            return True
    return word == wanted


def _returns(output: str, accepted: list[Any]) -> bool:
    try:
        value = json.loads(output.rstrip().rpartition("\n")[2])
        return any(_same(value, wanted) for wanted in accepted)
    except (ValueError, RecursionError, OverflowError):
        return False


def _same(value: Any, wanted: Any) -> bool:
    if isinstance(value, list) and isinstance(wanted, list):
        return len(value) == len(wanted) and all(map(_same, value, wanted))
    if isinstance(wanted, float) and isinstance(value, int | float):
        return isclose(value, wanted, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    return bool(value == wanted)
