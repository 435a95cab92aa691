"""The tiles of the Triton products, the lowest first. They fit every card.

The weights are the left operand, which a tensor core wants tall. All tiles of a list add by the
same instructions: with a side under 64, Hopper would use others.
"""

from dataclasses import dataclass, replace

import torch

from hocket.models.formats import Format
from hocket.models.kernels.cuda.cards import ALL_REGISTERS

PROGRAMS = 512  # enough to keep a large GPU's memory busy: fewer tiles share out their inputs


@dataclass(frozen=True)
class Tile:
    rows: int
    side: int  # outputs
    depth: int  # inputs in each step
    stages: int
    warps: int = 4
    max_splits: int = 1  # with one, each output is one chain of sums
    registers: int | None = ALL_REGISTERS  # a thread's most

    def splits(self, tiles: int, inputs: int) -> int:
        """Among how many programs each of so many tiles shares out its inputs."""
        steps = -(-inputs // self.depth)
        return max(1, min(PROGRAMS // tiles, steps // 2, self.max_splits))

    def partial_sums(self, tiles: int, splits: int) -> int:
        """How many floats `join_splits` needs."""
        return tiles * splits * self.rows * self.side if splits > 1 else 0

    def options(self) -> dict[str, int | None]:
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}


_HALF_TILES = [
    Tile(rows=16, side=64, depth=128, stages=4),
    Tile(rows=64, side=64, depth=64, stages=4),
    Tile(rows=128, side=128, depth=64, stages=3, warps=8),
]
_FLOAT_TILES = [
    Tile(rows=16, side=16, depth=32, stages=3),
    Tile(rows=64, side=64, depth=16, stages=3, warps=8),
]


def dense_tiles(dtype: torch.dtype) -> list[Tile]:
    return _FLOAT_TILES if dtype == torch.float32 else _HALF_TILES


def packed_tiles(format: Format, dtype: torch.dtype, batch_invariant: bool) -> list[Tile]:
    if dtype == torch.float32:  # With no tensor cores, a thread holds a product's whole depth.
        tiles = [Tile(rows=16, side=32, depth=32, stages=1, max_splits=8, registers=None)]
    else:
        # Few rows wait for memory alone: four programs to a processor, each with 8 KiB in a stage.
        depth = 1024 // format.code_bits
        tiles = [
            Tile(rows=16, side=64, depth=depth, stages=3, max_splits=8, registers=128),
            Tile(rows=64, side=64, depth=128, stages=3, max_splits=4, registers=None),
            Tile(rows=128, side=64, depth=64, stages=3),
        ]
    if batch_invariant:
        return [replace(tile, max_splits=1, registers=ALL_REGISTERS) for tile in tiles]
    return tiles


def fitting(tiles: list[Tile], rows: float) -> Tile:
    """The lowest that holds so many rows, or else the tallest."""
    return next((tile for tile in tiles if rows <= tile.rows), tiles[-1])
