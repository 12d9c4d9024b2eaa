"""Decode steps recorded as CUDA graphs, so that a token costs one launch and no Python."""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_HOST_READS = {
    Tensor.item,
    Tensor.tolist,
    Tensor.__bool__,
    Tensor.__int__,
    Tensor.__float__,
    Tensor.__index__,
    Tensor.nonzero,
    torch.nonzero,
}


class NoHostReads(TorchFunctionMode):
    """Raises where Python would wait for a tensor's values."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _HOST_READS:
            raise RuntimeError(f"the model reads a tensor on the host, with {function.__name__}")
        return function(*args, **(kwargs or {}))


class Graphs:
    """They hold the addresses of the weights and the cache, so they last no longer than those."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._pool = _capture_stream(device), torch.cuda.graph_pool_handle()
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}

    def run(self, step: Callable[[], None], key: Hashable) -> None:
        """Do `step()` once. It must leave its results in tensors that outlive it, as the graphs share memory."""
        if key in self._graphs:
            self._graphs[key].replay()
            return
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            # The real step, since a capture runs nothing. It also compiles the kernels, and finds a host read
            # while that is still harmless: a capture that breaks off can leave the allocator unusable.
            with NoHostReads():
                step()
            # Thread-local, because NCCL's watchdog and users' environments may call CUDA meanwhile.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                step()
        torch.cuda.current_stream().wait_stream(self._stream)
        self._graphs[key] = graph


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # one for good, as cuBLAS keeps a workspace for every stream that it has seen
