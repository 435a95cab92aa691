"""Which GPUs the Triton kernels run on, and tiles that fit their shared memory and registers."""

from dataclasses import dataclass
from typing import Self

import torch

from hocket.models.weights.checkpoint import UnsupportedError

# KiB that one program can have. Other cards since Ampere, such as the A10 and the L4, have 99.
_SHARED_KIB = {(8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227}
_LEAST_SHARED_KIB = 99
_LEAST_SIDE = 16  # of a product
# Left to itself, the assembler would spill a few registers of some kernels to stay within fewer.
ALL_REGISTERS = 255
MAX_HEAD_DIM = 512
MAX_LATENT_DIM = 512 + 64  # with its rotated part


@dataclass(frozen=True)
class Card:
    capability: tuple[int, int]

    @classmethod
    def of(cls, device: torch.device) -> Self:
        if device.type != "cuda":  # Triton's interpreter. An L4's tiles fit every card.
            return cls((8, 9))
        major, minor = torch.cuda.get_device_capability(device)
        if major < 8:
            raise UnsupportedError(
                f"{torch.cuda.get_device_name(device)} is sm_{major}{minor}, and Hocket needs "
                'sm_80 (Ampere) or newer; use another GPU, or set device="cpu"'
            )
        return cls((major, minor))

    @property
    def shared_bytes(self) -> int:
        return _SHARED_KIB.get(self.capability, _LEAST_SHARED_KIB) << 10

    @property
    def neighbours(self) -> int:
        """Adjacent inputs that Triton gives one thread, of weights that it unpacks for a product.

        Another number would only be slower.
        """
        return 2 if self.capability == (9, 0) else 4

    def attention_tile(
        self, rows: int, dim: int, dtype: torch.dtype, pool: torch.dtype, plain: bool = True
    ) -> dict[str, int]:
        """Launch options for `rows` queries in `dtype`, over values of `dim` that lie in `pool`.

        BLOCK positions are read at a time, and their keys in pieces of DEPTH lanes. A DEPTH of 0
        takes them whole, with the queries held in registers. A `plain` layer has no window, soft
        cap, stops or bias.
        """
        if dtype == torch.float32:  # With no tensor cores, a thread holds a product's whole depth.
            return {"BLOCK": _LEAST_SIDE, "DEPTH": _LEAST_SIDE, "num_warps": 8, "num_stages": 1}
        lanes = lanes_for(dim)
        block = 64 if lanes <= 128 else 32
        warps = 4 if lanes <= 128 else 8
        # Masks and narrow loads take registers. Before Hopper, there are none to spare for
        # widening an fp8, a window or a soft cap.
        crowded = self.capability < (9, 0) and (pool != dtype or not plain)
        if rows > _LEAST_SIDE and (dim != lanes or crowded):
            block //= 2
        # Shared memory holds the queries, and up to two stages of keys and of values.
        most = (self.shared_bytes // (lanes * dtype.itemsize) - rows) // 4
        while block > max(most, _LEAST_SIDE):
            block //= 2
        return {"BLOCK": block, "DEPTH": 0, "num_warps": warps, "num_stages": 2}


def label_tile(group: int, dim: int, dtype: torch.dtype) -> dict[str, int]:
    """Launch options for `group` queries over labels of `dim`. These fit every card."""
    if dtype == torch.float32:
        sides = {"TEAM": _LEAST_SIDE, "BLOCK": 32, "DEPTH": _LEAST_SIDE}
        return sides | {"num_warps": 4, "maxnreg": ALL_REGISTERS}
    team = min(lanes_for(group), 64)
    return {"TEAM": team, "BLOCK": 64, "DEPTH": min(lanes_for(dim), 32), "num_warps": 4}


def rounding(batch_invariant: bool) -> dict[str, int]:
    """A launch option. Each copy that the compiler makes of a sum might fuse other products in."""
    return {"enable_fp_fusion": not batch_invariant}


def rows_for(tile_height: int, dim: int) -> int:
    """How many of a tile's rows one program takes: its registers hold all of their sums."""
    if dim <= 256:
        return tile_height
    return tile_height // 2 if dim == lanes_for(dim) else _LEAST_SIDE


def lanes_for(dim: int) -> int:
    """The side of a tile that covers `dim`."""
    return max(_LEAST_SIDE, 1 << (dim - 1).bit_length())


def warps_for(values: int) -> int:
    """Enough that a thread holds at most 32 of a program's values, as far as 16 warps go."""
    return min(max(4, values // (32 * 32)), 16)
