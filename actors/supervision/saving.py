"""A trainer's tensors become buckets: each in a file, and on its GPU too if it came from one.

The files are what a replacement replica loads, whatever the trainer has done to its tensors since.
"""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import xxhash
from torch import Tensor

from hocket.actors.supervision import device_ways
from hocket.actors.supervision.feed import Bucket
from hocket.models.loader import naming_of
from hocket.models.model import ModelInfo
from hocket.models.weights.buckets import buckets
from hocket.models.weights.flat import lay_out, pack, unpack, write_file
from hocket.models.weights.pieces import Piece
from hocket.models.weights.trainer_streams import wait_for_cards


def saved_buckets(
    info: ModelInfo, named: Iterable[tuple[str, Any]], new_file: Callable[[], Path]
) -> Iterator[tuple[Bucket, list[str]]]:
    """Each with its pieces' digests. Every step blocks."""
    wait_for_cards()
    for pieces in buckets(named, naming_of(info), info.quantisation):
        parts = [piece.data for piece in pieces]
        spans = lay_out(parts)
        on_card = None
        if device_ways.card_of(parts[0].device):
            on_card = pack(parts, parts[0].device)
            parts = unpack(on_card.cpu(), spans)  # This also waits until it is packed.
        file = new_file()
        write_file(file, parts)
        placed = [piece.having(span) for piece, span in zip(pieces, spans, strict=True)]
        yield Bucket(placed, file, on_card), list(map(_digest, placed, parts))


def _digest(piece: Piece[range], data: Tensor) -> str:
    digest = xxhash.xxh3_128(repr((piece.shape, piece.dtype, piece.first_row)).encode())
    digest.update(data.cpu().numpy().data)
    return digest.hexdigest()
