"""Double sparsity (Yang et al., 2024): a key's label is a few of its own channels.

Only a reply's tokens choose. A prompt attends in tiles, which a choice for each row would slow, and
what it leaves in the caches is then exact.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from hocket.models.batch import Batch
from hocket.models.caches import Paged
from hocket.models.channels import Channels, Moments, labelled
from hocket.models.kernels.ops import Choosing, Ops
from hocket.models.model import ModelInfo
from hocket.models.partition import Partition

# A model parks attention on a text's first tokens, and finds the latest by fast channels, which few
# labels have. So both are chosen whatever their scores.
_FIRST_TOKENS = 4
_LATEST_SHARE = 4  # one in so many of the chosen


@dataclass(frozen=True)
class _Layer:
    cache: Paged
    labels: int  # the index of that cache
    held: range
    choosing: Choosing
    channels: Tensor  # [held heads, 1, label width]: written in place, since graphs read it


class DoubleSparsity:
    """For one shard's layers. Without the setting, it has none."""

    def __init__(self, ops: Ops, info: ModelInfo, part: Partition) -> None:
        self._ops = ops
        self._layers: dict[int, _Layer] = {}
        self.moments: dict[int, Tensor] | None = None  # while it is a dict, steps add to it
        for index, labels in labelled(info).items():
            cache = info.caches[index]
            label = info.caches[labels]
            assert isinstance(cache, Paged) and isinstance(label, Paged)
            if cache.layer in part.layers:
                held = cache.held(part.rank, part.size)
                channels = torch.arange(label.head_dim, device=ops.device).repeat(len(held), 1, 1)
                self._layers[index] = _Layer(cache, labels, held, _choosing(cache), channels)

    def __contains__(self, cache: int) -> bool:
        return cache in self._layers

    def use(self, channels: Channels) -> None:
        """Labels that are stored already are void afterwards."""
        for index, layer in self._layers.items():
            width = layer.channels.shape[2]
            best = [[channels[index][head][:width]] for head in layer.held]
            layer.channels.copy_(torch.tensor(best))

    def store(self, keys: Tensor, batch: Batch, cache: int) -> None:
        """The labels of `keys`, [rows, kv_heads, dim]."""
        layer = self._layers[cache]
        self._ops.store_labels(_picked(keys, layer.channels), batch, layer.labels)
        if self.moments is not None:
            self._add_moments(cache, keys, Moments.KEYS)

    def choose(self, queries: Tensor, batch: Batch, cache: int) -> Tensor:
        """[rows, heads, dim] -> what `Ops.attend` takes."""
        layer = self._layers[cache]
        if self.moments is not None:
            self._add_moments(cache, queries, Moments.QUERIES)
        picked = _picked(queries, layer.channels)
        return self._ops.choose(picked, None, batch, layer.labels, layer.choosing)

    def _add_moments(self, cache: int, x: Tensor, kind: Moments) -> None:
        assert self.moments is not None
        layer = self._layers[cache]
        dim = layer.cache.head_dim
        values = x.double().unflatten(1, (len(layer.held), -1))
        powers = torch.stack([values.pow(power).sum((0, 2)) for power in range(3)])
        zeros = values.new_zeros(len(Moments), 3, layer.cache.heads, dim)
        self.moments.setdefault(cache, zeros)[kind, :, layer.held.start : layer.held.stop] += powers


def _choosing(cache: Paged) -> Choosing:
    count = cache.chosen
    first = 0 if cache.window else min(_FIRST_TOKENS, count // (2 * _LATEST_SHARE))
    last = max(1, count // _LATEST_SHARE)
    return Choosing(count, first, last, cache.window, cache.chunked, replies_only=True)


def _picked(x: Tensor, channels: Tensor) -> Tensor:
    """[rows, heads, dim] -> [rows, heads, label width], with each head's KV head's channels."""
    grouped = x.unflatten(1, (len(channels), -1))
    return grouped.gather(3, channels.expand(*grouped.shape[:3], -1)).flatten(1, 2)
