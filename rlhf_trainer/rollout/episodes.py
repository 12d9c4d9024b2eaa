"""Prompts to finished samples, in one turn or many."""

import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from rlhf_trainer.config.rewards import RewardConfig
from rlhf_trainer.config.schema import RolloutConfig
from rlhf_trainer.data.chat import shared_length
from rlhf_trainer.data.messages import Content, ToolSchemas
from rlhf_trainer.data.offered_tools import OfferedTools, names_of
from rlhf_trainer.data.rows import Notes, Row
from rlhf_trainer.data.stops import turn_end_ids
from rlhf_trainer.data.tokenizer import Tokenizer
from rlhf_trainer.errors import RunError, UsageError
from rlhf_trainer.parallel.mesh import Axis, Mesh
from rlhf_trainer.rewards.decoding import Decoder
from rlhf_trainer.rollout.call_formats import Turn
from rlhf_trainer.rollout.call_parser import CallParser
from rlhf_trainer.rollout.environments import Reply, check_reset, load_environment
from rlhf_trainer.rollout.hosting import EnvironmentPool
from rlhf_trainer.rollout.openings import with_prompt_length
from rlhf_trainer.rollout.sessions import Session
from rlhf_trainer.rollout.tools import Tools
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
    max_new_tokens: int  # less the opening
    opening: int = 0  # tokens at the end of the prompt that came of reset
    messages: list[Message] = field(default_factory=list)
    turns: int = 0
    last_turn: int = 0  # where it starts in the response
    over: bool = False  # no further turn is drawn, whatever the environment says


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
        self._environment = load_environment(rollout.environment) if rollout.environment else None
        self._tools = tools = Tools(rollout.tools, self._environment, reward.timeout_s) if rollout.tools else None
        self._many_turns = bool(tools or self._environment)
        schemas = tools.schemas if tools else []
        self.offered_tools = OfferedTools(schemas, rollout.tools_column)
        self._turn_ends = turn_end_ids(tokenizer, stop_ids, template_kwargs)
        stop_ids = self._turn_ends.union(stop_ids)
        self._transcript = Transcript(tokenizer, stop_ids, rollout.stop, template_kwargs, schemas)
        self._calls: CallParser | None = None
        if tools:
            self._transcript.check_tools(tools.names)
            self._calls = CallParser(rollout.tool_parser, schemas, tokenizer, stop_ids, template_kwargs)
        self.notes = self._calls.notes if self._calls else []
        self._expects_openings = False  # until reset has given one, first turns are drawn while it runs
        self._pools: set[EnvironmentPool] = set()
        self._pooling, self._closed = threading.Lock(), False

    def check_columns(self, columns: Collection[str]) -> None:
        self.offered_tools.check_columns(columns)
        if self._environment:
            check_reset(self._environment, columns)

    def close(self) -> None:
        """Closes the environments of episodes that other threads are playing."""
        with self._pooling:
            self._closed, pools = True, list(self._pools)
        for pool in pools:
            pool.stop()
        for pool in pools:
            pool.close()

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

        if self._many_turns:
            with self._pool() as pool:
                self._play_many_turns(generator, episodes, pool, peers)
        else:
            self._play_single_turns(generator, episodes)
        return [self._finished(episode) for episode in episodes.values()]

    @contextmanager
    def _pool(self) -> Iterator[EnvironmentPool]:
        with self._pooling:
            if self._closed:
                raise RunError("The run has ended.")
            self._pools.add(pool := EnvironmentPool(self._timeout_s))
        try:
            yield pool
        finally:
            pool.close()
            with self._pooling:
                self._pools.remove(pool)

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
        unanswered: set[int] = set()
        ready: list[_Episode] = []

        def ask(episode: _Episode) -> None:
            unanswered.add(episode.id)
            if hosts:
                pool.ask(episode.id, episode.messages[-1] if episode.turns else None, self._turn_for_tools(episode))

        def end(episode: _Episode) -> None:
            generator.forget(episode.id)
            if hosts:
                pool.release(episode.id)

        for episode in episodes.values():
            if hosts:
                pool.open(episode.id, self._session(episode.sample.prompt))
            if self._expects_openings:
                ask(episode)
            else:
                generator.submit(self._next_request(episode))
        while generator.busy or unanswered:
            for completion in generator.advance() if generator.busy else []:
                self._add_turn(episode := episodes[completion.id], completion)
                (end if episode.sample.environment_error else ask)(episode)
            if not unanswered:
                continue
            replies = tp.broadcast_object(pool.poll(wait=not generator.busy) if hosts else {})
            heartbeat.beat()  # waiting is no stall: reward.timeout_s bounds it
            for id, reply in replies.items():
                unanswered.remove(id)
                if reply.opening is not None:
                    generator.forget(id)  # a turn that was drawn without it
                if self._add_reply(episode := episodes[id], reply):
                    ready.append(episode)
                elif reply.from_tools and self._environment:  # it has yet to reward an episode that ends on a call
                    episode.over = True
                    ask(episode)
                else:
                    end(episode)
            if replies:  # a group starts together, so that equal openings share their prefill
                resetting = {episodes[id].sample.group for id in unanswered if not episodes[id].turns}
                for episode in sorted(ready, key=lambda episode: episode.id):
                    if episode.sample.group not in resetting:
                        generator.submit(self._next_request(episode))
                ready = [episode for episode in ready if episode.sample.group in resetting]

    def _session(self, prompt: Prompt) -> Session:
        run_calls = None
        if self._tools and self._calls and (allowed := names_of(self.offered_tools.allowed(prompt.columns))):
            run_calls = partial(self._tools.answer_turn, self._calls, allowed)
        return Session(prompt, self._environment, run_calls, self._timeout_s)

    def _shown_tools(self, prompt: Prompt) -> ToolSchemas:
        """Some templates write them anew before each message of the user."""
        return self.offered_tools.shown(Row(prompt.columns, prompt.origin, from_arrow=True).as_written(), Notes())

    def _turn_for_tools(self, episode: _Episode) -> Turn | None:
        """The last one with its special tokens, if its calls are still to run."""
        if self._calls is None or not episode.turns or episode.over:
            return None
        ids, start = episode.sample.response_ids, episode.last_turn
        return self._calls.turn(episode.sample.prompt.ids + ids[:start], ids[start:])

    def _next_request(self, episode: _Episode) -> Request:
        # One seed serves every turn, since the generator's noise also depends on the position.
        so_far = episode.sample.response_ids
        room = episode.max_new_tokens - len(so_far)
        room = min(room, self._rollout.max_turn_tokens or room)
        prompt = episode.sample.prompt
        ends = frozenset() if isinstance(prompt.content, str) else self._turn_ends
        return Request(episode.id, prompt.ids + so_far, room, episode.seed, ends, self._many_turns)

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
        if reply.opening is not None:
            return self._add_opening(episode, reply.opening)
        if reply.error is not None:
            return self._fail(episode, reply.error)
        if not episode.turns:
            return True
        if reply.reward is not None:
            sample.environment_reward = (sample.environment_reward or 0.0) + reply.reward
        if reply.done or episode.over or sample.finish_reason == "length":
            return False
        if episode.turns == rollout.max_turns:
            return _cut_off(sample, "max_turns")
        if isinstance(episode.sample.prompt.content, str):
            ids = self._transcript.plain_observation(reply.messages)
        else:
            chat, tools = episode.sample.prompt.content + episode.messages, self._shown_tools(sample.prompt)
            ids = self._transcript.chat_observation(chat, sample.response_ids[-1], reply.messages, tools)
        if len(sample.response_ids) + len(ids) >= episode.max_new_tokens:
            return _cut_off(sample, "length")
        episode.messages += reply.messages
        sample.response_ids += ids
        sample.action_mask += [False] * len(ids)
        return True

    def _add_opening(self, episode: _Episode, opening: Content) -> bool:
        """The episode starts anew. The opening counts against its limit, which keeps it within the model's context."""
        self._expects_openings, bare = True, episode.sample.prompt
        try:
            prompt = self._transcript.opened(bare, opening, self._shown_tools(bare))
        except UsageError as error:
            raise UsageError(f"{bare.origin}, with the opening from reset: {error}") from error
        added = len(prompt.ids) - shared_length(bare.ids, prompt.ids)
        if added >= episode.max_new_tokens:
            limit = f"max_new_tokens ({episode.max_new_tokens:,}) must cover with the rest of the episode"
            return self._fail(episode, f"the opening from reset has {added:,} tokens, which {limit}")
        prompt = prompt if added else bare  # the template may trim it away
        episode.sample = Trajectory(episode.sample.group, prompt.ids, [], [], prompt)
        episode.messages, episode.turns, episode.opening = [], 0, added
        episode.max_new_tokens -= added
        return True

    def _fail(self, episode: _Episode, error: str) -> bool:
        """Whether a turn is still to be drawn: even an unscored sample has one."""
        sample = episode.sample
        sample.environment_reward = None
        sample.environment_error = f"The environment failed on {sample.prompt.origin}: {error}."
        if self._stop_on_error:
            raise RunError(
                f"{sample.environment_error} Fix it, or set reward.on_error=skip to leave such samples unscored."
            )
        return not episode.turns

    def _finished(self, episode: _Episode) -> Trajectory:
        sample = episode.sample
        if episode.turns == 1:
            text = episode.messages[0]["content"]
        else:
            text = self._transcript.text(sample.prompt.content, sample.response_ids, episode.last_turn)
            text = self._decoder.trim(text, sample, skip_special=True)
        messages = None if isinstance(sample.prompt.content, str) else episode.messages
        sample = replace(sample, text=text, messages=messages)
        return with_prompt_length(sample, len(sample.prompt_ids) - episode.opening)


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
