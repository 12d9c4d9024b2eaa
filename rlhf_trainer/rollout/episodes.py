"""Prompts to finished samples, in one turn or many."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from rlhf_trainer.config.rewards import RewardConfig
from rlhf_trainer.config.schema import RolloutConfig
from rlhf_trainer.data.stops import turn_end_ids
from rlhf_trainer.data.tokenizer import Tokenizer
from rlhf_trainer.errors import RunError, UsageError
from rlhf_trainer.parallel.mesh import Axis, Mesh
from rlhf_trainer.rewards.decoding import Decoder
from rlhf_trainer.rollout.call_formats import Turn
from rlhf_trainer.rollout.call_parser import CallParser
from rlhf_trainer.rollout.environments import EnvironmentPool, Reply, check_reset, load_environment
from rlhf_trainer.rollout.tools import ToolEnvironment, Tools
from rlhf_trainer.rollout.transcript import Transcript
from rlhf_trainer.supervision import heartbeat
from rlhf_trainer.types import Completion, FinishReason, Generator, Message, Prompt, Request, Trajectory, derive_seed

T = TypeVar("T")


@dataclass
class _Episode:
    """A sample in the making."""

    id: int  # its place among the samples of all ranks
    seed: int
    sample: Trajectory
    max_new_tokens: int
    messages: list[Message] = field(default_factory=list)
    turns: int = 0
    last_turn: int = 0  # where it starts in the response


class Episodes:
    def __init__(
        self,
        rollout: RolloutConfig,
        reward: RewardConfig,
        mesh: Mesh,
        tokenizer: Tokenizer,
        stop_ids: Collection[int],
        template_kwargs: Mapping[str, Any],
    ) -> None:
        self._rollout, self._mesh = rollout, mesh
        self._decoder = Decoder(tokenizer, rollout.stop)
        self._timeout_s, self._stop_on_error = reward.timeout_s, reward.on_error == "stop"
        tools = Tools(rollout.tools, reward.timeout_s) if rollout.tools else None
        self.tool_schemas = tools.schemas if tools else None
        self._turn_ends = turn_end_ids(tokenizer, stop_ids, template_kwargs)
        stop_ids = self._turn_ends.union(stop_ids)
        self._transcript = Transcript(tokenizer, stop_ids, rollout.stop, template_kwargs, self.tool_schemas)
        self._build_environment: Callable[[], Any] | None = None
        self._calls: CallParser | None = None
        if tools:
            self._transcript.check_tools(tools.names)
            self._calls = CallParser(rollout.tool_parser, tools.schemas, tokenizer, stop_ids, template_kwargs)
            self._build_environment = partial(ToolEnvironment, tools, self._calls)
        elif rollout.environment:
            self._build_environment = load_environment(rollout.environment)
        self.notes = self._calls.notes if self._calls else []

    def check_columns(self, columns: Collection[str]) -> None:
        if inspect.isclass(environment := self._build_environment):
            check_reset(environment, columns)

    def run(
        self,
        generator: Generator,
        prompts: Mapping[int, Prompt],
        ids: Sequence[int],
        *,
        samples_per_prompt: int,
        seed: int,
        first_group: int = 0,
        max_new_tokens: int | None = None,
    ) -> list[Trajectory]:
        """Collective: `play`, with a generator that the tensor-parallel peers drive together."""
        limit = max_new_tokens or self._rollout.max_new_tokens
        play = partial(self.play, generator, prompts, ids, samples_per_prompt, seed, first_group, self._mesh.tp, limit)
        return raising_together(play, self._mesh.batch)

    def play(
        self,
        generator: Generator,
        prompts: Mapping[int, Prompt],
        ids: Sequence[int],
        samples_per_prompt: int,
        seed: int,
        first_group: int,
        peers: Axis,
        max_new_tokens: int,
    ) -> list[Trajectory]:
        """This rank's samples, of which number `id` answers `prompts[id // samples_per_prompt]`."""
        episodes = {}
        for id in ids:
            row, index = divmod(id, samples_per_prompt)
            group, prompt = first_group + row, prompts[row]
            sample = Trajectory(group, prompt.ids, [], [], prompt)
            episodes[id] = _Episode(id, derive_seed(seed, group, index), sample, max_new_tokens)

        if self._build_environment is None:
            self._play_single_turns(generator, episodes)
        else:
            with closing(EnvironmentPool(self._build_environment, self._timeout_s)) as pool:
                self._play_many_turns(generator, episodes, pool, peers)
        return [self._finished(episode) for episode in episodes.values()]

    def _play_single_turns(self, generator: Generator, episodes: dict[int, _Episode]) -> None:
        for episode in episodes.values():
            generator.submit(self._next_request(episode))
        while generator.busy:
            for completion in generator.advance():
                self._add_turn(episodes[completion.id], completion)

    def _play_many_turns(
        self, generator: Generator, episodes: dict[int, _Episode], pool: EnvironmentPool, tp: Axis
    ) -> None:
        """Environments answer in the background, and an episode rejoins the batch as soon as its own has."""
        hosts = tp.rank == 0  # its peers learn the answers, and when they came, from its broadcasts
        for episode in episodes.values():
            generator.submit(self._next_request(episode))
            if hosts:
                pool.open(episode.id, episode.sample.prompt.columns)
        unanswered = 0
        while generator.busy or unanswered:
            for completion in generator.advance() if generator.busy else []:
                episode = episodes[completion.id]
                self._add_turn(episode, completion)
                unanswered += 1
                if hosts:
                    pool.step(episode.id, self._last_turn(episode))
            if not unanswered:
                continue
            replies = tp.broadcast_object(pool.poll(wait=not generator.busy) if hosts else {})
            heartbeat.beat()  # waiting is no stall: reward.timeout_s bounds it
            for id, reply in replies.items():
                unanswered -= 1
                if self._add_reply(episodes[id], reply):
                    generator.submit(self._next_request(episodes[id]))
                    continue
                generator.forget(id)
                if hosts:
                    pool.release(id)

    def _last_turn(self, episode: _Episode) -> Message | Turn:
        """As the environment takes it. Tool calls are read with their special tokens."""
        if self._calls is None:
            return episode.messages[-1]
        ids, start = episode.sample.response_ids, episode.last_turn
        return self._calls.turn(episode.sample.prompt.ids + ids[:start], ids[start:])

    def _next_request(self, episode: _Episode) -> Request:
        # One seed serves every turn, since the generator's noise also depends on the position.
        so_far = episode.sample.response_ids
        room = episode.max_new_tokens - len(so_far)
        prompt = episode.sample.prompt
        ends = frozenset() if isinstance(prompt.content, str) else self._turn_ends
        return Request(episode.id, prompt.ids + so_far, room, episode.seed, ends, self._build_environment is not None)

    def _add_turn(self, episode: _Episode, completion: Completion) -> None:
        sample = episode.sample
        episode.turns += 1
        episode.last_turn = len(sample.response_ids)
        text = self._transcript.text(sample.prompt.content, completion.ids)
        episode.messages.append({"role": "assistant", "content": text})
        sample.response_ids += completion.ids
        sample.action_mask += [True] * len(completion.ids)
        sample.sampler_logprobs += completion.logprobs
        sample.versions += completion.versions
        sample.finish_reason = completion.finish_reason
        if completion.routes is not None:
            if sample.routes is not None:  # earlier tokens keep the experts under which their turn was drawn
                completion.routes[: len(sample.routes)] = sample.routes
            sample.routes = completion.routes

    def _add_reply(self, episode: _Episode, reply: Reply) -> bool:
        """Whether the episode goes on. If not, the observation is left out, so that it ends on an action."""
        sample, rollout = episode.sample, self._rollout
        if reply.error is not None:
            sample.environment_reward = None
            sample.environment_error = f"The environment failed on {episode.sample.prompt.origin}: {reply.error}."
            if self._stop_on_error:
                raise RunError(
                    f"{sample.environment_error} Fix it, or set reward.on_error=skip to leave such samples unscored."
                )
            return False
        if reply.reward is not None:
            sample.environment_reward = (sample.environment_reward or 0.0) + reply.reward
        if reply.done or sample.finish_reason == "length":
            return False
        if episode.turns == rollout.max_turns:
            return _cut_off(sample, "max_turns")
        if isinstance(episode.sample.prompt.content, str):
            ids = self._transcript.plain_observation(reply.messages)
        else:
            chat = episode.sample.prompt.content + episode.messages
            ids = self._transcript.chat_observation(chat, sample.response_ids[-1], reply.messages)
        if len(sample.response_ids) + len(ids) >= episode.max_new_tokens:
            return _cut_off(sample, "length")
        episode.messages += reply.messages
        sample.response_ids += ids
        sample.action_mask += [False] * len(ids)
        return True

    def _finished(self, episode: _Episode) -> Trajectory:
        sample = episode.sample
        if episode.turns == 1:
            text = episode.messages[0]["content"]
        else:
            text = self._transcript.text(sample.prompt.content, sample.response_ids, episode.last_turn)
            text = self._decoder.trim(text, sample, skip_special=True)
        return replace(
            sample, text=text, messages=None if isinstance(episode.sample.prompt.content, str) else episode.messages
        )


def raising_together(play: Callable[[], T], ranks: Axis) -> T:
    """Collective. If it fails on one rank for a reason that it can name, all stop together, and with one message."""
    failure: UsageError | RunError | None = None
    try:
        result = play()
    except (UsageError, RunError) as error:
        failure = error
    for first in filter(None, ranks.gather_objects(failure)):
        raise first
    return result


def _cut_off(sample: Trajectory, reason: FinishReason) -> bool:
    sample.finish_reason = reason
    return False
