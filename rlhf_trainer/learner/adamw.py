"""Clipping and AdamW on whatever pieces of the master weights a rank holds. Both backends step with it."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from rlhf_trainer.learner.backend import Rates, StateKind, Updates
from rlhf_trainer.learner.settings import Training
from rlhf_trainer.models.heads import VALUE_HEAD
from rlhf_trainer.parallel.mesh import Mesh

_ROW = 2**14  # one float32 sum over many more values than this loses digits on the CPU


class ShardedAdamW:
    def __init__(self, weights: Mapping[str, Tensor], counted: set[str], settings: Training, mesh: Mesh) -> None:
        """`counted` names the pieces that this rank adds to the norm: each value is counted on one rank only."""
        self._counted, self._settings, self._mesh = counted, settings, mesh
        self.moments: dict[StateKind, dict[str, Tensor]] = {
            "exp_avg": {name: torch.zeros_like(weight) for name, weight in weights.items()},
            "exp_avg_sq": {name: torch.zeros_like(weight) for name, weight in weights.items()},
        }

    @torch.no_grad()
    def step(
        self, weights: Mapping[str, Tensor], gradients: Mapping[str, Tensor], rates: Rates, earlier: Updates
    ) -> float:
        """Collective. Returns the gradient's norm; if that is not finite, nothing is updated."""
        parts = {name: int(name == VALUE_HEAD) for name, gradient in gradients.items() if gradient.numel()}
        counted = [name for name, part in parts.items() if rates[part] is not None and name in self._counted]
        squares = sum_of_squares([gradients[name] for name in counted])
        norm = math.sqrt(self._mesh.world.sum_(squares.to(self._mesh.device)).item())
        for part, lr in enumerate(rates):
            own = {name: gradients[name] for name in parts if parts[name] == part}
            if own and lr is not None and math.isfinite(norm):
                self._update(weights, own, lr, norm, earlier[part])
        return norm

    def _update(
        self, weights: Mapping[str, Tensor], gradients: Mapping[str, Tensor], lr: float, norm: float, earlier: int
    ) -> None:
        settings, limit = self._settings, self._settings.max_grad_norm
        device = next(iter(gradients.values())).device
        excess = (norm + 1e-6) / limit if limit else 0.0
        adamw(
            [weights[name] for name in gradients],
            list(gradients.values()),
            [self.moments["exp_avg"][name] for name in gradients],
            [self.moments["exp_avg_sq"][name] for name in gradients],
            [],
            list(torch.full((len(gradients),), float(earlier), device=device)),
            fused=True,
            grad_scale=torch.full((), excess, device=device) if excess > 1 else None,
            amsgrad=False,
            beta1=settings.betas[0],
            beta2=settings.betas[1],
            lr=lr,
            weight_decay=settings.weight_decay,
            eps=settings.eps,
            maximize=False,
        )


def sum_of_squares(tensors: list[Tensor]) -> Tensor:
    """In float64, without a float64 copy of any tensor: the rows are summed first."""
    if tensors and tensors[0].is_cuda:  # a GPU sums in a tree, and this takes a few launches for all
        return torch.stack(torch._foreach_norm(tensors)).double().square().sum()
    rows = []
    for tensor in tensors:
        if tensor.dim() == 1 and len(tensor) > _ROW:
            whole = len(tensor) // _ROW * _ROW
            rows += [tensor[:whole].view(-1, _ROW), tensor[whole:]]
        else:
            rows.append(tensor)
    norms = [torch.linalg.vector_norm(tensor, dim=-1).flatten() for tensor in rows]
    return torch.cat(norms or [torch.zeros(1)]).double().square().sum()
