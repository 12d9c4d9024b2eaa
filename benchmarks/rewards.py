"""What `reward.workers` gains: python -m benchmarks.rewards

Sixteen samples go through the run's own reward path. The first step is timed from the moment that the sources are
opened, with the start of their workers, which a run would overlap with the loading of its weights.
"""

import time
from contextlib import closing
from typing import Any

from rlhf_trainer.config.schema import Config
from rlhf_trainer.parallel.mesh import Mesh
from rlhf_trainer.rewards import Rewards
from rlhf_trainer.types import Prompt, Trajectory

SAMPLES, CALL_S, TARGET_S = 16, 0.5, 1.5
RESPONSE = "def add(a, b):\n    return a + b"
ROW = {"test_list": ["assert add(1, 2) == 3"]}


def per_sample(solution_str):
    time.sleep(CALL_S)
    return 1.0


def batched(completions):
    return [per_sample(text) for text in completions]


def measure(source: dict[str, Any], workers: int) -> list[float]:
    """Seconds for the first step and for the second."""
    config = Config(model={"name": "unused"}, reward={"sources": [source], "workers": workers})
    samples = [
        Trajectory(i // 2, [1], [2], [True], Prompt([1], "Add.", ROW, f"row {i // 2}"), text=RESPONSE)
        for i in range(SAMPLES)
    ]
    times = [time.perf_counter()]
    with closing(Rewards(config.reward, config.rollout, config.data, Mesh(), None)) as rewards:
        for step in (1, 2):
            rewards.start(samples, step).finish()
            times.append(time.perf_counter())
            assert [sample.score for sample in samples] == [1] * SAMPLES
    return [times[1] - times[0], times[2] - times[1]]


def main() -> None:
    print(f"{'source':<12}{'workers':>8}{'first step':>12}{'second step':>13}")
    slowest = 0.0
    for name, workers in (("per_sample", 1), ("per_sample", 8), ("batched", 8), ("code", 1), ("code", 2)):
        source = {"builtin": name} if name == "code" else {"function": f"__main__:{name}"}
        first, second = measure(source, workers)
        print(f"{name:<12}{workers:>8}{first:>10.2f} s{second:>11.2f} s", flush=True)
        if workers == 8:
            slowest = max(slowest, first, second)
    if slowest >= TARGET_S:
        raise SystemExit(f"With 8 workers, a step took {slowest:.2f} s, which is not under {TARGET_S} s.")


if __name__ == "__main__":
    main()
