"""Checking each row's label or tests before any weights load."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from rlhf_trainer.config.rewards import RewardConfig
from rlhf_trainer.data.rows import Notes, Row
from rlhf_trainer.errors import UsageError
from rlhf_trainer.rewards.builtins import check_label
from rlhf_trainer.rewards.code.cases import columns_of_tests, read_cases
from rlhf_trainer.rewards.outcomes import CallFailed
from rlhf_trainer.rewards.selection import Where, takes

_LABELLED = ("gsm8k", "math", "exact_match", "code")
_READERS = ("answers.py", "builtins.py", "code/asserts.py", "code/cases.py", "labels.py", "rows.py", "selection.py")


@dataclass(frozen=True)
class LabelCheck:
    """Reads each row's label while the row is tokenized, so the verdict is cached with the tokens, under this repr."""

    builtins: tuple[tuple[str, Where, str | None], ...]  # each with its rows, and its column of tests
    wheres: tuple[Where, ...]
    column: str
    skip: bool
    code_digest: str

    @classmethod
    def of(cls, reward: RewardConfig, column: str) -> "LabelCheck | None":
        sources = reward.sources
        builtins = tuple((str(s.builtin), s.where, s.columns.get("tests")) for s in sources if s.builtin in _LABELLED)
        wheres = tuple(source.where for source in sources if source.where)
        if not builtins and not wheres:
            return None
        code = b"".join((Path(__file__).parent / name).read_bytes() for name in _READERS)
        return cls(builtins, wheres, column, reward.on_error == "skip", hashlib.sha256(code).hexdigest())

    def __call__(self, row: Row, notes: Notes) -> None:
        if self.wheres and not any(takes(where, row.values) for where in self.wheres):
            notes.count("left out by every `where` in reward.sources", row.origin)
        for builtin, where, tests in self.builtins:
            if not takes(where, row.values):
                continue
            try:
                if builtin == "code":
                    read_cases(row.values, columns_of_tests(tests, self.column))
                else:
                    check_label(builtin, row.values, self.column)
            except CallFailed as failure:
                what, key = ("tests", "its columns.tests") if builtin == "code" else ("label", "data.label_column")
                if not self.skip:
                    raise UsageError(
                        f"{row.origin}: the built-in {builtin} {failure}. Fix the row, give the source a `where` that "
                        f"leaves it out, set reward.on_error=skip to leave such rows unscored, or set {key} to one "
                        f"of: {', '.join(row.values)}."
                    ) from None
                notes.count(f"left unscored, with no {what} that the built-in {builtin} can read", row.origin)
