"""Where a layer adds its adapters' products to its own.

A site is made from the `Source`s of the layer's matrix, so it holds the same slices of an adapter
as the matrix does of the weights: `b`'s rows or `a`'s columns, for the experts of this rank. The
product is linear, so a partial result stays one. Layers are given `adapters`: each row's place
among those on the device, or -1. In a step with no adapter that is None, and no site runs.
"""

from typing import Any

import torch
from torch import Tensor

from hocket.models.adapters.slices import Deltas, Slices
from hocket.models.weights.bindings import Weights
from hocket.models.weights.checkpoint import CheckpointError
from hocket.models.weights.matrices import Source

_GROWTH = 8  # of an output's bound. It costs an fp8 three binades that its values hardly use.


class Site:
    """It has no storage, and takes no adapter, unless its `weights` have room for them."""

    def __init__(self, weights: Weights, slices: Slices, ranks: int = 1) -> None:
        """`ranks` is how many times `max_lora_rank` a change may have."""
        self.names = [source.name for source in slices.sources]
        self._slices = slices
        self._dropped = weights.dropped
        self._bounded: tuple[slice, Tensor, Tensor] | None = None
        self._count = 0  # of pairs in a place
        if room := weights.adapter_room:
            weights.sites.append(self)
            self._rank = room.rank * ranks
            self._count, widths, inputs = self._sides()
            if not (sum(widths) and inputs):
                self._count = 0
            if self._count:
                pairs = room.places * self._count
                self._pairs = weights.ops.low_rank(pairs, widths, inputs, self._rank)

    def pack(self, deltas: Deltas, accepted: bool = False) -> Any:
        """What `write` takes, in host memory. Raises `CheckpointError` if they do not fit."""
        factors = self._slices.factors(deltas, self._rank)
        if not (factors and self._count):
            return None
        if not accepted:
            self._check_bounds(*factors)
        return self._pack(*factors)

    def write(self, place: int, packed: Any) -> None:
        if packed is not None:
            self._pairs.write(place * self._count, packed)
        elif self._count:
            self._pairs.clear(place * self._count, self._count)

    def add(self, out: Tensor, x: Tensor, pairs: Tensor) -> Tensor:
        """As `LowRank.add`, for any leading shape. Several rows in turn may have one pair."""
        if not self._count:
            return out
        if out.ndim == 2:
            self._pairs.add(out, x, repeated(pairs, len(out)))
        else:
            self.add(out.view(-1, out.shape[-1]), x.reshape(-1, x.shape[-1]), pairs)
        return out

    def make_room(self, outputs: range, inputs: Tensor, bounds: Tensor) -> Tensor:
        """From `ColumnLinear.bounds` by head, [heads, dim]: bounds that hold under every adapter.

        They are fixed before any is loaded, so one that could exceed them is refused. Between the
        parts of an update that follows a sleep, it is judged by the matrix that was dropped.
        """
        if not self._count:
            return bounds
        widened = _GROWTH * bounds.maximum(bounds.nanquantile(0.5, 1, keepdim=True))
        if self._dropped.isdisjoint(self.names):
            room = (widened - bounds).flatten()
            self._bounded = slice(outputs.start, outputs.stop), inputs.cpu(), room.cpu()
        return widened

    def _sides(self) -> tuple[int, list[int], int]:
        """How many pairs a place has, the widths of their parts, and their inputs."""
        return self._slices.count, self._slices.widths, len(self._slices.columns)

    def _check_bounds(self, a: Tensor, b: Tensor) -> None:
        if self._bounded:
            outputs, inputs, room = self._bounded
            parts = zip(
                a[0].double() * inputs, b[0].double().split(self._slices.widths), strict=True
            )
            squares = torch.cat([(up @ (down @ down.T) * up).sum(1) for down, up in parts])
            if (squares[outputs] > room**2).any():
                raise CheckpointError(
                    f"the adapter's change of {self.names[-1].rsplit('.', 2)[0]} could make keys "
                    f'or values over {_GROWTH} times as large, which needs kv_cache_dtype="auto"'
                )

    def _pack(self, a: Tensor, b: Tensor) -> Any:
        return self._pairs.pack(a, b)


class EmbeddingSite(Site):
    """An id looks up its row of `b`. That is the input of a pair that begins with the identity."""

    def __init__(self, weights: Weights, slices: Slices) -> None:
        super().__init__(weights, slices)
        if room := weights.adapter_room:
            self._table = weights.zeros(room.places, sum(slices.widths), room.rank)

    def write(self, place: int, packed: Any) -> None:
        pair, rows = packed or (None, None)
        super().write(place, pair)
        if rows is not None:
            self._table[place].zero_()[:, : rows.shape[1]].copy_(rows)

    def add(self, out: Tensor, x: Tensor, pairs: Tensor) -> Tensor:
        """`x` is [rows]: ids among this rank's."""
        places = repeated(pairs, len(x))
        return super().add(out, self._table[places.clamp(min=0), x], places) if self._count else out

    def _sides(self) -> tuple[int, list[int], int]:
        return 1, [len(self._slices.columns)], self._rank

    def _pack(self, a: Tensor, b: Tensor) -> Any:
        identity = torch.eye(b.shape[2], self._rank)[None, None]
        return self._pairs.pack(identity, a[:, 0].mT), b[0].to(self._table.dtype)


class HeadsSite(Site):
    """Of a projection that attention applies a head at a time: each has a pair of its own."""

    def __init__(
        self, weights: Weights, slices: Slices, heads: int, rows: range, backwards: bool
    ) -> None:
        """It takes these `rows` of each head's. With `backwards`, they are its inputs."""
        self._heads = torch.arange(heads, device=weights.ops.device)
        self._rows = rows
        self._backwards = backwards
        super().__init__(weights, slices)

    def add(self, out: Tensor, x: Tensor, pairs: Tensor) -> Tensor:
        """[rows, heads, width] both, of any strides."""
        by_head = (pairs.unsqueeze(1) * len(self._heads) + self._heads).clamp(min=-1)
        flat = super().add(out.flatten(0, 1).contiguous(), x.flatten(0, 1), by_head.flatten())
        return flat.view(out.shape)

    def _sides(self) -> tuple[int, list[int], int]:
        sides = len(self._rows), len(self._slices.columns)
        outputs, inputs = reversed(sides) if self._backwards else sides
        return len(self._heads), [outputs], inputs

    def _pack(self, a: Tensor, b: Tensor) -> Any:
        down = a[0].expand(self._count, -1, -1)
        up = b.view(self._count, -1, b.shape[2])[:, self._rows.start : self._rows.stop]
        if self._backwards:
            down, up = up.mT, down.mT
        return self._pairs.pack(down.unsqueeze(1), up)


def whole_site(weights: Weights, name: str, shape: tuple[int, int]) -> Site:
    """For a plain tensor of which every rank holds all."""
    return Site(weights, Slices([Source(name, shape)], shape[0]))


def repeated(adapters: Tensor, rows: int) -> Tensor:
    """Where each token has several rows in turn. Raises if not, since kernels read one a row."""
    if len(adapters) == rows:
        return adapters
    return adapters.unsqueeze(1).expand(-1, rows // len(adapters)).reshape(rows)
