"""Prompts to finished samples, in one turn or many."""

import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from rlhf_trainer.config.rewards import RewardConfig
from rlhf_trainer.config.schema import RolloutConfig
from rlhf_trainer.data.offered_tools import OfferedTools, names_of
from rlhf_trainer.data.stops import turn_end_ids
from rlhf_trainer.data.tokenizer import Tokenizer
from rlhf_trainer.errors import RunError, UsageError
from rlhf_trainer.parallel.mesh import Axis, Mesh
from rlhf_trainer.rewards.decoding import Decoder
from rlhf_trainer.rollout.call_parser import CallParser
from rlhf_trainer.rollout.environments import check_reset, load_environment
from rlhf_trainer.rollout.episode_state import Episode, Rules
from rlhf_trainer.rollout.hosting import EnvironmentPool
from rlhf_trainer.rollout.sessions import Session
from rlhf_trainer.rollout.tools import Tools
from rlhf_trainer.rollout.transcript import Transcript
from rlhf_trainer.supervision import heartbeat
from rlhf_trainer.types import Generator, Prompt, Trajectory, derive_seed

T = TypeVar("T")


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
        self._mesh, self._timeout_s = mesh, reward.timeout_s
        self._environment = load_environment(rollout.environment) if rollout.environment else None
        self._tools = tools = Tools(rollout.tools, self._environment, reward.timeout_s) if rollout.tools else None
        schemas = tools.schemas if tools else []
        self.offered_tools = OfferedTools(schemas, rollout.tools_column)
        turn_ends = turn_end_ids(tokenizer, stop_ids, template_kwargs)
        stop_ids = turn_ends.union(stop_ids)
        transcript, calls = Transcript(tokenizer, stop_ids, rollout.stop, template_kwargs, schemas), None
        if tools:
            transcript.check_tools(tools.names)
            calls = CallParser(rollout.tool_parser, schemas, tokenizer, stop_ids, template_kwargs)
        self.notes = calls.notes if calls else []
        decoder, stop_on_error = Decoder(tokenizer, rollout.stop), reward.on_error == "stop"
        self._rules = Rules(rollout, transcript, decoder, turn_ends, self.offered_tools, calls, stop_on_error)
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
        limit = max_new_tokens or self._rules.rollout.max_new_tokens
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
            episodes[id] = Episode(self._rules, id, derive_seed(seed, group, index), sample, max_new_tokens)

        if self._rules.many_turns:
            with self._pool() as pool:
                self._play_many_turns(generator, episodes, pool, peers)
        else:
            self._play_single_turns(generator, episodes)
        return [episode.finished() for episode in episodes.values()]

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

    def _play_single_turns(self, generator: Generator, episodes: dict[int, Episode]) -> None:
        for episode in episodes.values():
            generator.submit(episode.next_request())
        while generator.busy:
            for completion in generator.advance():
                episodes[completion.id].add_turn(completion)

    def _play_many_turns(
        self, generator: Generator, episodes: dict[int, Episode], pool: EnvironmentPool, tp: Axis
    ) -> None:
        """Environments answer in the background, and an episode rejoins the batch as soon as its own has."""
        hosts = tp.rank == 0  # its peers learn the answers, and when they came, from its broadcasts
        unanswered: set[int] = set()
        ready: list[Episode] = []

        def ask(episode: Episode) -> None:
            unanswered.add(episode.id)
            if hosts:
                pool.ask(episode.id, *episode.to_answer())

        def end(episode: Episode) -> None:
            generator.forget(episode.id)
            if hosts:
                pool.release(episode.id)

        for episode in episodes.values():
            if hosts:
                pool.open(episode.id, self._session(episode.sample.prompt))
            if self._expects_openings:
                ask(episode)
            else:
                generator.submit(episode.next_request())
        while generator.busy or unanswered:
            for completion in generator.advance() if generator.busy else []:
                episode = episodes[completion.id]
                episode.add_turn(completion)
                (end if episode.sample.environment_error else ask)(episode)
            if not unanswered:
                continue
            replies = tp.broadcast_object(pool.poll(wait=not generator.busy) if hosts else {})
            heartbeat.beat()  # waiting is no stall: reward.timeout_s bounds it
            for id, reply in replies.items():
                unanswered.remove(id)
                episode = episodes[id]
                if reply.opening is not None:
                    self._expects_openings = True
                    generator.forget(id)  # a turn that was drawn without it
                if episode.add_reply(reply):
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
                        generator.submit(episode.next_request())
                ready = [episode for episode in ready if episode.sample.group in resetting]

    def _session(self, prompt: Prompt) -> Session:
        calls, run_calls = self._rules.calls, None
        if self._tools and calls and (allowed := names_of(self.offered_tools.allowed(prompt.columns))):
            run_calls = partial(self._tools.answer_turn, calls, allowed)
        return Session(prompt, self._environment, run_calls, self._timeout_s)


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
