"""How each published format stores one matrix, written plainly and apart from Hocket's readers.

`write` takes [outputs, inputs] in fp32 and gives tensors by the last part of their names. `read`
gives back what those stand for. tests/hocket/quantised/test_library_files.py holds both to files
that the formats' own libraries wrote.
"""

import math
from dataclasses import dataclass

import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_E2M1_MAX = 6.0
_E4M3_MAX = 448.0
_E8M0_BIAS = 127
_AWQ_ORDER = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])

# A tile is the rows and columns that share a scale. None stands for all of them.
TENSOR = (None, None)
CHANNEL = (1, None)


def _sides(tile, shape):
    return [side or whole for side, whole in zip(tile, shape, strict=True)]


def _grid(tile, shape):
    return [math.ceil(whole / side) for side, whole in zip(_sides(tile, shape), shape, strict=True)]


def _largest(values, tile):
    """[rows, columns] -> the largest value of each tile. The last tiles may be short."""
    sides = _sides(tile, values.shape)
    return torch.nn.functional.max_pool2d(values[None], sides, ceil_mode=True)[0]


def _spread(grid, tile, shape):
    """Each tile's value, at every place of the tile."""
    rows, columns = _sides(tile, shape)
    grid = grid.float().reshape(_grid(tile, shape))
    return grid.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: shape[0], : shape[1]]


def _pack(codes, bits):
    """[rows, columns] -> int32 words along each row, the first code in the lowest bits."""
    per_word = 32 // bits
    codes = torch.nn.functional.pad(codes.long(), (0, -codes.shape[1] % per_word))
    return (codes.unflatten(1, (-1, per_word)) << torch.arange(0, 32, bits)).sum(2).int()


def _unpack(words, bits):
    return (words[:, :, None] >> torch.arange(0, 32, bits)).flatten(1) & (2**bits - 1)


def _pack_e2m1(values):
    codes = (values[:, :, None] - E2M1).abs().argmin(2).byte()
    return codes[:, 0::2] | codes[:, 1::2] << 4


def _unpack_e2m1(packed):
    return E2M1[torch.stack([packed & 15, packed >> 4], 2).flatten(1).long()]


def _store_scales(scales, dtype):
    """In a byte, a scale is the exponent of a power of two."""
    if dtype not in (torch.uint8, torch.float8_e8m0fnu):
        return scales.to(dtype)
    return (scales.log2().ceil() + _E8M0_BIAS).byte().view(dtype)


def _load_scales(stored):
    if stored.dtype != torch.uint8:
        return stored.float()
    return (stored.float() - _E8M0_BIAS).exp2()


def _round_to_integers(weight, tile, bits, symmetric, scale_type):
    """Unsigned codes [outputs, inputs], with the scale and the zero point of each tile."""
    top = 2**bits - 1
    if symmetric:
        scales = (2 * _largest(weight.abs(), tile) / top).to(scale_type)
        zero_points = torch.full(scales.shape, 2 ** (bits - 1))
    else:
        below = _largest(-weight, tile).clamp(min=0)
        scales = ((_largest(weight, tile).clamp(min=0) + below) / top).to(scale_type)
        zero_points = (below / scales).round().clamp(0, top).long()
        if len(zero_points) > 2:  # Random weights never reach the ends of the range.
            zero_points[1, 0] = 0
            zero_points[2, 0] = top
    steps = (weight / _spread(scales, tile, weight.shape)).round()
    codes = (steps + _spread(zero_points, tile, weight.shape)).clamp(0, top).long()
    return codes, scales, zero_points


def _random_order(inputs):
    """Where each input stands when they are sorted by activation."""
    return torch.randperm(inputs)


class Scheme:
    group = None

    def fits(self, outputs, inputs):
        """Whether the format's library would quantise such a matrix."""
        return inputs % (self.group or 1) == 0


@dataclass(frozen=True)
class Fp8(Scheme):
    tile: tuple
    scale_name: str = "weight_scale"
    scale_type: torch.dtype = torch.float32
    scale_dims: int = 2
    powers_of_two: bool = False
    input_scale_name: str | None = None

    def write(self, weight):
        scales = _largest(weight.abs(), self.tile) / _E4M3_MAX
        scales *= 2 ** torch.randint(4, scales.shape)  # or neighbours could be swapped unnoticed
        if self.powers_of_two:
            scales = scales.log2().ceil().exp2()
        scales = _store_scales(scales, self.scale_type)
        values = weight / _spread(_load_scales(scales), self.tile, weight.shape)
        rows, columns = scales.shape
        shape = {0: [], 1: [rows], 2: [rows, columns], 4: [rows, 1, columns, 1]}[self.scale_dims]
        tensors = {
            "weight": values.clamp(-_E4M3_MAX, _E4M3_MAX).to(torch.float8_e4m3fn),
            self.scale_name: scales.reshape(shape),
        }
        if self.input_scale_name:
            tensors[self.input_scale_name] = torch.full(shape, 0.03, dtype=self.scale_type)
        return tensors

    def read(self, tensors):
        values = tensors["weight"].float()
        return values * _spread(_load_scales(tensors[self.scale_name]), self.tile, values.shape)


@dataclass(frozen=True)
class CompressedInt(Scheme):
    """compressed-tensors' pack-quantized, or with `is_packed` off its int-quantized."""

    bits: int
    tile: tuple
    symmetric: bool = True
    is_packed: bool = True
    actorder: bool = False

    @property
    def group(self):
        return self.tile[1]

    def write(self, weight):
        inputs = weight.shape[1]
        order = _random_order(inputs) if self.actorder else torch.arange(inputs)
        codes, scales, zero_points = _round_to_integers(
            weight[:, order.argsort()], self.tile, self.bits, self.symmetric, torch.bfloat16
        )
        codes = codes[:, order]
        middle = 2 ** (self.bits - 1)
        tensors = {"weight_scale": scales.flatten() if self.tile == TENSOR else scales}
        if self.is_packed:
            tensors["weight_packed"] = _pack(codes, self.bits)
            tensors["weight_shape"] = torch.tensor(weight.shape)
            zero_points = _pack(zero_points.T, self.bits).T
        else:
            tensors["weight"] = (codes - middle).char()
            zero_points = (zero_points - middle).char()
        if not self.symmetric:
            tensors["weight_zero_point"] = zero_points
        if self.actorder:
            tensors["weight_g_idx"] = (order // self.group).int()
        return tensors

    def read(self, tensors):
        middle = 2 ** (self.bits - 1)
        if self.is_packed:
            values = _unpack(tensors["weight_packed"], self.bits) - middle
            values = values[:, : tensors["weight_shape"][1]].float()
        else:
            values = tensors["weight"].float()

        def spread(grid):
            if self.actorder:
                return grid[:, tensors["weight_g_idx"].long()].float()
            return _spread(grid, self.tile, values.shape)

        if not self.symmetric:
            zero_points = tensors["weight_zero_point"]
            if self.is_packed:
                zero_points = _unpack(zero_points.T, self.bits).T[: len(values)] - middle
            values = values - spread(zero_points)
        return values * spread(tensors["weight_scale"])


@dataclass(frozen=True)
class Mxfp4(Scheme):
    codes_name: str = "weight_packed"
    scale_name: str = "weight_scale"
    group = 32

    def write(self, weight):
        tile = (1, self.group)
        scales = _store_scales(_largest(weight.abs(), tile) / _E2M1_MAX, torch.uint8)
        values = weight / _spread(_load_scales(scales), tile, weight.shape)
        return {self.codes_name: _pack_e2m1(values), self.scale_name: scales}

    def read(self, tensors):
        values = _unpack_e2m1(tensors[self.codes_name])
        scales = _load_scales(tensors[self.scale_name])
        return values * _spread(scales, (1, self.group), values.shape)


@dataclass(frozen=True)
class GptOssExperts(Scheme):
    """A whole stack, [experts, inputs, outputs], which is stored with its inputs last."""

    group = 32
    _matrix = Mxfp4("blocks", "scales")

    def write(self, weight):
        tensors = self._matrix.write(weight.mT.flatten(0, 1))
        scales = tensors["scales"].unflatten(0, (len(weight), -1))
        return {"blocks": tensors["blocks"].reshape(*scales.shape, -1), "scales": scales}

    def read(self, tensors):
        rows = {name: tensor.flatten(0, 1).flatten(1) for name, tensor in tensors.items()}
        return self._matrix.read(rows).unflatten(0, (len(tensors["scales"]), -1)).mT


@dataclass(frozen=True)
class Nvfp4(Scheme):
    """ModelOpt multiplies by the matrix's scale, and compressed-tensors divides by it."""

    is_modelopt: bool
    has_input_scale: bool = True
    group = 16

    def write(self, weight):
        tile = (1, self.group)
        whole = weight.abs().max() / (_E2M1_MAX * _E4M3_MAX) * (1 + torch.rand(()))
        scales = (_largest(weight.abs(), tile) / _E2M1_MAX / whole).to(torch.float8_e4m3fn)
        codes = _pack_e2m1(weight / (_spread(scales, tile, weight.shape) * whole))
        if self.is_modelopt:
            tensors = {"weight": codes, "weight_scale_2": whole}
            input_scale = {"input_scale": torch.tensor(0.002)}
        else:
            tensors = {"weight_packed": codes, "weight_global_scale": 1 / whole[None]}
            input_scale = {"input_global_scale": torch.tensor([500.0])}
        return tensors | {"weight_scale": scales} | (input_scale if self.has_input_scale else {})

    def read(self, tensors):
        scales = tensors["weight_scale"].float()
        if self.is_modelopt:
            values = _unpack_e2m1(tensors["weight"])
            scales = scales * tensors["weight_scale_2"]
        else:
            values = _unpack_e2m1(tensors["weight_packed"])
            scales = scales / tensors["weight_global_scale"]
        return values * _spread(scales, (1, self.group), values.shape)


@dataclass(frozen=True)
class Stacked(Scheme):
    """A stack [experts, inputs, outputs], with every part in that same order."""

    matrix: Scheme

    def fits(self, inputs, outputs):
        return self.matrix.fits(outputs, inputs)

    def write(self, weight):
        tensors = self.matrix.write(weight.mT.flatten(0, 1))
        return {
            name: tensor.unflatten(0, (len(weight), -1)).mT if tensor.dim() == 2 else tensor
            for name, tensor in tensors.items()
        }

    def read(self, tensors):
        rows = {
            name: tensor.mT.flatten(0, 1) if tensor.dim() == 3 else tensor
            for name, tensor in tensors.items()
        }
        return self.matrix.read(rows).unflatten(0, (len(tensors["weight"]), -1)).mT


@dataclass(frozen=True)
class Awq(Scheme):
    """The GEMM version: inputs first, and eight outputs interleaved in a word."""

    group: int | None = 32

    def fits(self, outputs, inputs):
        return super().fits(outputs, inputs) and outputs % 8 == 0

    def write(self, weight):
        def pack(codes):
            return _pack(codes.T.unflatten(1, (-1, 8))[:, :, _AWQ_ORDER].flatten(1), 4)

        codes, scales, zero_points = _round_to_integers(
            weight, (1, self.group), 4, False, torch.float16
        )
        return {"qweight": pack(codes), "qzeros": pack(zero_points), "scales": scales.T}

    def read(self, tensors):
        def unpack(words):
            return _unpack(words, 4).unflatten(1, (-1, 8))[:, :, _AWQ_ORDER.argsort()].flatten(1).T

        tile = (1, self.group)
        codes = unpack(tensors["qweight"])
        values = codes - _spread(unpack(tensors["qzeros"]), tile, codes.shape)
        return values * _spread(tensors["scales"].T, tile, codes.shape)


@dataclass(frozen=True)
class Gptq(Scheme):
    """Inputs first, packed along them. The last group may be short."""

    bits: int = 4
    group: int | None = 32
    symmetric: bool = True
    desc_act: bool = False
    version: int = 1

    def fits(self, outputs, inputs):
        return outputs % 8 == 0 and inputs % 8 == 0

    @property
    def _offset(self):
        """Version 1 takes a one from every code of a word at once, so a zero borrows."""
        if self.version == 2:
            return 0
        return _pack(torch.ones(1, 32 // self.bits), self.bits).item()

    def write(self, weight):
        inputs = weight.shape[1]
        order = _random_order(inputs) if self.desc_act else torch.arange(inputs)
        codes, scales, zero_points = _round_to_integers(
            weight[:, order.argsort()], (1, self.group), self.bits, self.symmetric, torch.float16
        )
        return {
            "qweight": _pack(codes[:, order], self.bits).T,
            "qzeros": _pack(zero_points.T, self.bits) - self._offset,
            "scales": scales.T,
            "g_idx": (order // (self.group or inputs)).int(),
        }

    def read(self, tensors):
        groups = tensors["g_idx"].long()
        zero_points = _unpack(tensors["qzeros"] + self._offset, self.bits)
        values = _unpack(tensors["qweight"].T, self.bits) - zero_points[groups].T
        return values * tensors["scales"][groups].T.float()
