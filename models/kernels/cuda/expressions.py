"""Arithmetic along the last dimension of tensors, written out as one Triton kernel.

A "line" is a tensor's last dimension at one index of the others, and a "lane" an index along it.
Sizes, strides between lines and numbers are arguments, so the count of rows changes no source.
Each result is computed in fp32 and rounded to its own dtype, as torch's kernels would.
"""

import linecache
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from typing import Any, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

WIDEST = 1 << 14  # line that a program can hold, to sum it
_BLOCK = 1024  # values that a program takes, unless one line has more and must stay whole
_TYPES = {torch.float32: "tl.float32", torch.bfloat16: "tl.bfloat16", torch.float16: "tl.float16"}


@dataclass(frozen=True, slots=True)
class Stored:
    """Values in memory. Line i starts at `i // inner * outer_stride + i % inner * stride`."""

    tensor: Tensor
    step: int  # between lanes, or 0 if all have one value
    stride: int
    inner: int = 0  # or 0, if `stride` alone leads through all lines
    outer_stride: int = 0

    @classmethod
    def of(cls, tensor: Tensor, leading: Sequence[int]) -> Self | None:
        """Broadcast to lines of this shape. None unless they follow each other as a row's do.

        torch gives the result of any others a layout like theirs, on which a `view` may count.
        """
        *sizes, width = tensor.shape or (1,)
        *strides, step = tensor.stride() or (0,)
        runs: list[tuple[int, int]] = []  # counts and strides, the innermost first
        least = step = step if width > 1 else 0
        for back, count in enumerate(reversed(leading), 1):
            if count == 1:
                continue
            stride = strides[-back] if back <= len(sizes) and sizes[-back] > 1 else 0
            if 0 < stride < least:
                return None
            least = stride or least
            if runs and stride == math.prod(runs[-1]):
                runs[-1] = runs[-1][0] * count, runs[-1][1]
            else:
                runs.append((count, stride))
        match runs:
            case _ if step > 2:  # It may be the count of rows.
                return None
            case []:
                return cls(tensor, step, 0)
            case [(_, stride)]:
                return cls(tensor, step, stride)
            case [(inner, stride), (_, outer_stride)]:
                return cls(tensor, step, stride, inner, outer_stride)
        return None


@dataclass(frozen=True, slots=True)
class Shuffled:
    """Each lane takes another lane of the same line."""

    operand: "Expression | Stored"
    lanes: str  # Triton's code for that one, with {lanes} for its own


@dataclass(eq=False, slots=True)
class Expression:
    """`formula` is Triton's code, with {0}, {1} and so on for the operands, and perhaps {lanes}.

    It may use `line_sum(x, inside)` and `softplus`. An operand that is an expression has the same
    lines or a single one, and the same span or a span of 1.
    """

    formula: str
    operands: Sequence["Operand"]
    dtype: torch.dtype
    lines: int
    width: int
    span: int  # its width, or that of the lines from whose sums it follows
    stored: Stored | None = None  # once it is computed


Operand = Expression | Stored | Shuffled | float


def takes(dtype: torch.dtype) -> bool:
    return dtype in _TYPES


def compute(expressions: Sequence[Expression], outputs: Sequence[Tensor]) -> None:
    """In one launch, into contiguous tensors. They all have the same lines and span."""
    lines = expressions[0].lines
    span = expressions[0].span
    writer = _Writer()
    for expression, output in zip(expressions, outputs, strict=True):
        writer.store(expression, output)
    block = triton.next_power_of_2(span)
    if not writer.needs_whole_lines:
        # A lone line may have a value for each row, and must not compile for each count.
        block = _BLOCK if lines == 1 else min(block, _BLOCK)
    height = max(_BLOCK // block, 1)
    grid = triton.cdiv(lines, height), triton.cdiv(span, block)
    warps = min(max(block // 256, 4), 16)
    _kernel(writer.source())[grid](*writer.arguments, lines, span, height, block, num_warps=warps)
    for expression, output in zip(expressions, outputs, strict=True):
        width = expression.width
        expression.stored = Stored(output, int(width > 1), width if lines > 1 else 0)
        expression.operands = ()


_SOURCE = """\
def fused_lines({parameters}, count, span, HEIGHT: tl.constexpr, BLOCK: tl.constexpr):
    lines = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    lanes = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    live = lines < count
    inside = live & (lanes < span)
    {body}
"""


class _Writer:
    def __init__(self) -> None:
        self.arguments: list[Any] = []
        self.needs_whole_lines = False
        self._parameters: list[str] = []
        self._statements: list[str] = []
        self._stores: list[str] = []
        self._values: dict[tuple[int, str], str] = {}

    def source(self) -> str:
        body = "\n    ".join(self._statements + self._stores)
        return _SOURCE.format(parameters=", ".join(self._parameters), body=body)

    def store(self, expression: Expression, output: Tensor) -> None:
        value = self._value(expression, "lanes")
        pointer = self._parameter("out", output)
        if expression.width == 1:
            self._stores.append(f"tl.store({pointer} + lines, {value}, live)")
        else:
            self._stores.append(f"tl.store({pointer} + lines * span + lanes, {value}, inside)")

    def _value(self, operand: Operand, lanes: str) -> str:
        """The name of its values in fp32, at these lanes."""
        if isinstance(operand, float):
            return self._parameter("number", operand)
        if isinstance(operand, Shuffled):
            return self._value(operand.operand, f"({operand.lanes.format(lanes=lanes)})")
        if isinstance(operand, Expression) and operand.width == 1:
            lanes = "lanes"
        key = id(operand), lanes
        if key not in self._values:
            code = self._code(operand, lanes)
            self._values[key] = f"value{len(self._statements)}"
            self._statements.append(f"{self._values[key]} = {code}")
        return self._values[key]

    def _code(self, operand: Expression | Stored, lanes: str) -> str:
        if isinstance(operand, Stored):
            return self._load(operand, lanes)
        if operand.stored:
            return self._load(operand.stored, lanes)
        self.needs_whole_lines |= "line_sum" in operand.formula
        values = [self._value(each, lanes) for each in operand.operands]
        code = operand.formula.format(*values, lanes=lanes)
        if operand.dtype == torch.float32:
            return code
        return f"({code}).to({_TYPES[operand.dtype]}).to(tl.float32)"

    def _load(self, stored: Stored, lanes: str) -> str:
        pointer = self._parameter("strided", stored.tensor)
        stride = self._parameter("stride", stored.stride)
        start = f"lines * {stride}"
        if stored.inner:
            inner = self._parameter("inner", stored.inner)
            outer_stride = self._parameter("stride", stored.outer_stride)
            start = f"lines // {inner} * {outer_stride} + lines % {inner} * {stride}"
        if not stored.step:
            return f"tl.load({pointer} + {start}, live, 1.0).to(tl.float32)"
        offsets = f"{start} + {lanes} * {stored.step}"
        return f"tl.load({pointer} + ({offsets}), inside, 1.0).to(tl.float32)"

    def _parameter(self, kind: str, argument: Any) -> str:
        self._parameters.append(f"{kind}{len(self.arguments)}")
        self.arguments.append(argument)
        return self._parameters[-1]


@triton.jit
def line_sum(x: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(inside, x, 0.0), 1, keep_dims=True)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # log(1 + small) would lose its digits in the sum.
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.where(x > 0, x, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small))


@cache
def _kernel(source: str) -> Any:
    """Triton reads a kernel's source through `inspect`, which looks in `linecache`."""
    file = f"<fused_lines {sha256(source.encode()).hexdigest()}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    names: dict[str, Any] = {"tl": tl, "line_sum": line_sum, "softplus": softplus}
    names["__name__"] = __name__
    exec(compile(source, file, "exec"), names)
    return triton.jit(names["fused_lines"], do_not_specialize=["count"])
