"""The attention hook: a function in transformers' `AttentionInterface`."""

import sys
import types
from inspect import unwrap
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface

from hocket.models.batch import Batch
from hocket.models.caches import Paged
from hocket.models.hosted import fused
from hocket.models.hosted.calls import AttentionArguments, running
from hocket.models.hosted.masks import OWN_MASK, make_mask
from hocket.models.kernels.ops import Attending, Ops
from hocket.models.partition import Partition

UNMASKED = "hocket"  # With no mask hook under this name, transformers makes no masks.
MASKED = "hocket_survey"

# They change no result, or say again what the mask says.
_HARMLESS = {
    *("cache", "cache_position", "dropout", "encoder_attention_mask", "encoder_hidden_states"),
    *("logits_to_keep", "output_attentions", "output_hidden_states", "output_router_logits"),
    *("position_ids", "return_dict", "sliding_window", "use_cache", "position_embeddings"),
}
_CHECKED_SCORES = 8  # their spread: enough to meet a cap
_ROPE = "apply_rotary_pos_emb"
_SPARSE = "sparse attention, in which an indexer chooses the tokens,"
_MISSING = {
    "indices": _SPARSE,
    "block_indices": _SPARSE,
    "position_bias": "attention with a position bias",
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
    if unknown := [name for name in others.keys() - _HARMLESS if others[name] is not None]:
        name = min(unknown)
        raise NotImplementedError(
            f"{_MISSING.get(name, f'attention with `{name}`')} is not implemented"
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


def _attend_checked(module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    result = _attend(module, *args, **kwargs)
    with running().unwatched():
        _check_eager(module, args[:3], kwargs)
    return result


def _check_eager(module: nn.Module, given: tuple[Tensor, ...], kwargs: dict[str, Any]) -> None:
    """The model's own attention is the reference. It may use more than the hook is told of."""
    eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    if eager is None:
        return
    generator = torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(x.shape, generator=generator) for x in given)
    _, heads, rows, dim = query.shape
    scale = kwargs.get("scaling") or dim**-0.5
    query *= _CHECKED_SCORES / (scale * dim**0.5)
    mask = torch.full((1, 1, rows, rows), -torch.inf).triu(1)
    theirs, _ = eager(module, query, key, value, **kwargs | {"attention_mask": mask})

    group = heads // key.shape[1]
    scores = query @ key.repeat_interleave(group, 1).mT * scale
    if cap := kwargs.get("softcap"):
        scores = (scores / cap).tanh() * cap
    scores = scores + mask
    if (sinks := kwargs.get("s_aux")) is not None:
        scores = torch.cat([scores, sinks.view(1, heads, 1, 1).expand(1, heads, rows, 1)], -1)
    ours = scores.softmax(-1)[..., :rows] @ value.repeat_interleave(group, 1)
    if not torch.allclose(theirs, ours.transpose(1, 2), atol=1e-3):
        raise NotImplementedError("its attention is more than a softmax with a cap and sinks")


AttentionInterface.register(UNMASKED, _attend)
AttentionInterface.register(MASKED, _attend_checked)
AttentionMaskInterface.register(MASKED, make_mask)


class PagedAttention:
    """One call of the hook, on this rank's heads."""

    def __init__(self, ops: Ops, index: int, cache: Paged, stores: bool, part: Partition) -> None:
        """Unless it `stores`, it attends to the keys and values of an earlier call."""
        self._ops = ops
        self._index = index
        self._cache = cache
        self._stores = stores
        self._kv_heads = cache.held(part.rank, part.size)
        self.heads = cache.queries(part.rank, part.size)

    def __call__(self, arguments: AttentionArguments, batch: Batch) -> Tensor:
        """[rows, this rank's heads, value_dim]"""
        if self._stores:
            keys = self._fitted(arguments.keys, self._kv_heads)
            values = self._fitted(arguments.values, self._kv_heads)
            self._ops.store(keys, values, batch, self._index)
        sinks = arguments.sinks
        attending = Attending(
            scale=arguments.scale,
            window=self._cache.window,
            chunked=self._cache.chunked,
            soft_cap=arguments.soft_cap,
            sinks=None if sinks is None else sinks[self.heads.start : self.heads.stop].float(),
        )
        queries = self._fitted(arguments.queries, self.heads)
        mixed = self._ops.attend(queries, batch, self._index, attending)
        value_dim = arguments.values.shape[2]
        return mixed if value_dim == mixed.shape[2] else mixed[:, :, :value_dim]

    def _fitted(self, x: Tensor, heads: range) -> Tensor:
        """Keys and values of two widths are both stored at the greater."""
        _, count, dim = x.shape
        if len(heads) < count:
            x = x[:, heads.start : heads.stop]
        if dim < self._cache.head_dim:
            x = pad(x, (0, self._cache.head_dim - dim))
        return x if x.dtype == self._ops.dtype else x.to(self._ops.dtype)


class _TorchWithPositions:
    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    @staticmethod
    def arange(*ends: int, dtype: torch.dtype = torch.int64, **_: Any) -> Tensor:
        start = ends[0] if len(ends) > 1 else 0
        return (running().positions + start).to(dtype)


def redirect(module: nn.Module, ops: Ops, counts_rows: bool) -> None:
    """Gives an attention module's forward other globals, and leaves its class as it is.

    Its rope becomes a kernel where that computes the same. If it `counts_rows`, as Llama 4's does,
    it takes `arange(rows)` for its positions, and is given the real ones.
    """
    forward = unwrap(type(module).forward)
    names: dict[str, Any] = {"torch": _TorchWithPositions()} if counts_rows else {}
    # transformers' own decorators there only rename arguments. Another's may do more.
    if forward.__module__.startswith("transformers.") and _ROPE in forward.__code__.co_names:
        names[_ROPE] = fused.Rope(ops, forward.__globals__[_ROPE])
    if names:
        changed = types.FunctionType(
            forward.__code__,
            forward.__globals__ | names,
            argdefs=forward.__defaults__,
            closure=forward.__closure__,
        )
        changed.__kwdefaults__ = forward.__kwdefaults__
        module.forward = types.MethodType(changed, module)
