"""Writes the rows of the recipe `largest` beside this file. No set of numbers is in two rows."""

import json
import random
from pathlib import Path

draw, used = random.Random(0), set()


def rows(count, size):
    while count:
        numbers = draw.sample(range(10, 100), size)
        if frozenset(numbers) not in used:
            used.add(frozenset(numbers))
            question = {"role": "user", "content": f"Which is the largest of {', '.join(map(str, numbers))}?"}
            yield {"prompt": [question, {"role": "assistant", "content": "The largest is"}], "label": max(numbers)}
            count -= 1


for name, count, size in [("train", 1024, 4), ("four", 200, 4), ("six", 56, 6)]:
    Path(__file__).with_name(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows(count, size)))
