"""The types that pass between the layers."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    from numpy import ndarray

Message = dict[str, Any]
Metrics = dict[str, float]
FinishReason = Literal["stop", "length", "max_turns"]
Versions = list[tuple[int, int]]  # runs of sampled tokens, each as (the version of the weights, the number of tokens)


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed from the run's seed and global indices. Every random draw starts here, never from a rank."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    content: str | list[Message]  # what reward functions get as the prompt: text, or the messages of a chat
    columns: Mapping[str, Any]  # the whole row, exactly as the file has it
    origin: str  # for error messages, such as "train.jsonl, line 12"
    truncated: bool = False


@dataclass
class Sample:
    """A token sequence and the tokens of it that are trained on.

    Samples of one group have the same `prompt_ids`, which is never empty: a prompt's responses, or a preference pair.
    `Sample(0, [1, 2], [7, 8, 9], [True, False, True])` trains on 7 and 9, and has the observation 8 between them.
    """

    group: int
    prompt_ids: list[int]
    response_ids: list[int]
    action_mask: list[bool]  # for each response id: False on observations and user turns

    @property
    def actions(self) -> int:
        return sum(self.action_mask)


@dataclass
class Trajectory(Sample):
    """A sample that the policy drew, with its text and its rewards. Only the ranks that score its group hold it."""

    prompt: Prompt
    sampler_logprobs: list[float] = field(default_factory=list)  # for each action token
    versions: Versions = field(default_factory=list)
    finish_reason: FinishReason = "stop"
    text: str = ""  # the response without special tokens or its stop string
    messages: list[Message] | None = None  # the response's turns, where the prompt is a chat
    environment_reward: float | None = None  # summed over the episode
    environment_error: str | None = None  # why the episode broke off, under on_error: skip; it stays unscored
    source_values: dict[str, float] = field(default_factory=dict)  # by source, before its weight and offset
    raw_score: float | None = None  # the weighted sum of the sources; None if unscored
    score: float | None = None  # after penalties and clipping; None if unscored
    token_scores: list[float] | None = None  # weighted per-token rewards, for each action token
    reward_extras: dict[str, Any] = field(default_factory=dict)  # from `log_extra`, for the rollout files
    routes: "ndarray | None" = field(default=None, compare=False)  # as in `Completion`, until it is gathered

    @property
    def total_score(self) -> float | None:
        """With the per-token rewards, as the metrics count it."""
        return None if self.score is None else self.score + sum(self.token_scores or ())


@dataclass
class Progress:
    """How far a run has come. The next step depends only on this, weights, moments and pending rollouts."""

    step: int
    position: int  # rows taken from the endless stream of passes over the data
    beta: float
    unscored_steps: int = 0  # the latest ones, in which no sample got a score


@dataclass(frozen=True)
class Request:
    """One turn to generate. The tokens drawn depend on `seed`, the position and the model alone."""

    id: int
    prompt_ids: list[int]
    max_new_tokens: int
    seed: int
    stop_ids: frozenset[int] = frozenset()  # beside the model's own
    continues: bool = False  # a request with this id may follow, whose prompt begins with these tokens


@dataclass(frozen=True)
class Completion:
    id: int
    ids: list[int]  # with the stop token, or the token that completed a stop string
    logprobs: list[float]
    finish_reason: Literal["stop", "length"]
    # [tokens, layers, k]: the experts chosen for every token that the model read, those of the prompt included
    routes: "ndarray | None" = field(default=None, compare=False)
    versions: Versions = field(default_factory=list)  # where the generator's weights can change


class Generator(Protocol):
    """Tokens in, tokens and log-probs out. Tensor-parallel peers must make the same calls in the same order."""

    prefill_tokens: int  # that it has run as prompts so far

    def submit(self, request: Request) -> None:
        """Queue a request. Consecutive requests with equal prompts share one prefill."""

    def forget(self, id: int) -> None:
        """No request will follow the one that `continues` under this id."""

    def advance(self) -> list[Completion]:
        """Decode a little further, and return the requests that finished."""

    @property
    def busy(self) -> bool:
        """Whether any request is waiting or running."""
