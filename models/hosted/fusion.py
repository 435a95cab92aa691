"""Joins the small operations of a model's own code into few launches on a GPU.

An operation that has a formula returns an empty tensor, and is only noted. When anything else needs
its values, one kernel computes it with all that it follows from. Intermediate results that the code
has dropped by then are never written. Views are torch's own, so a tensor goes by its storage.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from types import EllipsisType, NoneType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from hocket.models.hosted.formulas import CASTS, IN_PLACE, Formula, formula_of
from hocket.models.hosted.ropes import Turn
from hocket.models.hosted.watch import SHAPE_READS, tensors_in
from hocket.models.kernels.cuda.expressions import (
    WIDEST,
    Expression,
    Operand,
    Shuffled,
    Stored,
    compute,
    takes,
)

_VIEWS = {
    *("chunk", "expand", "movedim", "narrow", "permute", "split", "squeeze", "tensor_split"),
    *("transpose", "unbind", "unflatten", "unsqueeze", "view", "view_as"),
}
_NO_VALUES = SHAPE_READS | _VIEWS | {"__get__"}
_VIEWS_IF_CONTIGUOUS = {"contiguous", "flatten", "reshape"}
_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow")
_WRITES = {"__setitem__", "__set__", *(f"__i{name}__" for name in _OPERATORS)}
_PLAIN_INDICES = {int, slice, EllipsisType, NoneType}
_MOST_RUNS = 8
_LARGEST = torch.finfo(torch.float32).max


class Fusion(TorchFunctionMode):
    """For one forward. Whatever reads a tensor without calling torch must be `paused`."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = torch.empty(0, device=device).device  # with its index
        self._pending: WeakKeyDictionary[UntypedStorage, Expression] = WeakKeyDictionary()
        self.is_noting = True  # unless it is paused

    @contextmanager
    def paused(self, *needed: Tensor | None) -> Iterator[None]:
        """torch's modes belong to the thread, so another micro-batch may run only inside this.

        Nothing inside may change a tensor that the model's code has used: that may be read yet.
        """
        was_noting = self.is_noting
        if was_noting:
            self.__exit__(None, None, None)
        self.is_noting = False
        try:
            for tensor in tensors_in(needed):
                self._settle(tensor)
            yield
        finally:
            self.is_noting = was_noting
            if was_noting:
                self.__enter__()

    def compute_all(self) -> None:
        for storage in list(self._pending):
            self._compute(storage)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor | None:
        """As `Ops.rms_norm`, or None if it cannot be fused."""
        with self.paused():
            code = "tl.rsqrt(line_sum({0} * {0}, inside) / span + {1})"
            scale = self._express(Formula(code, (x, eps), torch.float32, sums=True), x.shape)
            if scale is None:
                return None
            operands = scale.operands[0], scale, Stored(weight, 1, 0)
            width = scale.span
            normed = Expression("{0} * {1} * {2}", operands, x.dtype, scale.lines, width, width)
            return self._defer(normed, x.shape)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, turn: Turn) -> Tensor | None:
        """[rows, heads, dim] and [rows, angles] twice -> the first shape, or None as above."""
        with self.paused():
            angles = cos.shape[1]
            width = turn.width(angles)
            own = self._operand(x, x.shape)
            cosines = self._operand(cos.unsqueeze(1), (*x.shape[:2], angles), inline=False)
            sines = self._operand(sin.unsqueeze(1), (*x.shape[:2], angles), inline=False)
            if own is None or cosines is None or sines is None:
                return None
            if turn.interleaved:
                is_first = "{lanes} % 2 == 0"
                partner = f"({{lanes}} ^ 1) % {width}"
                angle = f"{{lanes}} % {width} // 2"
            else:
                is_first = f"{{lanes}} < {width // 2}"
                partner = f"({{lanes}} + {width // 2}) % {width}"
                angle = f"{{lanes}} % {angles}"
            turned = "{0} * {2} + tl.where(" + is_first + ", -{1}, {1}) * {3}"
            code = f"tl.where({{lanes}} < {width}, {turned}, {{0}})"
            operands = own, Shuffled(own, partner), Shuffled(cosines, angle), Shuffled(sines, angle)
            rows, heads, dim = x.shape
            return self._defer(Expression(code, operands, x.dtype, rows * heads, dim, dim), x.shape)

    def widened(self, x: Tensor, runs: Sequence[range], width: int) -> Tensor | None:
        """[..., the runs' columns] -> [..., width], with zeros in the others. Or None as above."""
        with self.paused():
            given = self._operand(x, x.shape, inline=False)
            if given is None or not 0 < len(runs) <= _MOST_RUNS or not x.numel():
                return None
            is_ours = []
            source = "0"
            for first, run in zip(accumulate(map(len, runs), initial=0), runs, strict=False):
                is_ours.append(f"(({{lanes}} >= {run.start}) & ({{lanes}} < {run.stop}))")
                source = f"tl.where({is_ours[-1]}, {{lanes}} - {run.start - first}, {source})"
            code = f"tl.where({' | '.join(is_ours)}, {{0}}, 0.0)"
            lines = math.prod(x.shape[:-1])
            whole = Expression(code, [Shuffled(given, source)], x.dtype, lines, width, width)
            return self._defer(whole, (*x.shape[:-1], width))

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if function is Tensor.new_zeros and (zeros := self._zeros(*args, **kwargs)) is not None:
            return zeros
        if _needs_no_values(name, args, kwargs):
            return function(*args, **kwargs)
        formula = formula_of(function, args, kwargs)
        if formula and (result := self._fuse(function, formula)) is not None:
            return result
        if _writes(name, kwargs):  # Any pending operation may read what this changes.
            self.compute_all()
        else:
            for tensor in tensors_in([args, list(kwargs.values())]):
                self._settle(tensor)
        return function(*args, **kwargs)

    def _fuse(self, function: Callable[..., Any], formula: Formula) -> Tensor | None:
        first: Tensor = formula.operands[0]
        if function in CASTS and formula.dtype == first.dtype:
            return first
        shape = _broadcast([each.shape for each in tensors_in(formula.operands)])
        if function in IN_PLACE:
            return self._redefine(first, formula) if shape == first.shape else None
        expression = self._express(formula, shape)
        return self._defer(expression, (*shape[:-1], expression.width)) if expression else None

    def _zeros(self, like: Tensor, *shape: Any, **kwargs: Any) -> Tensor | None:
        """transformers makes a recurrence's first state, which nothing here reads."""
        is_plain = not kwargs and all(type(size) is int and size > 0 for size in shape)
        if not (is_plain and shape and shape[-1] > 1 and self._takes(like)):
            return None
        lines = math.prod(shape[:-1])
        zeros = Expression("{lanes} * 0.0", (), like.dtype, lines, shape[-1], shape[-1])
        return self._defer(zeros, shape)

    def _takes(self, x: Tensor) -> bool:
        return x.device == self._device and takes(x.dtype)

    def _redefine(self, x: Tensor, formula: Formula) -> Tensor | None:
        """A pending tensor has no values to change. What was noted of it keeps the old formula."""
        if self._whole(x) is None:
            return None
        expression = self._express(formula._replace(dtype=x.dtype), x.shape)
        if expression is None or self._whole(x) is None:  # An operand may have needed its launch.
            return None
        self._pending[x.untyped_storage()] = expression
        return x

    def _express(self, formula: Formula, shape: Sequence[int]) -> Expression | None:
        if not (shape and all(shape) and takes(formula.dtype)):
            return None
        if formula.sums and not 1 < shape[-1] <= WIDEST:
            return None
        operands: list[Operand] = []
        span = shape[-1]
        for given in formula.operands:
            operand: Operand | None = None
            if isinstance(given, Tensor):
                operand = self._operand(given, shape, span)
            elif isinstance(given, int | float) and not _LARGEST < abs(given) < math.inf:
                operand = float(given)
            if operand is None:
                return None
            if isinstance(operand, Expression):
                span = max(span, operand.span)
            operands.append(operand)
        width = 1 if formula.sums else shape[-1]
        return Expression(formula.code, operands, formula.dtype, math.prod(shape[:-1]), width, span)

    def _operand(
        self, x: Tensor, shape: Sequence[int], span: int = 0, inline: bool = True
    ) -> Expression | Stored | None:
        """For a result of this shape, in a kernel of this span if that is not the shape's width."""
        if not self._takes(x):
            return None
        span = span or shape[-1]
        pending = self._whole(x) if inline else None
        if (
            pending
            and pending.lines in (1, math.prod(shape[:-1]))
            and (span == 1 or pending.span in (1, span))
        ):
            return pending
        self._settle(x)
        return Stored.of(x, shape[:-1])

    def _whole(self, x: Tensor) -> Expression | None:
        """What is pending in its storage, if it has just those lines, in their order."""
        pending = self._pending.get(x.untyped_storage())
        if pending is None or x.dtype != pending.dtype or not x.is_contiguous():
            return None
        same = x.shape[-1:] == (pending.width,) and x.numel() == pending.lines * pending.width
        return pending if same else None

    def _defer(self, expression: Expression, shape: Sequence[int]) -> Tensor:
        result = torch.empty(shape, dtype=expression.dtype, device=self._device)
        self._pending[result.untyped_storage()] = expression
        return result

    def _settle(self, x: Tensor) -> None:
        if self._pending:
            self._compute(x.untyped_storage())

    def _compute(self, storage: UntypedStorage) -> None:
        """With all that fit the same launch and are still held, as a residual is by its layer."""
        wanted = self._pending.get(storage)
        if wanted is None:
            return
        alike = {
            each: expression
            for each, expression in self._pending.items()
            if (expression.lines, expression.span) == (wanted.lines, wanted.span)
        }
        outputs = []
        for each, expression in alike.items():
            del self._pending[each]
            outputs.append(torch.empty(0, dtype=expression.dtype, device=self._device).set_(each))
        compute(list(alike.values()), outputs)


def _needs_no_values(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if name in _NO_VALUES:
        return True
    if name == "__getitem__":
        index = args[1] if isinstance(args[1], tuple) else args[1:]
        return all(type(each) in _PLAIN_INDICES for each in index)
    return name in _VIEWS_IF_CONTIGUOUS and not kwargs and args[0].is_contiguous()


def _writes(name: str, kwargs: dict[str, Any]) -> bool:
    name = name.partition(".")[0]  # as in add_.Tensor
    if name.endswith("_") and not name.endswith("__"):
        return True
    return name in _WRITES or kwargs.get("out") is not None or bool(kwargs.get("inplace"))


def _broadcast(shapes: list[torch.Size]) -> tuple[int, ...]:
    """Empty if they do not fit, so that torch raises its own error. Its function is slow."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for back, size in enumerate(reversed(shape), 1):
            if result[-back] == 1:
                result[-back] = size
            elif size not in (1, result[-back]):
                return ()
    return tuple(result)
