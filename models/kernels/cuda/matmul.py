"""`Matrix` and `Stack` for CUDA: cuBLAS's product, and the experts' in one Triton launch.

The experts' tile never changes, so their order of sums is fixed as it is.
"""

import math

import torch
import triton
from torch import Tensor
from torch.nn.functional import embedding, linear

from hocket.models.kernels.cuda.experts import grouped_product, tiles_for
from hocket.models.kernels.cuda.fixed_products import FixedProducts
from hocket.models.kernels.quantised import Quantised

_EXPERT_ROWS = 64


class DenseMatrix:
    def __init__(self, weight: Tensor) -> None:
        self._weight = weight

    def write(self, first: int, rows: Tensor | Quantised) -> None:
        assert isinstance(rows, Tensor)
        self._weight[first : first + len(rows)].copy_(rows)

    def rows(self, index: Tensor) -> Tensor:
        return embedding(index, self._weight)

    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(x, self._weight, bias)


class FixedMatrix(DenseMatrix):
    """With a fixed order of sums."""

    def __init__(self, weight: Tensor, products: FixedProducts) -> None:
        super().__init__(weight)
        self._columns = weight.T.unsqueeze(0)
        self._products = products

    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        *leading, inputs = x.shape
        out = self._products(x.reshape(1, math.prod(leading), inputs), self._columns, bias)
        return out.view(*leading, len(self._weight))


class DenseStack:
    def __init__(self, weight: Tensor) -> None:
        self._weight = weight

    def write(self, expert: int, first: int, rows: Tensor | Quantised) -> None:
        assert isinstance(rows, Tensor)
        self._weight[expert, first : first + len(rows)].copy_(rows)

    def multiply(self, x: Tensor, order: Tensor, bounds: Tensor, held: float = 1) -> Tensor:
        count, outputs, inputs = self._weight.shape
        pairs = len(order)
        out = x.new_zeros(pairs, outputs)
        if not count or not out.numel():
            return out
        tiles = tiles_for(pairs, count, _EXPERT_ROWS)
        side = 64 if x.dtype == torch.float32 else 128
        grouped_product[(tiles * triton.cdiv(outputs, side),)](
            x.contiguous(),
            self._weight,
            out,
            order,
            bounds,
            fan=pairs // len(x),
            COUNT=count,
            OUTPUTS=outputs,
            INPUTS=inputs,
            ROWS=_EXPERT_ROWS,
            SIDE=side,
            DEPTH=side // 2,
            num_stages=3,
        )
        return out
