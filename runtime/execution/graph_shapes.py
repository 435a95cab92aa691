"""Which graphs a model gets: a few sizes each of decode and mixed steps, whole and split.

The pools are sized before the graphs exist, so their memory is estimated here.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from hocket.runtime.devices.device import Device
from hocket.runtime.settings import Settings

_EXCHANGED_ROWS = 2048  # of all attention ranks in a mixed graph: their padding travels too
_POOL_SLACK = 1.5  # graphs of several sizes cannot reuse all of each other's memory
_LAYER_BYTES = 128 << 10  # that the driver takes for a micro-batch's launches in one layer


class Shape(NamedTuple):
    """Every rank captures in the falling order of these, so the first graph sizes their pool."""

    rows: int  # in all
    halves: int  # 1 or 2 micro-batches, of one size
    mixed: bool  # it has tiles. In a decode graph all rows are singles.

    @classmethod
    def fitting(cls, device: Device, size: int, halves: int, mixed: bool) -> "Shape":
        """For micro-batches of up to `size` rows. It has no rows if no size is so large."""
        sizes = _sizes(device, mixed)
        index = bisect_left(sizes, size)
        return cls(halves * sizes[index] if index < len(sizes) else 0, halves, mixed)


def shapes_for(settings: Settings, device: Device, splits: bool) -> list[Shape]:
    """`splits` tells whether any step of this model may be split."""
    config = settings.config
    mixed_rows = min(
        settings.max_step_tokens,
        config.max_num_seqs * settings.max_model_len,
        max(device.mixed_graph_sizes, default=0),
        _EXCHANGED_ROWS // config.data_parallel_size,
    )
    shapes = set()
    for mixed, rows in (False, settings.max_decode_rows), (True, mixed_rows):
        whole = rows
        if splits and config.micro_batching == "on":  # Only a single row stays whole.
            whole = 0 if mixed else 1
        shapes |= _up_to(device, whole, 1, mixed)
        if splits and rows > 1:
            shapes |= _up_to(device, -(-rows // 2), 2, mixed)
    return sorted(shapes, reverse=True)


def pool_bytes(settings: Settings, peak: int) -> int:
    """Of the pool that all graphs share, given the `peak` of their largest step without drafts."""
    draft_logits = settings.max_step_drafts * settings.model.vocab_size * 4
    return int(_POOL_SLACK * (peak + 2 * draft_logits))


def driver_bytes(shapes: list[Shape], layers: range, adaptable: bool) -> int:
    """Of one model's graphs themselves."""
    micro_batches = sum(shape.halves for shape in shapes) * (2 if adaptable else 1)
    return micro_batches * len(layers) * _LAYER_BYTES


def _up_to(device: Device, size: int, halves: int, mixed: bool) -> set[Shape]:
    sizes = _sizes(device, mixed)
    needed = sizes[: bisect_left(sizes, size) + 1] if size else ()
    return {Shape(halves * each, halves, mixed) for each in needed}


def _sizes(device: Device, mixed: bool) -> Sequence[int]:
    return device.mixed_graph_sizes if mixed else device.graph_sizes
