"""Stand-ins for a model's weights, and a watch on what its own code does between the hooks."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Each needs a tensor's values on the host, or copies from pageable memory: no graph can hold it.
_HOST_READS = {
    "__bool__",
    "__contains__",
    "__float__",
    "__index__",
    "__int__",
    "allclose",
    "argwhere",
    "bincount",
    "cpu",
    "equal",
    "item",
    "masked_select",
    "new_tensor",
    "nonzero",
    "numpy",
    "tensor",
    "tolist",
    "unique",
    "unique_consecutive",
}
_PRODUCTS = {"__matmul__", "addmm", "baddbmm", "bmm", "einsum", "linear", "matmul", "mm"}
# Prefixes of functions that are flat somewhere. There, their gradient hides what they depend on.
_FLAT = (
    "ceil",
    "clamp",
    "clip",
    "floor",
    "fmax",
    "fmin",
    "hard",
    "masked_fill",
    "maximum",
    "minimum",
    "relu",
    "round",
    "sign",
    "softshrink",
    "threshold",
    "trunc",
    "where",
)
# These take no more than a shape or a dtype from their tensor.
SHAPE_READS = {
    "__len__",
    "dim",
    "is_contiguous",
    "is_floating_point",
    "new_empty",
    "new_full",
    "new_ones",
    "new_zeros",
    "numel",
    "size",
    "stride",
}

_STAND_IN_VALUES = 1 << 22


@cache
@torch.inference_mode(False)
def _stand_ins() -> Tensor:
    return torch.rand(_STAND_IN_VALUES, generator=torch.Generator().manual_seed(0)) + 0.5


def stand_in(like: Tensor) -> Tensor:
    """Positive values of any shape, with no memory of their own."""
    if not like.is_floating_point():
        return torch.zeros(like.shape, dtype=like.dtype)
    if like.numel() <= _STAND_IN_VALUES:
        return _stand_ins()[: like.numel()].view(like.shape)
    strides = [int(size < _STAND_IN_VALUES // like.dim()) for size in like.shape]
    return _stand_ins().as_strided(like.shape, strides)


class Observer(Protocol):
    def note_operands(self, tensors: list[Tensor]) -> None: ...

    def note_host_read(self) -> None: ...

    def note_host_tensor(self) -> None: ...

    def note_arange(self, values: Tensor) -> Tensor:
        """What the model's code is to get in their place."""

    def opaque(self, inputs: list[Tensor], like: Tensor | None) -> Any:
        """Something that autograd cannot follow used `inputs`, and gave a result `like` this."""


class Watch(TorchFunctionMode):
    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer = observer
        self._watching = True

    @contextmanager
    def paused(self) -> Iterator[None]:
        watching = self._watching
        self._watching = False
        try:
            yield
        finally:
            self._watching = watching

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if not self._watching or name in SHAPE_READS or name.endswith("_like"):
            return function(*args, **kwargs)
        if name == "__get__" and not isinstance(value := function(*args), Tensor):
            return value  # An attribute such as `dtype`, but not `T` or `data`.
        operands = list(tensors_in([args, list(kwargs.values())]))
        self._observer.note_operands(operands)
        if _reads_values(name, args):
            self._observer.note_host_read()
        traced = [tensor for tensor in operands if tensor.requires_grad]
        if name in _PRODUCTS and any(map(_is_large_stand_in, operands)):
            with torch.no_grad():
                like = function(*_on_meta(args), **dict(_on_meta(list(kwargs.items()))))
            return self._observer.opaque(traced, like)
        hidden = [tensor * 0 for tensor in traced] if name.startswith(_FLAT) else []
        result = function(*args, **kwargs)
        if hidden and isinstance(result, Tensor):
            result.add_(sum(hidden))
        if name == "arange":
            if kwargs.get("device") is None:
                self._observer.note_host_tensor()
            result = self._observer.note_arange(result)
        followed = all(tensor.requires_grad for tensor in tensors_in(result))
        # The gradient of `max` reaches only the greatest value.
        if traced and (name in _HOST_READS or name in ("max", "min") or not followed):
            self._observer.opaque(traced, None)
        return result


def _reads_values(name: str, args: Any) -> bool:
    if name == "__getitem__" or (name == "__setitem__" and isinstance(args[2], Tensor)):
        return any(index.dtype == torch.bool for index in tensors_in(args[1]))
    return name in _HOST_READS or (name == "where" and len(args) == 1)


def _is_large_stand_in(tensor: Tensor) -> bool:
    large = math.prod(tensor.shape) > _STAND_IN_VALUES
    return large and tensor.untyped_storage().data_ptr() == _stand_ins().data_ptr()


def tensors_in(nested: Any) -> Iterator[Tensor]:
    if isinstance(nested, Tensor):
        yield nested
    elif isinstance(nested, list | tuple):
        for each in nested:
            yield from tensors_in(each)


def _on_meta(nested: Any) -> Any:
    if isinstance(nested, list | tuple):
        return [_on_meta(each) for each in nested]
    return nested.to("meta") if isinstance(nested, Tensor) else nested
