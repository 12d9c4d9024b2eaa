"""Today's architectures on the CPU.

python -m benchmarks.models generation
    Gemma 3 and Qwen3-MoE against Qwen3, and each against transformers' batched `generate`.
python -m benchmarks.models mixture [--gsm8k FILE] [--source DIR] [--tp N]
    A GRPO step of a real mixture of experts, with LoRA.
python -m benchmarks.models replay [--gsm8k FILE]
    Its routing agreement in bfloat16, without replay and with it.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, logging

from benchmarks.speed import ROOT, read_lines

MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SAMPLES = TOKENS = 32
REPEATS = 3  # after one to warm up
_SHAPE = {"vocab_size": 32768, "hidden_size": 512, "num_hidden_layers": 8, "intermediate_size": 1536}
_SHAPE |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 128, "tie_word_embeddings": True}
_SHAPE |= {"bos_token_id": None, "pad_token_id": None, "eos_token_id": 0}
_TOP_8 = {"num_experts_per_tok": 8, "moe_intermediate_size": _SHAPE["intermediate_size"] // 8}
# All have as many active parameters, but for the routers and norms.
MODELS = {
    "Qwen3": ("qwen3", {}),
    "Gemma 3": ("gemma3_text", {"sliding_window": 16}),
    "Qwen3-MoE, 8 of 32 experts": ("qwen3_moe", _TOP_8 | {"num_experts": 32}),
    "Qwen3-MoE, 8 of 128 experts": ("qwen3_moe", _TOP_8 | {"num_experts": 128}),
}


def train(settings, prompts, source=ROOT, processes=1):
    """Each step's metrics, from the code in `source`."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
        shutil.copy(ROOT / "benchmarks" / "scorers.py", folder)
        settings = {"algorithm": "grpo", "output_dir": "run", "checkpoint": {"every": 0}} | settings
        (folder / "config.yaml").write_text(json.dumps(settings | {"data": {"train": "prompts.jsonl"}}))
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"] * (processes > 1)
        done = subprocess.run(
            [sys.executable, *launcher, "-m", "rlhf_trainer", "train", "config.yaml"],
            cwd=folder,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(source)},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            sys.exit(f"The run failed:\n{(done.stdout + done.stderr)[-3000:]}")
        return read_lines(folder / "run" / "metrics.jsonl")


@torch.no_grad()
def transformers_seconds(model, ids):
    seconds, length = [], {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    for _ in range(1 + REPEATS):
        start = time.perf_counter()
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=True, top_k=0, pad_token_id=0, **length)
        seconds.append(time.perf_counter() - start)
    return median(seconds[1:])


def generation(_):
    """Every sample has a prompt of its own, so that sharing one is no advantage."""
    tokenizer, baseline = AutoTokenizer.from_pretrained(ROOT / "configs" / "toy"), None
    ids = torch.randint(3, len(tokenizer), (SAMPLES, 4), generator=torch.Generator().manual_seed(0))
    for name, (model_type, own) in MODELS.items():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **_SHAPE | own)).eval()
        theirs = transformers_seconds(model, ids)
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
            settings = {
                "algorithm": "reinforce_pp",
                "steps": 1 + REPEATS,
                "model": {"name": folder, "dtype": "float32", "freeze": ["*.layers.*", "*.embed_tokens.*"]},
                "rollout": {"prompts_per_step": SAMPLES, "samples_per_prompt": 1, "max_new_tokens": TOKENS},
                "reward": {"sources": [{"function": "scorers.py:characters"}]},
                "kl": {"reward_coef": 0, "loss_coef": 0},
            }
            steps = train(settings, tokenizer.batch_decode(ids))[1:]
        ours, length = (median(step[key] for step in steps) for key in ("timing_s/gen", "response_length/mean"))
        baseline = baseline or ours
        print(
            f"{name}: {ours:.2f} s for {length:.1f} tokens a sample, {ours / baseline:.2f} times Qwen3's; "
            f"transformers {theirs:.2f} s, {theirs / ours:.2f} times ours"
        )


def mixture_step(arguments, model, source=ROOT, tp=1):
    """2 prompts × 8 samples × 16 tokens."""
    if arguments.gsm8k:
        rows = read_lines(arguments.gsm8k)[:2]
    else:
        from datasets import load_dataset

        rows = load_dataset("openai/gsm8k", "main", split="train[:2]")
    settings = {
        "steps": 1,
        "model": {"name": MIXTURE, "lora": {}} | model,
        "rollout": {"prompts_per_step": 2, "samples_per_prompt": 8, "max_new_tokens": 16},
        "reward": {"sources": [{"function": "scorers.py:letter_share"}]},
        "parallel": {"tp": tp},
    }
    return train(settings, [[{"role": "user", "content": row["question"]}] for row in rows], source, tp)[0]


def mixture(arguments):
    seconds = []
    for source, tp in [(ROOT, arguments.tp)] + [(arguments.source, 1)] * bool(arguments.source):
        step = mixture_step(arguments, {"dtype": "float32"}, source, tp)
        times = {key.removeprefix("timing_s/"): value for key, value in step.items() if key.startswith("timing_s/")}
        seconds.append(times.pop("step"))
        phases = ", ".join(f"{phase} {value:.1f}" for phase, value in times.items() if value >= 0.05)
        print(
            f"{source} at tp={tp}: {seconds[-1]:.1f} s ({phases}); "
            f"score {step['critic/score/mean']:.4f}, gradient norm {step['actor/grad_norm']:.4f}"
        )
    if arguments.source:
        print(f"ratio {seconds[1] / seconds[0]:.2f}")


def replay(arguments):
    for on in (False, True):
        step = mixture_step(arguments, {"dtype": "bfloat16", "replay_routing": on})
        print(f"replay_routing={on}: moe/routing_agreement {step['moe/routing_agreement']:.4f}")


def main():
    commands = {command.__name__: command for command in (generation, mixture, replay)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("--gsm8k", help="a JSONL file of GSM8K's training set, instead of the hub's")
    parser.add_argument("--source", type=os.path.abspath, help="another checkout, which runs the same step after ours")
    parser.add_argument("--tp", type=int, default=1)
    arguments = parser.parse_args()
    logging.disable_progress_bar()
    sys.stdout.reconfigure(line_buffering=True)
    print(f"{torch.get_num_threads()} threads, torch {torch.__version__}")
    commands[arguments.command](arguments)


if __name__ == "__main__":
    main()
