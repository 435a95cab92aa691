"""What a model's forward is given: one micro-batch, and its way to the other ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

UNUSED_SINGLE = -1


class Collectives(Protocol):
    """The other micro-batch may run during each.

    The first two are among the shards that run the same rows, and the others among attention ranks.
    """

    async def all_reduce(self, x: Tensor) -> Tensor:
        """The sum of all ranks' `x`, which is contiguous and is overwritten."""

    async def all_gather(self, x: Tensor) -> Tensor:
        """[rows, width] -> [rows, ranks * width]"""

    async def gather_rows(self, x: Tensor, rank_rows: Sequence[int]) -> Tensor:
        """Contiguous [rows, width] -> [sum(rank_rows), width]"""

    async def all_to_all(self, x: Tensor, rank_rows: Sequence[int]) -> Tensor:
        """Contiguous [sum(rank_rows), width] -> [ranks * rows, width]: our part of each rank's."""


@dataclass(frozen=True, slots=True)
class Cache:
    """This rank's heads of one declared cache.

    Paged: `pool` is one layer of `Ops.kv_pool` or `Ops.label_pool`. Position p lies in page
    `table[slot, p // 16]`. Entries that a window has left behind are stale, and must not be read.

    State: `pool` is [blocks, heads, values] in fp32. With `ring = table.shape[1]`, the state after
    n tokens lies in block `table[slot, n % ring]`. A run of rows reads the state before its first,
    which is zero at position 0, and writes the state after each of its last `ring` rows. So a
    rejected draft rolls back with the slot's length.
    """

    pool: Tensor
    table: Tensor  # int32
    sparse: bool = False  # its tokens are read one by one, and a device may lay them out for that


@dataclass(frozen=True, slots=True)
class Marks:
    """What the layout of its prompt says of each row. Plain text and padding have only zeros."""

    rope_shifts: Tensor  # [3, rows]: added to its position, for time, height and width
    ahead: Tensor  # [rows]: how many later positions it sees too
    source_lengths: Tensor  # [rows]: of its encoder's input
    segments: Tensor  # [rows]: 1 in the second text of a pair
    decoder_starts: Tensor  # [rows]: the first position after its source's pages


@dataclass(frozen=True, slots=True)
class PromptRun:
    """A run of a prompt's rows, as the host knows it."""

    row: int  # its first
    count: int
    slot: int
    position: int  # of its first row


@dataclass(frozen=True, slots=True)
class Batch:
    """Tokens of many sequences, a row each. Every row is in `singles` or in exactly one tile.

    Neighbouring rows of one slot at consecutive positions are a run. Padding rows share a slot,
    and are all at position 0. In a GPU's graph both lists may end in entries that name no row:
    `UNUSED_SINGLE`, and the tile (0, 0).
    """

    ids: Tensor  # [rows]
    positions: Tensor  # [rows]: where a row is cached; it sees its sequence up to and with this
    rope_positions: Tensor  # [rows]: the position that the model is told
    slots: Tensor  # [rows]: the sequence's row in each cache's table
    singles: Tensor  # [n]: rows that attend one at a time, as decoding rows do
    tiles: Tensor  # [m, 2]: first row and length of runs of one sequence that attend together
    caches: Mapping[int, Cache]  # by index in `ModelInfo.caches`
    layers: range = range(0)  # those to run
    # [rows, hidden]: what enters them, in place of embedded `ids`. Before layer 0, embeddings.
    hidden: Tensor | None = None
    # [n], in order: if given, the only rows whose final hidden states are used. The others must
    # still be cached, and be finite only if all that they cached is.
    wanted: Tensor | None = None
    rank_rows: Sequence[int] = ()  # of each attention rank; if empty, all have as many as this one
    padding_slot: int = -1
    prompt_lengths: Tensor | None = None  # [slots]
    marks: Marks | None = None  # for a model that needs them
    added: Tensor | None = None  # [n, rows, hidden]: to what leaves each of the first n layers
    audio: Tensor | None = None  # [sources, samples], for an encoder
    adapters: Tensor | None = None  # [rows]: its adapter's place, or -1; None if no row has one
    # In order. Attention may take another way for these, which suits long ones. A graph has none.
    prompt_runs: Sequence[PromptRun] = ()
    memo: dict[Any, Any] = field(default_factory=dict)  # what layers and ops derive once

    def __len__(self) -> int:
        return len(self.ids)

    def stops(self) -> Tensor | None:
        """[rows]: the position before which each row's sight ends, if any may see past itself."""
        if self.marks and Marks not in self.memo:
            self.memo[Marks] = self.positions + self.marks.ahead + 1
        return self.memo.get(Marks)
