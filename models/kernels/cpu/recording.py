"""The CPU's graphs: a forward's kernels and torch operations, recorded as it runs, to run again.

Each product sweeps the caches, so the Python between two kernels runs cold. For a small model that
is a third of a decode step. A replay leaves out all but the calls, on buffers that stay in place.
torch's dispatch modes are private names, and are used in this file alone.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from threading import local
from typing import Any

import torch
from numpy import ndarray
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from hocket.models.kernels.cpu.arena import Arena, Spares, power_of_two

Call = Callable[[], object]


class _Thread(local):
    def __init__(self) -> None:
        self.recording: Recording | None = None
        self.spares = Spares()


_thread = _Thread()


def launch(kernel: Callable[..., None], *args: Any) -> None:
    """Run a kernel that reads and writes only the arrays that it is given."""
    kernel(*args)
    if recording := _thread.recording:
        recording.calls.append(partial(kernel, *args))


def buffer(*shape: int) -> ndarray:
    """Uninitialised floats for a kernel's result, which start on a cache line."""
    size = math.prod(shape)
    recording = _thread.recording
    return (recording.reserve(size) if recording else _thread.spares.floats(size)).reshape(shape)


class Pool:
    """Forwards of any number of rows ask for buffers in one order, so their nth ones can be one."""

    def __init__(self) -> None:
        self._arena = Arena()
        self._buffers: dict[int, ndarray] = {}

    def nth(self, number: int, size: int) -> ndarray:
        if number not in self._buffers or len(self._buffers[number]) < size:
            self._buffers[number] = self._arena.floats(power_of_two(size))
        return self._buffers[number][:size]


class Recording(TorchDispatchMode):
    def __init__(self, pool: Pool) -> None:
        """The recordings that share a `pool` overwrite each other's results."""
        super().__init__()
        self.calls: list[Call] = []
        self.replayable = True
        self._pool = pool
        self._numbers = count()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # To be skipped by it, torch would import it: seconds, and 150 MB.

    @contextmanager
    def running(self) -> Iterator[None]:
        _thread.recording = self
        try:
            with self:
                yield
        finally:
            _thread.recording = None

    def reserve(self, size: int) -> ndarray:
        return self._pool.nth(next(self._numbers), size)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Aliases keep today's shapes, should the model's code reshape a tensor in place later.
        given, named = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
        call = partial(op, *given, **named)
        result = op(*args, **kwargs)
        if torch.Tag.inplace_view in op.tags:
            return result
        if op._schema.is_mutable:
            self.calls.append(call)
            return result
        inputs = _storages(tree_leaves((given, named)))
        results = tree_leaves(result)
        if not all(isinstance(each, Tensor | None) for each in results):
            self.replayable = False  # A value has reached the host, which may branch on it.
        elif not _storages(results) <= inputs:  # A view needs no replay.
            result = tree_map_only(Tensor, self._pooled, result)
            self.calls.append(_writing(call, tree_map_only(Tensor, Tensor.detach, result)))
        return result

    def _pooled(self, tensor: Tensor) -> Tensor:
        """A copy in the pool, with the same strides unless its elements overlap or lie apart."""
        like = torch.empty_like(tensor, device="meta")
        widest = like.nbytes // 16 + 1  # A complex double takes four floats.
        memory = torch.from_numpy(self.reserve(4 * widest)).view(like.dtype)
        return memory.as_strided(like.shape, like.stride()).copy_(tensor)


def _storages(values: list[Any]) -> set[int]:
    return {each.untyped_storage().data_ptr() for each in values if isinstance(each, Tensor)}


def _writing(call: Callable[[], Any], result: Any) -> Call:
    if isinstance(result, Tensor):
        return lambda: result.copy_(call())
    return lambda: [
        old.copy_(new) for old, new in zip(result, call(), strict=True) if new is not None
    ]
