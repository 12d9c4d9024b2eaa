"""Joining a launch: the layout of ranks, restarts on a used store, and each rank's threads."""

import os
import socket
import time
from datetime import timedelta
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed.launcher import LaunchConfig

from rlhf_trainer.errors import UsageError
from rlhf_trainer.parallel import launcher
from rlhf_trainer.parallel.mesh import open_mesh


def peers(tp):
    with open_mesh(tp, 60) as mesh:
        return mesh.tp.gather_objects(mesh.world.rank), mesh.batch.gather_objects(mesh.world.rank)


def test_neighbours_are_tensor_parallel_peers(ranks):
    assert ranks.run(4, peers, 2) == [([0, 1], [0, 2]), ([0, 1], [1, 3]), ([2, 3], [0, 2]), ([2, 3], [1, 3])]


def join_again_and_again(agent_port):
    if agent_port:
        os.environ.update(MASTER_PORT=str(agent_port), TORCHELASTIC_USE_AGENT_STORE="True")
    found = []
    for late in range(3):
        time.sleep(0.3 * (int(os.environ["RANK"]) == late))  # the others find this rank's keys of the last attempt
        with open_mesh(1, 5) as mesh:
            found.append(mesh.world.gather_objects(mesh.store.check(["used"])))
            mesh.store.set("used", "yes")
    return found


@pytest.mark.parametrize("under_torchrun", [True, False])
def test_each_attempt_starts_on_an_empty_store(ranks, under_torchrun):
    agent = dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=timedelta(seconds=60))
    assert ranks.run(3, join_again_and_again, agent.port if under_torchrun else None) == [[[False] * 3] * 3] * 3


def test_a_callers_process_group_is_left_open():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert peers(1) == ([0], [0]) and dist.is_initialized()
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("variables", "tp", "message"),
    [({}, 2, "parallel.tp=2 does not divide"), ({"WORLD_SIZE": "2"}, 1, "lacks RANK, MASTER_ADDR, MASTER_PORT")],
)
def test_a_launch_that_cannot_work_is_bad_input(monkeypatch, variables, tp, message):
    monkeypatch.setattr(os, "environ", variables)
    with pytest.raises(UsageError, match=message):
        peers(tp)


TORCHRUN = {"LOCAL_WORLD_SIZE": "4", "TORCHELASTIC_RUN_ID": "job", "OMP_NUM_THREADS": "1"}


@pytest.mark.parametrize(
    ("own", "launchers", "threads"),
    [
        (TORCHRUN, {}, [3]),
        (TORCHRUN | {"LOCAL_WORLD_SIZE": "16"}, {}, [1]),
        (TORCHRUN, {"OMP_NUM_THREADS": "1"}, []),
        (TORCHRUN | {"OMP_NUM_THREADS": "2"}, {}, []),
        ({"LOCAL_WORLD_SIZE": "2"}, {}, [6]),
        ({}, {}, []),
    ],
)
def test_ranks_share_the_cores_unless_the_user_chose(monkeypatch, own, launchers, threads):
    chosen = []
    monkeypatch.setattr(os, "environ", own)
    monkeypatch.setattr(psutil.Process, "environ", lambda _: launchers)
    monkeypatch.setattr(launcher, "usable_cores", lambda: 12)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    launcher.share_cores()
    assert chosen == threads


def test_accelerates_cpu_flag_is_obeyed_on_a_host_with_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setenv("LOCAL_RANK", "1")
    with pytest.raises(UsageError, match="This host has 1 GPU"):
        launcher.claim_device()
    monkeypatch.setenv("ACCELERATE_USE_CPU", "True")
    assert launcher.claim_device() == torch.device("cpu")


@pytest.mark.parametrize(
    ("rule", "own", "chosen"),
    [
        ("eth", None, "eth1"),
        ("=ib0,eth", None, "ib0"),
        ("^docker,eth", None, "ib0"),
        ("^=docker0", None, "eth1"),
        ("wlan", None, None),
        ("eth", "lo", "lo"),
    ],
)
def test_gloo_uses_the_interface_that_nccl_does(monkeypatch, rule, own, chosen):
    kinds = {socket.AF_INET: "10.0.0.2", socket.AF_INET6: "fe80::1%cali0", psutil.AF_LINK: "02:00:00:00:00:01"}
    routed, local, none = ([SimpleNamespace(family=family, address=text)] for family, text in kinds.items())
    addresses = dict.fromkeys(["lo", "br-0", "docker0", "eth1", "ib0"], routed) | {"cali0": local, "eth0": none}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: addresses)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: {n: SimpleNamespace(isup=n != "br-0") for n in addresses})
    monkeypatch.setattr(os, "environ", {"NCCL_SOCKET_IFNAME": rule} | ({"GLOO_SOCKET_IFNAME": own} if own else {}))
    launcher.follow_nccl_interface()
    assert os.environ.get("GLOO_SOCKET_IFNAME") == chosen


def test_a_torchrun_that_cannot_wait_for_a_checkpoint_is_named(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "some")
    monkeypatch.setattr(LaunchConfig, "shutdown_timeout", None, raising=False)
    assert launcher.shutdown_notes() == []
    monkeypatch.delattr(LaunchConfig, "shutdown_timeout")
    assert "30 s after a signal" in launcher.shutdown_notes()[0]
