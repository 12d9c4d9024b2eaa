"""Who draws a batch of prompts' samples: the built-in engine at once, or servers in the background."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import torch

from rlhf_trainer.config.schema import RolloutConfig
from rlhf_trainer.data.prepared import Prepared
from rlhf_trainer.generation.engine import Engine
from rlhf_trainer.generation.sampler import Sampling
from rlhf_trainer.parallel.exchange import Placement
from rlhf_trainer.parallel.mesh import Axis, Mesh
from rlhf_trainer.rewards.scoring import PendingScores
from rlhf_trainer.rollout.assignment import assign_generation, assign_scoring
from rlhf_trainer.rollout.episodes import Episodes, raising_together
from rlhf_trainer.rollout.gathering import Share, gather_rollout
from rlhf_trainer.rollout.source import Rollout, Scores
from rlhf_trainer.supervision.threads import in_background
from rlhf_trainer.types import Metrics, Prompt, Trajectory

if TYPE_CHECKING:
    from rlhf_trainer.servers.fleet import Fleet


@dataclass(frozen=True)
class Order:
    """A group of samples for each row of `batch`."""

    rows: Prepared[Prompt]
    batch: Sequence[int]
    settings: RolloutConfig
    seed: int
    first_group: int
    start_scoring: Callable[[list[Trajectory]], PendingScores | None]  # it is not collective

    @property
    def each(self) -> int:
        return self.settings.samples_per_prompt

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.settings.temperature, self.settings.top_k, self.settings.top_p)

    @property
    def prompt_lengths(self) -> list[int]:
        return self.rows.lengths[list(self.batch)].tolist()

    def prompts(self, ids: Sequence[int]) -> dict[int, Prompt]:
        return {place: self.rows[self.batch[place]] for place in {id // self.each for id in ids}}

    def share(self, samples: list[Trajectory], placement: Placement) -> Share:
        return Share.of(samples, [self.batch[id // self.each] for id in placement.own])


@dataclass(frozen=True)
class Drawn:
    rollout: Rollout
    scores: Scores | PendingScores | None  # None until its scoring starts
    counts: Metrics = field(default_factory=dict)


class Sampler(Protocol):
    """Every method but `close` is collective, as is the function that `start` returns."""

    @property
    def exact_logprobs(self) -> bool: ...

    @property
    def has_own_weights(self) -> bool:
        """Whether it goes on sampling from one version while the trainer makes the next."""

    def take_weights(self, version: int) -> None: ...

    def start(self, order: Order, version: int) -> Callable[[], Drawn]:
        """The function waits for the samples. If it raises `NoServer`, it may be called again."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class EngineSampler:
    engine: Engine
    episodes: Episodes
    mesh: Mesh
    has_own_weights = False

    @property
    def exact_logprobs(self) -> bool:
        return self.engine.exact_logprobs

    def take_weights(self, version: int) -> None:
        """The engine reads the actor's own weights whenever it opens."""

    def start(self, order: Order, version: int) -> Callable[[], Drawn]:
        ranks, device, lengths, each = self.mesh.batch, self.mesh.device, order.prompt_lengths, order.each
        shares = assign_generation(lengths, each, ranks.size)
        generating = Placement(ranks, device, shares)
        scoring = Placement(ranks, device, assign_scoring(shares, len(lengths), each))
        prompts, ids, limit = order.prompts(generating.own), generating.own, order.settings.max_new_tokens

        sequences, longest = -(-len(lengths) // ranks.size) * each, max(lengths) + limit
        with self.engine.open(order.sampling, sequences, longest) as generator:
            own = self.episodes.run(
                generator,
                prompts,
                ids,
                samples_per_prompt=each,
                seed=order.seed,
                first_group=order.first_group,
                max_new_tokens=limit,
            )
        for sample in own:
            sample.versions = [(version, sample.actions)]
        share = order.share(generating.move(own, scoring), scoring)
        rollout = gather_rollout(share, scoring, version)
        tokens = sum(lengths) + len(rollout.samples.responses.values)
        self.engine.count_flops(tokens // ranks.size, rollout.samples.action_count // ranks.size)
        prefilled = ranks.sum_(torch.tensor(generator.prefill_tokens, device=device)).item()
        drawn = Drawn(rollout, order.start_scoring(share.samples), {"rollout/prefill_tokens": prefilled})
        return lambda: drawn

    def close(self) -> None:
        """Between rollouts it holds nothing but memory."""


@dataclass
class ServerSampler:
    """The first of each rank's tensor-parallel peers plays their episodes, on a thread that needs no collective."""

    fleet: "Fleet"
    episodes: Episodes
    mesh: Mesh
    _latest: Future[Any] | None = None
    exact_logprobs = False
    has_own_weights = True

    def take_weights(self, version: int) -> None:
        self.fleet.hand_over(version)

    def start(self, order: Order, version: int) -> Callable[[], Drawn]:
        mesh, lengths = self.mesh, order.prompt_lengths
        shares = assign_scoring(assign_generation(lengths, order.each, mesh.batch.size), len(lengths), order.each)
        placement = Placement(mesh.batch, mesh.device, shares)
        ids = placement.own if mesh.tp.rank == 0 else []
        prompts, generator = order.prompts(ids), self.fleet.generator(order.sampling)
        earlier = self._latest if self._latest and not self._latest.done() else None

        def play() -> tuple[Share, PendingScores | None] | None:
            limit = order.settings.max_new_tokens
            own = self.episodes.play(generator, prompts, ids, order.each, order.seed, order.first_group, Axis(), limit)
            if mesh.tp.rank:
                return None
            if earlier:  # a reward function may keep state, so timing must not decide which step it gets first
                earlier.result()
            share = order.share(own, placement)
            return share, order.start_scoring(share.samples)

        playing = self._latest = in_background(play)

        def finish() -> Drawn:
            self.fleet.wait_for(playing)
            share, scores = raising_together(playing.result, mesh.world) or (None, None)
            share = mesh.tp.broadcast_object(share)
            assert share is not None
            return Drawn(gather_rollout(share, placement, version), scores)

        return finish

    def close(self) -> None:
        try:
            self.episodes.close()  # the process may end before the threads that play them notice
        finally:
            self.fleet.close()
