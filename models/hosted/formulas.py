"""The functions of torch that can be fused, each restated as Triton's code.

Each entry takes its function's arguments, and gives None for a call that it does not cover.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hocket.models.kernels.ops import GELU_TANH


class Formula(NamedTuple):
    code: str  # as `Expression.formula`
    operands: tuple[Any, ...]  # tensors and numbers, which broadcast
    dtype: torch.dtype
    sums: bool = False  # each line, to one value


def _unary(code: str, x: Tensor, inplace: bool = False) -> Formula | None:
    return None if inplace else Formula(code, (x,), x.dtype)


def _binary(code: str, x: Any, other: Any) -> Formula:
    return Formula(code, (x, other), torch.result_type(x, other))


_POWERS = {2: "{0} * {0}", 3: "{0} * {0} * {0}", -0.5: "tl.rsqrt({0})"}


def _power(x: Tensor, exponent: Any) -> Formula | None:
    known = isinstance(exponent, int | float) and exponent in _POWERS
    return _unary(_POWERS[exponent], x) if known else None


def _gelu(x: Tensor, approximate: str = "none") -> Formula | None:
    if approximate == "none":
        return _unary("{0} * 0.5 * (1 + tl.erf({0} * 0.7071067811865476))", x)
    code = "{0} * tl.sigmoid({0} * ({1} + {2} * {0} * {0}))"
    return Formula(code, (x, GELU_TANH.linear, GELU_TANH.cubic), x.dtype)


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Formula | None:
    """By comparisons, which keep a NaN."""
    if isinstance(min, Tensor) or isinstance(max, Tensor):
        return None
    least = -torch.inf if min is None else min
    most = torch.inf if max is None else max
    code = "tl.where({0} < {1}, {1}, tl.where({0} > {2}, {2}, {0}))"
    return Formula(code, (x, least, most), x.dtype) if least <= most else None


def _addcmul(x: Tensor, first: Tensor, second: Tensor) -> Formula | None:
    if not (x.dim() and first.dim() and second.dim()):
        return None
    dtype = torch.promote_types(x.dtype, torch.promote_types(first.dtype, second.dtype))
    return Formula("{0} + {1} * {2}", (x, first, second), dtype)


def _sum(code: str, x: Tensor, dim: Any = None, keepdim: bool = False) -> Formula | None:
    is_by_line = keepdim and dim in (-1, x.dim() - 1)
    return Formula(code, (x,), x.dtype, sums=True) if is_by_line else None


def _cat(tensors: Any, dim: int = 0) -> Formula | None:
    return _unary("{0}", tensors[0]) if len(tensors) == 1 else None


def _to(x: Tensor, dtype: Any = None) -> Formula | None:
    return Formula("{0}", (x,), dtype) if isinstance(dtype, torch.dtype) else None


def _type_as(x: Tensor, other: Tensor) -> Formula | None:
    return _to(x, other.dtype) if x.device == other.device else None


_Restate = Callable[..., Formula | None]

# These give the tensor itself, if it has the dtype.
CASTS: dict[Any, _Restate] = {
    Tensor.to: _to,
    Tensor.type: _to,
    Tensor.type_as: _type_as,
    Tensor.float: partial(_to, dtype=torch.float32),
}
_BY_NAME: dict[str, _Restate] = {
    "add": partial(_binary, "{0} + {1}"),
    "sub": partial(_binary, "{0} - {1}"),
    "mul": partial(_binary, "{0} * {1}"),
    "div": partial(_binary, "{0} / {1}"),
    "neg": partial(_unary, "-{0}"),
    "exp": partial(_unary, "tl.exp({0})"),
    "rsqrt": partial(_unary, _POWERS[-0.5]),
    "square": partial(_unary, _POWERS[2]),
    "sigmoid": partial(_unary, "tl.sigmoid({0})"),
    "silu": partial(_unary, "{0} * tl.sigmoid({0})"),
    "relu": partial(_unary, "tl.where({0} < 0, 0.0, {0})"),
    "softplus": partial(_unary, "softplus({0})"),
    "gelu": _gelu,
    "pow": _power,
    "clamp": _clamp,
    "addcmul": _addcmul,
    "sum": partial(_sum, "line_sum({0}, inside)"),
    "mean": partial(_sum, "line_sum({0}, inside) / span"),
    "cat": _cat,
}
IN_PLACE: dict[Any, _Restate] = {
    getattr(Tensor, f"{name}_"): _BY_NAME[name] for name in ("add", "sub", "mul", "div")
}
FORMULAS: dict[Any, _Restate] = {
    getattr(owner, name): restate
    for name, restate in _BY_NAME.items()
    for owner in (torch, Tensor, functional)
    if hasattr(owner, name)
} | {Tensor.__pow__: _power, **CASTS, **IN_PLACE}


def formula_of(function: Any, args: Any, kwargs: dict[str, Any]) -> Formula | None:
    restate = FORMULAS.get(function)
    if restate is None:
        return None
    try:
        return restate(*args, **kwargs)
    except (TypeError, AttributeError):  # It has more arguments, or a number in a tensor's place.
        return None
