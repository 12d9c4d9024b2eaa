"""Linear layers that read the same input, computed as one product."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def joinable(body: nn.Module) -> list[list[nn.Linear]]:
    groups: list[list[Any]] = [
        [getattr(m, name, None) for name in names] for m in body.modules() for names in _SIBLINGS
    ]
    linear = [group for group in groups if all(type(member) is nn.Linear for member in group)]
    return [group for group in linear if len({(member.in_features, member.bias is None) for member in group}) == 1]


class JoinedProduct:
    """The members' parameters become views of one tensor. The first to be called computes the outputs of all."""

    def __init__(self, members: list[nn.Linear]) -> None:
        self._sizes = [len(member.weight) for member in members]
        self._weight = self._join([member.weight for member in members])
        self._bias = None if members[0].bias is None else self._join([member.bias for member in members])
        self._waiting: dict[int, tuple[Tensor, Tensor]] = {}  # a member's input and output
        self.forwards = {member: partial(self._forward, index) for index, member in enumerate(members)}

    def _join(self, parameters: list[Tensor]) -> Tensor:
        whole = torch.cat(parameters)
        for parameter, view in zip(parameters, whole.split(self._sizes), strict=True):
            parameter.data = view
        return whole

    def _forward(self, index: int, x: Tensor) -> Tensor:
        if index not in self._waiting or self._waiting[index][0] is not x:
            outputs = F.linear(x, self._weight, self._bias).split(self._sizes, -1)
            self._waiting = {member: (x, output) for member, output in enumerate(outputs)}
        return self._waiting.pop(index)[1]
