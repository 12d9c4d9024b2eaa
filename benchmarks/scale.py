"""What one PPO step of a large cluster costs one rank's host, in memory and on one core.

python -m benchmarks.scale [--samples 8192] [--tokens 8192] [--ranks 512] [--join]

This is `train` as rank 0 of torch's fake process group, in bfloat16 with a critic and a reference, which is the case
with the most numbers for each token. The engine's tokens and the networks' outputs are random numbers. All else is
real, from reading the prompts to logging the step with its rollout file. The fake group answers a gather with copies
of this rank's share, so the time on the network is not included. The last line of output is JSON.

After the step, rank 0 joins the ranks' parts of the rollout file in a thread. That writes about 180 bytes a token to
the temporary folder, so it is done only with --join, and is reported as join_seconds.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from unittest import mock

os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", CUDA_VISIBLE_DEVICES="")
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as the command line does

import numpy as np
import psutil
import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # registers the backend
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

from rlhf_trainer import train
from rlhf_trainer.checkpoint.host_memory import peak_bytes
from rlhf_trainer.learner import learner
from rlhf_trainer.learner.backend import Backend
from rlhf_trainer.parallel.exchange import Placement
from rlhf_trainer.parallel.vocab import TokenStatistics
from rlhf_trainer.rollout import generated, samplers
from rlhf_trainer.rollout.gathering import gather_rollout
from rlhf_trainer.run import wiring
from rlhf_trainer.steps.orchestrator import Orchestrator
from rlhf_trainer.tracking.log import RunLog
from rlhf_trainer.tracking.rollout_files import RolloutParts
from rlhf_trainer.types import Completion

VOCABULARY, PROMPT_TOKENS, GROUP = 150_000, 256, 8
GB = 1e9


class RandomEngine:
    exact_logprobs, prefill_tokens = False, 0

    def __init__(self, *_):
        self._waiting, self._random = [], np.random.default_rng(0)

    @contextmanager
    def open(self, *_):
        yield self

    def submit(self, request):
        self._waiting.append(request)

    def advance(self):
        request = self._waiting.pop()
        ids = self._random.integers(1, VOCABULARY, request.max_new_tokens)
        return [Completion(request.id, ids.tolist(), (-self._random.random(len(ids))).tolist(), "stop")]

    @property
    def busy(self):
        return bool(self._waiting)

    def count_flops(self, *_):
        pass


class RandomBackend(Backend):
    """The real loss and its gradient, on made-up outputs."""

    weights = state = restore = None  # the run ends before it saves

    def __init__(self, network, *_):
        self._scores = network.spec.head == "score"

    def forward(self, batch, objective, _):
        first, second = torch.rand(2, len(batch.labels), requires_grad=True)
        outputs = first if self._scores else TokenStatistics(-first, second)
        loss = objective.loss_for(batch.actions)(slice(None), outputs) if objective.loss_for else None
        return first.detach() if self._scores else TokenStatistics(-first.detach(), second.detach()), loss

    def backward(self, loss, last):
        loss.backward()

    def step(self, rates):
        return 1.0


class OwnGroups(Placement):
    """The fake ranks' samples would all join this rank's groups."""

    def gather(self, items):
        return [(index // GROUP, info) for index, (_, info) in enumerate(super().gather(items))]


def first_word(completions):
    return [float(int(text.split()[0][1:]) % 2) for text in completions]


def write_model(folder: Path, context: int) -> None:
    words = Tokenizer(models.WordLevel({f"w{id}": id for id in range(VOCABULARY)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0").save_pretrained(folder)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    LlamaConfig(vocab_size=VOCABULARY, max_position_embeddings=context, eos_token_id=0, **sizes).save_pretrained(folder)


class Measured(Exception):
    """Ends the run before the export, for which the other ranks' weights are missing."""


def measure(folder: Path, samples: int, tokens: int, ranks: int, join: bool) -> dict:
    write_model(folder / "model", PROMPT_TOKENS + tokens)
    ids = np.random.default_rng(0).integers(1, VOCABULARY, (samples // GROUP, PROMPT_TOKENS))
    config = {
        "steps": 1,
        "output_dir": str(folder / "run"),
        "model": {"name": str(folder / "model"), "dtype": "bfloat16"},
        "reference": {"name": str(folder / "model")},  # or step 1 would skip its pass
        "rollout": {
            "prompts_per_step": len(ids),
            "samples_per_prompt": GROUP,
            "max_new_tokens": tokens,
            "kv_cache_tokens": 2**20,
        },
        "update": {"microbatch_tokens": 16384},
        "checkpoint": {"every": 0},
    }
    result, real_step, start = {"samples": samples, "tokens": tokens, "ranks": ranks}, Orchestrator.step, 0.0

    def step(*arguments):
        nonlocal start
        result["before_step_gb"] = psutil.Process().memory_info().rss / GB
        start = time.perf_counter()
        return real_step(*arguments)

    def log_step(log, number, metrics, *arguments, **options):
        real_log_step(log, number, metrics, *arguments, **options)
        result["host_seconds"] = time.perf_counter() - start
        assert metrics["perf/total_num_tokens"] == samples * (PROMPT_TOKENS + tokens)
        stages = {name.removeprefix("timing_s/"): s for name, s in metrics.items() if name.startswith("timing_s/")}
        result["stage_seconds"] = {name: round(seconds, 2) for name, seconds in stages.items()}
        raise Measured

    def join_parts(parts):
        result["rollout_file_gb"], began = parts.size / GB, time.perf_counter()
        if join:
            real_join(parts)
            result["join_seconds"] = time.perf_counter() - began

    def gather(share, placement, version):
        placements.append(placement)
        rollout = gather_rollout(share, OwnGroups(**vars(placement)), version)
        assert len(rollout.samples.by_group()) == samples // GROUP
        return rollout

    placements = []  # asked which samples they hold, the fake ranks would all name those of this one
    real_join, real_log_step = RolloutParts.join, RunLog.step
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)
    with (
        mock.patch.object(wiring, "Engine", RandomEngine),
        mock.patch.object(learner, "FsdpBackend", RandomBackend),
        mock.patch.object(samplers, "gather_rollout", gather),
        mock.patch.object(generated, "Placement", lambda *_: placements[-1]),
        mock.patch.object(Orchestrator, "step", step),
        mock.patch.object(RolloutParts, "join", join_parts),
        mock.patch.object(RunLog, "step", log_step),
        mock.patch.dict(os.environ, RLHF_TRAINER_CACHE=str(folder / "cache")),
        redirect_stdout(sys.stderr),
        suppress(Measured),
    ):
        rows = [{"prompt": " ".join(f"w{id}" for id in prompt)} for prompt in ids]
        train(config, rewards=[first_word], dataset=rows)
    return result | {"host_gb": peak_bytes() / GB}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, default=8192)
    parser.add_argument("--tokens", type=int, default=8192, help="in each response")
    parser.add_argument("--ranks", type=int, default=512)
    parser.add_argument("--join", action="store_true")
    options = parser.parse_args(arguments)
    if min(options.samples, options.tokens, options.ranks) < 1 or options.samples % (GROUP * options.ranks):
        parser.error(f"each number must be 1 or more, and --samples a multiple of {GROUP} × --ranks")
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as folder:
        result = measure(Path(folder), options.samples, options.tokens, options.ranks, options.join)
    print(json.dumps({name: round(x, 2) if isinstance(x, float) else x for name, x in result.items()}))


if __name__ == "__main__":
    main()
