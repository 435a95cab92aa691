"""Where each checkpoint tensor's slice goes in a shard, and filling those places in place."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hocket.models.kernels.ops import Matrix, Ops, Stack
from hocket.models.native.spec import ModelSpec
from hocket.models.weights.checkpoint import Checkpoint, CheckpointError
from hocket.models.weights.names import is_spare, unstacked

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

# As safetensors names them, and as torch does.
_FLOATS = {"F16", "BF16", "F32", "F64", "float16", "bfloat16", "float32", "float64"}
_NAMED = 5  # tensors, in one message


@dataclass(frozen=True)
class Binding:
    index: tuple[slice, ...]  # this rank's part of the tensor
    write: Callable[[Tensor], object]


@dataclass(frozen=True)
class Stored:
    """A tensor in a file, or some rows of one expert's matrix in a stored stack."""

    name: str  # as the file has it
    tensor: Any
    expert: tuple[int, range] | None

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.tensor.get_shape()
        return (len(self.expert[1]), shape[2]) if self.expert else tuple(shape)

    def __getitem__(self, part: slice | tuple[slice, ...]) -> Tensor:
        if self.expert is None:
            return self.tensor[part]
        index, rows = self.expert
        return self.tensor[index, rows.start : rows.stop][part]


class Weights:
    """Layers allocate their storage and `bind` it to tensor names; each binding then fills it."""

    spec: ModelSpec  # of the model that is bound, once it is

    def __init__(self, ops: Ops) -> None:
        self.ops = ops
        self.bindings: dict[str, Binding] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}  # of other shards' tensors too

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.zeros(shape, device=self.ops.device, dtype=dtype or self.ops.dtype)

    def matrix(self, outputs: int, inputs: int) -> Matrix:
        return self.ops.matrix(outputs, inputs)

    def stack(self, count: int, outputs: int, inputs: int) -> Stack:
        return self.ops.stack(count, outputs, inputs)

    def only_if(self, held: bool) -> "Weights":
        """A layer that another shard holds is built for its tensors' names and shapes alone."""
        return self if held else _Elsewhere(self)

    def bind(
        self, name: str, shape: tuple[int, ...], write: Callable[[Tensor], object], *part: range
    ) -> None:
        """`part` gives this rank's range in the leading dimensions; it holds the others whole."""
        index = tuple(slice(span.start, span.stop) for span in part)
        self.shapes[name], self.bindings[name] = shape, Binding(index or (slice(None),), write)

    def check(self, name: str, shape: tuple[int, ...], dtype: str) -> None:
        if name not in self.shapes:
            raise CheckpointError(f"the model has no tensor {name}")
        if shape != self.shapes[name]:
            raise CheckpointError(f"{name} has shape {shape}, not {self.shapes[name]}")
        if dtype not in _FLOATS:
            raise CheckpointError(f"{name} is {dtype}: quantisation is not supported")

    def check_stored(self, stored: dict[str, Stored], origin: str) -> None:
        for name in self.shapes:
            if name not in stored:
                raise CheckpointError(f"{origin} lacks the tensor {name}")
            self.check(name, stored[name].shape, stored[name].tensor.get_dtype())
        left = stored.keys() - self.shapes.keys() - {HEAD}  # A tied head may be stored too.
        if unused := sorted({stored[name].name for name in left if not is_spare(name, self.spec)}):
            more = f" and {len(unused) - _NAMED} more" if len(unused) > _NAMED else ""
            raise CheckpointError(
                f"{origin} has tensors that no layer of its config.json uses: "
                f"{', '.join(unused[:_NAMED])}{more}"
            )

    def check_values(self, name: str, tensor: Tensor) -> None:
        if not tensor.numel():
            return
        extremes = torch.stack(tensor.aminmax())  # A NaN anywhere shows in both.
        if not extremes.isfinite().all():
            raise CheckpointError(f"{name} holds NaN or infinite values")
        if not extremes.to(getattr(torch, self.spec.dtype)).isfinite().all():
            raise CheckpointError(
                f"{name} holds values up to {extremes.abs().max().item():.3g}, which "
                f"{self.spec.dtype} cannot: choose a wider dtype"
            )

    def slices(self, stored: dict[str, Stored]) -> Iterator[tuple[str, Tensor]]:
        """Reads this rank's part of each tensor, and nothing else."""
        for name, binding in self.bindings.items():
            yield name, stored[name][binding.index].contiguous()

    def randomise(self) -> None:
        """Dummy weights. They depend on the name alone, so every sharding runs one model."""
        generator = torch.Generator(self.ops.device)
        for name, binding in self.bindings.items():
            generator.manual_seed(zlib.crc32(name.encode()))
            mean = 1.0 if name.endswith("norm.weight") else 0.0
            whole = self.zeros(*self.shapes[name]).normal_(mean, 0.02, generator=generator)
            binding.write(whole[binding.index])


class _Elsewhere(Weights):
    """Its storage is empty, and what is built on it never runs."""

    def __init__(self, weights: Weights) -> None:
        self.ops, self.shapes, self.bindings = weights.ops, weights.shapes, {}

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.zeros(shape, device="meta")

    def matrix(self, outputs: int, inputs: int) -> Matrix:
        return super().matrix(0, 2)

    def stack(self, count: int, outputs: int, inputs: int) -> Stack:
        return super().stack(0, 0, 2)


@contextmanager
def open_tensors(checkpoint: Checkpoint) -> Iterator[dict[str, Stored]]:
    """Every stored tensor by its usual name, unread until it is indexed.

    What was read may be trusted only once this has ended without an error.
    """
    with checkpoint.unchanged(), ExitStack() as stack:
        stored: dict[str, Stored] = {}
        for file in checkpoint.weight_files():
            try:
                opened = stack.enter_context(safe_open(checkpoint.path(file), "pt"))
            except SafetensorError as error:
                raise CheckpointError(f"{file} of {checkpoint.name}: {error}") from error
            for name in opened.keys():  # noqa: SIM118
                tensor = opened.get_slice(name)
                for usual, expert in unstacked(name, tensor.get_shape()):
                    if usual in stored and stored[usual].name != name:
                        twice = f"{stored[usual].name} and {name}"
                        raise CheckpointError(f"{checkpoint.name} has one tensor as both {twice}")
                    stored[usual] = Stored(name, tensor, expert)
        if EMBEDDING not in stored and EMBEDDING.removeprefix("model.") in stored:  # a bare decoder
            stored = {key if key == HEAD else f"model.{key}": stored[key] for key in stored}
        yield stored


def stores_another_head(stored: dict[str, Stored], rows: slice) -> bool:
    if HEAD not in stored or EMBEDDING not in stored:
        return False
    return not torch.equal(stored[HEAD][rows], stored[EMBEDDING][rows])
