"""One line of a rollout file as a table. Only the KL and the ratio are computed here, each from two logged columns."""

import math
from collections.abc import Callable, Sequence

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from rlhf_trainer.tracking.console import literal
from rlhf_trainer.tracking.folder import RolloutLine
from rlhf_trainer.tracking.text import shorten
from rlhf_trainer.tracking.tokens import token_texts

Column = Sequence[float | None]

PAIR_NUMBERS = ("chosen_logratio", "rejected_logratio", "chosen_score", "rejected_score", "margin")


def trace(lines: Sequence[RolloutLine], index: int, step: int) -> RenderableType:
    line = lines[index]
    origin = "Evaluation of step" if "title" in line else "Step"
    heading = Text(f"{origin} {step}, sample {index} of 0 to {len(lines) - 1}", "bold")
    if "chosen" in line:
        texts = [_field(key, str(line[key])) for key in ("prompt", "chosen", "rejected")]
        return Group(heading, *texts, *(_field(key, _cell(line[key])) for key in PAIR_NUMBERS if key in line))
    scores = [
        f"[{_cell(other.get('score'))}]" if other is line else _cell(other.get("score"))
        for other in lines
        if other["group"] == line["group"]
    ]
    return Group(
        heading,
        *([_field("set", str(line["title"]))] if "title" in line else []),
        _field("prompt", str(line["prompt"])),
        _field("response", line["response"]),
        _field("finish reason", line["finish_reason"]),
        _field("score", "unscored" if line.get("score") is None else _cell(line["score"])),
        *(_field(f"reward {source}", _cell(value)) for source, value in line.get("rewards", {}).items()),
        _field(f"group {line['group']} scores", "  ".join(scores)),
        *(_field(name, str(value)) for name, value in line.get("extras", {}).items()),
        _token_table(line),
    )


def _token_table(line: RolloutLine) -> Table:
    old = line.get("old_logprobs")
    candidates = {
        "sampler": line.get("sampler_logprobs"),
        "old": old,
        "ref": line.get("ref_logprobs"),
        "teacher": line.get("teacher_logprobs"),
        "kl": _combine(old, line.get("ref_logprobs"), lambda a, b: a - b),
        "entropy": line.get("entropy"),
        "reward": line.get("token_rewards"),
        "value": line.get("values"),
        "adv": line.get("advantages"),
        "return": line.get("returns"),
        "ratio": _combine(line.get("new_logprobs"), old, lambda a, b: math.exp(min(a - b, 20))),
    }
    columns = {name: column for name, column in candidates.items() if column}
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=0)
    # Cells fold on a narrow terminal: an ellipsis would hide digits.
    table.add_column("pos", justify="right", overflow="fold")
    table.add_column("token", overflow="fold")
    for name in ("mask", *columns):
        table.add_column(name, justify="right", overflow="fold")
    for i, (token, action) in enumerate(zip(token_texts(line), line["action_mask"], strict=True)):
        cells = [_cell(column[i]) for column in columns.values()]
        position = str(len(line["prompt_ids"]) + i)
        table.add_row(position, literal(f"'{token}'"), str(int(action)), *cells, style="" if action else "dim")
    return table


def _combine(left: Column | None, right: Column | None, function: Callable[[float, float], float]) -> Column | None:
    if not left or not right:
        return None
    return [None if a is None or b is None else function(a, b) for a, b in zip(left, right, strict=True)]


def _field(label: str, text: str) -> Text:
    return Text.assemble(literal(f"{label}: ", "dim"), literal(shorten(text, 2000)))


def _cell(value: float | None) -> str:
    return "-" if value is None else f"{value:z.4f}"
