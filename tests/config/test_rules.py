"""Checks across keys."""

import pytest

from rlhf_trainer import UsageError, errors
from rlhf_trainer.config.loader import to_config
from rlhf_trainer.config.overrides import apply_overrides
from rlhf_trainer.config.rules import check_rules

BASE = {"model": {"name": "a/b"}, "data": {"train": "rows.jsonl"}}
REWARD = "reward.sources.0.builtin=length"
SERVER = "rollout.servers.0=http://host:8000"
SYNCED = "data.eval=x.jsonl reference.sync_every=4"


def check(settings, **supplied):
    check_rules(to_config(apply_overrides(BASE, settings.split()).data), **supplied)


@pytest.mark.parametrize(
    ("setting", "idle", "active"),
    [
        ("critic.lr=0.1", "algorithm=grpo", ""),
        ("critic.name=a/c", "advantage.estimator=f.py:g", ""),
        ("advantage.lam=0.5", "algorithm=reinforce_pp", ""),
        ("advantage.length_alpha=0.05", "advantage.lam=1", ""),
        ("advantage.gamma=0.5", "algorithm=rloo", "algorithm=reinforce_pp"),
        ("advantage.gamma=0.5", "advantage.estimator=f.py:g", ""),
        ("advantage.whiten=false", "algorithm=reinforce_pp", ""),
        ("loss.clip_high=0.3", "loss.policy=f.py:g", "algorithm=cispo"),
        ("teacher.name=a/t", "", "algorithm=distill"),
        ("reference.name=a/r", "algorithm=dapo", "algorithm=grpo"),
        ("kl.target=6", "algorithm=grpo", ""),
        ("kl.estimator=k2", "kl.reward_coef=0", ""),
        ("kl.horizon=5", "", "kl.target=6"),
        ("kl.loss_estimator=k2", "", "algorithm=grpo"),
        ("kl.clip=5", "", "kl.estimator=k3"),
        ("loss.dual_clip=3", "algorithm=cispo", "algorithm=gspo"),
        ("data.ptx=x.jsonl", "", "loss.ptx_coef=1"),
        ("data.max_tokens=9", "", "loss.ptx_coef=1 data.ptx=x.jsonl"),
        ("data.prompt_column=q", "data.prompt_template={q}", ""),
        ("rollout.max_turns=2", "", "rollout.tools=[f.py:g]"),
        ("rollout.max_turn_tokens=2", "", "rollout.environment=f.py:E"),
        ("rollout.tools_column=tools", "rollout.environment=f.py:E", "rollout.tools=[f.py:g]"),
        ("rollout.top_k=2", "rollout.temperature=0", ""),
        ("rollout.in_flight=true", "rollout.lag=1", f"rollout.lag=1 {SERVER}"),
        ("rollout.in_flight=true", SERVER, f"rollout.lag=1 {SERVER}"),
        ("rollout.server_timeout_s=5", "rollout.lag=1", SERVER),
        ("rollout.server_wait_s=0", "", SERVER),
        ("rollout.weights_dir=shared", "", SERVER),
        ("rollout.kv_cache_tokens=999", SERVER, "rollout.lag=1"),
        ("loss.sampler_level=sequence", "", "rollout.lag=1"),
        ("loss.sampler_level=geometric", "", "loss.sampler_correction=3"),
        ("loss.sampler_mask=[0.5,2]", "rollout.lag=1 loss.sampler_correction=null", SERVER),
        ("eval.every=2", "", "data.eval=x.jsonl"),
        ("eval.max_prompts=2", "", "data.eval=x.jsonl"),
        ("optimizer.decay_steps=9", "", "optimizer.schedule=linear"),
        ("parallel.zero_stage=3", "", "parallel.backend=deepspeed"),
        ("checkpoint.keep=5", "checkpoint.every=0", ""),
        ("logging.project=p", "logging.trackers=[tensorboard]", "logging.trackers=[wandb]"),
        ("reward.sources.0.strict=true", "", "reward.sources.0.builtin=gsm8k"),
        ("reward.sources.0.pattern=x", "", "reward.sources.0.builtin=regex"),
        ("reward.sources.0.label=x", "", "reward.sources.0.builtin=null reward.sources.0.model=a/m"),
        ("reward.sources.0.retries=0", "", "reward.sources.0.builtin=null reward.sources.0.url=http://host"),
        ("reward.sources.0.kwargs={}", None, ""),
        ("parallel.sequence=true", None, "parallel.tp=1"),
    ],
)
def test_a_key_is_refused_only_where_it_has_no_effect(setting, idle, active):
    check(f"{REWARD} {setting} {active}")
    if idle is not None:
        with pytest.raises(UsageError, match=f"^{setting.partition('=')[0]} has no effect"):
            check(f"{REWARD} {setting} {idle}")


@pytest.mark.parametrize(
    ("setting", "idle", "active"),
    [
        ("rollout.max_new_tokens=9", "algorithm=sft", REWARD),
        ("rollout.lag=1", "algorithm=dpo", REWARD),
        ("update.minibatches=2", "algorithm=dpo", REWARD),
        ("kl.reward_coef=1", "algorithm=dpo", REWARD),
        ("data.max_prompt_tokens=9", "algorithm=sft", REWARD),
        ("data.label_column=answer", "algorithm=dpo", "algorithm=sft"),
        ("data.batch_size=4", REWARD, "algorithm=sft"),
        ("preference.beta=1", "algorithm=reward", "algorithm=dpo"),
        ("preference.margin=2", "algorithm=dpo", "algorithm=simpo"),
        ("reference.name=a/r", "algorithm=simpo", "algorithm=dpo"),
        ("logging.rollouts_every=1", "algorithm=sft", "algorithm=dpo"),
    ],
)
def test_online_and_offline_keys_do_not_mix(setting, idle, active):
    check(f"{setting} {active}")
    with pytest.raises(UsageError, match=f"^{setting.partition('=')[0]} has no effect"):
        check(f"{setting} {idle}")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("data.train=null", "data.train is required"),
        ("data.eval=[]", "data.eval is an empty list"),
        ("data.train.1.path=b.csv data.train.1.weight=1", "Only some sources of data.train have a weight"),
        (
            "data.eval.0.path=x data.eval.0.title=HumanEval+",
            "data.eval.0.title must begin with a letter or digit, and may",
        ),
        (f"{SYNCED} checkpoint.best.metric=eval/x/kl/sequence", "measured against the reference"),
        (f"{SYNCED} algorithm=dpo reward.sources=[] checkpoint.best.metric=eval/accuracy", "against the reference"),
        ("reward.sources=[]", "ppo needs a reward"),
        ("algorithm=grpo rollout.samples_per_prompt=1", "grpo compares the samples of a prompt"),
        ("advantage.estimator=rloo", "rloo compares the samples of a prompt"),
        ("rollout.resample={}", "rollout.resample compares the samples of a prompt"),
        ("algorithm=grpo rollout.temperature=0", "needs samples that differ"),
        ("algorithm=distill", "teacher.name is required"),
        ("loss.ptx_coef=1", "data.ptx is required"),
        ("advantage.estimator=gea critic.lr=1", r"^advantage.estimator must be one of .* Did you mean gae\?$"),
        ("loss.policy=gpso", "Did you mean gspo"),
        ("reward.sources.0.model=a/m", "reward.sources.0 needs exactly one of .* has model and builtin"),
        ("reward.sources.1.weight=1", "reward.sources.1 needs exactly one of .* has none"),
        ("reward.sources.1.url=localhost:8000", "does not start with http"),
        ("reward.sources.0.builtin=regex", "needs a pattern"),
        ("reward.sources.0.builtin=regex reward.sources.0.pattern=(", "not a regular expression"),
        ("reward.sources.0.name=a reward.sources.1.name=a reward.sources.1.builtin=length", "are named a"),
        ("reward.length_penalty.buffer_tokens=257", "more than rollout.max_new_tokens"),
        ("parallel.backend=deepspeed parallel.zero_stage=0 parallel.offload=true", "zero_stage 1 or more"),
        ("model.lora.targets=[]", "model.lora.targets is empty"),
        ("rollout.lag=-1", "rollout.lag.* 0"),
        ("rollout.lag=33", "rollout.lag.* 32"),
        ("rollout.lag=true", "rollout.lag.* cannot be true or false"),
        ("rollout.lag=1 loss.sampler_level=sequense", "loss.sampler_level.*sequence"),
        ("rollout.lag=1 loss.sampler_mask=[2,0.5]", "loss.sampler_mask is .* must hold 1"),
        ("rollout.lag=1 loss.sampler_mask=[1.1,2]", "loss.sampler_mask is .* must hold 1"),
        ("rollout.lag=1 loss.sampler_mask=[0,0.9]", "loss.sampler_mask is .* must hold 1"),
        ("rollout.lag=1 loss.sampler_mask=[0.5]", "loss.sampler_mask"),
        ("algorithm=sft reward.sources=[] rollout.lag=1", "^rollout.lag has no effect[^\n]*$"),
        ("rollout.servers.0=host:8000", "rollout.servers.0 must look like http://HOST:PORT"),
        ("rollout.servers.0=http://host:70000", "rollout.servers.0 must look like"),
        ("rollout.servers.0=http://ann:SESAME@host", "^(?!.*SESAME).*belongs in VLLM_API_KEY"),
        (f"{SERVER}/v1/", "rollout.servers.0 ends in /v1"),
        (f"{SERVER} rollout.servers.1=http://HOST:8000/", "names a server twice"),
        (f"{SERVER} rollout.temperature=2.5", "rollout.temperature must be 0, or from 0.01 to 2"),
        (f"{SERVER} data.eval=x.jsonl eval.temperature=0.001", "eval.temperature must be 0, or from 0.01 to 2"),
        (f"{SERVER} rollout.temperature=0.7 rollout.top_p=0.9", "top_k and top_p need rollout.temperature=1"),
        ("optimizer.schedule=linear optimizer.warmup_steps=9 optimizer.decay_steps=8", "ends before"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(UsageError, match=message):
        check(f"{REWARD} {settings}")


@pytest.mark.parametrize("url", ["https://gpu-1.example/vllm/", "http://[::1]:8000", "HTTP://vllm_0:80"])
def test_the_forms_of_a_server(url):
    check(f"{REWARD} rollout.servers.0={url} rollout.top_p=0.9")


def test_what_may_stand_in_for_data_and_rewards():
    check("data.train=null", has_dataset=True, has_reward_functions=True)
    check("rollout.environment=f.py:E")
    check("rollout.environment=f.py:E rollout.tools=[f.py:g]")
    check("algorithm=distill teacher.name=a/t")
    with pytest.raises(UsageError, match="calls no reward function"):
        check("algorithm=dpo", has_reward_functions=True)


@pytest.mark.parametrize(
    ("setting", "extra"),
    [
        ("parallel.backend=deepspeed", "deepspeed"),
        ("model.lora={}", "lora"),
        ("reward.sources.0.builtin=math", "math"),
        ("logging.trackers=[wandb]", "wandb"),
        ("logging.trackers=[tensorboard]", "tensorboard"),
    ],
)
def test_a_missing_extra_is_named(monkeypatch, setting, extra):
    monkeypatch.setattr(errors, "find_spec", lambda module: None)
    check(REWARD)
    with pytest.raises(UsageError, match=rf"pip install .*\[{extra}\]"):
        check(f"{REWARD} {setting}")


def test_a_tracker_without_an_extra_names_its_package(monkeypatch):
    monkeypatch.setattr(errors, "find_spec", lambda module: None)
    with pytest.raises(UsageError, match=r"logging.trackers: swanlab needs the package .* pip install swanlab"):
        check(f"{REWARD} logging.trackers=[swanlab] logging.project=p")
