"""Quantised matrices on the CPU: how they are held, and which product they take.

Integer and e2m1 codes meet inputs that are rounded to integers. fp8 codes meet fp32 inputs, and so
do all codes where products must be exact, or where the processor has no integer tiles.
"""

from functools import cache

import numpy as np
import torch
from numpy import ndarray, uint32
from torch import Tensor

from hocket.models.formats import GROUP_ALIGN, Format
from hocket.models.kernels.cpu.arrays import as_array
from hocket.models.kernels.cpu.compile import JIT, kernel
from hocket.models.kernels.cpu.integer_inputs import round_inputs
from hocket.models.kernels.cpu.integer_tiles import ARITHMETICS, E2M1_ZERO, NOTES, Arithmetic
from hocket.models.kernels.cpu.quantised_matmul import fp32_matmul, integer_matmul
from hocket.models.kernels.cpu.recording import buffer, launch
from hocket.models.kernels.cpu.scales import SCALE_TYPES
from hocket.models.kernels.cpu.strips import STRIPS, pairs_for, read_outputs, write_outputs
from hocket.models.kernels.cpu.tiles import HAS_INTEGERS, LANES, PAIR
from hocket.models.kernels.quantised import MIDDLE, Quantised, code_values
from hocket.models.kernels.storage import Storage


class QuantisedPanels:
    """`Panels` whose strips hold an fp8 code in each place, or a word of other codes.

    Scales and zero points are [pairs, groups, PAIR].
    """

    def __init__(
        self, storage: Storage, count: int, outputs: int, inputs: int, format: Format, exact: bool
    ) -> None:
        self.outputs = outputs
        self.width = pairs_for(outputs) * PAIR
        self._format = format
        kind = _arithmetic_of(format)
        self._shifts = torch.tensor([0] if kind is None else ARITHMETICS[kind].shifts)
        self._kind = kind if HAS_INTEGERS and not exact else None
        self._values = code_values(format, torch.arange(2**format.code_bits).byte()).numpy()

        pairs = count * pairs_for(outputs)
        self._groups = inputs // format.group
        depth = inputs // len(self._shifts)
        unit = torch.uint8 if kind is None else torch.int32
        self._codes = storage.zeros((STRIPS, pairs, depth, LANES), unit)
        self._strips = self._codes.numpy().view(np.uint8 if kind is None else uint32)
        scale_unit = getattr(torch, f"int{format.scale_bits}")
        self._scales = storage.zeros((pairs, self._groups, PAIR), scale_unit)
        zero_points = self._groups if format.has_zero_points else 0
        self._zero_points = storage.zeros((pairs, zero_points, PAIR), torch.uint8)
        row_scales = 1 if format.has_row_scales else 0
        self._row_scales = storage.zeros((pairs, row_scales, PAIR), torch.float32)
        self._scaling = (
            self._scales.flatten(1).numpy().view(np.uint8),
            SCALE_TYPES.index(format.scale_type),
            self._row_scales.flatten(1).numpy(),
            self._zero_points.flatten(1).numpy(),
            format.zero_point_step,
            self._zero_offset(),
        )

    def write(self, first: int, rows: Quantised) -> None:
        codes = rows.codes.cpu()
        if self._codes.dtype == torch.int32:
            codes = torch.from_numpy(_words(codes.contiguous().numpy(), as_array(self._shifts)))
        write_outputs(self._codes, first, codes)
        write_outputs(_as_strips(self._scales), first, rows.scales.view(self._scales.dtype).cpu())
        if rows.zero_points is not None:
            write_outputs(_as_strips(self._zero_points), first, rows.zero_points.cpu())
        if rows.row_scales is not None:
            write_outputs(_as_strips(self._row_scales), first, rows.row_scales.cpu().unsqueeze(1))

    def rows(self, index: Tensor) -> Tensor:
        format = self._format
        codes = read_outputs(self._codes, index).unsqueeze(2) >> self._shifts
        scales = read_outputs(_as_strips(self._scales), index)
        zero_points = read_outputs(_as_strips(self._zero_points), index)
        row_scales = read_outputs(_as_strips(self._row_scales), index)
        return Quantised(
            format,
            (codes & 2**format.code_bits - 1).flatten(1).to(torch.uint8),
            scales.view(getattr(torch, format.scale_type)),
            zero_points if format.has_zero_points else None,
            row_scales.flatten() if format.has_row_scales else None,
        ).dequantise()

    def multiply(self, x: ndarray, bounds: ndarray) -> ndarray:
        out = buffer(len(x), self.width)
        shared = bounds, out, torch.get_num_threads(), self._strips, self._groups
        if self._kind is None:
            launch(fp32_matmul, x, *shared, as_array(self._shifts), self._values, *self._scaling)
            return out
        arithmetic = ARITHMETICS[self._kind]
        run = _run_length(self._format.group, arithmetic)
        records = _rounded(x, run, arithmetic)
        runs = self._format.group // run
        launch(integer_matmul, records, *shared, runs, self._kind, *self._scaling)
        return out

    def _zero_offset(self) -> float:
        """What is added to a stored zero point, or stands for one, as products see the codes."""
        format = self._format
        offset = 0.0
        if format.is_integer and not format.has_zero_points:
            offset = MIDDLE * format.zero_point_step
        if self._kind is None:
            return offset
        return (
            float(E2M1_ZERO) if format.code == "e2m1" else offset - ARITHMETICS[self._kind].centre
        )


def _as_strips(factors: Tensor) -> Tensor:
    """[pairs, groups, PAIR], seen as [STRIPS, pairs, groups, LANES]."""
    return factors.unflatten(2, (STRIPS, LANES)).permute(2, 0, 1, 3)


@cache
def _run_length(group: int, arithmetic: Arithmetic) -> int:
    lengths = range(GROUP_ALIGN, arithmetic.longest_run + 1, GROUP_ALIGN)
    return max(length for length in lengths if group % length == 0)


def _rounded(x: ndarray, run: int, arithmetic: Arithmetic) -> ndarray:
    rows, inputs = x.shape
    record = run * arithmetic.input_bits // 32 + NOTES
    records = buffer(rows, inputs // run * record)
    unit = 0.5 if arithmetic.code == "e2m1" else 1.0  # what one step of a code is worth
    launch(round_inputs, x, run, arithmetic.input_bits, arithmetic.centre, unit, records)
    return records


def _arithmetic_of(format: Format) -> int | None:
    """The first that suits, which is the quickest."""
    for kind, arithmetic in enumerate(ARITHMETICS):
        if arithmetic.code == format.code and (format.rounds_inputs or arithmetic.input_bits == 16):
            return kind
    return None


@kernel(**JIT)
def _words(codes: ndarray, shifts: ndarray) -> ndarray:
    """[rows, inputs] -> [rows, words], with consecutive codes at `shifts` in a word."""
    fields = len(shifts)
    words = np.empty((len(codes), codes.shape[1] // fields), np.int32)
    for row in range(len(words)):
        for word in range(words.shape[1]):
            packed = uint32(0)
            for field in range(fields):
                code = uint32(codes[row, np.uint64(word * fields + field)])
                packed |= code << uint32(shifts[field])
            words[row, word] = packed
    return words
