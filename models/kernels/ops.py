"""The contract between models and devices. Nothing else in a layer depends on the device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from hocket.models.batch import Batch
from hocket.models.formats import Format
from hocket.models.kernels.experts import ExpertOps
from hocket.models.kernels.low_rank import LowRank
from hocket.models.kernels.quantised import Quantised
from hocket.models.kernels.recurrences import Recurrences
from hocket.models.kernels.sampling import Draws
from hocket.models.kernels.storage import Storage


class Matrix(Protocol):
    """A weight matrix [outputs, inputs], zero at first, in the layout that its device likes."""

    def write(self, first: int, rows: Tensor | Quantised) -> None:
        """Overwrite rows in place, so that captured graphs stay valid. They have its format."""

    def rows(self, index: Tensor) -> Tensor:
        """[n] -> [n, inputs]"""

    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """[..., inputs] of any strides -> [..., outputs]"""


class Stack(Protocol):
    """A matrix for each of a rank's experts, by which `ExpertOps.multiply` multiplies."""

    def write(self, expert: int, first: int, rows: Tensor | Quantised) -> None: ...


@dataclass(frozen=True)
class Activation:
    """x * sigmoid(linear * x + cubic * x**3)"""

    linear: float
    cubic: float

    def __call__(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(self.linear * x + self.cubic * x**3)


SILU = Activation(1.0, 0.0)
GELU_TANH = Activation(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))


@dataclass(frozen=True)
class Rotation:
    """How a layer prepares its queries and keys."""

    cos_sin: Tensor  # [positions, head_dim] in fp32: cosines, then sines
    norms: Tensor | None  # [2, head_dim]: RMS weights for each query head and each key head
    eps: float


@dataclass(frozen=True)
class Attending:
    """Which keys a layer's queries see, and how their products become weights."""

    scale: float  # of each product of a query and a key
    window: int = 0  # this and `chunked` are the cache's own: see `Paged`
    chunked: bool = False
    soft_cap: float = 0.0  # if not 0, a scaled product x becomes soft_cap * tanh(x / soft_cap)
    sinks: Tensor | None = None  # [heads] in fp32: one more logit in each softmax, with no value
    # [rows]: a row sees nothing before its first, and all up to its stop, even past itself.
    # A run has one first, and its stops do not fall. A row that sees nothing gets zeros.
    firsts: Tensor | None = None
    stops: Tensor | None = None
    # [heads, 2 * far + 1] in fp32: added for a key that lies -far to far positions after its query.
    # The ends hold for all greater distances.
    distance_bias: Tensor | None = None


EVERY_TOKEN = -1  # as a row's first chosen position: it attends to all that it sees


@dataclass(frozen=True)
class Choosing:
    """Which of the tokens that a row sees it attends to: `count` in all, by their scores."""

    count: int
    first: int = 0  # so many of the earliest are always among them
    last: int = 0  # and of the latest
    window: int = 0  # this and `chunked` are the cache's own
    chunked: bool = False
    replies_only: bool = False  # a prompt's rows attend to all, and the others are all singles


class Ops(Protocol):
    """Activations are in `dtype`. They are contiguous, unless an operation takes any strides."""

    device: torch.device
    dtype: torch.dtype  # of activations
    kv_dtype: torch.dtype  # of keys and values, unless they are in fp8
    tile_rows: range  # shorter runs attend as singles; longer ones are cut into several tiles
    host_reads_are_free: bool  # if not, a step must never look at a tensor's values
    batch_invariant: bool  # if so, no bit of a row's result may depend on the other rows
    experts: ExpertOps
    recurrences: Recurrences
    storage: Storage  # of the matrices and stacks that are made from now on

    def matrix(self, outputs: int, inputs: int, format: Format | None = None) -> Matrix:
        """With a format it stays packed. In float32, products are exact on dequantised values."""

    def stack(
        self, count: int, outputs: int, inputs: int, format: Format | None = None
    ) -> Stack: ...

    def low_rank(self, count: int, widths: Sequence[int], inputs: int, rank: int) -> LowRank:
        """Room for `count` pairs of adapters' factors."""

    def kv_pool(self, leading: tuple[int, int, int, int], dim: int, dtype: torch.dtype) -> Tensor:
        """Uninitialised [layers, parts, pages, kv_heads, ...]: a page's layout is the device's own.

        The parts are keys and values, or latents alone. What an fp8 cannot hold is saturated.
        """

    def label_pool(self, leading: tuple[int, int, int, int], dim: int) -> Tensor:
        """The same for labels, which are one part, in `kv_dtype`."""

    def products(self, x: Tensor, weight: Tensor) -> Tensor:
        """[n, rows, inputs] @ [n, inputs, outputs], of any strides and one dtype.

        This and `row_sums` have a fixed order of sums, and stand in for torch's in `same_bits`.
        """

    def row_sums(self, x: Tensor) -> Tensor:
        """[rows, width] in any dtype -> [rows] in fp32"""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """[..., width] of any strides -> the same shape. `weight` [width] may be in fp32."""

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Add `x` to `residual` in place, and return the sum's RMS norm. Both [rows, hidden]."""

    def gate(self, gate_up: Tensor, activation: Activation = SILU) -> Tensor:
        """[rows, 2 * width] -> [rows, width]: the first half, activated, times the second."""

    def gelu_tanh(self, x: Tensor) -> Tensor:
        """[..., width] of any strides -> the same shape"""

    def scale_columns(self, x: Tensor, scales: Tensor) -> Tensor:
        """[..., width] of any strides, times [width]"""

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Rope by given angles: [rows, heads, dim] of any strides -> the same shape.

        `cos` and `sin` are [rows, width]. They turn the first `width` channels, half against half.
        """

    def store(
        self, keys: Tensor, values: Tensor, batch: Batch, cache: int, scales: Tensor | None = None
    ) -> None:
        """Put keys and values, [rows, kv_heads, dim] of any strides, in `batch.caches[cache]`.

        The pool holds them divided by `scales`, [2, kv_heads, dim] in fp32.
        """

    def rotate_store(
        self,
        qkv: Tensor,
        rotation: Rotation,
        batch: Batch,
        cache: int,
        scales: Tensor | None = None,
    ) -> Tensor:
        """Rotate queries and keys, `store` keys and values, and return the queries. Not if sparse.

        [rows, (heads + 2 * kv_heads) * dim], which may be overwritten -> [rows, heads, dim]
        """

    def store_labels(self, labels: Tensor, batch: Batch, cache: int) -> None:
        """[rows, label_heads, dim] of any strides"""

    def choose(
        self, queries: Tensor, gates: Tensor | None, batch: Batch, cache: int, choosing: Choosing
    ) -> Tensor:
        """[rows, heads, dim] of any strides -> rising positions in int32, [n, label_heads, count].

        The n are `batch.singles` if `replies_only`, and else all rows. Their labels are stored.
        A token's score is the best product of its label with that label head's queries. With
        `gates`, [rows, heads] in fp32, it is the gated sum of the positive products instead.
        Of tied tokens, the earlier win. A row that needs no choice gets EVERY_TOKEN.
        """

    def attend(
        self,
        queries: Tensor,
        batch: Batch,
        cache: int,
        attending: Attending,
        scales: Tensor | None = None,
        chosen: Tensor | None = None,
    ) -> Tensor:
        """[rows, heads, dim] of any strides -> the same shape. Each row's own KV is stored already.

        `scales` are those of `store`. Queries and results are multiplied by them, so reading the
        context costs no more. Pages behind the rows' windows are not read.
        A sparse cache needs `chosen`: what `choose` gave the singles.
        """

    def attend_whole(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """Each row sees all of its own input, and nothing is cached.

        [inputs, rows, heads, dim] each, of any strides -> the same shape
        """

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
        """Store `latents` [rows, dim] and attend. They are the keys; `[:rank]` of them, the values.

        [rows, heads, dim] -> [rows, heads, rank]. `chosen` is what `choose` gave all rows.
        """

    def log_softmax(self, logits: Tensor) -> Tensor:
        """Of each row of fp32 `logits` [rows, vocab], of any strides."""

    def likeliest(self, logits: Tensor, count: int) -> Tensor:
        """Each row's best tokens, best first: fp32 [rows, vocab] of any strides -> [rows, count]"""

    def penalise(self, logits: Tensor, draws: Draws, tokens: Tensor) -> None:
        """Lower the fp32 `logits` [rows, outputs] of what lies before each row's position.

        `tokens` [all slots, length] are in int32. Repetition counts the prompt too, as in
        transformers; presence and frequency do not.
        """

    def sample(self, logits: Tensor, draws: Draws, cuts: bool, keeps: bool = False) -> Tensor:
        """A token for each row of fp32 `logits` [rows, outputs], which may be overwritten.

        They are divided by the temperature. If any row `cuts`, top-k, top-p and min-p then apply in
        that order. Each is a floor, so tied logits share one fate. With `keeps`, the logits are
        left so, with -inf for what was cut. The best wins, after noise if its slot is noisy.
        With `mix` as MurmurHash3's finaliser, in 32-bit arithmetic:

            a = mix(key0 + mix(position));  b = mix(key1 ^ a)
            u = ((mix(mix(token ^ a) + b) >> 9) + 0.5) / 2**23
            noise = -log(-log(u))

        23 bits keep `u` strictly inside (0, 1) in fp32.
        """
