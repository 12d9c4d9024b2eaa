"""Fixtures for the whole suite, which runs on one CPU thread a process and writes only to temporary folders."""

import os
import signal

# Before torch loads, and inherited by every process that a test starts.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")
os.environ.setdefault("TRITON_INTERPRET", "0" if os.environ["CUDA_VISIBLE_DEVICES"] else "1")
# gloo's network thread spins if it preempts the thread that woke it. This makes small collectives three times as fast.
if hasattr(os, "SCHED_BATCH"):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

import pytest
import torch

from tests.support.ranks import RankPool

# A script's background jobs ignore Ctrl-C. The launch scripts would inherit that, and bash cannot undo it.
signal.signal(signal.SIGINT, signal.default_int_handler)
torch.set_num_threads(1)
pytest.register_assert_rewrite("tests.support.runs")


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RLHF_TRAINER_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model(arch, **options)` is a model folder, shared by all tests: copy it before changing it."""
    from tests.support.models import save_tiny_model

    folders = {}

    def folder(arch="llama", **options):
        key = repr((arch, sorted(options.items())))
        if key not in folders:
            folders[key] = save_tiny_model(tmp_path_factory.mktemp(arch), arch, **options)
        return folders[key]

    return folder


@pytest.fixture(scope="session")
def ranks():
    pool = RankPool()
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def lab(tmp_path_factory, ranks, tiny_model):
    from tests.support.runs import Lab

    return Lab(tmp_path_factory.mktemp("lab"), ranks, tiny_model)
