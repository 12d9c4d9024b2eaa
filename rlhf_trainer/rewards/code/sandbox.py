"""Running Python under bubblewrap: no network, none of the user's files or environment, and limited resources."""

import marshal
import os
import resource
import secrets
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy
import psutil

from rlhf_trainer.errors import UsageError
from rlhf_trainer.rewards.outcomes import CallFailed
from rlhf_trainer.supervision.countdown import Countdown
from rlhf_trainer.supervision.signals import STOP_SIGNALS

TASKS = 8  # processes and threads that a program may have at once
FILE_BYTES = 32 * 2**20  # for each output stream, and for all files together
CLOCK_FACTOR = 3  # the time limit counts CPU time, which a busy host does not inflate; the clock ends a sleeper
_IDLE_LOOKS = 5  # past the clock's limit, at which it may be found waiting for something other than a core

_NOBODY = "65534"
_PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
_PACKAGES = Path(numpy.__file__).resolve().parents[1]
_DRIVER = Path(__file__).with_name("driver.py").read_text()
_ENVIRONMENT = {
    "HOME": "/tmp",
    "LD_LIBRARY_PATH": os.path.realpath(f"{sys.base_prefix}/lib"),
    "MALLOC_ARENA_MAX": "1",  # each arena would count as 64 MB against the memory limit
    "OMP_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",  # the same order of a set, and so the same score, in every run
    "PYTHONUTF8": "1",
}
_COUNT_TASKS = f"""
import _thread, time
_thread.stack_size(2**18)
for started in range({2 * TASKS}):
    try:
        _thread.start_new_thread(time.sleep, (60,))
    except RuntimeError:
        break
print(started)
"""


@dataclass(frozen=True)
class Result:
    output: str
    problem: str | None  # why the program did not reach its end
    timed_out: bool = False


class Sandbox:
    def __init__(self, key: str, cpu_s: int, memory_mb: int) -> None:
        """Refuses a sandbox that does not start, or does not limit processes."""
        self._cpu_s, self._memory_mb = cpu_s, memory_mb
        self._bwrap = _program("bwrap", "bubblewrap", key)
        self._as_user = _as_nobody(self._bwrap, _program("setpriv", "util-linux", key)) if os.getuid() == 0 else []
        try:
            trial = self.run([_COUNT_TASKS])
        except CallFailed as failure:
            raise UsageError(
                f"{key}: the built-in code {failure}. It needs bubblewrap 0.8 or newer, and a host or container that "
                "lets users create namespaces. See docs/code-rewards.md."
            ) from None
        if trial.problem:
            raise UsageError(f"{key}: a trial program in the sandbox {trial.problem}. Raise the source's limits.")
        if not 0 < int(trial.output) < TASKS:
            raise UsageError(
                f"{key}: the built-in code limits a program to {TASKS} processes and threads, and a trial started "
                f"{int(trial.output) + 1}. Use Linux 5.14 or newer, which counts them for each sandbox."
            )

    def run(
        self, sources: Sequence[str], tests: Sequence[str] = (), stdin: str = "", budget: Countdown | None = None
    ) -> Result:
        """Runs `sources` as a script, or as the module `solution` if `tests` follow. No process outlives the call."""
        token, name = secrets.token_hex().encode(), "solution" if tests else "__main__"
        with ExitStack() as files:
            report, theirs = map(files.enter_context, _pipe())
            job = self._limits(), theirs.fileno(), name, list(sources), list(tests), token, str(_PACKAGES)
            contents = marshal.dumps(job), stdin.encode(errors="replace"), b"", b""
            given, typed, out, err = (files.enter_context(_memory_file(content)) for content in contents)
            with _stop_signals_blocked():
                process = subprocess.Popen(
                    self._command(typed.fileno()),
                    stdin=given,
                    stdout=out,
                    stderr=err,
                    env=_ENVIRONMENT,
                    pass_fds=(theirs.fileno(), typed.fileno()),
                )
            late = _wait(process, self._cpu_s, budget)
            reported, output = report.read(4096) or b"", _text(out)
            last_words = _text(err).strip().rpartition("\n")[2][:200]
        if late or process.returncode == 128 + signal.SIGKILL:  # which the kernel sends at the limit of CPU time
            return Result(output, "ran out of time", timed_out=True)
        if not reported.startswith(b"started "):
            raise CallFailed(f"could not start its sandbox ({last_words or f'exit code {process.returncode}'})")
        if process.returncode:
            return Result(output, f"ended with {last_words or f'exit code {process.returncode}'}")
        return Result(output, "exited before the tests had run" if tests and token not in reported else None)

    def _limits(self) -> list[tuple[int, int]]:
        return [
            (resource.RLIMIT_CPU, self._cpu_s),
            (resource.RLIMIT_AS, self._memory_mb * 2**20),
            (resource.RLIMIT_NPROC, TASKS + 1),  # with the driver
            (resource.RLIMIT_FSIZE, FILE_BYTES),
            (resource.RLIMIT_NOFILE, 32),
            (resource.RLIMIT_CORE, 0),
        ]

    def _command(self, stdin: int) -> list[str]:
        own = [os.path.realpath(sysconfig.get_path("stdlib")) + "/site-packages"]
        hidden = [path for path in own if os.path.isdir(path)]
        return [
            *self._as_user,
            self._bwrap,
            *("--unshare-all", "--unshare-user", "--disable-userns", "--hostname", "sandbox"),
            *("--as-pid-1", "--die-with-parent", "--new-session"),
            *("--size", str(FILE_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp"),
            *_read_only(_python_files()),
            *(word for path in hidden for word in ("--tmpfs", path)),
            *_read_only(_numpy_files()),
            *(word for name in ("null", "zero", "urandom") for word in ("--dev-bind", f"/dev/{name}", f"/dev/{name}")),
            *("--file", str(stdin), "/dev/stdin"),
            *(word for path in (*hidden, "/") for word in ("--remount-ro", path)),
            *(_PYTHON, "-S", "-P", "-B", "-c", _DRIVER),
        ]


def _program(name: str, package: str, key: str) -> str:
    if path := shutil.which(name):
        return os.path.realpath(path)
    raise UsageError(
        f"{key}: the built-in code runs responses only in a sandbox, and {name} is not on the PATH. "
        f"Install it on every host, as with `apt-get install {package}`. It needs Linux."
    )


def _as_nobody(bwrap: str, setpriv: str) -> list[str]:
    """The kernel exempts root from the limit on processes. So an outer sandbox brings Python, which may lie in root's
    home, within another user's reach, and that user starts the real one."""
    return [
        *(bwrap, "--unshare-pid", "--as-pid-1", "--die-with-parent", "--proc", "/proc", "--dev", "/dev"),
        *("--dir", "/tmp", *_read_only([*_python_files(), *_numpy_files(), bwrap, setpriv])),
        *(setpriv, "--reuid", _NOBODY, "--regid", _NOBODY, "--clear-groups"),
    ]


def _python_files() -> list[str]:
    own = (os.path.realpath(path) for path in (f"{sys.base_prefix}/lib", sysconfig.get_path("stdlib")))
    return ["/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/alternatives", "/etc/ld.so.cache", *own, _PYTHON]


def _numpy_files() -> list[str]:
    return [str(_PACKAGES / name) for name in ("numpy", "numpy.libs")]


def _read_only(paths: Sequence[str]) -> list[str]:
    # By itself, bwrap would make the folders above a mount for their owner alone.
    return [word for path in paths for word in ("--dir", os.path.dirname(path), "--ro-bind-try", path, path)]


def _wait(process: "subprocess.Popen[bytes]", cpu_s: int, budget: Countdown | None) -> bool:
    """Whether it had to be ended."""
    waiting = threading.Thread(target=process.wait, daemon=True)  # Popen's own time limit polls, and wakes late
    waiting.start()
    clock, idle, late = Countdown(CLOCK_FACTOR * cpu_s), 0, False
    while waiting.join(0.1) or waiting.is_alive():  # type: ignore[func-returns-value]
        idle += clock.expired() and not _is_starved(process.pid, cpu_s)
        if late := idle >= _IDLE_LOOKS or bool(budget and budget.expired()):
            # bwrap itself is spared, since it returns only once every process in the sandbox is gone.
            with suppress(psutil.Error):
                for first in psutil.Process(process.pid).children():
                    first.kill()
    return late


def _is_starved(pid: int, cpu_s: int) -> bool:
    """Whether a busy host keeps the sandbox from using its CPU time, which says nothing against the response."""
    try:
        processes = [first := psutil.Process(pid), *first.children(recursive=True)]
        states = {psutil.Process(thread.id).status() for one in processes for thread in one.threads()}
        used_s = sum(sum(one.cpu_times()[:4]) for one in processes)  # with its children that have ended
    except psutil.Error:
        return False
    return used_s < cpu_s and bool(states & {psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP})


def _pipe() -> tuple[IO[bytes], IO[bytes]]:
    read, write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    return os.fdopen(read, "rb", buffering=0), os.fdopen(write, "wb", buffering=0)


def _memory_file(content: bytes) -> IO[bytes]:
    file = os.fdopen(os.memfd_create("sandbox"), "w+b")
    file.write(content)
    file.seek(0)
    return file


def _text(file: IO[bytes]) -> str:
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0).decode(errors="replace")


@contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """A scheduler's warning reaches every process, and must not turn a right answer into a wrong one."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
