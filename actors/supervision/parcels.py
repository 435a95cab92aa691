"""What an engine and a shard say to each other while a trainer's tensors travel. It needs no torch.

A bucket goes by the first of these ways that is open.

    The tensors are   The shard is                 It gets a bucket as
    on a GPU          on a GPU, in this process    the tensor itself
    on a GPU          on the same GPU              `Shared`: CUDA IPC
    on a GPU          on another GPU               `Linked`: NCCL
    anywhere          on this machine              the engine's file, which it maps
    anywhere          on another machine           the bytes of that file
"""

import secrets
from pathlib import Path
from typing import Any

from msgspec import Struct

from hocket.actors.channel import Address
from hocket.models.weights.pieces import Piece

PROCESS = secrets.token_hex(16)  # Processes of two machines may have one pid.


class Survey(Struct):
    """The shard answers with its `Site`."""

    file: Path  # one of the engine's, under a random name


class Site(Struct):
    sees_files: bool
    process: str
    card: str | None  # its GPU's UUID, since each process may number them differently
    has_room: bool  # for a bucket on that GPU


class OpenLink(Struct):
    """The shard answers with the address at which the two will meet."""


class JoinLink(Struct):
    store: Address


class Shared(Struct):
    handle: bytes


class Linked(Struct):
    size: int


class Parcel(Struct):
    """A bucket. The shard answers whether its GPU has room for another."""

    pieces: list[Piece[range]]
    carrier: Any  # a flat tensor, `Shared`, `Linked`, a `Path` or `bytes`


class TransportError(Exception):
    """A bucket did not get from one GPU to the other. The shard has kept nothing of it."""
