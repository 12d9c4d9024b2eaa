"""Finding the code in a response."""

import re

from rlhf_trainer.rewards.code.asserts import Asserts
from rlhf_trainer.rewards.code.cases import Case, Exchange

_FENCED = re.compile(r"```([^\s`]*+)[^\S\n]*+\n(.*?)(?:^ *+```|```(?![^\s<])|\Z)", re.DOTALL | re.MULTILINE)
_TAGGED = re.compile(r"^<(answer|code)>(.*?)(?:</\1>|\Z)", re.DOTALL | re.MULTILINE)
_DEFINES = re.compile(r"^ *(?:async )?(?:def|class) +(\w+)|^(\w+) *=", re.MULTILINE)
_READS = re.compile(r"\binput\(|\bstdin\b|\b(open|read)\(0")
_STATEMENT = re.compile(r"^ *(def |class |import |return |print\()", re.MULTILINE)


def code_of(response: str, case: Case) -> str:
    """Examples and the response's own tests may follow its solution, so the last block that fits the tests counts."""
    blocks = _blocks(response.rpartition("</think>")[2])[::-1]
    likely = [code for code in blocks if fits(code, case)] or [code for code in blocks if "return" in code]
    return (likely or blocks)[0]


def fits(code: str, case: Case) -> bool:
    """Whether it reads the input, or defines a name that the tests use."""
    if isinstance(case, Exchange):
        return bool(_READS.search(code))
    needs = case.needs if isinstance(case, Asserts) else {case.function}
    return any(needs.intersection(names) for names in _DEFINES.findall(code))


def _blocks(text: str) -> list[str]:
    if text.count("```") == 1 and "```\n" in text and _STATEMENT.search(text.partition("```")[0]):
        text = f"```\n{text}"  # the prompt opened the block
    fenced = [(tag.lower(), code) for tag, code in _FENCED.findall(text) if code.strip()]
    return (
        [code for tag, code in fenced if tag in ("python", "python3", "py")]
        or [code for tag, code in fenced if not tag]
        or [code for _, code in _TAGGED.findall(text)]
        or [text.partition("```")[0]]
    )
