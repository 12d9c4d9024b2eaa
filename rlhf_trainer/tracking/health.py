"""Signs that a run is failing, read from its metrics. Each must hold for several steps, so noise sets off none."""

from collections import defaultdict
from collections.abc import Callable
from statistics import fmean

from rlhf_trainer.config.schema import Config
from rlhf_trainer.tracking.text import number
from rlhf_trainer.types import Metrics

_STEPS = 3


class _History:
    def __init__(self) -> None:
        self._series: defaultdict[str, list[float]] = defaultdict(list)

    def add(self, metrics: Metrics) -> None:
        for name, value in metrics.items():
            self._series[name].append(value)

    def holds(self, name: str, test: Callable[[float], bool], steps: int = _STEPS) -> bool:
        values = self._series[name][-steps:]
        return len(values) == steps and all(map(test, values))

    def at_first(self, name: str) -> float:
        return fmean(self._series[name][:_STEPS] or [0.0])

    def now(self, name: str) -> float:
        return fmean(self._series[name][-_STEPS:] or [0.0])


def _kl_running_away(history: _History, config: Config) -> str | None:
    # Long responses gather more KL while they stay just as close to the reference.
    limit = max(25.0, 0.25 * history.now("response_length/mean"), 2 * (config.kl.target or 0))
    if not history.holds("kl/sequence", lambda kl: kl > limit):
        return None
    key = "kl.reward_coef" if config.kl.reward_coef > 0 else "kl.loss_coef"
    return (
        f"KL is running away: responses are {number(history.now('kl/sequence'))} nats from the reference model, "
        f"where text often degrades and the reward gets exploited. Raise {key} or lower optimizer.lr."
    )


def _entropy_collapsing(history: _History, config: Config) -> str | None:
    start = history.at_first("actor/entropy")
    if not history.holds("actor/entropy", lambda entropy: entropy < start / 10):
        return None
    return (
        f"Entropy is collapsing: it fell from {number(start)} to {number(history.now('actor/entropy'))} nats a token, "
        "so the policy has all but stopped exploring. Unless the task is solved, lower optimizer.lr or raise "
        "loss.entropy_coef."
    )


def _responses_cut_off(history: _History, config: Config) -> str | None:
    if not history.holds("response_length/clip_ratio", lambda share: share >= 2 / 3):
        return None
    effect, remedy = "the reward sees unfinished text", " or reward.missing_eos_penalty"
    if config.loss.mask_truncated:
        effect, remedy = "they are left out of the actor's loss", ", or turn off loss.mask_truncated"
    limit, key = f"{config.rollout.max_new_tokens} tokens", "rollout.max_new_tokens"
    if turn := config.rollout.max_turn_tokens:
        limit, key = f"{limit}, or of {turn} in one turn", f"{key} or rollout.max_turn_tokens"
    return (
        f"Most responses are cut off: {history.now('response_length/clip_ratio'):.0%} reach the limit of "
        f"{limit}, so {effect}. Raise {key}, or end responses sooner with rollout.stop{remedy}."
    )


def _no_reward_variance(history: _History, config: Config) -> str | None:
    if config.advantage.estimator == "none":  # distillation learns without a reward
        return None
    if config.rollout.samples_per_prompt > 1:
        flat, where = history.holds("reward/flat_groups", lambda share: share == 1), "in each group"
        remedy = ", raise rollout.samples_per_prompt or rollout.temperature,"
    else:
        top = history.now("critic/score/max")
        flat = config.rollout.prompts_per_step > 1 and all(
            history.holds(f"critic/score/{end}", lambda score: abs(score - top) < 1e-9) for end in ("min", "max")
        )
        where, remedy = "of each step", ", raise rollout.temperature,"
    if not flat:
        return None
    return (
        f"The reward has no variance: for {_STEPS} steps all samples {where} got the same score, so it teaches "
        f"nothing. Check reward.sources{remedy} or use prompts that the model gets right only some of the time."
    )


def _critic_explains_nothing(history: _History, config: Config) -> str | None:
    # A healthy new value head spends its first steps on the mean return, and explains only a percent or so.
    stuck = history.holds("critic/vf_explained_var", lambda share: share < 0.001, 20)
    if not (stuck or history.holds("critic/vf_explained_var", lambda share: share < 0.02, 50)):
        return None
    direction = "Lower" if history.now("critic/vf_explained_var") < -1 else "Raise"
    remedies = "critic.lr, set critic.pretrain_steps"
    if config.critic.shared:  # critic.lr then moves only the value head
        remedies = "critic.lr or critic.coef, turn off critic.shared"
    return (
        f"The critic explains nothing: for {20 if stuck else 50} steps its values predicted the returns no "
        f"better than a constant, so the advantages are noisy. {direction} {remedies}, "
        "or do without a critic (algorithm: grpo)."
    )


def _sampler_drifting(history: _History, config: Config) -> str | None:
    limit = 1e-3 if config.model.dtype == "float32" else 1e-2
    corrected = config.loss.sampler_correction is not None
    if corrected or not history.holds("training/rollout_probs_diff_mean", lambda gap: gap > limit):
        return None
    remedy = "" if config.model.dtype == "float32" else ", or model.dtype: float32"
    if config.rollout.lag:
        remedy = ", or lower rollout.lag"
    return (
        "Sampler and trainer are drifting apart: their probabilities for the same tokens differ by "
        f"{number(history.now('training/rollout_probs_diff_mean'))} on average, which biases the gradient. "
        f"Set loss.sampler_correction: 2{remedy}."
    )


def _too_far_off_policy(history: _History, config: Config) -> str | None:
    if not history.holds("correction/ess", lambda share: share < 0.5):
        return None
    # With no lag both sides have the same weights, and the learning rate plays no part.
    remedies = ["lower rollout.lag or optimizer.lr" if config.rollout.lag else "sample and train in float32"]
    remedies += ["set loss.sampler_level: token"] * (config.loss.sampler_level == "sequence")
    remedies += ["widen loss.sampler_mask"] * (history.now("correction/masked") > 0)
    return (
        "The samples are too far off-policy: once weighted, they are worth only "
        f"{history.now('correction/ess'):.0%} of as many fresh ones, and {history.now('correction/masked'):.0%} of "
        f"their tokens are masked, so the gradient is noisy and biased. {', or '.join(remedies).capitalize()}."
    )


def _reward_follows_length(history: _History, config: Config) -> str | None:
    start = history.at_first("response_length/mean")
    if not (
        history.holds("reward/length_correlation", lambda r: r > 0.7)
        and history.holds("response_length/mean", lambda length: length > 1.25 * start)
        and history.now("critic/score/mean") > history.at_first("critic/score/mean")
    ):
        return None
    return (
        f"The reward is rising with length alone: responses grew from {number(start)} to "
        f"{number(history.now('response_length/mean'))} tokens, and score and length correlate at "
        f"{history.now('reward/length_correlation'):.2f}. If longer is not better, set reward.length_penalty or "
        "fix reward.sources."
    )


class Health:
    """Gives each warning once. Shown the earlier steps again, it is in the state that an unbroken run would be in."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._history = _History()
        self._pending = [
            _kl_running_away,
            _entropy_collapsing,
            _responses_cut_off,
            _no_reward_variance,
            _critic_explains_nothing,
            _sampler_drifting,
            _too_far_off_policy,
            _reward_follows_length,
        ]

    def observe(self, metrics: Metrics) -> list[str]:
        self._history.add(metrics)
        found = {check: text for check in self._pending if (text := check(self._history, self._config))}
        self._pending = [check for check in self._pending if check not in found]
        return list(found.values())
