"""`Matrix` and `Stack` for the CPU. Both are panels of weights, which may be quantised."""

import math
from typing import Any, Protocol

import numpy as np
from numpy import ndarray
from torch import Tensor

from hocket.models.kernels.cpu.arrays import as_array, as_tensor
from hocket.models.kernels.cpu.compile import INNER, JIT, kernel
from hocket.models.kernels.cpu.recording import buffer, launch
from hocket.models.kernels.cpu.rows import SHARED_ROWS
from hocket.models.kernels.cpu.threads import for_each
from hocket.models.kernels.quantised import Quantised


class Panels(Protocol):
    """Matrices of one shape, each padded to `width` outputs. Row numbers run through them all."""

    outputs: int
    width: int

    def write(self, first: int, rows: Any) -> None: ...

    def rows(self, index: Tensor) -> Tensor: ...

    def multiply(self, x: ndarray, bounds: ndarray) -> ndarray:
        """[rows, inputs] -> [rows, width]. Rows outside the `bounds` come out as junk."""


class PackedMatrix:
    def __init__(self, panels: Panels) -> None:
        self._panels = panels

    def write(self, first: int, rows: Tensor | Quantised) -> None:
        self._panels.write(first, rows)

    def rows(self, index: Tensor) -> Tensor:
        return self._panels.rows(index)

    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        panels = self._panels
        inputs = as_array(x)
        *leading, depth = inputs.shape
        rows = math.prod(leading)
        padded = panels.multiply(inputs.reshape(rows, depth), np.array([0, rows]))
        out = as_tensor(padded.reshape(*leading, panels.width))
        if panels.width != panels.outputs:
            out = out[..., : panels.outputs].contiguous()
        return out if bias is None else out.add_(bias)


class PackedStack:
    def __init__(self, panels: Panels) -> None:
        self._panels = panels

    def write(self, expert: int, first: int, rows: Tensor | Quantised) -> None:
        self._panels.write(expert * self._panels.width + first, rows)

    def multiply(self, x: Tensor, order: Tensor, bounds: Tensor) -> Tensor:
        """As `ExpertOps.multiply`, given the fields of `Pairs`. Other pairs come out as zero."""
        pairs = as_array(order)
        edges = as_array(bounds)
        by_expert = buffer(len(pairs), x.shape[1])
        launch(_gather, as_array(x), pairs, edges, by_expert)
        results = self._panels.multiply(by_expert, edges)
        out = buffer(len(pairs), self._panels.outputs)
        launch(_scatter, results, pairs, edges, out)
        return as_tensor(out)


@kernel(**INNER)
def _gather_row(index: int, first: int, x: ndarray, order: ndarray, out: ndarray) -> None:
    place = first + index
    source = x[order[place] // (len(order) // len(x))]
    for i in range(len(source)):
        out[place, i] = source[i]


@kernel(parallel=True, **JIT)
def _gather(x: ndarray, order: ndarray, bounds: ndarray, out: ndarray) -> None:
    """Other shards' pairs are left as junk."""
    for_each(_gather_row, bounds[-1] - bounds[0], SHARED_ROWS, (bounds[0], x, order, out))


@kernel(**INNER)
def _scatter_row(
    place: int, results: ndarray, order: ndarray, bounds: ndarray, out: ndarray
) -> None:
    target = out[order[place]]
    if bounds[0] <= place < bounds[-1]:
        for i in range(len(target)):
            target[i] = results[place, i]
    else:
        target[:] = 0


@kernel(parallel=True, **JIT)
def _scatter(results: ndarray, order: ndarray, bounds: ndarray, out: ndarray) -> None:
    for_each(_scatter_row, len(order), SHARED_ROWS, (results, order, bounds, out))
