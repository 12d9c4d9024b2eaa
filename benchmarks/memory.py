"""Memory, measured on real runs in fresh processes. None of these figures depends on the machine's speed.

python benchmarks/memory.py [state] [flat] [vocabulary] [batch] [estimate]
"""

import gc
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

TOY = Path(__file__).resolve().parent.parent / "configs" / "toy"
BACKENDS = {"FSDP": {"backend": "fsdp"}, "ZeRO-3": {"backend": "deepspeed", "zero_stage": 3}}
MB = 1e6


def live_tensor_bytes() -> int:
    """Every storage that a tensor or its gradient keeps alive, each counted once."""
    import torch

    gc.collect()
    tensors = [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor)]
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    plain = [getattr(tensor, "_local_tensor", tensor) for tensor in tensors if not tensor.is_meta]
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in plain}.values())


def run_rank(job: dict) -> None:
    """Train. The main rank, whose shards are the largest, writes down what it held."""
    import psutil

    from rlhf_trainer import Config, train
    from rlhf_trainer.checkpoint.host_memory import peak_bytes
    from rlhf_trainer.learner.layouts import Planner
    from rlhf_trainer.parallel.grid import Grid
    from rlhf_trainer.run.specs import memory_settings, read_specs

    config, steps = Config.model_validate(job["config"]), {}

    def probe(step: int, metrics: dict) -> None:
        if step in job["probed"]:
            held = {"tensors": live_tensor_bytes(), "resident": psutil.Process().memory_info().rss}
            steps[step] = held | {"metrics": metrics}

    train(config, callbacks=[probe])
    if os.environ["RANK"] == "0":
        peak = peak_bytes()
        last = steps[config.steps]["metrics"]
        ranks = int(os.environ["WORLD_SIZE"])
        planner = Planner(memory_settings(config), read_specs(config), ranks, int(last["prompt_length/max"]))
        layout = planner.estimate(Grid.of(ranks, **config.parallel.axes))
        estimate = max(layout.training_bytes, layout.generation_bytes)
        result = {"steps": list(steps.values()), "peak": peak, "estimate": estimate}
        Path(config.output_dir, "memory.json").write_text(json.dumps(result))


def measure(model: str | dict, ranks: int = 1, probed: tuple[int, ...] = (2,), **sections: object) -> dict:
    """PPO with an actor, a critic and a reference. A dict is the toy model with other sizes."""
    with tempfile.TemporaryDirectory() as folder, socket.socket() as probe:
        if isinstance(model, dict):
            for name in ("tokenizer.json", "tokenizer_config.json"):
                Path(folder, name).write_bytes((TOY / name).read_bytes())
            Path(folder, "config.json").write_text(json.dumps(json.loads((TOY / "config.json").read_text()) | model))
        config = {
            "steps": max(probed),
            "output_dir": f"{folder}/run",
            "model": {"name": folder, "random_init": True} if isinstance(model, dict) else {"name": model},
            "data": {"train": str(TOY / "prompts.jsonl")},
            "rollout": {"prompts_per_step": 4, "max_new_tokens": 4},
            "reward": {"sources": [{"builtin": "regex", "pattern": "e"}]},
            "update": {"minibatches": 1},
            "checkpoint": {"every": 0},
        }
        probe.bind(("127.0.0.1", 0))
        launch = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "CUDA_VISIBLE_DEVICES": ""}
        probe.close()
        launch |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
        command = [sys.executable, __file__, "--rank", json.dumps({"config": config | sections, "probed": probed})]
        processes = [
            subprocess.Popen(command, env=os.environ | launch | {"RANK": r, "LOCAL_RANK": r}, stdout=subprocess.DEVNULL)
            for r in map(str, range(ranks))
        ]
        if any([process.wait() for process in processes]):  # noqa: C419 - all of them must have ended
            sys.exit("A run failed; its error is above.")
        return json.loads(Path(folder, "run", "memory.json").read_text())


def sized(hidden: int, layers: int, vocabulary: int) -> dict:
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": hidden // 4}
    sizes = {"hidden_size": hidden, "intermediate_size": 3 * hidden, "num_hidden_layers": layers}
    return heads | sizes | {"vocab_size": vocabulary, "max_position_embeddings": 1024}


def response_tokens(result: dict, samples: int) -> int:
    return round(result["steps"][-1]["metrics"]["response_length/mean"] * samples)


def state() -> bool:
    """Weights, gradients and optimizer state on a rank between updates: within 15% of one rank's ÷ ranks."""
    ratios = []
    for name, parallel in BACKENDS.items():
        held = {n: measure(sized(256, 4, 4096), n, parallel=parallel)["steps"][-1]["tensors"] for n in (1, 2, 4)}
        for ranks, size in held.items():
            ratios.append(size * ranks / held[1])
            print(f"  {name}, {ranks} rank(s): {size / MB:.1f} MB, {ratios[-1]:.3f} of total ÷ ranks")
    return all(abs(ratio - 1) <= 0.15 for ratio in ratios)


def flat() -> bool:
    """From step 50 to step 300 on two ranks: the same tensors, and a process within 2% of its size."""
    passed = True
    for name, parallel in BACKENDS.items():
        early, late = measure(sized(32, 1, 64), 2, (50, 300), parallel=parallel)["steps"]
        tensors, resident = ([step[key] for step in (early, late)] for key in ("tensors", "resident"))
        print(f"  {name}: tensors {tensors[0]:,} -> {tensors[1]:,} bytes", end="; ")
        print(f"process {resident[0] / MB:.1f} -> {resident[1] / MB:.1f} MB")
        passed &= tensors[1] <= 1.01 * tensors[0] and resident[1] <= 1.02 * resident[0]
    return passed


def vocabulary() -> bool:
    """151,936 tokens in the vocabulary and 8,192 response tokens in one update: a peak under 2 GB."""
    result = measure(sized(32, 2, 151_936), probed=(1,), rollout={"prompts_per_step": 32, "max_new_tokens": 256})
    tokens = response_tokens(result, 32)
    print(f"  {tokens:,} response tokens: peak {result['peak'] / MB:.0f} MB", end="; ")
    print(f"their logits alone are {tokens * 151_936 * 4 / MB:.0f} MB")
    return tokens == 8192 and result["peak"] < 2e9


def batch() -> bool:
    """Ten times the batch in one update, with the same micro-batches and KV cache: a peak within 10%."""
    peaks = []
    for prompts in (32, 320):  # two micro-batches or more, so that both hold a gradient beside the activations
        rollout = {"prompts_per_step": prompts, "max_new_tokens": 64, "kv_cache_tokens": 1200}
        result = measure(sized(256, 4, 4096), probed=(1,), rollout=rollout)
        peaks.append(result["peak"])
        print(f"  {response_tokens(result, prompts):,} response tokens: peak {peaks[-1] / MB:.0f} MB")
    return peaks[1] <= 1.1 * peaks[0]


def estimate() -> bool:
    """The estimate of `check` against the process's peak, for real models: within 25%."""
    errors = []
    gpt2, smol = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
    cases = [
        (gpt2, 1, {}),
        (smol, 1, {}),
        (gpt2, 2, {"tp": 2}),
        (gpt2, 2, BACKENDS["ZeRO-3"]),
        (gpt2, 2, {}),
        (smol, 2, {}),
    ]
    for model, ranks, parallel in cases:
        result = measure(model, ranks, parallel=parallel, rollout={"prompts_per_step": 8, "max_new_tokens": 32})
        errors.append(result["estimate"] / result["peak"] - 1)
        print(f"  {model}, {ranks} rank(s)", *(f"{key}={value}" for key, value in parallel.items()), end=": ")
        print(f"estimate {result['estimate'] / MB:.0f} MB, peak {result['peak'] / MB:.0f} MB ({errors[-1]:+.0%})")
    return all(abs(error) <= 0.25 for error in errors)


def main(arguments: list[str]) -> None:
    if arguments[:1] == ["--rank"]:
        return run_rank(json.loads(arguments[1]))
    benchmarks = {benchmark.__name__: benchmark for benchmark in (state, flat, vocabulary, batch, estimate)}
    if set(arguments) - set(benchmarks):
        sys.exit(__doc__)
    missed = []
    for name in arguments or benchmarks:
        print(f"{name}: {benchmarks[name].__doc__}", flush=True)
        missed += [] if benchmarks[name]() else [name]
    if missed:
        sys.exit(f"Missed: {', '.join(missed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
