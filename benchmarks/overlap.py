"""Seconds per step with and without `rollout.lag`, where rewards or generation take about as long as the update.

python -m benchmarks.overlap [rewards] [server]

The second needs the environment of `make vllm-check`. The server gets one core, and the trainer another.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from tests.servers.server import Server
from tests.support.models import save_tiny_model

ROOT = Path(__file__).resolve().parent.parent
WARM_UP, MEASURED = 3, 12
LAG = {"no lag": [], "lag 1": ["rollout.lag=1"]}
IN_FLIGHT = {
    "lag 1, in flight": ["rollout.lag=1", "rollout.in_flight=true"],
    "lag 2": ["rollout.lag=2"],
    "lag 2, in flight": ["rollout.lag=2", "rollout.in_flight=true"],
}
SHAPE = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}


def measure(folder, settings, steps=MEASURED, core=None):
    """The means of the metrics. The first steps fill the queue, and the last one only empties it."""
    out = Path(tempfile.mkdtemp(dir=folder))
    command = [sys.executable, "-m", "rlhf_trainer", "train", *settings, f"steps={WARM_UP + steps + 1}"]
    command += [f"output_dir={out}", "checkpoint.every=0"]
    pinned = [] if core is None else ["taskset", "--cpu-list", str(core)]
    done = subprocess.run([*pinned, *command], capture_output=True, text=True, cwd=ROOT)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr[-3000:]}")
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    lines = [line for line in lines if WARM_UP < line["step"] <= WARM_UP + steps]
    means = {name: fmean(line.get(name, 0) for line in lines) for name in lines[0]}
    return means | {"update": means["timing_s/update_actor"] + means.get("timing_s/update_critic", 0)}


def compare(name, folder, settings, variants, core=None):
    first = None
    for variant, more in variants.items():
        found = measure(folder, [*settings, *more], core=core)
        seconds = {key.removeprefix("timing_s/"): value for key, value in found.items() if key.startswith("timing_s/")}
        step = seconds.pop("step")
        first = first or step
        stages = ", ".join(f"{stage} {value:.2f}" for stage, value in seconds.items() if value >= 0.005)
        lengths = f"{found['response_length/mean']:.0f} tokens on average, {found['response_length/max']:.0f} at most"
        print(f"{name}, {variant}: {step:.2f} s, {first / step:.2f}× ({stages}); {lengths}")


def rewards(folder):
    """distilgpt2 under PPO with the built-in engine. The reward waits, as for a remote judge."""
    settings = ["quickstart", "eval.max_prompts=1", "rollout.prompts_per_step=4", "update.ppo_epochs=2"]
    settings += ["rollout.max_new_tokens=24", "optimizer.lr=6e-5", "critic.shared=false", "critic.lr=5e-5"]

    def judge(seconds):
        source = {"function": "benchmarks.scorers:slow", "kwargs": {"seconds_each": seconds / 16}}
        return f"reward.sources={json.dumps([source])}"

    update = measure(folder, [*settings, judge(0)], steps=2)["update"]
    compare("rewards", folder, [*settings, judge(update)], LAG)


def server(folder):
    """A small random Llama that hardly moves. Its lengths are nearly even, and then long-tailed."""
    theirs, ours, *_ = sorted(os.sched_getaffinity(0))
    even, tailed = (save_tiny_model(folder / f"model{stops}", stop_tokens=stops, **SHAPE) for stops in (0, 1))
    os.sched_setaffinity(0, {theirs})
    with Server(even, log=folder / "server.log") as started:
        settings = ["debug", "model.random_init=false", f"rollout.servers=[{started.url}]", "algorithm=dr_grpo"]
        settings += ["kl.reward_coef=0", "optimizer.lr=1e-7", "update.minibatches=1"]
        settings += ["rollout.prompts_per_step=4", "rollout.samples_per_prompt=4"]
        settings += ["reward.sources=[{function: 'benchmarks.scorers:characters'}]"]
        short = [f"model.name={even}", "rollout.max_new_tokens=128"]
        found = measure(folder, [*settings, *short, "update.ppo_epochs=2"], steps=3, core=ours)
        settings += [f"update.ppo_epochs={max(1, round(2 * found['timing_s/wait_rollout'] / found['update']))}"]
        print(f"server: {settings[-1]} makes the update as long as generation")
        compare("server", folder, [*settings, *short], LAG, ours)
        long = [f"model.name={tailed}", "rollout.max_new_tokens=480"]
        compare("long tail", folder, [*settings, *long], LAG | IN_FLIGHT, ours)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["rewards", "server"])
    sys.stdout.reconfigure(line_buffering=True)
    for name in parser.parse_args().names:
        with tempfile.TemporaryDirectory() as scratch:
            {"rewards": rewards, "server": server}[name](Path(scratch))


if __name__ == "__main__":
    main()
