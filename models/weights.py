"""Where each checkpoint tensor's slice goes in a shard, and filling those places in place."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hocket.models.checkpoint import Checkpoint, CheckpointError
from hocket.models.kernels.ops import Ops

_FLOATS = {"F16", "BF16", "F32", "F64"}


@dataclass(frozen=True)
class Binding:
    shape: tuple[int, ...]  # of the whole tensor
    index: tuple[slice, ...]  # this rank's part of it
    write: Callable[[Tensor], object]


class Weights:
    """Layers allocate their storage and `bind` it to tensor names; `load` then fills it."""

    def __init__(self, ops: Ops) -> None:
        self.ops = ops
        self._bindings: dict[str, Binding] = {}

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, device=self.ops.device, dtype=self.ops.dtype)

    def bind(
        self, name: str, shape: tuple[int, ...], write: Callable[[Tensor], object], *part: range
    ) -> None:
        """`part` gives this rank's range in the leading dimensions; it holds the others whole."""
        index = tuple(slice(span.start, span.stop) for span in part)
        self._bindings[name] = Binding(shape, index or (slice(None),), write)

    def load(self, checkpoint: Checkpoint) -> None:
        """Check every name and shape, then read this rank's slices and nothing else."""
        with open_tensors(checkpoint) as stored:
            for name, binding in self._bindings.items():
                if name not in stored:
                    raise CheckpointError(f"{checkpoint.name} lacks the tensor {name}")
                shape, dtype = tuple(stored[name].get_shape()), stored[name].get_dtype()
                if shape != binding.shape:
                    raise CheckpointError(f"{name} has shape {shape}, not {binding.shape}")
                if dtype not in _FLOATS:
                    raise CheckpointError(f"{name} is {dtype}: quantisation is not supported")
            for name, binding in self._bindings.items():
                binding.write(stored[name][binding.index])

    def randomise(self) -> None:
        """Dummy weights. They depend on the name alone, so every sharding runs one model."""
        generator = torch.Generator(self.ops.device)
        for name, binding in self._bindings.items():
            generator.manual_seed(zlib.crc32(name.encode()))
            mean = 1.0 if name.endswith("norm.weight") else 0.0
            whole = self.zeros(*binding.shape).normal_(mean, 0.02, generator=generator)
            binding.write(whole[binding.index])


@contextmanager
def open_tensors(checkpoint: Checkpoint) -> Iterator[dict[str, Any]]:
    """Every stored tensor by name, unread until it is indexed."""
    with ExitStack() as stack:
        stored: dict[str, Any] = {}
        for file in checkpoint.weight_files():
            try:
                opened = stack.enter_context(safe_open(checkpoint.path(file), "pt"))
            except SafetensorError as error:
                raise CheckpointError(f"{file} of {checkpoint.name}: {error}") from error
            stored |= {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
        yield stored
