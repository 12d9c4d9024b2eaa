"""Real processes for distributed tests, kept between calls because importing torch takes seconds."""

import gc
import multiprocessing
import os
import pickle
import socket
import sys
import time
import traceback
from multiprocessing.connection import wait

# Workers are forked from one server that has done these imports, so a restart is cheap.
_PRELOADED = ["rlhf_trainer.run.start", "peft"]


class RankTraceback(Exception):
    """Where a rank's error came from; chained to that error as its cause."""


class RankPool:
    def __init__(self):
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(_PRELOADED)
        self._processes = []
        self._pipes = []

    def run(self, size, function, *args, timeout_s=300):
        """Each rank's `function(*args)`, in the caller's environment plus a launcher's variables.

        `function` must be importable, and may join the process group once. The first error of any rank is raised here.
        """
        while len(self._pipes) < size:
            self._start_worker()
        launcher = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": _port()}
        job = pickle.dumps((function, args))
        try:
            for rank, pipe in enumerate(self._pipes[:size]):
                variables = {key: str(value) for key, value in (launcher | {"RANK": rank, "LOCAL_RANK": rank}).items()}
                pipe.send((os.environ | variables, os.getcwd(), sys.path, job))
            return self._collect(size, timeout_s)
        except BaseException:
            self.close()  # the others may be stuck in a collective; the next call starts new workers
            raise

    def close(self):
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        self._processes, self._pipes = [], []

    def _start_worker(self):
        ours, theirs = self._context.Pipe()
        process = self._context.Process(target=_serve, args=(theirs,))
        process.start()
        theirs.close()
        self._processes.append(process)
        self._pipes.append(ours)

    def _collect(self, size, timeout_s):
        deadline = time.monotonic() + timeout_s
        waiting = {pipe: rank for rank, pipe in enumerate(self._pipes[:size])}
        results, failures = [None] * size, []
        while waiting:
            ready = wait(list(waiting), max(0, deadline - time.monotonic()))
            if not ready:
                break
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    results[rank], error, trace = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    self._processes[rank].join(5)
                    error, trace = RuntimeError(f"rank {rank} died with code {self._processes[rank].exitcode}"), ""
                if error is not None:
                    failures.append((error, f"\n--- rank {rank} ---\n{trace}"))
                    deadline = min(deadline, time.monotonic() + 1)
        if failures:
            # A rank that merely lost its peer can report before the peer does.
            error, _ = min(failures, key=lambda failure: "by peer" in str(failure[0]))
            raise error from RankTraceback("".join(trace for _, trace in failures))
        if waiting:
            raise TimeoutError(f"ranks {sorted(waiting.values())} did not finish within {timeout_s} s")
        return results


def _port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _serve(pipe):
    import torch
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache

    gc.freeze()  # so that a collection looks only at what the jobs have made
    while True:
        try:
            environment, folder, sys.path[:], job = pipe.recv()
        except EOFError:
            return
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(folder)
        torch.set_num_threads(1)
        try:
            function, args = pickle.loads(job)
            # Plain pickle: the pipe's own would put tensors in shared memory that dies with this process.
            reply = pickle.dumps((function(*args), None, ""))
        except BaseException as error:
            reply = pickle.dumps((None, _portable(error), traceback.format_exc()))
        sys.stdout.flush()
        pipe.send_bytes(reply)
        # A process group's thread polls until the group is freed, and DTensor's cache would keep hundreds alive.
        _clear_sharding_prop_cache()
        gc.collect()


def _portable(error):
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
