"""Whether the hosts have room for a copy of the state while training goes on."""

import resource
import socket
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from rlhf_trainer.parallel.mesh import Axis

_USABLE = 0.5  # of the free memory; the files pass through the page cache too


def snapshot_fits(own_bytes: int, world: Axis) -> bool:
    """Collective, so that all ranks decide alike."""
    next_step = max(peak_bytes() - psutil.Process().memory_info().rss, 0)  # as much again as the earlier ones took
    ranks = world.gather_objects((socket.gethostname(), own_bytes + next_step, free_bytes()))
    needed: Counter[str] = Counter()
    for host, wanted, _ in ranks:
        needed[host] += wanted
    return all(needed[host] <= _USABLE * free for host, _, free in ranks)


def peak_bytes() -> int:
    """The most that this process has had resident."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def free_bytes() -> int:
    """Within the limits of a container or a Slurm job too."""
    free = psutil.virtual_memory().available
    own = Path()
    with suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip())
    for group in (Path("/sys/fs/cgroup") / path for path in (own, *own.parents)):
        with suppress(OSError, ValueError):  # a limit reads "max" where there is none
            used = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            free = min(free, int((group / "memory.max").read_text()) - int(used["anon"]) - int(used["shmem"]))
    return free
