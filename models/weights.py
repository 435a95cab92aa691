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

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

# As safetensors names them, and as torch does.
_FLOATS = {"F16", "BF16", "F32", "F64", "float16", "bfloat16", "float32", "float64"}


@dataclass(frozen=True)
class Binding:
    shape: tuple[int, ...]  # of the whole tensor
    index: tuple[slice, ...]  # this rank's part of it
    write: Callable[[Tensor], object]


class Weights:
    """Layers allocate their storage and `bind` it to tensor names; `load` then fills it."""

    def __init__(self, ops: Ops) -> None:
        self.ops = ops
        self.bindings: dict[str, Binding] = {}

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, device=self.ops.device, dtype=self.ops.dtype)

    def bind(
        self, name: str, shape: tuple[int, ...], write: Callable[[Tensor], object], *part: range
    ) -> None:
        """`part` gives this rank's range in the leading dimensions; it holds the others whole."""
        index = tuple(slice(span.start, span.stop) for span in part)
        self.bindings[name] = Binding(shape, index or (slice(None),), write)

    def check(self, name: str, shape: tuple[int, ...], dtype: str) -> Binding:
        if name not in self.bindings:
            raise CheckpointError(f"the model has no tensor {name}")
        if shape != self.bindings[name].shape:
            raise CheckpointError(f"{name} has shape {shape}, not {self.bindings[name].shape}")
        if dtype not in _FLOATS:
            raise CheckpointError(f"{name} is {dtype}: quantisation is not supported")
        return self.bindings[name]

    def check_stored(self, stored: dict[str, Any], origin: str) -> None:
        for name in self.bindings:
            if name not in stored:
                raise CheckpointError(f"{origin} lacks the tensor {name}")
            self.check(name, tuple(stored[name].get_shape()), stored[name].get_dtype())

    def load(self, stored: dict[str, Any]) -> None:
        """Read this rank's slices and nothing else."""
        for name, binding in self.bindings.items():
            binding.write(stored[name][binding.index])

    def randomise(self) -> None:
        """Dummy weights. They depend on the name alone, so every sharding runs one model."""
        generator = torch.Generator(self.ops.device)
        for name, binding in self.bindings.items():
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
        bare = EMBEDDING.removeprefix("model.") in stored
        yield {f"model.{name}": tensor for name, tensor in stored.items()} if bare else stored


def stores_another_head(stored: dict[str, Any], rows: slice) -> bool:
    if HEAD not in stored or EMBEDDING not in stored:
        return False
    return not torch.equal(stored[HEAD][rows], stored[EMBEDDING][rows])
