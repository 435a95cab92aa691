"""Named tensors, cut by rows into buckets of bounded size for their way to the shards."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from hocket.models.weights.checkpoint import CheckpointError
from hocket.models.weights.names import unstacked

BUCKET_BYTES = 32 << 20


class Piece(msgspec.Struct):
    name: str
    given_as: str  # the caller's name for it
    shape: tuple[int, ...]  # of the whole tensor
    dtype: str
    first_row: int
    data: bytes


def buckets(named: Iterable[tuple[str, Any]]) -> Iterator[list[Piece]]:
    """Only one bucket is ever copied to the host. With no tensors at all, this raises."""
    import torch

    bucket: list[Piece] = []
    size = 0
    for name, given_as, tensor in _checked(named):
        dtype = str(tensor.dtype).removeprefix("torch.")
        step = max(1, BUCKET_BYTES * len(tensor) // tensor.nbytes)
        for first in range(0, len(tensor), step):
            rows = tensor.detach()[first : first + step]
            if bucket and size + rows.nbytes > BUCKET_BYTES:
                yield bucket
                bucket, size = [], 0
            data = rows.cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
            bucket.append(Piece(name, given_as, tuple(tensor.shape), dtype, first, data))
            size += len(data)
    if not bucket:
        raise CheckpointError("no tensors were given")
    yield bucket


def _checked(named: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, str, Any]]:
    import torch

    for entry in named:
        match entry:
            case (str() as name, torch.Tensor() as tensor) if tensor.dim() and tensor.numel():
                for usual, at in unstacked(name, tensor.shape):
                    yield usual, name, tensor[at[0], at[1].start : at[1].stop] if at else tensor
            case _:
                raise CheckpointError("expected a checkpoint, or pairs of a name and a tensor")
