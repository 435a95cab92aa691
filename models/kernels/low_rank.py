"""The product that LoRA adds to a layer's, with each row choosing its own factors."""

from typing import Any, Protocol

from torch import Tensor


class LowRank(Protocol):
    """Pairs of thin matrices in the weights' dtype, from `Ops.low_rank`. All are empty at first.

    The outputs are parts of given widths, side by side, as those of a fused projection are.
    Each part has an `a` of its own: its outputs are `b[its rows] @ (a[part] @ x)`.
    """

    def pack(self, a: Tensor, b: Tensor) -> Any:
        """Some pairs as `write` takes them, in host memory. Any thread may call this.

        `a` is [n, parts, r, inputs] and `b` is [n, outputs, r], both fp32 on the host.
        `r` is at most the rank, and what a pair or a part does not use is zero.
        """

    def write(self, first: int, packed: Any) -> None:
        """Overwrite n pairs in place, so that captured graphs stay valid."""

    def clear(self, first: int, count: int) -> None:
        """These pairs are empty again, and add nothing."""

    def add(self, out: Tensor, x: Tensor, pairs: Tensor) -> None:
        """To each row of `out`, in place, add its pair's product. A pair of -1 leaves it as it is.

        `out` is contiguous [rows, outputs], in the activations' dtype or fp32; `pairs` is int64
        [rows]. `x` is [n, inputs] of any strides, and each of its rows serves `rows / n` in turn.
        Sums are fp32. A row's result does not depend on the other rows, bit for bit.
        """
