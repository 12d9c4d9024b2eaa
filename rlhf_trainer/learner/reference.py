"""A reference model that takes the actor's weights now and then."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from rlhf_trainer.learner.backend import StatePiece
from rlhf_trainer.learner.learner import Learner, Scorer, fsdp_backend, open_network
from rlhf_trainer.supervision import heartbeat


class MovingReference(Scorer):
    """A frozen copy of the actor, with its adapters. Only what the actor trains is synced and saved."""

    def __init__(self, actor: Learner, every: int) -> None:
        spec = replace(actor.network.spec, trained=False, shares_critic=False, replay_routing=False)
        network, weights = open_network(spec, actor.execution)
        self._shards = fsdp_backend(actor.execution)(network, weights, actor.execution)
        super().__init__(network, self._shards, actor.execution)
        self._actor, self._every = actor, every
        self._trained = {name for name, parameter in actor.network.named_parameters() if parameter.requires_grad}
        self.updates = 0  # of the actor, at the latest sync

    def state(self) -> Iterator[StatePiece]:
        return self._shards.pieces(self._trained)

    @torch.no_grad()
    def sync_before(self, step: int) -> None:
        """Collective. It waits for the next step, so that an evaluation between the two has a KL to report."""
        if (step - 1) % self._every or self.updates == self._actor.updates:
            return
        own = {piece.name: piece for piece in self.state()}
        for source in self._actor.backend.master_weights():
            for theirs, ours in source.shard.overlaps(own[source.name].shard) if source.name in own else ():
                own[source.name].tensors["weight"][ours].copy_(source.tensors["weight"][theirs])
            heartbeat.beat()
        self.updates = self._actor.updates
