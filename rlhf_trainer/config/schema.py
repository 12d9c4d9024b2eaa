"""Every config key but the rewards', with its type, default and meaning."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from rlhf_trainer.config.presets import OFFLINE, PRESETS, merge
from rlhf_trainer.config.rewards import RewardConfig
from rlhf_trainer.config.section import Count, Function, Natural, Positive, Section, Share, Weight

TopP = Annotated[float, Field(gt=0, le=1)]


class LoraConfig(Section):
    rank: Count = 16
    """Rank of each adapter."""
    alpha: Positive = 32.0
    """The adapter's output is scaled by alpha / rank."""
    targets: Literal["all-linear"] | list[str] = "all-linear"
    """Names of the linear layers to adapt, such as q_proj."""


class ModelConfig(Section):
    name: str
    """Hub name or folder."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Compute type; auto is bfloat16 on a GPU that has it. Master weights and moments are always float32."""
    activation_checkpointing: bool = False
    """Recompute each layer in the backward pass."""
    chat_template: str | None = None
    """A Jinja file to use instead of the tokenizer's template; saved in final/."""
    lora: LoraConfig | None = None
    """Train adapters instead of the whole model."""
    freeze: list[str] = []
    """Patterns of the names of parameters that are not trained, such as *.mlp.gate.*."""
    replay_routing: bool = False
    """In a mixture of experts, train with the experts that the sampler chose."""
    added_tokens: list[Annotated[str, Field(min_length=1)]] = []
    """New special tokens. The embeddings grow, and final/ has them."""
    eos_token: str | None = None
    """The token that ends a turn, where the model's own files name another."""
    random_init: bool = False
    """Draw the weights from the seed; the folder then needs only config.json and a tokenizer."""
    trust_remote_code: bool = False
    """Run code that ships with the models of this config."""


class ReferenceConfig(Section):
    name: str | None = None
    """Hub name or folder; by default the model as it was first loaded."""
    sync_every: Natural = 0
    """The reference becomes the actor every this many steps, and checkpoints hold it too."""


class TeacherConfig(Section):
    name: str | None = None
    """Hub name or folder."""


class CriticConfig(Section):
    name: str | None = None
    """Hub name or folder; by default the model with a new value head."""
    lr: Weight = 1e-5
    """The critic shares every other optimizer setting."""
    clip: Positive = 0.2
    """How far a value may move from the rollout's before its loss is clipped."""
    pretrain_steps: Natural = 0
    """First steps, in which the actor is frozen."""
    shared: bool = False
    """Put the value head on the actor's trunk, which saves a model. critic.lr is then the head's alone."""
    coef: Positive = 0.5
    """With shared: the weight of the value loss."""


class DataSource(Section):
    path: str
    """File, glob, folder or hub name."""
    name: str | None = None
    """The hub data set's configuration."""
    split: str | None = None
    """The split of a hub data set or a saved folder."""
    weight: Positive | None = None
    """This source's share of a mixture. Without weights, sources are joined."""


RESERVED_TITLES = ("reward",)  # such a set's metrics could have the names of a source's


def _fit_for_metrics(title: str) -> str:
    if not re.fullmatch(r"\w[\w .-]*", title):
        raise ValueError("must begin with a letter or digit, and may also have spaces, _, . and -")
    return title


class EvalSet(DataSource):
    title: Annotated[str, AfterValidator(_fit_for_metrics)] | None = None
    """The set's name in the metrics; by default the file's stem or the hub name's last part."""


def _as_sources(value: Any) -> Any:
    items = value if isinstance(value, list | tuple) else [value]
    return [{"path": item} if isinstance(item, str | os.PathLike) else item for item in items]


Sources = Annotated[list[DataSource], BeforeValidator(_as_sources)]


class DataConfig(Section):
    train: Sources | None = None
    """File, glob, folder, hub name, {path, name, split, weight}, or a list of these."""
    eval: Annotated[list[EvalSet], BeforeValidator(_as_sources)] | None = None
    """Held-out rows, in the same form. Each entry is a set with metrics of its own."""
    ptx: Sources | None = None
    """Supervised rows for loss.ptx_coef."""
    prompt_column: str = "prompt"
    """The column with the prompt: text or a list of messages."""
    prompt_template: str | None = None
    """Instead of a column: text in which each {column} is replaced, and no other braces."""
    label_column: str = "label"
    """The answer, for built-ins, OpenRLHF-style functions and sft."""
    chat: Literal["auto"] | bool = "auto"
    """Message lists go through the chat template; true also wraps plain strings as a user turn."""
    chat_template_kwargs: dict[str, Any] = {}
    """Passed to the chat template, such as {enable_thinking: false}."""
    system_prompt: str | None = None
    """Put before each chat that has no system turn."""
    max_prompt_tokens: Count = 1024
    """Longer prompts are handled as overlong says."""
    overlong: Literal["drop", "truncate_left", "truncate_right", "error"] = "drop"
    """Settled and reported before step 1."""
    shuffle: bool = True
    """A new seeded order in each pass."""
    batch_size: Count = 32
    """Rows a step, for the offline algorithms."""
    max_tokens: Count = 2048
    """Longest prompt plus response, for the offline algorithms and data.ptx."""


class ResampleConfig(Section):
    max_rounds: Count = 10
    """Draws of prompts_per_step prompts in one step, the first included."""


class RolloutConfig(Section):
    prompts_per_step: Count = 32
    """Over all devices."""
    samples_per_prompt: Count = 1
    """The size of a group."""
    max_new_tokens: Count = 256
    """Covers the whole episode, observations included."""
    max_turn_tokens: Count | None = None
    """Limit for one turn of an episode. A turn that it cuts off ends the episode, with the finish reason length."""
    temperature: Weight = 1.0
    """0 is greedy."""
    top_k: Count | None = None
    """Sample among the k likeliest tokens."""
    top_p: TopP = 1.0
    """Sample among the fewest tokens that hold this much probability."""
    stop: list[Annotated[str, Field(min_length=1)]] = []
    """Strings that end a turn, beside the model's own stop tokens."""
    resample: ResampleConfig | None = None
    """Drop groups whose scores are all equal, and draw further prompts."""
    tools: list[str] = []
    """Functions as file.py:name, or the environment's methods as file.py:Class.method, for the policy to call."""
    tools_column: Annotated[str, Field(min_length=1)] | None = None
    """The column in which a row names those of the tools that it is offered. Without it, every row gets all."""
    tool_parser: str = "auto"
    """Reads a turn's tool calls: auto goes by the chat template, or name a function as file.py:name."""
    environment: str | None = None
    """A class as file.py:name, with reset(**row), step(message) -> (messages, reward, done) and perhaps close()."""
    max_turns: Count = 8
    """Policy turns in an episode."""
    kv_cache_tokens: Literal["auto"] | Count = "auto"
    """Tokens that a rank's KV cache holds; further samples wait for room."""
    servers: list[str] = []
    """URLs of vLLM servers. Without them the built-in engine generates."""
    lag: Annotated[int, Field(ge=0, le=32)] = 0
    """Steps by which the sampling weights trail the trained ones, at most 32."""
    in_flight: bool = False
    """With servers and lag: new weights reach responses that are under way."""
    server_timeout_s: Positive = 60.0
    """A server that is silent this long has its requests sent elsewhere."""
    server_wait_s: Weight = 600.0
    """With no server left, the run waits this long for one, then saves and stops."""
    weights_dir: Annotated[str, Field(min_length=1), AfterValidator(os.path.expanduser)] | None = None
    """A folder that the servers see under the same path, for handing weights over; by default output_dir."""


class KLConfig(Section):
    reward_coef: Weight = 0.05
    """β: the KL penalty in the reward."""
    estimator: Literal["k1", "k2", "k3"] = "k1"
    """For the penalty in the reward."""
    target: Positive | None = None
    """Adapt β toward this sequence KL."""
    horizon: Count = 10000
    """Samples over which β adapts."""
    loss_coef: Weight = 0.0
    """The KL term in the loss."""
    loss_estimator: Literal["k2", "k3"] = "k3"
    """For the term in the loss. k1 is refused: its expected gradient is 0."""
    clip: Positive = 10.0
    """Upper bound of k3."""


class AdvantageConfig(Section):
    estimator: Function = "gae"
    """gae, grpo, dr_grpo, rloo, reinforce_pp, none, or file.py:function."""
    kwargs: dict[str, Any] = {}
    """Constant arguments of your own estimator."""
    gamma: Share = 1.0
    """Discount."""
    lam: Share = 0.95
    """GAE's λ."""
    critic_lam: Share | None = None
    """The λ of the critic's targets; by default lam."""
    length_alpha: Positive | None = None
    """The policy's λ is max(lam, 1 − 1 / (length_alpha · the sample's action tokens))."""
    whiten: bool = True
    """Over all action tokens of the step."""
    distill_coef: Weight = 0.0
    """Weight of teacher_logp − old_logp, added after whitening."""


class LossConfig(Section):
    policy: Function = "clip"
    """clip, gspo, cispo, or file.py:function."""
    kwargs: dict[str, Any] = {}
    """Constant arguments of your own policy loss."""
    clip_low: Share = 0.2
    """The ratio's lower bound is 1 − clip_low."""
    clip_high: Weight = 0.2
    """The ratio's upper bound is 1 + clip_high."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """Bounds the loss at −dual_clip · A where A < 0."""
    aggregation: Literal["token_mean", "sequence_mean", "constant"] = "token_mean"
    """For the policy, KL, entropy and critic terms."""
    mask_truncated: bool = False
    """Leave the samples that were cut off at a token limit out of the actor's loss."""
    pg_coef: Weight = 1.0
    """Weight of the policy term."""
    entropy_coef: float = 0.0
    """Weight of the entropy bonus."""
    ptx_coef: Weight = 0.0
    """Weight of the next-token loss on data.ptx."""
    sampler_correction: Positive | None = None
    """Weight each token by the trainer's probability over the sampler's, capped at this. With lag or servers: 2."""
    sampler_level: Literal["token", "sequence", "geometric"] = "token"
    """Whose ratio the weight is: the token's, the product over its sample, or that product's geometric mean."""
    sampler_mask: tuple[Weight, Positive] | None = None
    """[low, high]: a weight outside these bounds becomes 0."""


class PreferenceConfig(Section):
    beta: Positive = 0.1
    """DPO's and SimPO's β."""
    margin: float = 0.0
    """SimPO's target margin."""


class UpdateConfig(Section):
    ppo_epochs: Count = 1
    """Passes over each rollout."""
    minibatches: Count = 4
    """Updates in each pass."""
    microbatch_tokens: Literal["auto"] | Count = "auto"
    """Tokens in one forward pass. Changes memory and speed, not the result."""
    max_grad_norm: Positive | None = 1.0
    """null turns clipping off."""
    max_kl: Positive | None = None
    """A minibatch whose approx_kl exceeds this is not applied, and ends the actor's updates of its step."""


class OptimizerConfig(Section):
    lr: Weight = 1e-6
    """AdamW's learning rate."""
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.999)
    """AdamW's decay rates."""
    eps: Positive = 1e-8
    """AdamW's ε."""
    weight_decay: Weight = 0.0
    """Decoupled, on every trained parameter."""
    warmup_steps: Natural = 0
    """Linear warm-up, in steps."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """The decay after warm-up."""
    decay_steps: Count | None = None
    """The last step with a rate above 0; by default the run's length at its first launch."""


class ParallelConfig(Section):
    tp: Count = 1
    """Tensor-parallel size. The data-parallel size is processes / (tp · cp · pp)."""
    cp: Count = 1
    """Context-parallel size: ranks that split the tokens of a micro-batch, even those of one sample."""
    pp: Count = 1
    """Pipeline-parallel size: stages that each have some of the layers."""
    ep: Count = 1
    """Expert-parallel size: ranks that each have some of the experts. They are among a stage's ranks."""
    replicas: Count = 1
    """Copies of the sharded state, so that gathers stay within a host. It divides the data-parallel size."""
    sequence: bool = False
    """Split the activations between layers over the tensor-parallel ranks."""
    backend: Literal["fsdp", "deepspeed"] = "fsdp"
    """What shards the trained models over the data-parallel ranks."""
    zero_stage: Literal[0, 1, 2, 3] = 2
    """deepspeed only."""
    offload: bool = False
    """Keep optimizer state and idle models in host memory."""
    timeout_s: Positive = 1800.0
    """A stall this long ends the run."""

    @property
    def axes(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in ("tp", "cp", "pp", "ep", "replicas")}


class BestConfig(Section):
    metric: str = "eval/score/mean"
    """The name of an evaluation metric."""
    mode: Literal["max", "min"] = "max"
    """Whether a larger or a smaller value is better."""

    @model_validator(mode="after")
    def _loss_needs_mode(self) -> Self:
        if self.metric.endswith("loss") and "mode" not in self.model_fields_set:
            raise ValueError("would keep the largest loss. Add mode: min")
        return self


class CheckpointConfig(Section):
    every: Natural = 50
    """And at the last step; 0 writes none."""
    keep: Count = 2
    """How many of the newest to keep."""
    allow_changes: bool = False
    """Resume although the experiment's settings have changed."""
    best: BestConfig | None = None
    """Keep the model of the best evaluation in best/."""


class EvalConfig(Section):
    every: Natural = 0
    """With data.eval it also runs before step 1 and at the end."""
    max_prompts: Count | None = None
    """Use only this many rows: the first of each set, as evenly as their sizes allow, and at least one."""
    samples_per_prompt: Count = 1
    """The largest k of pass@k."""
    temperature: Weight | None = None
    """By default the rollout's; 0 is greedy, and gives no KL."""
    top_p: TopP | None = None
    """By default the rollout's."""
    max_new_tokens: Count | None = None
    """By default the rollout's."""
    pass_source: str | list[str] = []
    """The reward sources whose value of 1 or more is a pass; by default the weighted sum of all decides."""
    patience: Count | None = None
    """With checkpoint.best: stop after this many evaluations without a better one."""

    @property
    def pass_sources(self) -> list[str]:
        return [self.pass_source] if isinstance(self.pass_source, str) else self.pass_source


# accelerate's names, which are also those of the packages. Importing its list would import torch.
Tracker = Literal["wandb", "tensorboard", "mlflow", "swanlab", "trackio", "comet_ml", "aim", "clearml", "dvclive"]


class LoggingConfig(Section):
    trackers: list[Tracker] = []
    """Nothing is sent anywhere unless it is listed here."""
    project: str = "rlhf-trainer"
    """The trackers' project, which MLflow calls an experiment."""
    rollouts_every: Natural = 10
    """Rollout files are also written at step 1 and the last step."""


Algorithm = Literal[
    "ppo", "grpo", "dr_grpo", "rloo", "reinforce_pp", "dapo", "gspo", "cispo", "distill",
    "sft", "reward", "dpo", "simpo",
]  # fmt: skip


class Config(Section):
    """An experiment. It is immutable, and a preset only fills in the keys that were not given."""

    algorithm: Algorithm = "ppo"
    """A preset, which only fills in defaults."""
    seed: int = 0
    """Decides every random draw."""
    steps: Count | None = None
    """The run's length: 100 unless epochs is set."""
    epochs: Count | None = None
    """Instead of steps: passes over the data, the last partial batch included."""
    output_dir: Annotated[str, Field(min_length=1), AfterValidator(os.path.expanduser)] = "runs/run"
    """Where the run writes. The default for a file NAME.yaml is runs/NAME."""
    model: ModelConfig
    reference: ReferenceConfig = ReferenceConfig()
    teacher: TeacherConfig = TeacherConfig()
    critic: CriticConfig = CriticConfig()
    data: DataConfig = DataConfig()
    rollout: RolloutConfig = RolloutConfig()
    reward: RewardConfig = RewardConfig()
    kl: KLConfig = KLConfig()
    advantage: AdvantageConfig = AdvantageConfig()
    loss: LossConfig = Field(LossConfig(), validate_default=True)
    preference: PreferenceConfig = PreferenceConfig()
    update: UpdateConfig = UpdateConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    parallel: ParallelConfig = ParallelConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()
    logging: LoggingConfig = LoggingConfig()

    @model_validator(mode="before")
    @classmethod
    def _fill_in_preset(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        preset = dict(PRESETS.get(str(given.get("algorithm", "ppo")), {}))
        lengths = [key for key in ("steps", "epochs") if given.get(key) is not None]
        if len(lengths) == 2:
            raise ValueError("set steps or epochs, not both")
        default_length = {"epochs": preset.pop("epochs")} if "epochs" in preset else {"steps": 100}
        return merge(preset, given) | ({} if lengths else default_length)

    @field_validator("loss")
    @classmethod
    def _correct_by_default(cls, loss: LossConfig, info: ValidationInfo) -> LossConfig:
        rollout = None if info.data.get("algorithm") in OFFLINE else info.data.get("rollout")
        if rollout and (rollout.lag or rollout.servers) and "sampler_correction" not in loss.model_fields_set:
            return loss.model_copy(update={"sampler_correction": 2.0})
        return loss

    @property
    def offline(self) -> bool:
        return self.algorithm in OFFLINE

    @property
    def eval_rollout(self) -> RolloutConfig:
        """How held-out prompts are sampled."""
        own = {"samples_per_prompt", "temperature", "top_p", "max_new_tokens"}
        return self.rollout.model_copy(update=self.eval.model_dump(include=own, exclude_none=True))

    @property
    def needs_engine(self) -> bool:
        return not self.offline and not self.rollout.servers

    @property
    def needs_critic(self) -> bool:
        return not self.offline and self.advantage.estimator == "gae"

    @property
    def needs_reference(self) -> bool:
        return self.algorithm == "dpo" or (not self.offline and (self.kl.reward_coef > 0 or self.kl.loss_coef > 0))

    @property
    def needs_teacher(self) -> bool:
        return not self.offline and self.advantage.distill_coef > 0
