"""`reward.workers`: a rank's share of them, their use in turn, and the advice to have more."""

import logging
import os
import time
from collections import defaultdict
from queue import LifoQueue

from rlhf_trainer.parallel.mesh import Mesh
from rlhf_trainer.rewards.outcomes import Outcome
from rlhf_trainer.rewards.runners import Score, TrainerState, Worker
from rlhf_trainer.types import Trajectory

LEAST_WAIT_S = 5.0
LEAST_SHARE = 0.2

_log = logging.getLogger(__name__)


def own_workers(on_host: int, mesh: Mesh) -> int:
    """The first rank of each tensor-parallel group scores, and those of a host divide its workers."""
    if mesh.tp.rank:
        return 1
    local_ranks = min(int(os.environ.get("LOCAL_WORLD_SIZE", "1")), mesh.world.size)
    scorers = max(1, local_ranks // mesh.tp.size)
    return share(on_host, scorers, mesh.world.rank // mesh.tp.size % scorers)


def share(total: int, ranks: int, rank: int) -> int:
    return max(1, total // ranks + (rank < total % ranks))


class Workers:
    """Gives each call to a worker that is free. All start at once, before any weights load."""

    def __init__(self, score: Score, timeout_s: float, count: int) -> None:
        self._all = [Worker(score, timeout_s) for _ in range(count)]
        self._free: LifoQueue[Worker] = LifoQueue()
        for worker in self._all:
            self._free.put(worker)

    def __call__(self, samples: list[Trajectory], state: TrainerState) -> list[Outcome]:
        worker = self._free.get()
        try:
            return worker(samples, state)
        finally:
            self._free.put(worker)

    def close(self) -> None:
        for worker in self._all:
            worker.close()


class Advice:
    """Says once that the run has spent much of its time waiting for calls that had to queue."""

    def __init__(self, workers: int) -> None:
        self._workers, self._given = workers, False
        self._waited: dict[str, float] = defaultdict(float)
        self._since: float | None = None

    def start(self) -> None:
        self._since = self._since or time.monotonic()

    def add(self, name: str, seconds: float) -> None:
        self._waited[name] += seconds
        waited, elapsed = self._waited[name], time.monotonic() - (self._since or 0)
        if not self._given and waited > max(LEAST_WAIT_S, LEAST_SHARE * elapsed):
            self._given = True
            _log.warning(
                "The run has waited %.0f s of the last %.0f s for the reward source %r. Unless it keeps state between "
                "calls, raise reward.workers from %d, so that more of its samples are scored at once.",
                *(waited, elapsed, name, self._workers),
            )
