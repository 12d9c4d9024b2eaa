"""The checkpoint folder, without a model: whole or absent, verified, pruned, locked."""

import errno
import json
import multiprocessing
import os
import signal
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from rlhf_trainer.checkpoint import lock, manifest
from rlhf_trainer.checkpoint.checkpoints import Checkpoints, read_checkpoint
from rlhf_trainer.checkpoint.folders import publish_folder
from rlhf_trainer.checkpoint.lock import lock_output_dir
from rlhf_trainer.config.loader import to_config
from rlhf_trainer.errors import RunError, UsageError
from rlhf_trainer.parallel.mesh import Mesh, open_mesh

FORK = multiprocessing.get_context("fork")


def config_for(folder, **keys):
    return to_config({"model": {"name": "org/model"}, "output_dir": str(folder)} | keys)


def write_weights(folder, rank=0):
    (folder / "actor").mkdir(exist_ok=True)
    save_file({"weight": torch.full((64,), float(rank))}, folder / "actor" / f"rank{rank}.safetensors")
    return [folder / "actor" / f"rank{rank}.safetensors"]


def start_save(store, step, state, write, before_publish=lambda: None):
    return store.start_save(step, state, lambda folder: None, lambda folder, beat: write(folder), before_publish)


def save(folder, *steps, **keys):
    for step in steps:
        start_save(Checkpoints(config_for(folder, **keys), Mesh()), step, {"kl_coef": step / 7}, write_weights).wait()


def latest(folder, **keys):
    notes = []
    return Checkpoints(config_for(folder, **keys), Mesh()).latest(notes.append), notes


def listing(folder):
    return sorted(os.listdir(folder / "checkpoints"))


def flip_last_bit(file):
    data = file.read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def test_the_newest_comes_back_and_old_ones_are_pruned(tmp_path):
    assert latest(tmp_path) == (None, [])
    save(tmp_path, 5, 999_999, 1_000_000)
    found, notes = latest(tmp_path)
    assert (found.step, found.state, notes) == (1_000_000, {"kl_coef": 1_000_000 / 7}, [])
    assert found.config == config_for(tmp_path)
    assert read_checkpoint(found.path) == found
    assert listing(tmp_path) == ["step_1000000", "step_999999"]


def test_secrets_stay_out_of_the_manifest_and_may_change(tmp_path):
    def reward(token):
        return {"sources": [{"url": "http://localhost:1/score", "headers": {"Authorization": f"Bearer {token}"}}]}

    save(tmp_path, 1, reward=reward("made-up-one"))
    assert "made-up-one" not in (tmp_path / "checkpoints/step_000001/manifest.json").read_text()
    assert latest(tmp_path, reward=reward("made-up-two"))[0].step == 1


WEIGHTS = "actor/rank0.safetensors"
DAMAGE = {
    "flipped bit": (WEIGHTS, flip_last_bit),
    "cut short": (WEIGHTS, lambda file: os.truncate(file, 10)),
    "missing": (WEIGHTS, Path.unlink),
    "no manifest": ("manifest.json", Path.unlink),
    "manifest cut short": ("manifest.json", lambda file: os.truncate(file, 40)),
    "manifest of another shape": ("manifest.json", lambda file: file.write_text("[]")),
    "changed state": ("manifest.json", lambda file: file.write_text(file.read_text().replace("0.2857", "0.3857"))),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_one_is_named_set_aside_and_not_counted(tmp_path, kind):
    name, damage = DAMAGE[kind]
    save(tmp_path, 1, 2)
    damage(tmp_path / "checkpoints/step_000002" / name)
    with pytest.raises(UsageError, match=f"step_000002 is damaged: {name}"):
        read_checkpoint(tmp_path / "checkpoints/step_000002")
    found, (note,) = latest(tmp_path)
    assert found.step == 1 and f"step_000002 is damaged: {name}" in note
    save(tmp_path, 3)
    assert listing(tmp_path) == ["damaged_step_000002", "step_000001", "step_000003"]


def test_damage_during_the_run_does_not_push_out_a_whole_one(tmp_path):
    save(tmp_path, 1, 2)
    (tmp_path / "checkpoints/step_000002" / WEIGHTS).unlink()
    save(tmp_path, 3)
    assert read_checkpoint(tmp_path / "checkpoints/step_000001").step == 1


def test_when_all_are_damaged_the_run_stops_each_time(tmp_path):
    save(tmp_path, 1, 2)
    for name in listing(tmp_path):
        flip_last_bit(tmp_path / "checkpoints" / name / WEIGHTS)
    for _ in range(2):
        with pytest.raises(UsageError, match=r"Every checkpoint .* damaged .*step_000002.*step_000001"):
            latest(tmp_path)


def test_a_newer_format_is_refused_and_not_taken_for_damage(tmp_path):
    save(tmp_path, 1, 2)
    (tmp_path / "checkpoints/step_000002/manifest.json").write_text(json.dumps({"format_version": 3}))
    with pytest.raises(UsageError, match="step_000002 has format version 3"):
        latest(tmp_path)
    assert listing(tmp_path) == ["step_000001", "step_000002"]


def test_a_run_folder_is_not_a_checkpoint(tmp_path):
    save(tmp_path, 4)
    with pytest.raises(UsageError, match=r"not a checkpoint.*step_000004"):
        read_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, "seed: 0 → 1"),
        ({"optimizer": {"lr": 0.5}}, "optimizer.lr: 1e-06 → 0.5"),
        ({"optimizer": {"decay_steps": 9}}, "optimizer.decay_steps: 8 → 9"),
        ({"model": {"name": "org/other"}}, 'model.name: "org/model" → "org/other"'),
        ({"update": {"minibatches": 2}}, "update.minibatches: 4 → 2"),
        ({"rollout": {"stop": ["."]}}, 'rollout.stop: [] → ["."]'),
    ],
)
def test_a_changed_experiment_is_refused_by_name(tmp_path, change, named):
    save(tmp_path, 1, optimizer={"decay_steps": 8})
    with pytest.raises(UsageError, match=r"checkpoint\.allow_changes") as refusal:
        latest(tmp_path, **change)
    assert f"({named})" in str(refusal.value)
    found, (note,) = latest(tmp_path, checkpoint={"allow_changes": True}, **change)
    assert found.step == 1 and named in note


def test_what_was_trained_cannot_be_frozen_on_resuming(tmp_path):
    """It would go back to its first values."""
    save(tmp_path, 1)
    with pytest.raises(UsageError, match=r"model\.freeze cannot change.*back to \[\]"):
        latest(tmp_path, model={"name": "org/model", "freeze": ["*.mlp.*"]}, checkpoint={"allow_changes": True})


def test_length_layout_and_memory_settings_may_change(tmp_path):
    save(tmp_path, 1, optimizer={"decay_steps": 8})
    found, notes = latest(
        tmp_path,
        epochs=3,
        parallel={"tp": 2, "backend": "deepspeed"},
        logging={"rollouts_every": 1},
        checkpoint={"every": 1},
        eval={"every": 2},
        update={"microbatch_tokens": 64},
        rollout={"kv_cache_tokens": 64},
        model={"name": "org/model", "activation_checkpointing": True},
    )
    assert (found.step, notes) == (1, [])


@pytest.mark.parametrize("output", ["runs/a", "../scratch"])
def test_a_moved_project_is_no_change_but_another_file_is(tmp_path, monkeypatch, output):
    def keys(file):
        return {"reward": {"sources": [{"function": f"{file}:score"}]}}

    (tmp_path / "old").mkdir()
    for name in ("rewards.py", "other.py"):
        (tmp_path / "old" / name).touch()
    monkeypatch.chdir(tmp_path / "old")
    save(output, 1, **keys("rewards.py"))
    monkeypatch.chdir(tmp_path)
    assert latest(f"old/{output}", **keys("old/rewards.py"))[0].step == 1
    monkeypatch.chdir((tmp_path / "old").rename(tmp_path / "new"))
    assert latest(output, **keys("rewards.py"))[0].step == 1
    with pytest.raises(UsageError, match=r"reward\.sources\.0\.function"):
        latest(output, **keys("other.py"))


def save_and_die(folder, calls):
    """SIGKILL before the save's `calls`-th change to the disk."""

    def counted(function):
        def call(*args, **kwargs):
            nonlocal calls
            if (calls := calls - 1) < 0:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args, **kwargs)

        return call

    for name in ("mkdir", "fsync", "rename", "unlink", "rmdir"):
        setattr(os, name, counted(getattr(os, name)))
    save(folder, 2, checkpoint={"keep": 1})


def test_a_kill_at_every_point_of_a_save_leaves_only_whole_checkpoints(tmp_path):
    resumed = []
    for calls in range(100):
        folder = tmp_path / str(calls)
        save(folder, 1)
        child = FORK.Process(target=save_and_die, args=(folder, calls))
        child.start()
        child.join()
        found, notes = latest(folder)
        assert notes == [] and all(read_checkpoint(folder / "checkpoints" / name) for name in listing(folder))
        resumed.append(found.step)
        if child.exitcode != -signal.SIGKILL:
            break
    assert child.exitcode == 0 and resumed == sorted(resumed) and resumed.count(1) > 4 and resumed.count(2) > 4


def test_everything_is_synced_before_it_gets_its_name(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor).st_ino, target.exists())))
    for target, publish in [
        (tmp_path / "checkpoints/step_000001", lambda: save(tmp_path, 1)),
        (tmp_path / "final", lambda: publish_folder(tmp_path / "final", Mesh(), write_weights)),
    ]:
        publish()
        assert {(path.stat().st_ino, False) for path in [target, *target.rglob("*")]} <= set(synced)
        assert synced[-1] == (target.parent.stat().st_ino, True)


def test_a_published_folder_is_replaced_whole_or_not_at_all(tmp_path):
    publish_folder(tmp_path / "final", Mesh(), lambda folder: (folder / "a").touch())
    with pytest.raises(ZeroDivisionError):
        publish_folder(tmp_path / "final", Mesh(), lambda folder: ((folder / "b").touch(), 1 / 0))
    assert [path.name for path in tmp_path.rglob("*")] == ["final", "a"]
    publish_folder(tmp_path / "final", Mesh(), lambda folder: (folder / "c").touch())
    assert [path.name for path in tmp_path.rglob("*")] == ["final", "c"]


def fill_the_disk(folder):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder / "actor"))


def outcome(function, *args):
    try:
        return function(*args)
    except (RunError, UsageError) as error:
        return error


def save_on_ranks(folder):
    hashed, notes = [], []
    with open_mesh(1, 60) as mesh, lock_output_dir(folder, mesh), pytest.MonkeyPatch.context() as patch:
        digest = manifest._digest_of_file
        patch.setattr(manifest, "_digest_of_file", lambda file, beat: hashed.append(file) or digest(file, beat))
        rank, store = mesh.world.rank, Checkpoints(config_for(folder), mesh)
        for step in (1, 2):
            start_save(store, step, {}, lambda folder: write_weights(folder, rank)).wait()
        hashes = len(hashed)
        full = outcome(
            start_save(store, 3, {}, fill_the_disk if rank == 1 else lambda folder: write_weights(folder, rank)).wait
        )
        after = mesh.world.broadcast_object(listing(folder))
        if mesh.is_main:
            flip_last_bit(folder / "checkpoints/step_000002/actor/rank1.safetensors")
        return hashes, full, after, store.latest(notes.append).step, notes


def test_ranks_share_the_hashing_and_agree_on_a_full_disk_and_on_damage(ranks, tmp_path):
    for hashes, full, after, step, (note,) in ranks.run(3, save_on_ranks, tmp_path):
        assert hashes == 2  # one of the three files in each of two saves
        assert isinstance(full, RunError) and "step_000003 on rank 1: the disk is full" in str(full)
        assert after == ["step_000001", "step_000002"]
        assert step == 1 and "rank1.safetensors does not match" in note


def test_safetensors_own_error_is_explained_too(tmp_path):
    with pytest.raises(RunError, match=r"Cannot write .*final: the disk refused"):
        publish_folder(tmp_path / "final", Mesh(), lambda folder: save_file({"a": torch.ones(1)}, folder / "no/a"))


def hold_lock_beside_a_forked_worker(folder, pipe):
    with lock_output_dir(folder, Mesh()):
        if os.fork() == 0:
            pipe.send(os.getpid())
        time.sleep(120)
        os._exit(0)


def test_one_run_at_a_time_and_no_stale_lock_after_sigkill(tmp_path):
    ours, theirs = FORK.Pipe()
    run = FORK.Process(target=hold_lock_beside_a_forked_worker, args=(tmp_path, theirs))
    run.start()
    worker = ours.recv()
    try:
        with pytest.raises(UsageError, match=f"Another run .process {run.pid} "), lock_output_dir(tmp_path, Mesh()):
            pass
        run.kill()
        run.join()
        refused = pytest.raises(UsageError, match=f"process {os.getpid()} ")
        with lock_output_dir(tmp_path, Mesh()), refused, lock_output_dir(tmp_path, Mesh()):
            pass
    finally:
        run.kill()
        os.kill(worker, signal.SIGKILL)


def test_an_output_dir_that_cannot_be_made_is_bad_input(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="Cannot write to the output_dir"), lock_output_dir(tmp_path / "file", Mesh()):
        pass


def lock_own_folder(folder):
    with open_mesh(1, 60) as mesh, pytest.MonkeyPatch.context() as patch:
        patch.setattr(lock, "WAIT_FOR_SHARED_FILE_S", 0.1)
        return outcome(lock_output_dir(folder / str(mesh.world.rank), mesh).__enter__)


def test_hosts_must_share_the_output_dir(ranks, tmp_path):
    for error in ranks.run(2, lock_own_folder, tmp_path):
        assert isinstance(error, UsageError) and "Rank 1 does not see" in str(error)
