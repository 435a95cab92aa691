"""The attention hook: a function in transformers' `AttentionInterface`."""

from typing import Any

from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface

from hocket.models.batch import Batch
from hocket.models.caches import Paged
from hocket.models.hosted.calls import AttentionArguments, running
from hocket.models.hosted.eager import check_eager
from hocket.models.hosted.linear import in_dtype
from hocket.models.hosted.masks import OWN_MASK, make_mask
from hocket.models.kernels.ops import Attending
from hocket.models.partition import Partition
from hocket.models.sparsity import DoubleSparsity
from hocket.models.weights.bindings import Weights

UNMASKED = "hocket"  # With no mask hook under this name, transformers makes no masks.
MASKED = "hocket_survey"

# They change no result, or say again what the mask says.
_HARMLESS = {
    "cache",
    "cache_position",
    "dropout",
    "encoder_attention_mask",
    "encoder_hidden_states",
    "logits_to_keep",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "position_embeddings",
    "position_ids",
    "return_dict",
    "sliding_window",
    "use_cache",
}
_SPARSE = "sparse attention by an indexer runs only in the native families that have one"
_MISSING = {
    "indices": _SPARSE,
    "block_indices": _SPARSE,
    "position_bias": "attention with a position bias is not implemented",
}


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """[1, heads, rows, dim] each -> [1, rows, heads, dim]"""
    for name, given in others.items():
        if given is not None and name not in _HARMLESS:
            raise NotImplementedError(
                _MISSING.get(name, f"attention with `{name}` is not implemented")
            )
    if isinstance(attention_mask, Tensor):
        raise NotImplementedError(OWN_MASK)
    if is_causal is False and attention_mask is None:
        raise NotImplementedError("its attention is not causal")
    arguments = AttentionArguments(
        queries=query[0].transpose(0, 1),
        keys=key[0].transpose(0, 1),
        values=value[0].transpose(0, 1),
        scale=query.shape[-1] ** -0.5 if scaling is None else scaling,
        soft_cap=softcap or 0.0,
        sinks=s_aux,
        mask=attention_mask,
    )
    return running().attend(arguments).unsqueeze(0), None


def _attend_checked(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    result = _attend(module, query, key, value, attention_mask, **kwargs)
    with running().unwatched():
        check_eager(module, [query.shape, key.shape, value.shape], kwargs)
    return result


AttentionInterface.register(UNMASKED, _attend)
AttentionInterface.register(MASKED, _attend_checked)
AttentionMaskInterface.register(MASKED, make_mask)


class PagedAttention:
    """One call of the hook, on this rank's heads."""

    def __init__(
        self,
        weights: Weights,
        name: str,
        index: int,
        cache: Paged,
        stores: bool,
        part: Partition,
        sparsity: DoubleSparsity,
        has_spans: bool = False,
    ) -> None:
        """Unless it `stores`, it attends to the keys and values of an earlier call.

        `name` is that of the module which stores them. With `has_spans`, some rows look both ways.
        """
        self._ops = weights.ops
        self._name = name
        self._index = index
        self._cache = cache
        self._stores = stores
        self._has_spans = has_spans
        self._sparsity = sparsity if index in sparsity else None
        self._kv_heads = cache.held(part.rank, part.size)
        self.heads = cache.queries(part.rank, part.size)
        self._stored_scales = weights.kv_scales
        self._stored_scales.claim(name, cache.heads, required=True)
        self._scales = weights.kv_scale_storage(2, len(self._kv_heads), cache.head_dim)

    def fit_kv_scales(self) -> None:
        """What transformers' code gives to attention has no known bound, so only stored ones do."""
        stored = self._stored_scales.of(self._name, self._kv_heads)
        assert self._scales is not None and stored is not None
        self._scales.copy_(stored)

    def __call__(self, arguments: AttentionArguments, batch: Batch) -> Tensor:
        """[rows, this rank's heads, value_dim]"""
        if self._stores:
            keys = self._fitted(arguments.keys, self._kv_heads)
            values = self._fitted(arguments.values, self._kv_heads)
            self._ops.store(keys, values, batch, self._index, self._scales)
            if self._sparsity:
                self._sparsity.store(keys, batch, self._index)
        sinks = arguments.sinks
        attending = Attending(
            scale=arguments.scale,
            window=self._cache.window,
            chunked=self._cache.chunked,
            soft_cap=arguments.soft_cap,
            sinks=None if sinks is None else sinks[self.heads.start : self.heads.stop].float(),
            stops=batch.stops() if self._has_spans else None,
        )
        queries = self._fitted(arguments.queries, self.heads)
        chosen = self._sparsity.choose(queries, batch, self._index) if self._sparsity else None
        mixed = self._ops.attend(queries, batch, self._index, attending, self._scales, chosen)
        value_dim = arguments.values.shape[2]
        return mixed if value_dim == mixed.shape[2] else mixed[:, :, :value_dim]

    def _fitted(self, x: Tensor, heads: range) -> Tensor:
        """Keys and values of two widths are both stored at the greater."""
        _, count, dim = x.shape
        if len(heads) < count:
            x = x[:, heads.start : heads.stop]
        if dim < self._cache.head_dim:
            x = pad(x, (0, self._cache.head_dim - dim))
        return in_dtype(x, self._ops.dtype)
