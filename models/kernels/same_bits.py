"""Takes over those of torch's operations whose bits depend on the rows beside a row.

Routers, latent attention and transformers' code call them between the kernels. Products and sums
choose their order by the shapes, and a CPU computes some functions by one routine in whole vectors
and by another in the remainder. torch's dispatcher sends only these operations here, also from
inside `linear` or `einsum`, so the others cost no more. Outside `same_bits` they do what they did.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from threading import local
from typing import Any

import torch
from torch import Tensor

from hocket.models.kernels.ops import Ops

_VECTORS = 64  # values, a multiple of any that one turn of a vectorised loop takes
_UNSHARED = 1 << 14  # torch gives so many values to one thread
_SHARE = 1 << 15  # and with so many for each thread, all get equal shares
_FEW_TERMS = 16
_EXACT_POWERS = (0, 1, 2, 3, 0.5, -0.5, -1, -2)  # which torch multiplies, divides or roots out


class _Thread(local):
    ops: Ops | None = None


_thread = _Thread()


@contextmanager
def same_bits(ops: Ops) -> Iterator[None]:
    """For this thread, if `ops` is `batch_invariant`."""
    if not ops.batch_invariant:
        yield
        return
    _register(ops.device.type)
    outer = _thread.ops
    _thread.ops = ops
    try:
        yield
    finally:
        _thread.ops = outer


def _bmm(ops: Ops, x: Tensor, w: Tensor) -> Tensor:
    if x.shape[2] == 1:  # Nothing is summed, as in a rope's angles.
        return x * w
    return ops.products(x, w)


def _mm(ops: Ops, x: Tensor, w: Tensor) -> Tensor:
    return _bmm(ops, x.unsqueeze(0), w.unsqueeze(0))[0]


def _mv(ops: Ops, x: Tensor, w: Tensor) -> Tensor:
    return _mm(ops, x, w.unsqueeze(1)).squeeze(1)


def _added(
    multiply: Callable[..., Tensor],
    ops: Ops,
    bias: Tensor,
    x: Tensor,
    w: Tensor,
    beta: float = 1,
    alpha: float = 1,
) -> Tensor:
    result = multiply(ops, x, w)
    if alpha != 1:
        result *= alpha
    return result.add_(bias, alpha=beta) if beta else result


def _sum(
    ops: Ops,
    x: Tensor,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
    mean: bool = False,
) -> Tensor:
    dims = sorted(each % x.dim() for each in dim) if dim else list(range(x.dim()))
    kept = [each for each in range(x.dim()) if each not in dims]
    count = math.prod(x.shape[each] for each in dims)
    terms = x.permute(*kept, *dims).reshape(-1, count)
    if dims[-1] < x.dim() - 1 and count <= _FEW_TERMS:  # Each term is a long run of values.
        first, *rest = terms.float().unbind(1)
        sums = sum(rest, first.clone())
    else:
        sums = ops.row_sums(terms.contiguous())
    if mean:
        sums /= count
    shape = [1 if each in dims else size for each, size in enumerate(x.shape)]
    return sums.to(dtype or x.dtype).view(shape if keepdim else [shape[each] for each in kept])


def _norm(
    ops: Ops,
    x: Tensor,
    ord: float = 2,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Any:
    if ord != 2:
        return NotImplemented
    return _sum(ops, x.float().square(), dim, keepdim).sqrt_().to(dtype or x.dtype)


def _in_whole_vectors(function: Callable[..., Tensor], _: Ops, *args: Any, **kwargs: Any) -> Tensor:
    """An elementwise function, on pieces in which no thread is left a remainder."""
    places = [place for place, each in enumerate(args) if isinstance(each, Tensor)]
    tensors = torch.broadcast_tensors(*(args[place] for place in places))
    count = tensors[0].numel()
    padding = -count % _VECTORS
    flat = [each.contiguous().view(-1) for each in tensors]
    if padding:
        flat = [torch.constant_pad_nd(each, (0, padding)) for each in flat]
    shared = count - count % (_SHARE * torch.get_num_threads())
    edges = list(range(shared or _UNSHARED, count, _UNSHARED))
    given = list(args)
    results = []
    for pieces in zip(*(each.tensor_split(edges) for each in flat), strict=True):
        for place, piece in zip(places, pieces, strict=True):
            given[place] = piece
        results.append(function(*given, **kwargs))
    whole = torch.cat(results) if edges else results[0]
    return whole[:count].view(tensors[0].shape)


def _power(ops: Ops, x: Tensor, exponent: float) -> Any:
    if exponent in _EXACT_POWERS:
        return NotImplemented
    return _in_whole_vectors(torch.pow, ops, x, exponent)


def _in_place(function: Callable[..., Tensor], ops: Ops, x: Tensor, **kwargs: Any) -> Tensor:
    return x.copy_(_in_whole_vectors(function, ops, x, **kwargs))


def _wide_complex(_: Ops, x: Tensor) -> Any:
    """For ropes that multiply complex numbers, which a remainder's routine fuses into the sums.

    Products of two floats are exact in doubles, so both routines then round alike.
    """
    if not x.is_inference():  # No step made it, and autograd needs a true view.
        return NotImplemented
    return torch.view_as_complex(x.double())


_aten = torch.ops.aten
_SUMS: dict[str, Callable[..., Any]] = {
    "mm": _mm,
    "mv": _mv,
    "bmm": _bmm,
    "addmm": partial(_added, _mm),
    "baddbmm": partial(_added, _bmm),
    "sum.dim_IntList": _sum,
    "mean.dim": partial(_sum, mean=True),
    "linalg_vector_norm": _norm,
}
_FUNCTIONS = "cosh elu exp2 gelu logaddexp logit mish sigmoid silu sinh softplus".split()  # noqa: SIM905
_CPU_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(_in_whole_vectors, getattr(_aten, name).default) for name in _FUNCTIONS},
    "sigmoid_": partial(_in_place, _aten.sigmoid.default),
    "silu_": partial(_in_place, _aten.silu.default),
    "view_as_complex": _wide_complex,
    "pow.Tensor_Scalar": _power,
    "pow.Tensor_Tensor": partial(_in_whole_vectors, torch.pow),
    "pow.Scalar": partial(_in_whole_vectors, torch.pow),
}


def _answer(
    original: Any, replacement: Callable[..., Any], keys: Any, *args: Any, **kwargs: Any
) -> Any:
    ops = _thread.ops
    result = NotImplemented
    if ops and all(_is_ours(ops, each) for each in args if isinstance(each, Tensor)):
        _thread.ops = None  # What a replacement calls is torch's own.
        try:
            result = replacement(ops, *args, **kwargs)
        finally:
            _thread.ops = ops
    return original.call_boxed(keys, *args, **kwargs) if result is NotImplemented else result


def _is_ours(ops: Ops, x: Tensor) -> bool:
    """Integers are exact, and a tensor with no rows has no neighbours."""
    in_kernels = x.dtype in (torch.float32, torch.bfloat16, torch.float16)
    return in_kernels and x.dim() > 0 and x.numel() > 0 and x.is_cpu == (ops.device.type == "cpu")


@cache
def _register(device: str) -> torch.library.Library:
    """For as long as the result lives."""
    key = "CPU" if device == "cpu" else "CUDA"
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, replacement in (_SUMS | _CPU_FUNCTIONS if device == "cpu" else _SUMS).items():
            answer = partial(_answer, torch.library.get_kernel(f"aten::{name}", key), replacement)
            library.impl(name, answer, key, with_keyset=True)
    return library
