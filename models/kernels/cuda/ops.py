"""`Ops` for CUDA: cuBLAS products and Triton kernels. Nothing here waits for the device.

Without `Batch.prompt_runs`, launch grids depend on row counts alone, never on context lengths, so a
captured graph fits every later step of its size. With `batch_invariant`, the `fixed_*` kernels take
the place of those whose order of sums would follow the rows.
"""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor
from torch.nn.functional import gelu

from hocket.models.formats import Format
from hocket.models.kernels.cuda.attention_ops import AttentionOps
from hocket.models.kernels.cuda.cache import guard_cache
from hocket.models.kernels.cuda.cards import rounding, warps_for
from hocket.models.kernels.cuda.expert_ops import CudaExperts
from hocket.models.kernels.cuda.fixed_products import FixedProducts
from hocket.models.kernels.cuda.fixed_sums import log_softmax, row_sums
from hocket.models.kernels.cuda.low_rank import CudaLowRank
from hocket.models.kernels.cuda.matmul import DenseMatrix, DenseStack, FixedMatrix
from hocket.models.kernels.cuda.quantised import PackedMatrices, QuantisedMatrix, QuantisedStack
from hocket.models.kernels.cuda.recurrences import CudaRecurrences
from hocket.models.kernels.cuda.rows import gate, rms_norm, rotate
from hocket.models.kernels.cuda.sampling import penalise, sample
from hocket.models.kernels.experts import ExpertOps
from hocket.models.kernels.low_rank import LowRank
from hocket.models.kernels.ops import SILU, Activation, Matrix, Stack
from hocket.models.kernels.recurrences import Recurrences
from hocket.models.kernels.sampling import Draws
from hocket.models.kernels.storage import Storage, TorchStorage

_GATE_BLOCK = 1024


class CudaOps(AttentionOps):
    host_reads_are_free = False

    def __init__(
        self, device: torch.device, dtype: torch.dtype, batch_invariant: bool = False
    ) -> None:
        super().__init__(device, dtype, batch_invariant)
        self.storage: Storage = TorchStorage(device)
        self.experts: ExpertOps = CudaExperts(device, batch_invariant)
        self.recurrences: Recurrences = CudaRecurrences(batch_invariant)
        self._products = FixedProducts()
        guard_cache()

    def matrix(self, outputs: int, inputs: int, format: Format | None = None) -> Matrix:
        if format:
            return QuantisedMatrix(self._packed(1, outputs, inputs, format))
        weight = self.storage.zeros((outputs, inputs), self.dtype)
        return FixedMatrix(weight, self._products) if self.batch_invariant else DenseMatrix(weight)

    def stack(self, count: int, outputs: int, inputs: int, format: Format | None = None) -> Stack:
        if format:
            return QuantisedStack(self._packed(count, outputs, inputs, format))
        return DenseStack(self.storage.zeros((count, outputs, inputs), self.dtype))

    def _packed(self, count: int, outputs: int, inputs: int, format: Format) -> PackedMatrices:
        return PackedMatrices(
            count,
            outputs,
            inputs,
            format,
            self.card,
            self.storage,
            self.dtype,
            self.batch_invariant,
        )

    def low_rank(self, count: int, widths: Sequence[int], inputs: int, rank: int) -> LowRank:
        return CudaLowRank(count, widths, inputs, rank, self.storage, self.dtype)

    def products(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._products(x, weight)

    def row_sums(self, x: Tensor) -> Tensor:
        return row_sums(x)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return _normed(x.contiguous(), None, weight, eps, self.batch_invariant)

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return _normed(x, residual, weight, eps, self.batch_invariant)

    def gate(self, gate_up: Tensor, activation: Activation = SILU) -> Tensor:
        rows = len(gate_up)
        width = gate_up.shape[1] // 2
        out = gate_up.new_empty(rows, width)
        grid = rows, triton.cdiv(width, _GATE_BLOCK)
        gate[grid](gate_up, out, activation.linear, activation.cubic, width, _GATE_BLOCK)
        return out

    def gelu_tanh(self, x: Tensor) -> Tensor:
        return gelu(x, approximate="tanh")

    def scale_columns(self, x: Tensor, scales: Tensor) -> Tensor:
        return x * scales

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        rows, heads, dim = x.shape
        out = x.new_empty(x.shape)
        given = x.contiguous(), cos.contiguous(), sin.contiguous()
        rotate[(rows, heads)](*given, out, dim, cos.shape[1], triton.next_power_of_2(dim))
        return out

    def log_softmax(self, logits: Tensor) -> Tensor:
        return log_softmax(logits) if self.batch_invariant else logits.log_softmax(1)

    def likeliest(self, logits: Tensor, count: int) -> Tensor:
        return logits.topk(count).indices

    def penalise(self, logits: Tensor, draws: Draws, tokens: Tensor) -> None:
        penalise(logits, draws, tokens)

    def sample(self, logits: Tensor, draws: Draws, cuts: bool, keeps: bool = False) -> Tensor:
        return sample(logits, draws, cuts, keeps)


def _normed(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, batch_invariant: bool
) -> Tensor:
    width = x.shape[-1]
    block = triton.next_power_of_2(width)
    out = torch.empty_like(x)
    options = rounding(batch_invariant) | {"num_warps": warps_for(2 * block)}
    rms_norm[(x.numel() // width,)](x, residual, weight, out, float(eps), width, block, **options)
    return out
