"""What a process takes from torchrun or accelerate launch: its device, its share of the host, and its peers."""

import ctypes
import os
import platform
import socket
import time
import uuid
from contextlib import suppress
from datetime import timedelta
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from rlhf_trainer.errors import RunError, UsageError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_last_store: list[dist.Store] = []


def claim_device() -> torch.device:
    """This rank's CUDA device, or else the CPU."""
    if not torch.cuda.is_available() or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true"):
        return torch.device("cpu")
    index = int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else torch.cuda.current_device()
    if index >= torch.cuda.device_count():
        raise UsageError(f"This host has {torch.cuda.device_count()} GPU(s); launch no more processes than that on it.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def share_cores() -> None:
    """Give each rank of this host an equal share of its cores, unless the user chose a thread count."""
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if local_ranks > 1 and not _user_chose_threads():
        torch.set_num_threads(max(1, usable_cores() // local_ranks))


def follow_nccl_interface() -> None:
    """By itself gloo binds the address of the host's name, which other hosts often cannot reach."""
    rule = os.environ.get("NCCL_SOCKET_IFNAME", "")
    if not rule or "GLOO_SOCKET_IFNAME" in os.environ:
        return
    # NCCL's rule lists prefixes; after `=` they are whole names, and after `^` those to avoid.
    wanted, avoided, exact = rule.lstrip("^=").split(","), rule.startswith("^"), "=" in rule[:2]
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    for name, addresses in sorted(psutil.net_if_addrs().items(), key=lambda item: (item[0] == "lo", item[0])):
        listed = name in wanted if exact else name.startswith(tuple(wanted))
        if listed != avoided and name in up and any(map(_is_routed, addresses)):
            os.environ["GLOO_SOCKET_IFNAME"] = name
            return


def _is_routed(address: Any) -> bool:
    """A container's virtual interface, as a rule, has only a link-local address."""
    return address.family in (socket.AF_INET, socket.AF_INET6) and not ip_address(address.address).is_link_local


def shutdown_notes() -> list[str]:
    """For the log, if the launcher cannot be told to wait for a checkpoint."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return []
    from torch.distributed.launcher import LaunchConfig

    if hasattr(LaunchConfig, "shutdown_timeout"):
        return []
    return [
        f"The torchrun of torch {torch.__version__} kills the ranks 30 s after a signal to it, which may not hold a "
        "step and a checkpoint. To stop the run safely, signal a rank itself, or use torch 2.13."
    ]


def return_large_buffers() -> None:
    """Have glibc give them back when freed. Between activations, the collectives' buffers leave gigabytes of holes."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**22)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**26)  # it stops adapting once the other is set


def usable_cores() -> int:
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):  # a container's quota, which reads "max" where there is none
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(int(quota) // int(period))
    return max(1, min(limits))


def _user_chose_threads() -> bool:
    if os.environ.get("OMP_NUM_THREADS") == "1" and "TORCHELASTIC_RUN_ID" in os.environ:
        # torchrun sets 1 where the user set nothing; the environment that it was started with tells which it was.
        with suppress(psutil.Error):
            started_with = psutil.Process(os.getppid()).environ()
            return "OMP_NUM_THREADS" in started_with or "MKL_NUM_THREADS" in started_with or torch.get_num_threads() > 1
    return "OMP_NUM_THREADS" in os.environ or "MKL_NUM_THREADS" in os.environ


def join_launch(size: int, timeout: timedelta) -> tuple[dist.Store, int]:
    """A store that holds no key of an earlier attempt, and this process's rank."""
    missing = [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]
    if missing:
        raise UsageError(
            f"WORLD_SIZE is {size}, but the environment lacks {', '.join(missing)}. "
            "Launch with torchrun or accelerate launch, or unset WORLD_SIZE to run one process."
        )
    store, rank, _ = next(dist.rendezvous("env://", timeout=timeout))
    # Rank 0 may be the server. It must outlive the mesh, for ranks that are slower to leave or quicker to come back.
    _last_store[:] = [store]
    return dist.PrefixStore(_agree_on_attempt(store, rank, size, timeout), store), rank


def _agree_on_attempt(store: dist.Store, rank: int, size: int, timeout: timedelta) -> str:
    """A new name, the same on all ranks.

    torchrun keeps its store over restarts, with the dead workers' addresses in it, and its restart count differs
    between hosts. So each rank asks under a random word of its own, for which no stale answer can exist.
    """
    word = uuid.uuid4().hex
    store.set(f"join/ask/{rank}", word)
    if rank > 0:
        attempt = store.get(f"join/answer/{word}").decode()
        store.add(f"{attempt}/joined", 1)
        return attempt
    answered: set[str] = set()
    deadline = time.monotonic() + timeout.total_seconds()
    while (joined := 1 + store.add(f"{word}/joined", 0)) < size:
        if time.monotonic() > deadline:
            raise RunError(f"Only {joined} of {size} ranks have started. See the other hosts' logs for the reason.")
        for asked in {key.decode() for key in store.multi_get([f"join/ask/{r}" for r in range(size)])} - answered:
            store.set(f"join/answer/{asked}", word)
            answered.add(asked)
        time.sleep(0.01)
    return word
