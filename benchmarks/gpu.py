"""One card, random weights in Qwen3-0.6B's shape: generation against transformers' generate, and the update's MFU."""

import argparse
import json
import math
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from statistics import median

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from rlhf_trainer import Config
from rlhf_trainer.generation.engine import Engine
from rlhf_trainer.generation.sampler import Sampling
from rlhf_trainer.generation.scheduler import Stops
from rlhf_trainer.kernels.paths import FastPaths
from rlhf_trainer.learner.learner import Learner
from rlhf_trainer.learner.memory import choose_budgets, kept_cache_tokens
from rlhf_trainer.learner.settings import compute_dtype
from rlhf_trainer.parallel.mesh import Mesh, open_mesh
from rlhf_trainer.run.fast_paths import choose_fast_paths
from rlhf_trainer.run.performance import matmul_rate, peak_rate
from rlhf_trainer.run.specs import memory_settings, read_specs
from rlhf_trainer.run.wiring import execution_for, training_for
from rlhf_trainer.samples import SampleBatch
from rlhf_trainer.steps.experience import Experience
from rlhf_trainer.steps.objectives import ActorSettings, Minibatch, policy_term
from rlhf_trainer.types import Request, Sample


@dataclass(frozen=True)
class Workload:
    vocabulary: int = 151_936
    hidden: int = 1024
    mlp: int = 3072
    layers: int = 28
    heads: int = 16
    kv_heads: int = 8
    head_dim: int = 128
    prompts: int = 16
    samples: int = 8
    prompt_tokens: int = 256
    new_tokens: int = 256

    def model_config(self) -> Qwen3Config:
        return Qwen3Config(
            vocab_size=self.vocabulary,
            hidden_size=self.hidden,
            intermediate_size=self.mlp,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            head_dim=self.head_dim,
            tie_word_embeddings=True,
        )


LARGE = Workload(hidden=2048, mlp=6144)  # Qwen3-1.7B
TINY = Workload(101, 32, 48, 2, 4, 2, 8, prompts=2, samples=2, prompt_tokens=5, new_tokens=4)


def seconds(work: Callable[[], object], device: torch.device, repeats: int = 3) -> float:
    """The median, after one run that warms up."""
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return median(times[1:])


def roll_out(engine: Engine, prompts: list[list[int]], load: Workload) -> Experience:
    """All that a training step pays for, such as taking the actor's weights."""
    streams, done = len(prompts) * load.samples, []
    with engine.open(Sampling(), streams, load.prompt_tokens + load.new_tokens) as generator:
        for index in range(streams):
            generator.submit(Request(index, prompts[index // load.samples], load.new_tokens, seed=index))
        while generator.busy:
            done += generator.advance()
    done.sort(key=lambda completion: completion.id)
    samples = [Sample(c.id // load.samples, prompts[c.id // load.samples], c.ids, [True] * len(c.ids)) for c in done]
    logprobs = torch.tensor([logprob for completion in done for logprob in completion.logprobs])
    return Experience(SampleBatch.of(samples), logprobs, old_logprobs=logprobs, advantages=torch.randn_like(logprobs))


def measure_ours(
    config: Config, mesh: Mesh, fast: FastPaths, prompts: list[list[int]], load: Workload
) -> dict[str, float]:
    specs = read_specs(config)
    budgets = choose_budgets(memory_settings(config), mesh, specs)
    actor = Learner(specs.actor, execution_for(config, mesh, budgets.microbatch_tokens, fast), training_for(config))
    kept = kept_cache_tokens(memory_settings(config), mesh, specs, budgets, load.prompt_tokens)
    engine = Engine(actor, Stops((), (), str), budgets.kv_cache_tokens, kept)
    batch = roll_out(engine, prompts, load)
    gap = (actor.score(batch.samples) - batch.sampler_logprobs).abs().mean().item()
    generation = seconds(lambda: roll_out(engine, prompts, load), mesh.device)

    minibatch = Minibatch(batch, range(len(batch.samples)), config.loss.aggregation, load.new_tokens, mesh.device)
    term = policy_term(minibatch, ActorSettings(config.loss, config.kl, 1.0), at_reference=False)

    def update() -> None:
        actor.flops = 0.0
        if not math.isfinite(actor.update([term], lr=1e-6).grad_norm):
            raise SystemExit("The gradient is not finite.")

    update_s = seconds(update, mesh.device)
    return {
        "sampler_logprob_gap": gap,
        "generated_tokens": len(batch.sampler_logprobs),
        "generation_s": generation,
        "microbatch_tokens": budgets.microbatch_tokens,
        "update_s": update_s,
        "update_tflops": actor.flops / update_s / 1e12,
    }


def measure_generate(prompts: torch.Tensor, load: Workload, dtype: torch.dtype) -> float:
    with prompts.device:
        model = AutoModelForCausalLM.from_config(load.model_config(), dtype=dtype).eval()
    options = {"do_sample": True, "top_k": 0, "num_return_sequences": load.samples, "max_new_tokens": load.new_tokens}

    def work() -> None:
        output = model.generate(prompts, attention_mask=torch.ones_like(prompts), **options)
        assert output.shape == (load.prompts * load.samples, load.prompt_tokens + load.new_tokens)

    return seconds(work, prompts.device)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a toy size that runs on a CPU, to try the script")
    parser.add_argument("--large", action="store_true", help="the shape of Qwen3-1.7B")
    parser.add_argument("--peak-tflops", type=float, help="the card's dense bfloat16 rate; known for the common ones")
    options = parser.parse_args(arguments)
    load = TINY if options.tiny else LARGE if options.large else Workload()
    torch.manual_seed(0)
    prompts = torch.randint(load.vocabulary, (load.prompts, load.prompt_tokens))
    with tempfile.TemporaryDirectory() as folder, open_mesh(1, 600) as mesh:
        device = mesh.device
        if device.type != "cuda" and not options.tiny:
            parser.error("there is no CUDA device; --tiny tries the script without one")
        load.model_config().save_pretrained(folder)
        rollout = {"samples_per_prompt": load.samples, "max_new_tokens": load.new_tokens}
        model = {"name": folder, "random_init": True}
        config = Config(algorithm="grpo", model=model, rollout=rollout, kl={"loss_coef": 0})
        fast, notes = choose_fast_paths(mesh, config)
        dtype = compute_dtype(config.model.dtype, device)
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
        peak = options.peak_tflops or (peak_rate(device, dtype) or 0) / 1e12
        ours = measure_ours(config, mesh, fast, prompts.tolist(), load)
        generate_s = measure_generate(prompts.to(device), load, dtype)
        report = {
            "device": name,
            "torch": torch.__version__,
            "workload": asdict(load),
            "notes": notes,
            **ours,
            "transformers_generate_s": generate_s,
            "generation_speedup": generate_s / ours["generation_s"],
            "update_mfu": ours["update_tflops"] / peak if peak else None,
            "update_share_of_matmul_rate": ours["update_tflops"] * 1e12 / matmul_rate(device, dtype),
        }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
