"""What `make gpu-check` runs: every part, whatever became of those before it, into one report."""

import os
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

TESTS = ["tests/gpu/test_runs.py", "tests/gpu/test_on_one_card.py", "tests/kernels/test_kernels.py"]


def parts():
    """A name, Python's arguments and a limit in seconds. The limits keep the whole within ten minutes."""
    # Most of the tests' time goes into compiling kernels, which many cores share well.
    workers = [f"--numprocesses={min(os.cpu_count(), 12)}"] if find_spec("xdist") else []
    yield "tests", ["-m", "pytest", "--verbose", "--tb=short", "-k", "not sm_90", *workers, *TESTS], 420
    yield "benchmark", ["-m", "benchmarks.gpu"], 150


def run(arguments, limit_s):
    """The outcome and the output."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-u", *arguments], **options) as process:
        try:
            output = process.communicate(timeout=limit_s)[0]
        except (subprocess.TimeoutExpired, KeyboardInterrupt):
            os.killpg(process.pid, signal.SIGKILL)  # with the ranks that it started
            return "STOPPED", process.communicate()[0]
    return "FAILED" if process.returncode else "passed", output


def main(report, parts):
    report.parent.mkdir(parents=True, exist_ok=True)
    outcomes = []
    with report.open("w") as file:
        for name, arguments, limit_s in parts:
            print(f"Running the {name}, for at most {limit_s} s.", flush=True)
            start = time.monotonic()
            outcome, output = run(arguments, limit_s)
            outcomes.append(outcome)
            heading = f"{name}: {outcome} after {time.monotonic() - start:.0f} s"
            print(f"# {heading}\n\n{output}", file=file, flush=True)
            print(*output.splitlines()[-30:], heading, sep="\n")
    print(f"The report is in {report}.")
    return any(outcome != "passed" for outcome in outcomes)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), parts()))
