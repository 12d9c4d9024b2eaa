import json
import subprocess
import sys


def test_the_scale_benchmark_runs_at_a_toy_size():
    command = [sys.executable, "-m", "benchmarks.scale", "--samples=64", "--tokens=16", "--ranks=4"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert {"host_gb", "host_seconds"} <= json.loads(done.stdout.splitlines()[-1]).keys()
