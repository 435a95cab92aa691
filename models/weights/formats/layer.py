"""The tensors of one quantised matrix, checked as they are taken, and the steps formats share."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hocket.models.kernels.quantised import MIDDLE
from hocket.models.quantisation import Scheme
from hocket.models.weights.checkpoint import CheckpointError
from hocket.models.weights.formats.packed import Codes, check_finite

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_SCALE_TYPES = (*FLOATS, torch.float8_e4m3fn, torch.float8_e8m0fnu)


@dataclass(frozen=True)
class Layer:
    """Both dicts are by role. `scheme` is what the config declares, which the tensors must fit."""

    names: dict[str, str]
    tensors: dict[str, Tensor]
    scheme: Scheme

    def __contains__(self, role: str) -> bool:
        return role in self.tensors

    def allow(self, *roles: str) -> None:
        if others := sorted(self.names.keys() - set(roles)):
            raise CheckpointError(f"{self.names[others[0]]} is no part of the declared format")

    def take(self, role: str, dtypes: Sequence[torch.dtype], *shape: int | None) -> Tensor:
        """None stands for any size. With no shape at all, any will do."""
        if role not in self.tensors:
            raise CheckpointError(f"{min(self.names.values())} is stored without its {role}")
        tensor = self.tensors[role]
        if tensor.dtype not in dtypes:
            found = f"{self.names[role]} is {tensor.dtype}, not {' or '.join(map(str, dtypes))}"
            raise CheckpointError(found.replace("torch.", ""))
        sides = zip(shape, tensor.shape, strict=False)
        fits = len(shape) == tensor.ndim and all(size in (None, found) for size, found in sides)
        if (shape and not fits) or not tensor.numel():
            raise self.misshapen(role, shape)
        return tensor

    def misshapen(self, role: str, wanted: Sequence[int | None]) -> CheckpointError:
        shape = tuple(self.tensors[role].shape)
        sides = ", ".join("n" if size is None else str(size) for size in wanted)
        return CheckpointError(f"{self.names[role]} has shape {shape}, not ({sides})")

    def groups(self, inputs: int) -> int:
        return ceil_div(inputs, self.scheme.group or inputs)

    def scales(self, role: str, dtypes: Sequence[torch.dtype], *shape: int) -> Tensor:
        """Bare bytes are powers of two."""
        scales = self.take(role, dtypes, *shape)
        if scales.dtype == torch.uint8:
            scales = scales.view(torch.float8_e8m0fnu)
        check_finite(self.names[role], scales)
        return scales

    def scale_grid(self, role: str, outputs: int, inputs: int) -> tuple[Tensor, int]:
        """The scales as [blocks of rows, groups], and the rows in a block."""
        may_be_bytes = self.scheme.code == "e4m3" or self.scheme.scale_type == "float8_e8m0fnu"
        scales = self.scales(role, (*_SCALE_TYPES, torch.uint8) if may_be_bytes else _SCALE_TYPES)
        if self.scheme.group is None and scales.numel() == 1:
            return scales.view(1, 1), outputs
        grid = (ceil_div(outputs, self.scheme.block_rows), self.groups(inputs))
        # Sides of 1 come and go: [outputs] for channels, or ModelOpt's [blocks, 1, groups, 1].
        if scales.squeeze().shape != tuple(side for side in grid if side != 1):
            raise self.misshapen(role, grid)
        return scales.reshape(grid), self.scheme.block_rows

    def tensor_scale(self, role: str, outputs: int) -> Tensor:
        """One number, as [outputs] in fp32."""
        scale = self.scales(role, FLOATS)
        if scale.numel() != 1:
            raise self.misshapen(role, [1])
        return scale.float().view(1).expand(outputs)

    def zero_points(self, codes: Tensor) -> Tensor | None:
        """From the codes that mean zero. A symmetric layer may store them too."""
        zero_points = codes << (8 - self.scheme.code_bits)
        return None if (zero_points == MIDDLE).all() else zero_points

    def order(self, role: str, inputs: int) -> Tensor | None:
        """From the group of each column: see `StoredMatrix.order`."""
        if role not in self.tensors and not self.scheme.act_order:
            return None
        groups = self.take(role, (torch.int32, torch.int64), inputs).long()
        in_order = torch.arange(inputs) // (self.scheme.group or inputs)
        if groups.equal(in_order) or (groups == -1).all():  # The latter was never filled in.
            return None
        ascending, order = groups.sort(stable=True)
        if not ascending.equal(in_order):
            size = self.scheme.group or inputs
            raise CheckpointError(f"{self.names[role]} does not make groups of {size} inputs")
        return order


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def unpack(words: Tensor, bits: int) -> Tensor:
    """[rows, words] of any integers -> [rows, codes] in uint8, each word's low bits first."""
    as_bytes = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    if bits == 8:
        return as_bytes
    wide = as_bytes.to(torch.int16)
    return wide.bitwise_or_(wide << 4).bitwise_and_(0x0F0F).view(torch.uint8)


def packed_along_rows(words: Tensor, bits: int) -> Codes:
    """`words` is [outputs, inputs / the codes in a word]."""
    per_word = words.element_size() * 8 // bits

    def codes(rows: slice, columns: slice) -> Tensor:
        ours = words[rows, columns.start // per_word : ceil_div(columns.stop, per_word)]
        return unpack(ours, bits)[:, : columns.stop - columns.start]

    return codes
