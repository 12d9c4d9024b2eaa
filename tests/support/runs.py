"""Train tiny runs through the public entry point, and compare them with the plain trainer or with each other.

Settings are flat dicts with dotted keys, laid over `ONLINE` or `OFFLINE`. The `lab` fixture is the way in:

    lab.compare_layout({"algorithm": "grpo"}, dp=2, tp=2, sequence=True)
    assert_matches_plain(lab.run({"model.name": lab.model("gpt2")}, tp=2))
"""

import json
import math
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from rlhf_trainer.config.schema import Config
from rlhf_trainer.models import proof
from tests.support import plain
from tests.support.plain_offline import PlainOffline
from tests.support.plain_online import PlainOnline

TOLERANCE = 1e-4
PER_TOKEN = ["sampler_logprobs", "old_logprobs", "ref_logprobs", "values", "token_rewards", "advantages", "returns"]
MACHINE_METRICS = ("timing_", "perf/time", "perf/throughput", "perf/mfu", "perf/max_memory", "rollout/prefill_tokens")

# With a large ε, AdamW's update is proportional to the gradient, so that a wrong scale shows in the weights.
COMMON = {
    "model.dtype": "float32",
    "data.shuffle": False,
    "optimizer.lr": 0.1,
    "optimizer.eps": 1.0,
    "update.max_grad_norm": None,
    "checkpoint.every": 0,
}
ONLINE = COMMON | {"steps": 2, "rollout.prompts_per_step": 5, "rollout.max_new_tokens": 10, "rollout.temperature": 0.8}
OFFLINE = COMMON | {"data.batch_size": 7}


def scorer(name, /, **options):
    return {"function": f"tests.support.scorers:{name}", **options}


# Every term of PPO is on, and each bound is tight enough to be reached.
FULL_PPO = {
    "kl.reward_coef": 0.2,
    "kl.loss_coef": 0.3,
    "advantage.gamma": 0.9,
    "advantage.lam": 0.8,
    "loss.clip_low": 0.1,
    "loss.clip_high": 0.25,
    "loss.entropy_coef": 0.1,
    "critic.lr": 0.2,
    "critic.clip": 0.1,
    "update.ppo_epochs": 2,
    "update.minibatches": 2,
}


@dataclass(frozen=True)
class Run:
    config: Config

    @property
    def folder(self):
        return Path(self.config.output_dir)

    @property
    def metrics(self):
        return plain.read_lines(self.folder / "metrics.jsonl")

    def rollout(self, step):
        return plain.read_lines(self.folder / "rollouts" / f"step_{step:06}.jsonl")

    def weights(self):
        """For each trained model, its first and its final weights, as plain transformers loads them."""
        config = self.config
        load = plain.scalar_model if config.algorithm == "reward" else plain.language_model
        models = {"actor": (load(config.model.name), load(self.folder / "final"))}
        if config.needs_critic:
            names = config.critic.name or config.model.name, self.folder / "final" / "critic"
            models["critic"] = tuple(map(plain.scalar_model, names))
        return {role: (first.state_dict(), final.state_dict()) for role, (first, final) in models.items()}


class Lab:
    """Trains each distinct run once a session. With `apart`, even a run of one rank has a process of its own."""

    def __init__(self, folder, ranks, tiny_model, apart=False):
        self._folder, self._ranks, self._tiny_model, self._apart = folder, ranks, tiny_model, apart
        self._runs = {}
        self.data = str(folder / "rows.jsonl")
        words = ["red", "fox", "ran", "over", "a", "lazy", "old", "dog", "at", "noon"] * 2
        sizes = {"prompt": 3, "completion": 4, "chosen": 2, "rejected": 5}
        rows = [{key: " ".join(words[i + n : i + n + 1 + i % n]) for key, n in sizes.items()} for i in range(8)]
        Path(self.data).write_text("".join(json.dumps(row) + "\n" for row in rows))

    def model(self, arch="llama", **options):
        """A tiny model whose responses end at uneven lengths."""
        return self._tiny_model(arch, stop_tokens=30, **options)

    def run(self, settings, *, dp=1, tp=1, patch=nullcontext, **parallel):
        """Train on dp × tp × cp × pp processes, which first enter `patch`, an importable context manager."""
        if settings.get("algorithm") in ("sft", "reward", "dpo", "simpo"):
            base = OFFLINE
        else:
            base = ONLINE | {"reward.sources": [scorer("uneven")]}
        layout = {f"parallel.{key}": value for key, value in {"tp": tp, "timeout_s": 240, **parallel}.items()}
        settings = base | {"model.name": self.model(), "data.train": self.data} | settings | layout
        if settings.get("algorithm") != "sft":
            settings["logging.rollouts_every"] = 1
        key = repr((sorted(settings.items()), dp, patch))
        if key not in self._runs:
            folder = self._folder / f"run_{len(list(self._folder.iterdir()))}"
            config = Config.model_validate(_nested(settings | {"output_dir": str(folder)}))
            size = dp * tp * config.parallel.cp * config.parallel.pp
            if size == 1 and not self._apart:
                _train(config, patch)
            else:
                self._ranks.run(size, _train, config, patch, proof._proven)
            self._runs[key] = Run(config)
        return self._runs[key]

    def compare_layout(self, settings, *, memory=None, patch=nullcontext, **layout):
        """Train on `layout`, with the `memory` settings added, and require the results of one process."""
        alone = self.run(settings, patch=patch)
        run = self.run(settings | (memory or {}), patch=patch, **layout)
        assert_same_run(run, alone)
        return run


def _train(config, patch, proven=()):
    from rlhf_trainer.run.start import train

    proof._proven.update(proven)  # the ranks need not repeat what the test's own process has proven
    with patch():
        train(config)


def _nested(settings):
    tree = {}
    for key, value in settings.items():
        *sections, name = key.split(".")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
        node[name] = value
    return tree


def assert_same_run(run, expected):
    """The same tokens, per-token numbers, metrics and weight changes."""
    for ours, theirs in zip(run.metrics, expected.metrics, strict=True):
        step = ours["step"]
        if step and run.config.algorithm != "sft":
            for line, other in zip(run.rollout(step), expected.rollout(step), strict=True):
                assert line.keys() == other.keys()
                for key in line:
                    assert line[key] == _close(other[key]), f"{key} at step {step}"
        ours, theirs = ({k: v for k, v in m.items() if not k.startswith(MACHINE_METRICS)} for m in (ours, theirs))
        assert ours.keys() == theirs.keys()
        _assert_metrics(ours, theirs, step)
    expected_weights = expected.weights()
    for role, (first, final) in run.weights().items():
        _assert_same_change(role, first, final, expected_weights[role][1])


def assert_matches_plain(run, adapter=None):
    """Replay the run with the plain trainer, which is returned, and require the same numbers and weight changes."""
    config = run.config
    trainer = PlainOffline(config) if config.offline else PlainOnline(config, adapter)
    logged = run.metrics[1:] if config.data.eval else run.metrics  # step 0 is an evaluation
    steps = trainer.steps if config.offline else config.steps or len(logged)
    assert [metrics["step"] for metrics in logged] == list(range(1, steps + 1))
    for step, metrics in enumerate(logged, 1):
        if config.offline:
            expected = trainer.step(step)
        else:
            lines = run.rollout(step)
            samples, expected = trainer.step(step, lines)
            _assert_samples(lines, samples, step)
            _assert_minibatches(lines, config)
        assert all(map(math.isfinite, metrics.values()))
        _assert_metrics(metrics, expected, step)
    if config.model.lora:  # as in final/
        trainer.actor = trainer.actor.merge_and_unload()
    for role, (first, final) in run.weights().items():
        expected = getattr(trainer, role).state_dict()
        if role == "critic" and config.critic.shared:  # the trunk, under the names that this architecture gives it
            expected = trainer.actor.state_dict() | {"score.weight": expected["score.weight"]}
        _assert_same_change(role, first, final, expected)
    return trainer


def _close(expected):
    if isinstance(expected, dict):
        return {key: _close(item) for key, item in expected.items()}
    if isinstance(expected, list):
        return [_close(item) for item in expected]
    return pytest.approx(expected, rel=TOLERANCE, abs=TOLERANCE) if isinstance(expected, float) else expected


def _assert_metrics(metrics, expected, step):
    wrong = {key: (metrics.get(key), value) for key, value in expected.items() if metrics.get(key) != _close(value)}
    assert not wrong, f"metrics at step {step}, as (found, expected): {wrong}"


def _assert_samples(lines, samples, step):
    for line, sample in zip(lines, samples, strict=True):
        assert line["score"] == _close(sample["score"]), f"score at step {step}"
        for key in PER_TOKEN:
            if key in sample:
                found = [x for x, action in zip(line[key], line["action_mask"], strict=True) if action]
                assert found == _close(sample[key].tolist()), f"{key} at step {step}"


def _assert_minibatches(lines, config):
    """The replayed cut must be a legal one: near-equal parts, larger first, of whole groups where there are enough."""
    assert all(len(line["minibatches"]) == (line["score"] is not None) * config.update.ppo_epochs for line in lines)
    lines = [line for line in lines if line["score"] is not None]
    whole = len({line["group"] for line in lines}) >= config.update.minibatches
    for epoch in range(config.update.ppo_epochs):
        places = {(line["group"] if whole else i, line["minibatches"][epoch]) for i, line in enumerate(lines)}
        units, parts = len({unit for unit, _ in places}), config.update.minibatches
        sizes = [sum(index == part for _, index in places) for part in range(parts)]
        assert sizes == [units // parts + (part < units % parts) for part in range(parts)]


def _assert_same_change(role, first, final, expected):
    """Each parameter's change, by relative norm, beside the rounding of the float32 weights that hold it."""
    for name, start in first.items():
        error, change = (final[name] - expected[name]).norm(), (expected[name] - start).norm()
        rounding = 2 * torch.finfo(torch.float32).eps * start.norm()
        assert error <= TOLERANCE * change + rounding, f"{role} {name}: the change is off by {error / change:.1e}"
