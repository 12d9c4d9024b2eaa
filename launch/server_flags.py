"""For servers.sh: the arguments of `vllm serve` that suit a config, one on each line.

python launch/server_flags.py FOLDER CONFIG [key=value ...]

A model that is not stored as the run starts from it is written to FOLDER, unless that is empty text.
"""

import math
import os
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoConfig

from rlhf_trainer.checkpoint.export import save_weights, stored_model
from rlhf_trainer.checkpoint.stream import UNTOUCHED, stream_weights
from rlhf_trainer.config import Config
from rlhf_trainer.config.loader import load_config
from rlhf_trainer.config.rules import check_rules
from rlhf_trainer.errors import UsageError
from rlhf_trainer.generation.sampler import Sampling
from rlhf_trainer.models.files import base_of
from rlhf_trainer.models.network import Network
from rlhf_trainer.models.spec import ModelSpec
from rlhf_trainer.models.weights import InitialWeights
from rlhf_trainer.parallel.shards import Shard
from rlhf_trainer.run.specs import read_specs, read_tokenizer

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # vLLM takes only these
ASK_NCCL = "import torch; print(torch.cuda.nccl.version())"


def arguments(folder: str, source: str, *overrides: str) -> list[str]:
    settings = [override for override in overrides if override != "--debug"]
    config = load_config(source, [*settings, "rollout.servers=[http://127.0.0.1:8000]"])
    if config.offline:
        raise UsageError(f"{config.algorithm} generates nothing, so it needs no servers. Use one_node.sh.")
    check_rules(config)
    spec, gpus = read_specs(config).actor, int(os.environ["SERVER_GPUS"])
    heads = getattr(spec.text_config, "num_attention_heads", 1)
    tp = os.environ.get("SERVER_TP") or math.gcd(config.parallel.tp, heads, gpus or 1)
    flags = ["--tensor-parallel-size", str(tp), *_run_flags(config, spec, gpus > 0)]
    if gpus and not spec.lora and os.environ.get("SERVER_NCCL") != "0" and _same_nccl():
        flags += ["--weight-transfer-config", '{"backend":"nccl"}']
    model = os.environ.get("SERVER_MODEL")
    if not model and folder and not _is_stored(spec):
        _write_model(config, spec, Path(folder))
        model = folder
    return [model or spec.name, *flags]  # servers.sh reads the third


def _run_flags(config: Config, spec: ModelSpec, on_gpu: bool) -> list[str]:
    rollout = config.rollout
    narrows = Sampling(rollout.temperature, rollout.top_k, rollout.top_p).narrows
    flags = ["--logprobs-mode", "raw_logprobs" if narrows else "processed_logprobs"]
    # The model's whole context may not fit a cache, and under longrope it would choose other frequencies.
    tokens = config.data.max_prompt_tokens + max(rollout.max_new_tokens, config.eval_rollout.max_new_tokens)
    flags += ["--max-model-len", str(min(tokens, spec.context or tokens))]
    dtype = config.model.dtype
    if dtype == "auto" or (on_gpu and spec.lora):  # vLLM's adapter kernels have no float32
        dtype = "bfloat16" if on_gpu else "float32"
    flags += ["--dtype", dtype]
    if spec.lora:
        if spec.lora.rank > LORA_RANKS[-1]:
            raise UsageError(f"vLLM takes no adapter above rank {LORA_RANKS[-1]}. Lower model.lora.rank.")
        flags += ["--enable-lora", "--max-lora-rank", str(min(rank for rank in LORA_RANKS if rank >= spec.lora.rank))]
        flags += ["--enable-mixed-moe-lora-format"] if Network(spec).experts else []
    flags += ["--enable-return-routed-experts", "--enable-prefix-caching"] if spec.replay_routing else []
    return flags + (["--trust-remote-code"] if spec.trust_remote_code else [])


def _same_nccl() -> bool:
    """NCCL refuses a peer of another version. Where vLLM has no Python beside it, the trainer will say so."""
    command = shutil.which(os.environ.get("SERVER_COMMAND", "vllm"))
    theirs = Path(command).resolve().with_name("python") if command else None
    if theirs is None or not theirs.exists() or theirs.parent == Path(sys.executable).parent:
        return True
    versions = [
        subprocess.run([python, "-c", ASK_NCCL], capture_output=True, text=True).stdout.strip() or "none"
        for python in (sys.executable, theirs)
    ]
    if versions[0] != versions[1]:
        ours, other = versions
        print(f"The trainer has NCCL {ours} and vLLM {other}, so weights go through a folder.", file=sys.stderr)
    return versions[0] == versions[1]


def _is_stored(spec: ModelSpec) -> bool:
    if spec.random_init or spec.grows or base_of(spec.name) != spec.name:
        return False
    stored = AutoConfig.from_pretrained(spec.name, trust_remote_code=spec.trust_remote_code)
    return not getattr(stored, "quantization_config", None)  # the trainer reads such weights dequantized


def _write_model(config: Config, spec: ModelSpec, folder: Path) -> None:
    network = Network(replace(spec, lora=None, frozen=()))
    initial, model = InitialWeights(network), stored_model(spec, deepcopy(spec.hf_config))

    def read(name: str, shard: Shard) -> Tensor:
        key = name.removeprefix(UNTOUCHED)
        return initial(name, shard) if key == name else initial.untouched(key, shard)

    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    read_tokenizer(config.model).save_pretrained(folder)
    empty = dict(stream_weights(network, model, lambda _, shard: torch.empty(shard.local_shape, device="meta")))
    save_weights(empty, stream_weights(network, model, read), folder)


if __name__ == "__main__":
    try:
        with redirect_stdout(sys.stderr):  # a model's own code may print
            lines = arguments(*sys.argv[1:])
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    print(*lines, sep="\n")
