"""A pretend CUDA device: CPU tensors that say they are on a card, and are held to a card's rules.

Mixing them with the host's tensors raises, launches and waits are counted, and a graph replays the operations that it
captured on the memory that they used then. It shows nothing about speed, streams, memory or NCCL.
"""

import threading
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from functools import wraps
from unittest.mock import MagicMock, patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import DisableTorchFunction
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.interpreter import GridExecutor

import tests.support.interpreter  # noqa: F401

aten = torch.ops.aten
CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
_EITHER = "either"  # made inside torch, which believes that everything is on the CPU
_FACTORIES = ["empty", "zeros", "ones", "full", "arange", "linspace", "eye", "rand", "randn", "randint", "randperm"]
_FACTORIES += ["tensor", "as_tensor"]
_LIKES = ["empty_like", "zeros_like", "ones_like", "full_like", "randn_like"]
_METHODS = ["new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"]
_READS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2, aten.bincount}
_COPIES = {aten.copy_, aten._foreach_copy_, aten._to_copy}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_FREE = {aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten._unsafe_view}
_places = {}  # by storage; a weak reference keeps its address from being used again
_real_device = Tensor.device.__get__


def _storage(tensor):
    return getattr(tensor, "_local_tensor", tensor).untyped_storage()


def _place(tensor):
    real = _real_device(tensor)
    return (
        _places.get(StorageWeakRef(_storage(tensor)), CPU) if real == CPU and tensor.layout == torch.strided else real
    )


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _run(operation, args, kwargs):
    if operation is aten.mm.dtype:  # this and the next exist only for CUDA
        return args[0].to(args[2]) @ args[1].to(args[2])
    if operation is aten.addmm.dtype_out:
        return torch.addmm(*(x.to(args[3]) for x in args[:3]), out=kwargs["out"])
    return operation(*args, **kwargs)


class Graph:
    def __init__(self, card):
        self._card, self.steps, self.before = card, [], {}

    def record(self, operation, args, kwargs, written):
        """A capture runs nothing, so what it overwrites is put back at its end."""
        for storage in map(_storage, written):
            if storage not in self.before:
                self.before[storage] = storage.clone()
        args, kwargs = tree_map_only(Tensor, Tensor.detach, (args, kwargs))  # addresses, and not variables
        self.steps.append((operation, args, kwargs, outputs := []))
        return outputs

    def replay(self):
        self._card.counts["replays"] += 1
        with _disable_current_modes(), self._card.aside():
            for operation, args, kwargs, outputs in self.steps:
                result = _run(operation, args, kwargs)
                for work in (leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.ScriptObject)):
                    dist.Work.unbox(work).wait()
                for output, value in zip(outputs, _tensors(result), strict=True):
                    output.copy_(value)


class _Now(threading.local):
    """Each thread's own: those that try a miniature's shards would leave each other's settings behind."""

    def __init__(self):
        self.target, self.pretending = None, True


class Card(TorchDispatchMode):
    """`counts` has the `launches`, the host's `waits` for the device, and the graphs' `captures` and `replays`."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()
        self._graph, self._now = None, _Now()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, inputs, kind = kwargs or {}, _tensors((args, kwargs)), operation.overloadpacket
        if any(type(x) not in (Tensor, torch.nn.Parameter) for x in inputs):
            return operation(*args, **kwargs)
        places = {_place(x) for x in inputs if x.dim() or _place(x) != CPU}
        place = self._now.target or (CUDA if CUDA in places else CPU if CPU in map(_place, inputs) else _EITHER)
        if {CPU, CUDA} <= places | {place}:
            self._cross(operation, args, kwargs)
        masked = kind is aten.index and any(x.dtype == torch.bool for x in inputs[1:])
        if CUDA in places and (kind in _READS or masked or operation is aten.repeat_interleave.Tensor):
            self._wait(operation)
        launches = CUDA in places | {place} and not operation.is_view and kind not in _FREE
        self.counts["launches"] += launches
        outputs = None
        if self._graph and launches:
            written = inputs if operation._schema.is_mutable or operation.namespace == "c10d" else []
            outputs = self._graph.record(operation, args, kwargs, written)
        result = _run(operation, args, kwargs)
        old = {_storage(x) for x in inputs if x.layout == torch.strided}
        for tensor in (x for x in _tensors(result) if x.layout == torch.strided):
            if _storage(tensor) not in old or _place(tensor) == _EITHER:
                _places[StorageWeakRef(_storage(tensor))] = place
        if outputs is not None:
            outputs += [x.detach() for x in _tensors(result)]
        return result

    def _cross(self, operation, args, kwargs):
        kind = operation.overloadpacket
        if kind in _COPIES:
            if self._graph or not (kwargs.get("non_blocking") or args[2:] == (True,)):
                self._wait(operation)
        elif kind in _INDEXING and _place(args[0]) == CUDA:
            self._wait(operation)  # the indices are copied over
        elif self._now.target is None:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got cuda and cpu")

    def _wait(self, what):
        if self._graph:
            raise RuntimeError(f"{what} is not permitted when a stream is capturing")
        self.counts["waits"] += 1

    @contextmanager
    def aside(self):
        with patch.object(self._now, "pretending", False):
            yield

    def device_of(self, tensor):
        return CUDA if self._now.pretending and _place(tensor) == CUDA else _real_device(tensor)

    def placing(self, make, default):
        """A function of torch that takes a `device`."""

        @wraps(make)
        def placed(*args, device=None, **options):
            options.pop("pin_memory", None)
            given = None if device is None else torch.device(device)
            device = given or default
            if device is None or device.type not in ("cpu", "cuda") or not self._now.pretending:
                with DisableTorchFunction():
                    return make(*args, device=given, **options)
            target = CUDA if device.type == "cuda" else CPU
            if target == CUDA and "tensor" in make.__name__:
                return self.move(make(*args, device=CPU, **options), CUDA)
            with patch.object(self._now, "target", target), DisableTorchFunction() if given else nullcontext():
                return make(*args, device=given and CPU, **options)

        return placed

    def move(self, tensor, *args, copy=False, **options):
        if args and isinstance(args[0], Tensor):
            args = (args[0].device, args[0].dtype, *args[1:])
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **options)
        target = {"cuda": CUDA, "cpu": CPU}.get(device and device.type)
        crosses = target is not None and target != tensor.device
        with patch.object(self._now, "target", target) if crosses else nullcontext(), DisableTorchFunction():
            arguments = (CPU if target else device, dtype, non_blocking, copy or crosses)
            return torch._C.TensorBase.to(tensor, *arguments, memory_format=layout or torch.preserve_format)

    def reading(self, method, allowed):
        def read(tensor, **options):
            if tensor.is_cuda and not allowed:
                raise TypeError("can't convert cuda:0 device type tensor to numpy")
            if tensor.is_cuda:
                self._wait(method.__name__)
            with _disable_current_modes():
                return method(tensor, **options)

        return read

    def launching(self, launch):
        """A Triton kernel. Its interpreter has no bfloat16, so it gets such memory in float32."""

        def in_float32(executor, *args, **kwargs):
            narrow = {_storage(x) for x in _tensors(args) if x.dtype == torch.bfloat16}
            flat = {storage: torch.empty(0, dtype=torch.bfloat16).set_(storage) for storage in narrow}
            wide = {storage: values.float() for storage, values in flat.items()}

            def widen(x):
                return (
                    wide[_storage(x)].as_strided(x.shape, x.stride(), x.storage_offset()) if _storage(x) in wide else x
                )

            launch(executor, *tree_map_only(Tensor, widen, args), **kwargs)
            for storage in narrow:
                flat[storage].copy_(wide[storage])

        def checked(executor, *args, **kwargs):
            for name, given in zip(executor.arg_names, args, strict=False):
                if isinstance(given, Tensor) and _place(given) == CPU:
                    raise ValueError(f"The pointer {name} of {executor.fn.__name__} cannot be accessed from Triton")
            self.counts["launches"] += 1
            with _disable_current_modes(), self.aside(), torch.no_grad():
                if self._graph:
                    self._graph.record(lambda *given, **more: in_float32(executor, *given, **more), args, kwargs, [])
                else:
                    in_float32(executor, *args, **kwargs)

        return checked

    @contextmanager
    def capturing(self, graph, *_, **__):
        self.counts["captures"] += 1
        with patch.object(self, "_graph", graph):
            yield
        with _disable_current_modes(), self.aside():
            for storage, before in graph.before.items():
                storage.copy_(before)


@contextmanager
def pretend_cuda():
    """Libraries remember what they saw under it, so use it in a process that does nothing else."""
    _device_constructors()  # remembered before they are replaced
    card, stream, join = Card(), MagicMock(), dist.init_process_group
    answers = {"is_available": True, "device_count": 1, "current_device": 0, "is_bf16_supported": True}
    answers |= {
        "get_device_name": "Pretend H100",
        "get_device_capability": (9, 0),
        "mem_get_info": (79 << 30, 80 << 30),
    }
    answers |= {"memory_reserved": 0, "max_memory_allocated": 0, "is_current_stream_capturing": False}
    answers |= dict.fromkeys(["Stream", "Event", "current_stream", "default_stream"], stream)
    answers |= dict.fromkeys(["set_device", "synchronize", "graph_pool_handle"]) | {"stream": nullcontext()}
    cuda = {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()}
    changes = {
        torch.cuda: cuda | {"CUDAGraph": lambda: Graph(card), "graph": card.capturing},
        torch: {name: card.placing(getattr(torch, name), CPU) for name in _FACTORIES}
        | {name: card.placing(getattr(torch, name), None) for name in _LIKES},
        Tensor: {name: card.placing(getattr(Tensor, name), None) for name in _METHODS}
        | {
            "device": property(card.device_of),
            "is_cuda": property(lambda x: x.device == CUDA),
            "is_cpu": property(lambda x: x.device == CPU),
            "to": lambda x, *args, **options: card.move(x, *args, **options),
            "cpu": lambda x: card.move(x, CPU),
            "tolist": card.reading(Tensor.tolist, allowed=True),
            "numpy": card.reading(Tensor.numpy, allowed=False),
            "pin_memory": lambda x, *_: x.clone(),
            "is_pinned": lambda _: True,
        },
        dist: {"init_process_group": lambda _, **options: join("gloo", **options)},
        GridExecutor: {"__call__": card.launching(GridExecutor.__call__)},
    }
    with ExitStack() as stack:
        for owner, replacements in changes.items():
            stack.enter_context(patch.multiple(owner, **replacements))
        yield stack.enter_context(card)
