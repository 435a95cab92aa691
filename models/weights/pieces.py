"""Some rows of one of a model's tensors, on their way to the shards. This needs no torch."""

from typing import Generic, TypeVar

import msgspec

# The `dtype` of a tensor that comes quantised. Its rows are the bytes of a file of all its parts.
SAFETENSORS = "safetensors"

D = TypeVar("D")
E = TypeVar("E")


class Piece(msgspec.Struct, Generic[D]):
    name: str  # the model's own
    given_as: str  # the caller's name for it
    shape: tuple[int, ...]  # of the whole tensor
    dtype: str
    first_row: int
    data: D  # a flat tensor of its bytes, or their range in a bucket's

    def having(self, data: E) -> "Piece[E]":
        return Piece(self.name, self.given_as, self.shape, self.dtype, self.first_row, data)
