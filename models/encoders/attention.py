"""The attention hook of encoders, their decoders and towers: each module is told how it attends."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from hocket.models.batch import Batch
from hocket.models.hosted.calls import running
from hocket.models.kernels.ops import Attending, Ops

NAME = "hocket_encoders"  # With no mask hook under this name, transformers makes no masks.

# Queries, keys and values, each [inputs, rows, this rank's heads, dim], and their scale.
Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]
# A batch's `Attending.distance_bias`.
Bias = Callable[[Batch], Tensor | None]


def answer(module: Any, attend: Attend) -> None:
    """Sets what the hook does when this module calls it."""
    module.hocket_attend = attend


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """[inputs, heads, rows, dim] each -> [inputs, rows, heads, dim]"""
    assert attention_mask is None
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    by_row = [x.transpose(1, 2) for x in (query, key, value)]
    return module.hocket_attend(*by_row, scale), None


AttentionInterface.register(NAME, _attend)


def no_bias(batch: Batch) -> None:
    return None


def attend_both_ways(
    ops: Ops, bias: Bias, queries: Tensor, keys: Tensor, values: Tensor, scale: float
) -> Tensor:
    """An encoder's layers all use its input's pages of the first cache, one after another."""
    batch = running().batch
    ops.store(keys.flatten(0, 1), values.flatten(0, 1), batch, 0)
    attending = Attending(scale, stops=batch.stops(), distance_bias=bias(batch))
    return ops.attend(queries.flatten(0, 1), batch, 0, attending).view(queries.shape)


def attend_to_reply(
    ops: Ops, cache: int, bias: Bias, queries: Tensor, keys: Tensor, values: Tensor, scale: float
) -> Tensor:
    """A decoder's self-attention, which begins after the source's pages."""
    batch = running().batch
    ops.store(keys[0], values[0], batch, cache)
    attending = Attending(scale, firsts=batch.marks.decoder_starts, distance_bias=bias(batch))
    return ops.attend(queries[0], batch, cache, attending).unsqueeze(0)


def attend_to_source(
    ops: Ops, cache: int, queries: Tensor, _keys: Tensor, _values: Tensor, scale: float
) -> Tensor:
    batch = running().batch
    attending = Attending(scale, stops=batch.marks.source_lengths)
    return ops.attend(queries[0], batch, cache, attending).unsqueeze(0)


def attention_modules(module: nn.Module) -> list[Any]:
    """Those that may call the hook, in their order. Some are only wrapped around one that does."""
    found = [each for each in module.modules() if type(each).__name__.endswith("Attention")]
    return [each for each in found if any(type(part) is nn.Linear for part in each.children())]
