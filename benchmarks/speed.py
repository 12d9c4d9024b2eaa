"""Seconds per step against TRL on the CPU: the same prompts, models, threads and optimizer steps, in turn.

python -m benchmarks.speed --trl-python PYTHON [--gsm8k FILE] [WORKLOAD …]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from timeit import repeat

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from rlhf_trainer.kernels.many_rows import multiply

ROOT = Path(__file__).resolve().parent.parent
PHASES = ("gen", "reward", "ref", "values", "update_critic", "update_actor")


@dataclass(frozen=True)
class Workload:
    algorithm: str
    model: str
    prompts: list
    samples: int
    new_tokens: int
    microbatch: int  # TRL's fastest, by --sweep
    steps: int = 3
    reward_model: str | None = None


def workloads(rows):
    def chat(row, *system):
        return [*system, {"role": "user", "content": row["question"]}]

    shots = "\n\n".join(f"Question: {row['question']}\nAnswer: {row['answer']}" for row in rows[200:204])
    system = {"role": "system", "content": f"Solve the problem as in these examples.\n\n{shots}"}
    smol = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return {
        "ppo": Workload("ppo", "distilbert/distilgpt2", [row["question"] for row in rows[:16]], 1, 32, 16),
        "grpo": Workload("grpo", smol, [chat(row) for row in rows[:2]], 8, 64, 4),
        "long-prompt": Workload("grpo", smol, [chat(rows[0], system)], 8, 32, 2),
    }


def run_measured(command, folder):
    """The peak resident gigabytes of a command."""
    with (folder / "log").open("w") as log:
        # rlhf-trainer turns huge pages on for itself, so TRL gets them too.
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "THP_MEM_ALLOC_ENABLE": "1"}
        child = subprocess.Popen(command, stdout=log, stderr=log, cwd=ROOT, env=environment)
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{command} failed:\n{(folder / 'log').read_text()[-3000:]}")
    return usage.ru_maxrss * 1024 / 1e9


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def run_trl(work, python, folder):
    (folder / "work.json").write_text(json.dumps(asdict(work)))
    peak = run_measured([python, "-m", "benchmarks.trl_steps", folder / "work.json", folder / "trl.json"], folder)
    steps = json.loads((folder / "trl.json").read_text())
    return {key: median(step[key] for step in steps) for key in steps[0]} | {"peak": peak}


def run_ours(work, folder, critic=None, **rollout):
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in work.prompts))
    ppo = work.algorithm == "ppo"
    out = Path(tempfile.mkdtemp(dir=folder))
    sizes = {"prompts_per_step": len(work.prompts), "samples_per_prompt": work.samples}
    config = {
        "algorithm": work.algorithm,
        "steps": work.steps,
        "output_dir": str(out),
        "model": {"name": work.model, "dtype": "float32"},
        "data": {"train": "prompts.jsonl"},
        "rollout": sizes | {"max_new_tokens": work.new_tokens} | rollout,
        "reward": {
            "sources": [{"model": work.reward_model} if ppo else {"function": "benchmarks.scorers:letter_share"}]
        },
        "checkpoint": {"every": 0},
        "logging": {"rollouts_every": 1},
    } | (
        {"critic": critic or {"name": work.reward_model}, "update": {"ppo_epochs": 2, "minibatches": 2}} if ppo else {}
    )
    (folder / "config.yaml").write_text(json.dumps(config))
    peak = run_measured([sys.executable, "-m", "rlhf_trainer", "train", folder / "config.yaml"], folder)
    steps = []
    for metrics in read_lines(out / "metrics.jsonl"):
        times = {phase: metrics.get(f"timing_s/{phase}", 0.0) for phase in (*PHASES, "step")}
        flops, update_flops = useful_flops(work, read_lines(out / "rollouts" / f"step_{metrics['step']:06d}.jsonl"))
        update = times["update_actor"] + times["update_critic"]
        rates = {"rate": flops / times["step"], "update_rate": update_flops / update}
        steps.append(times | rates | {"tokens": metrics["perf/total_num_tokens"]})
    return {key: median(step[key] for step in steps) for key in steps[0]} | {"peak": peak}


def useful_flops(work, lines):
    """Of the step and of its updates: the weights' products alone, with each prompt counted once."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(work.model))
    layers = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    actions = sum(len(line["response_ids"]) for line in lines)
    tokens = sum({line["group"]: len(line["prompt_ids"]) for line in lines}.values()) + actions - len(lines)
    body = 2 * tokens * sum(weight.numel() for weight in layers.parameters() if weight.dim() > 1)
    policy = body + 2 * actions * model.get_output_embeddings().weight.numel()
    update, scoring = (2 * 3 * (policy + body), 2 * body) if work.algorithm == "ppo" else (3 * policy, 0)
    return 2 * policy + scoring + update, update


def matmul_rate():
    """Of the faster of torch's two libraries, MKL and oneDNN."""
    matrix = torch.randn(2048, 2048)
    products = [partial(product, matrix, matrix.T) for product in (torch.mm, multiply)]
    return 2 * 2048**3 / min(median(repeat(product, number=1, repeat=15)) for product in products)


def save_reward_model(name, folder):
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_pretrained(name, num_labels=1).save_pretrained(folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return str(folder)


def compare(name, work, arguments, folder):
    if arguments.sweep:
        sizes = [size for size in (1, 2, 4, 8, 16) if size <= len(work.prompts) * work.samples]
        times = {n: run_trl(replace(work, microbatch=n, steps=1), arguments.trl_python, folder)["step"] for n in sizes}
        print(f"{name}: TRL's seconds by micro-batch: " + ", ".join(f"{n}: {t:.1f}" for n, t in times.items()))
        work = replace(work, microbatch=min(times, key=times.get))
    before, ours, after = matmul_rate(), run_ours(work, folder), matmul_rate()
    rate = max(before, after)  # a slow moment on a shared host must not flatter the shares
    phases = ", ".join(f"{phase} {ours[phase]:.1f}" for phase in PHASES if ours[phase])
    print(f"{name}: ours {ours['step']:.1f} s ({phases}), {ours['peak']:.2f} GB, {ours['tokens']:.0f} tokens")
    print(
        f"{name}: products run at {rate / 1e9:.0f} GFLOP/s; the step reaches {ours['rate'] / rate:.0%} of that, "
        f"the update {ours['update_rate'] / rate:.0%}"
    )
    if arguments.trl_python:
        trl = run_trl(work, arguments.trl_python, folder)
        print(
            f"{name}: TRL {trl['step']:.1f} s (gen {trl['gen']:.1f}), {trl['peak']:.2f} GB, "
            f"{trl['tokens']:.0f} tokens with padding"
        )
        print(f"{name}: ratio {trl['step'] / ours['step']:.2f}, in generation {trl['gen'] / ours['gen']:.2f}")


def tenfold(work, rows, folder):
    """Both runs have a KV cache that just holds the smaller batch."""
    many = replace(work, prompts=[row["question"] for row in rows[:16]] * 10, steps=1)
    small, large = (run_ours(each, folder, kv_cache_tokens=4096) for each in (replace(work, steps=1), many))
    print(
        f"tenfold: {small['step']:.1f} s and {small['peak']:.2f} GB, "
        f"then {large['step']:.1f} s and {large['peak']:.2f} GB"
    )
    print(f"tenfold: ratio {large['step'] / small['step']:.2f}")


def shared(work, folder):
    """In turn and twice each, since the host's speed drifts."""
    runs = [run_ours(work, folder, critic) for critic in [None, {"shared": True}] * 2]
    for kind, run in zip(["separate", "shared"] * 2, runs, strict=True):
        phases = ", ".join(f"{phase} {run[phase]:.1f}" for phase in PHASES if run[phase])
        print(f"shared: {kind} {run['step']:.1f} s ({phases}), {run['peak']:.2f} GB, {run['tokens']:.0f} tokens")
    print(f"shared: ratio {sum(run['step'] for run in runs[::2]) / sum(run['step'] for run in runs[1::2]):.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["ppo", "grpo", "long-prompt", "tenfold", "shared"])
    parser.add_argument(
        "--trl-python", type=os.path.abspath, help="a Python with trl==1.12.0; without it, only ours runs"
    )
    parser.add_argument("--gsm8k", help="a JSONL file of GSM8K's training set, instead of the hub's")
    parser.add_argument("--sweep", action="store_true", help="first find TRL's fastest micro-batch")
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    if arguments.gsm8k:
        rows = read_lines(arguments.gsm8k)
    else:
        from datasets import load_dataset

        rows = list(load_dataset("openai/gsm8k", "main", split="train"))
    print(f"{torch.get_num_threads()} threads, torch {torch.__version__}; medians of {arguments.steps} steps")
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as scratch:
            folder, work = Path(scratch), workloads(rows)["ppo" if name in ("tenfold", "shared") else name]
            work = replace(work, steps=arguments.steps)
            if work.algorithm == "ppo":
                work = replace(work, reward_model=save_reward_model(work.model, folder / "reward"))
            if name == "tenfold":
                tenfold(work, rows, folder)
            elif name == "shared":
                shared(work, folder)
            else:
                compare(name, work, arguments, folder)


if __name__ == "__main__":
    main()
