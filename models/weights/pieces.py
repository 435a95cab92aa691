"""Some rows of one of a model's tensors, on their way to the shards. This needs no torch."""

import msgspec

# The `dtype` of a tensor that comes quantised. Its rows are the bytes of a file of all its parts.
SAFETENSORS = "safetensors"


class Piece(msgspec.Struct):
    name: str  # the model's own
    given_as: str  # the caller's name for it
    shape: tuple[int, ...]  # of the whole tensor
    dtype: str
    first_row: int
    data: bytes
