"""Checkpoints that are written while the run goes on."""

import errno
import os
import threading
import time
from contextlib import suppress
from unittest import mock

import pytest
import torch

from rlhf_trainer.checkpoint import host_memory
from rlhf_trainer.checkpoint.checkpoints import Checkpoints, read_checkpoint
from rlhf_trainer.checkpoint.learners import LearnerFiles
from rlhf_trainer.checkpoint.shard_files import ShardReader
from rlhf_trainer.config.loader import to_config
from rlhf_trainer.errors import RunError
from rlhf_trainer.learner.memory import Budgets
from rlhf_trainer.parallel.mesh import Mesh, open_mesh
from rlhf_trainer.run.saving import Saver
from rlhf_trainer.supervision import heartbeat
from rlhf_trainer.types import Progress
from tests.support.learners import load_learner
from tests.support.models import tiny_tokenizer
from tests.support.processes import run_apart, wait_until

WRITE_OWN = LearnerFiles.write_own


def saver_for(folder, model, mesh):
    config = to_config({"model": {"name": model}, "output_dir": str(folder), "checkpoint": {"keep": 9}})
    learner = load_learner(config, mesh, 16)
    return Saver({"actor": learner}, tiny_tokenizer(), "", Budgets(16, 16), config, mesh), learner


def fill(learner, value):
    learner.backend.restore(lambda kind, name, shard: torch.full(shard.local_shape, value))


def before_each_write(action):
    return mock.patch.object(LearnerFiles, "write_own", lambda *args: (action(), WRITE_OWN(*args))[1])


def fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def save_on_two_ranks(folder, model):
    def listing():
        return sorted(os.listdir(folder / "checkpoints"))

    with open_mesh(1, 240) as mesh:
        saver, learner = saver_for(folder, model, mesh)

        # Training goes on, with its collectives, and the checkpoint has the state from before.
        go, named_before = threading.Event(), []
        fill(learner, 1.0)
        with before_each_write(lambda: go.wait(60)), mock.patch.object(host_memory, "free_bytes", lambda: 2**50):
            saver.save(Progress(1, 0, 0.0), lambda: named_before.append(listing()))
            fill(learner, 2.0)
            saver.poll()
            assert mesh.world.gather_objects(listing()) == [[".step_000001.partial"]] * 2
            go.set()
            saver.wait()
        assert named_before == [[".step_000001.partial"]] * mesh.is_main
        files = ShardReader(read_checkpoint(folder / "checkpoints/step_000001").path / "actor", 2)
        assert all(files.read("exp_avg", *item).eq(1).all() for item in learner.network.shards.items())

        # Where one rank is short of memory, no rank makes a copy.
        with (
            mock.patch.object(host_memory, "free_bytes", lambda: 2**50 * mesh.is_main),
            mock.patch.object(LearnerFiles, "snapshot", side_effect=AssertionError),
        ):
            saver.save(Progress(2, 0, 0.0))
        assert listing() == ["step_000001", "step_000002"]

        # An error on one rank does not cost the checkpoint that is on its way.
        with suppress(ZeroDivisionError), before_each_write(lambda: time.sleep(0.2)), saver:
            saver.save(Progress(3, 0, 0.0))
            _ = 1 / mesh.is_main
        assert read_checkpoint(folder / "checkpoints/step_000003").step == 3

        with before_each_write(int if mesh.is_main else fill_the_disk), pytest.raises(RunError) as failure, saver:
            saver.save(Progress(4, 0, 0.0))
            for polls in range(6000):  # noqa: B007
                saver.poll()
                time.sleep(0.01)
        assert listing() == ["step_000001", "step_000002", "step_000003"]
        return str(failure.value), polls


def test_ranks_write_while_they_train_and_fail_together(ranks, tiny_model, tmp_path):
    (message, polls), other = ranks.run(2, save_on_two_ranks, tmp_path, tiny_model())
    assert other == (message, polls) and polls < 5999
    assert "step_000004 on rank 1: the disk is full" in message


def lose_a_rank_while_saving(folder, model):
    with open_mesh(1, 240) as mesh:
        saver, _ = saver_for(folder, model, mesh)
        with before_each_write(int if mesh.is_main else lambda: os._exit(9)), saver:
            saver.save(Progress(1, 0, 0.0), wait=True)


def test_a_rank_that_dies_during_a_save_is_noticed(tiny_model, tmp_path):
    main, lost = run_apart(tmp_path, 2, lose_a_rank_while_saving, tmp_path / "run", tiny_model())
    assert (main.code, lost.code) == (1, 9) and "by peer" in main.output
    assert not list(tmp_path.glob("run/checkpoints/step_*"))


def test_a_second_ctrl_c_does_not_wait_and_nothing_is_published_after_it(tiny_model, tmp_path):
    saver, _ = saver_for(tmp_path, tiny_model(), Mesh())
    reached, go = threading.Event(), threading.Event()
    with pytest.raises(KeyboardInterrupt), mock.patch("rlhf_trainer.checkpoint.background._ABANDON_S", 0), saver:
        saver.save(Progress(1, 0, 0.0), lambda: (reached.set(), go.wait(60)))
        reached.wait(60)
        raise KeyboardInterrupt
    go.set()
    wait_until(lambda: all(thread.name != "checkpoint" for thread in threading.enumerate()))
    assert os.listdir(tmp_path / "checkpoints") == [".step_000001.partial"]


def start_save(folder, write=lambda folder, beat: [], before_publish=lambda: None):
    config = to_config({"model": {"name": "org/model"}, "output_dir": str(folder)})
    return Checkpoints(config, Mesh()).start_save(1, {}, lambda folder: None, write, before_publish)


def test_nothing_is_published_if_what_must_come_first_fails(tmp_path):
    with pytest.raises(RunError, match="step_000001: the disk is full"):
        start_save(tmp_path, before_publish=fill_the_disk).wait()
    assert os.listdir(tmp_path / "checkpoints") == []


def test_writing_is_progress_only_for_a_run_that_waits_for_it(tmp_path):
    beats, quiet = [], heartbeat.last

    def write(folder, beat):
        wait_until(lambda: beats.append(beat()) or heartbeat.last != quiet, timeout_s=60)
        return []

    pending = start_save(tmp_path, write)
    wait_until(lambda: len(beats) > 3 or pending.done_within(0))
    assert heartbeat.last == quiet
    pending.wait()
    assert heartbeat.last > quiet
