"""Grouped-query attention, with the biases, head norms and windows that some families add."""

from torch import Tensor

from hocket.models.batch import Batch
from hocket.models.kernels.ops import Attending, Rotation
from hocket.models.layers import ColumnLinear, RowLinear
from hocket.models.native.kv_scales import fitted, normed_bounds, rotated_bounds
from hocket.models.native.rope import Rotary
from hocket.models.native.spec import ModelSpec
from hocket.models.partition import Partition
from hocket.models.sparsity import DoubleSparsity
from hocket.models.weights.bindings import Weights


def channels(heads: range, dim: int) -> range:
    """Where these heads lie in a projection's outputs."""
    return range(heads.start * dim, heads.stop * dim)


class Attention:
    def __init__(
        self,
        weights: Weights,
        name: str,
        spec: ModelSpec,
        part: Partition,
        cos_sin: Tensor,
        layer: int,
        sparsity: DoubleSparsity,
    ) -> None:
        cache = spec.cache(layer)
        dim = cache.head_dim
        hidden = spec.hidden_size
        query_width = cache.query_heads * dim
        our_queries = channels(cache.queries(part.rank, part.size), dim)
        self._kv_heads = cache.held(part.rank, part.size)
        our_kv = channels(self._kv_heads, dim)
        projections = {
            f"{name}.q_proj": (query_width, our_queries),
            f"{name}.k_proj": (cache.heads * dim, our_kv),
            f"{name}.v_proj": (cache.heads * dim, our_kv),
        }
        self._ops = weights.ops
        self._cache = layer
        self._sparsity = sparsity if layer in sparsity else None
        self._qkv = ColumnLinear(weights, hidden, projections, spec.qkv_bias)
        self._kv_outputs = range(len(our_queries), len(our_queries) + 2 * len(our_kv))
        self._out = RowLinear(
            weights, f"{name}.o_proj", (hidden, query_width), our_queries, spec.output_bias
        )
        norms = None
        if spec.qk_norm:
            norms = weights.zeros(2, dim)
            weights.bind(f"{name}.q_norm.weight", (dim,), norms[0].copy_)
            weights.bind(f"{name}.k_norm.weight", (dim,), norms[1].copy_)
        self._rotation = Rotation(cos_sin, norms, spec.rms_norm_eps)
        self._rotary = Rotary(weights.ops, cos_sin)
        self._attending = Attending(dim**-0.5, cache.window, cache.chunked)
        self._name = name
        self._stored_scales = weights.kv_scales
        self._stored_scales.claim(name, cache.heads)
        self._scales = weights.kv_scale_storage(2, len(self._kv_heads), dim)

    def fit_kv_scales(self, gain: Tensor) -> None:
        """`gain` is the weight of the norm before this block."""
        assert self._scales is not None
        stored = self._stored_scales.of(self._name, self._kv_heads)
        self._scales.copy_(fitted(self._bounds(gain)) if stored is None else stored)

    def _bounds(self, gain: Tensor) -> Tensor:
        """[2, kv_heads, dim] for keys and values."""
        cos_sin = self._rotation.cos_sin
        bounds = self._qkv.bounds(self._kv_outputs, normed_bounds(gain), cos_sin.shape[1])
        bounds = bounds.view(2, -1, cos_sin.shape[1])
        if self._rotation.norms is not None:
            bounds[0] = normed_bounds(self._rotation.norms[1])
        low, high = bounds[0].chunk(2, 1)
        bounds[0] = rotated_bounds(low, high, cos_sin)
        return bounds

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """[rows, hidden] -> partial [rows, hidden]"""
        qkv = self._qkv(x, batch.adapters)
        ops = self._ops
        cache = self._cache
        chosen = None
        if self._sparsity is None:
            queries = ops.rotate_store(qkv, self._rotation, batch, cache, self._scales)
        else:  # Labels need the rotated keys, which the fused kernel only stores.
            queries, keys, values = self._rotated(qkv, batch)
            ops.store(keys, values, batch, cache, self._scales)
            self._sparsity.store(keys, batch, cache)
            chosen = self._sparsity.choose(queries, batch, cache)
        mixed = ops.attend(queries, batch, cache, self._attending, self._scales, chosen)
        return self._out(mixed.flatten(1), batch.adapters)

    def _rotated(self, qkv: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each [rows, its heads, dim]."""
        rotation = self._rotation
        kv_heads = len(self._kv_heads)
        by_head = qkv.view(len(qkv), -1, rotation.cos_sin.shape[1])
        queries, keys, values = by_head.tensor_split([-2 * kv_heads, -kv_heads], 1)
        if rotation.norms is not None:
            queries = self._ops.rms_norm(queries, rotation.norms[0], rotation.eps)
            keys = self._ops.rms_norm(keys, rotation.norms[1], rotation.eps)
        return self._rotary(queries, batch), self._rotary(keys, batch), values
