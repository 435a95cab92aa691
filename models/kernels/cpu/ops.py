"""`Ops` for the CPU, compiled by Numba on first use and cached on disk. Activations are fp32."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from hocket.models.batch import Batch, Cache
from hocket.models.caches import PAGE_SIZE, pages_for
from hocket.models.formats import Format
from hocket.models.kernels.cpu.arena import Arena
from hocket.models.kernels.cpu.arrays import as_array, as_tensor
from hocket.models.kernels.cpu.attention import attend
from hocket.models.kernels.cpu.labels import choose, store_labels
from hocket.models.kernels.cpu.latent import latent_attention
from hocket.models.kernels.cpu.low_rank import CpuLowRank
from hocket.models.kernels.cpu.matmul import DensePanels
from hocket.models.kernels.cpu.matrices import PackedMatrix, PackedStack, Panels
from hocket.models.kernels.cpu.quantised import QuantisedPanels
from hocket.models.kernels.cpu.recording import buffer, launch
from hocket.models.kernels.cpu.recurrences import CpuRecurrences
from hocket.models.kernels.cpu.rows import (
    activate,
    add_norm,
    aligned,
    gate,
    rms_norm,
    rotate,
    scale_columns,
)
from hocket.models.kernels.cpu.sampling import likeliest, penalise, sample
from hocket.models.kernels.cpu.store import rotate_store, store
from hocket.models.kernels.cpu.strided import products, row_sums
from hocket.models.kernels.experts import ExpertOps
from hocket.models.kernels.ops import GELU_TANH, SILU, Activation, Attending, Choosing, Rotation
from hocket.models.kernels.recurrences import Recurrences
from hocket.models.kernels.sampling import Draws
from hocket.models.kernels.storage import Storage
from hocket.models.kernels.torch_experts import TorchExperts

_LANES = 32  # the widest panel, so that a page is laid out alike on every processor
_WHOLE_TILE = 64  # rows
# Numba would compile a kernel again for None.
_NO_NORMS = np.zeros((2, 0), np.float32)
_NO_SCALES = np.zeros((0, 0, 0), np.float32)
_NO_SINKS = np.zeros(0, np.float32)
_NO_GATES = np.zeros((0, 0), np.float32)
_NO_BIAS = np.zeros((0, 0), np.float32)
_NO_LENGTHS = np.zeros(0, np.int64)
_NONE_CHOSEN = np.zeros((0, 0, 0), np.int32)


class CpuOps:
    device = torch.device("cpu")
    dtype = torch.float32
    tile_rows = range(2, 17)
    host_reads_are_free = True
    recurrences: Recurrences = CpuRecurrences()

    def __init__(self, weights: torch.dtype, batch_invariant: bool = False) -> None:
        self.batch_invariant = batch_invariant
        self._weights = weights
        self.storage: Storage = Arena()
        self.kv_dtype = weights
        self.experts: ExpertOps = TorchExperts(self)

    def matrix(self, outputs: int, inputs: int, format: Format | None = None) -> PackedMatrix:
        return PackedMatrix(self._panels(1, outputs, inputs, format))

    def stack(
        self, count: int, outputs: int, inputs: int, format: Format | None = None
    ) -> PackedStack:
        return PackedStack(self._panels(count, outputs, inputs, format))

    def low_rank(self, count: int, widths: Sequence[int], inputs: int, rank: int) -> CpuLowRank:
        return CpuLowRank(self.storage, count, widths, inputs, rank, self._weights)

    def _panels(self, count: int, outputs: int, inputs: int, format: Format | None) -> Panels:
        if format is None:
            invariant = self.batch_invariant
            return DensePanels(self.storage, count, outputs, inputs, self._weights, invariant)
        exact = self._weights == torch.float32
        return QuantisedPanels(self.storage, count, outputs, inputs, format, exact)

    def kv_pool(self, leading: tuple[int, int, int, int], dim: int, dtype: torch.dtype) -> Tensor:
        return _pool(leading, _lanes(dim), dtype)

    def label_pool(self, leading: tuple[int, int, int, int], dim: int) -> Tensor:
        return _pool(leading, dim + dim % 2, self.kv_dtype)  # Products may take channels in pairs.

    def products(self, x: Tensor, weight: Tensor) -> Tensor:
        return products(x, weight)

    def row_sums(self, x: Tensor) -> Tensor:
        return row_sums(x)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return _by_rows(rms_norm, x, as_array(weight), float(eps))

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = buffer(*x.shape)
        launch(add_norm, as_array(x), as_array(residual), as_array(weight), eps, out)
        return as_tensor(out)

    def gate(self, gate_up: Tensor, activation: Activation = SILU) -> Tensor:
        rows, width = gate_up.shape
        out = buffer(rows, width // 2)
        launch(gate, as_array(gate_up), activation.linear, activation.cubic, out)
        return as_tensor(out)

    def gelu_tanh(self, x: Tensor) -> Tensor:
        return _by_rows(activate, x, GELU_TANH.linear, GELU_TANH.cubic)

    def scale_columns(self, x: Tensor, scales: Tensor) -> Tensor:
        return _by_rows(scale_columns, x, as_array(scales))

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        out = buffer(*x.shape)
        launch(rotate, as_array(x), as_array(cos), as_array(sin), out)
        return as_tensor(out)

    def store(
        self, keys: Tensor, values: Tensor, batch: Batch, cache: int, scales: Tensor | None = None
    ) -> None:
        launch(
            store,
            as_array(keys),
            as_array(values),
            _NO_SCALES if scales is None else as_array(scales),
            batch.caches[cache].sparse,
            *_paging(batch, cache),
        )

    def rotate_store(
        self,
        qkv: Tensor,
        rotation: Rotation,
        batch: Batch,
        cache: int,
        scales: Tensor | None = None,
    ) -> Tensor:
        rows, width = qkv.shape
        dim = rotation.cos_sin.shape[1]
        kv_heads = batch.caches[cache].pool.shape[2]
        queries = buffer(rows, width // dim - 2 * kv_heads, dim)
        launch(
            rotate_store,
            as_array(qkv),
            as_array(rotation.cos_sin),
            _NO_NORMS if rotation.norms is None else as_array(rotation.norms),
            float(rotation.eps),
            as_array(batch.rope_positions),
            _NO_SCALES if scales is None else as_array(scales),
            *_paging(batch, cache),
            queries,
        )
        return as_tensor(queries)

    def store_labels(self, labels: Tensor, batch: Batch, cache: int) -> None:
        launch(store_labels, as_array(labels), *_paging(batch, cache))

    def choose(
        self, queries: Tensor, gates: Tensor | None, batch: Batch, cache: int, choosing: Choosing
    ) -> Tensor:
        rows = np.arange(len(queries))
        prompt_lengths = _NO_LENGTHS
        if choosing.replies_only:
            assert batch.prompt_lengths is not None
            rows = as_array(batch.singles)
            prompt_lengths = as_array(batch.prompt_lengths)
        heads = batch.caches[cache].pool.shape[2]
        out = buffer(len(rows), heads, choosing.count).view(np.int32)
        launch(
            choose,
            as_array(queries),
            _NO_GATES if gates is None else as_array(gates),
            rows,
            prompt_lengths,
            choosing.first,
            choosing.last,
            choosing.window,
            choosing.chunked,
            *_paging(batch, cache),
            torch.get_num_threads(),
            out,
        )
        return as_tensor(out)

    def attend(
        self,
        queries: Tensor,
        batch: Batch,
        cache: int,
        attending: Attending,
        scales: Tensor | None = None,
        chosen: Tensor | None = None,
    ) -> Tensor:
        out = buffer(*queries.shape)
        launch(
            attend,
            as_array(queries),
            float(attending.scale),
            attending.window,
            attending.chunked,
            _NO_LENGTHS if attending.firsts is None else as_array(attending.firsts),
            _NO_LENGTHS if attending.stops is None else as_array(attending.stops),
            float(attending.soft_cap),
            _NO_SINKS if attending.sinks is None else as_array(attending.sinks),
            _NO_BIAS if attending.distance_bias is None else as_array(attending.distance_bias),
            _NO_SCALES if scales is None else as_array(scales),
            None if chosen is None else as_array(chosen),
            *_paging(batch, cache),
            _runs(batch),
            torch.get_num_threads(),
            out,
        )
        return as_tensor(out)

    def attend_whole(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """On pages of its own: torch's attention is slower here, and shows no progress."""
        inputs, rows, heads, dim = queries.shape
        pages = pages_for(rows)
        shape = 2, inputs * pages, heads, PAGE_SIZE, _lanes(dim)
        pool = as_tensor(buffer(math.prod(shape) * self.kv_dtype.itemsize // 4))
        table = torch.arange(inputs * pages, dtype=torch.int32).view(inputs, pages)
        batch = _whole_inputs(inputs, rows, Cache(pool.view(self.kv_dtype).view(shape), table))
        self.store(keys.flatten(0, 1), values.flatten(0, 1), batch, 0)
        attending = Attending(scale, stops=torch.full([inputs * rows], rows))
        return self.attend(queries.flatten(0, 1), batch, 0, attending).view(queries.shape)

    def latent_attention(
        self,
        queries: Tensor,
        latents: Tensor,
        rank: int,
        scale: float,
        batch: Batch,
        cache: int,
        chosen: Tensor | None = None,
    ) -> Tensor:
        out = buffer(*queries.shape[:2], rank)
        launch(
            latent_attention,
            as_array(queries),
            as_array(latents),
            scale,
            _NONE_CHOSEN if chosen is None else as_array(chosen),
            *_paging(batch, cache),
            out,
        )
        return as_tensor(out)

    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(1)

    def likeliest(self, logits: Tensor, count: int) -> Tensor:
        return torch.from_numpy(likeliest(as_array(logits), count))

    def penalise(self, logits: Tensor, draws: Draws, tokens: Tensor) -> None:
        penalise(logits.numpy(), *_draws(draws), tokens.numpy())

    def sample(self, logits: Tensor, draws: Draws, cuts: bool, keeps: bool = False) -> Tensor:
        return torch.from_numpy(sample(logits.numpy(), *_draws(draws)))


def _draws(draws: Draws) -> tuple[ndarray, ndarray, ndarray, int]:
    return draws.slots.numpy(), draws.positions.numpy(), draws.settings.numpy(), draws.vocab


def _lanes(dim: int) -> int:
    return -(-dim // _LANES) * _LANES


def _pool(leading: tuple[int, int, int, int], lanes: int, dtype: torch.dtype) -> Tensor:
    row_bytes = lanes * dtype.itemsize
    shape = (*leading, PAGE_SIZE, row_bytes)
    pool = aligned(1, math.prod(shape) // 4).view(np.uint8).reshape(shape)
    pool[:] = 0
    return torch.from_numpy(pool).view(dtype)


def _whole_inputs(inputs: int, rows: int, cache: Cache) -> Batch:
    """Each input has a slot, and all its rows are in tiles."""
    places = np.arange(inputs * rows)
    slots, positions = np.divmod(places, rows)
    firsts = places[positions % _WHOLE_TILE == 0]
    tiles = np.stack([firsts, np.minimum(rows - positions[firsts], _WHOLE_TILE)], 1)
    on_rows = as_tensor(positions)
    singles = as_tensor(places[:0])
    return Batch(on_rows, on_rows, on_rows, as_tensor(slots), singles, as_tensor(tiles), {0: cache})


def _by_rows(kernel: Callable[..., None], x: Tensor, *operands: object) -> Tensor:
    """[..., width] -> the same shape, by a kernel that takes [rows, width]."""
    array = as_array(x)
    rows = array.reshape(math.prod(array.shape[:-1]), array.shape[-1])
    out = buffer(*rows.shape)
    launch(kernel, rows, *operands, out)
    return as_tensor(out.reshape(array.shape))


def _paging(batch: Batch, cache: int) -> tuple[ndarray, ndarray, ndarray, ndarray]:
    """The pool, its table, and each row's slot and position."""
    held = batch.caches[cache]
    return (
        as_array(held.pool),
        as_array(held.table),
        as_array(batch.slots),
        as_array(batch.positions),
    )


def _runs(batch: Batch) -> ndarray:
    """[n, 2]: the first row and length of each tile, then of each single. A graph keeps these."""
    runs: ndarray | None = batch.memo.get(_runs)
    if runs is None:
        tiles = len(batch.tiles)
        runs = np.ones((tiles + len(batch.singles), 2), np.int64)
        runs[:tiles] = batch.tiles.numpy()
        runs[tiles:, 0] = batch.singles.numpy()
        batch.memo[_runs] = runs
    return runs
