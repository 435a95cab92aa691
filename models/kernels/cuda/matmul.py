"""`Matrix` and `Stack` for CUDA, with plain weights. A matrix's product is cuBLAS's."""

import math

from torch import Tensor
from torch.nn.functional import embedding, linear

from hocket.models.kernels.cuda.expert_ops import CudaStack
from hocket.models.kernels.cuda.fixed_products import FixedProducts
from hocket.models.kernels.cuda.product_tiles import dense_tiles
from hocket.models.kernels.quantised import Quantised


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


class DenseStack(CudaStack):
    """Each output is one chain of sums, so their order is fixed as it is."""

    def __init__(self, weight: Tensor) -> None:
        unpacked = dict.fromkeys(["scales", "zero_points", "row_scales", "LAYOUT"])
        super().__init__(weight.shape, dense_tiles(weight.dtype), {"weight": weight, **unpacked})
        self._weight = weight

    def write(self, expert: int, first: int, rows: Tensor | Quantised) -> None:
        assert isinstance(rows, Tensor)
        self._weight[expert, first : first + len(rows)].copy_(rows)
