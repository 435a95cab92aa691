"""Allocates a layer's matrix, or its stack of experts, and binds the tensors that fill it.

What is stored decides the format. A matrix is the device's own, unless its rows differ in format or
its inputs must be moved into whole groups.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import TypeVar

import torch
from torch import Tensor

from hocket.models.kernels.experts import ExpertOps, Pairs
from hocket.models.kernels.ops import Matrix, Stack
from hocket.models.kernels.quantised import Quantised
from hocket.models.quantisation import Quantisation
from hocket.models.weights.bindings import Binding, Part, Read, Selection, Weights
from hocket.models.weights.checkpoint import CheckpointError
from hocket.models.weights.column_scales import ScaledMatrix
from hocket.models.weights.formats.packed import Packed, as_slice
from hocket.models.weights.places import Block
from hocket.models.weights.sections import Extent, Layout, Section

_T = TypeVar("_T")
# An expert, a row of its matrix, and the values from there on, [rows, inputs].
_Run = tuple[int, int, Tensor | Packed]


@dataclass(frozen=True)
class Source:
    """One of the model's tensors, [outputs, inputs] or [experts, outputs, inputs], in a matrix."""

    name: str
    shape: tuple[int, ...]
    part: tuple[Part, ...] = ()  # this rank's, of the dimensions before the inputs
    first: int = 0  # the matrix's row at which it begins
    expert: int = 0  # and the stack's expert
    transposed: bool = False  # the model has it with the last two dimensions swapped

    def turned(self, by_dimension: Sequence[_T]) -> tuple[_T, ...]:
        *leading, outputs, inputs = by_dimension
        return (*leading, inputs, outputs) if self.transposed else tuple(by_dimension)

    def held(self, columns: range) -> Selection:
        *leading, _ = Selection.of(self.shape, *self.part).ranges
        return Selection(self.turned([*leading, (columns,)]))

    def whole(self, read: Read) -> Tensor:
        """All ranks' parts of a lone matrix, [outputs, inputs]."""
        everything = Selection.of(self.turned(self.shape))
        values = everything.join(read(self.name, everything, self.transposed))
        return values.T if self.transposed else values

    def runs(self, held: Selection, cuts: Sequence[Block]) -> Iterator[_Run]:
        width = self.turned(held.shape)[-1]
        if partial_rows := [cut for cut in cuts if self.turned(cut.values.shape)[-1] < width]:
            if any(isinstance(cut.values, Packed) for cut in cuts):
                raise CheckpointError(f"{partial_rows[0].name} is quantised, but has partial rows")
            cuts = [Block(self.name, (0,) * len(self.shape), held.join(cuts))]
        for cut in cuts:
            values = cut.values.transpose(-1, -2) if self.transposed else cut.values
            *expert, row, _ = self.turned(cut.start)
            if not expert:
                yield self.expert, self.first + row, values
                continue
            for number in range(values.shape[0]):
                yield self.expert + expert[0] + number, self.first + row, values[number]


def bind_matrix(
    weights: Weights,
    sources: Sequence[Source],
    outputs: int,
    columns: range | None = None,
    is_vocabulary: bool = False,
) -> "Matrix | SectionedMatrix | ScaledMatrix":
    """[outputs, columns]. Rows beyond the sources' stay zero."""
    sections = _sections(weights, sources, 1, outputs, columns, is_vocabulary)
    matrices = [weights.matrix(len(each.rows), each.width, each.format) for each in sections]
    for section, matrix in zip(sections, matrices, strict=True):
        section.store = partial(_store, matrix)
    joined = matrices[0] if _is_simple(sections) else SectionedMatrix(sections, matrices)
    if not _takes_column_scales(weights, sections):
        return joined
    scaled = ScaledMatrix(joined, weights.ops, sources[0].shape[-1], columns)
    for section in sections:
        section.column_scales = scaled.scales
    # The first source is written first, so the scales are ready for them all.
    first = sources[0].name
    weights.bindings[first] = replace(
        weights.bindings[first],
        prepare=lambda read: scaled.fit([source.whole(read) for source in sources]),
    )
    return scaled


def bind_stack(
    weights: Weights, sources: Sequence[Source], count: int, outputs: int, inputs: int
) -> "Stack | SectionedStack":
    sections = _sections(weights, sources, count, outputs, range(inputs), is_vocabulary=False)
    stacks = [
        weights.stack(len(each.experts), len(each.rows), each.width, each.format)
        for each in sections
    ]
    for section, stack in zip(sections, stacks, strict=True):
        section.store = stack.write
    return (
        stacks[0] if _is_simple(sections) else SectionedStack(weights.ops.experts, sections, stacks)
    )


class SectionedMatrix:
    """Multiplies and looks up as a `Matrix` does."""

    def __init__(self, sections: list[Section], matrices: list[Matrix]) -> None:
        self._sections = list(zip(sections, matrices, strict=True))

    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        results = []
        for section, matrix in self._sections:
            inputs = section.columns.spread(x) if section.columns else x
            ours = None if bias is None else bias[as_slice(section.rows)]
            results.append(matrix.multiply(inputs, ours))
        return _side_by_side(results)

    def rows(self, index: Tensor) -> Tensor:
        found = None
        for section, matrix in self._sections:
            local = index - section.rows.start
            rows = matrix.rows(local.clamp(0, len(section.rows) - 1))
            if section.columns:
                rows = section.columns.collect(rows)
            found = rows if found is None else torch.where((local >= 0).unsqueeze(1), rows, found)
        assert found is not None
        return found


class SectionedStack:
    """Stacks for runs of experts, and for runs of their outputs."""

    def __init__(self, ops: ExpertOps, sections: list[Section], stacks: list[Stack]) -> None:
        self._ops = ops
        self._by_experts: dict[range, list[tuple[Section, Stack]]] = defaultdict(list)
        for section, stack in zip(sections, stacks, strict=True):
            self._by_experts[section.experts].append((section, stack))

    def multiply(self, x: Tensor, pairs: Pairs, bias: Tensor | None) -> Tensor:
        """As `ExpertOps.multiply`."""
        found = None
        for experts, sections in self._by_experts.items():
            ours = pairs.of(experts)
            results = []
            for section, stack in sections:
                inputs = section.columns.spread_pairs(x, ours) if section.columns else x
                added = None if bias is None else bias[:, as_slice(section.rows)].contiguous()
                results.append(self._ops.multiply(stack, inputs, ours, added))
            y = _side_by_side(results)
            found = (
                y if found is None else y.where(ours.chosen.view(-1, 1) >= ours.held.start, found)
            )
        assert found is not None
        return found


def _side_by_side(results: list[Tensor]) -> Tensor:
    return results[0] if len(results) == 1 else torch.cat(results, -1)


def _is_simple(sections: list[Section]) -> bool:
    columns = sections[0].columns
    return len(sections) == 1 and not (columns and columns.moves_inputs)


def _takes_column_scales(weights: Weights, sections: list[Section]) -> bool:
    """Eight bits are near enough without them, and a checkpoint's own codes stay as they are."""
    on_load = weights.quantisation is not None and weights.quantisation.on_load
    return on_load and all(each.format and each.format.code_bits == 4 for each in sections)


def _store(matrix: Matrix, expert: int, first: int, rows: Tensor | Quantised) -> None:
    matrix.write(first, rows)


def _sections(
    weights: Weights,
    sources: Sequence[Source],
    count: int,
    outputs: int,
    columns: range | None,
    is_vocabulary: bool,
) -> list[Section]:
    """Binds the sources to them too."""
    if columns is None:
        columns = range(sources[0].shape[-1])
    inputs = sources[0].shape[-1] if sources else len(columns)
    for source in sources:
        weights.expect(source.name, source.turned(source.shape))
    extents = [Extent(range(count), range(outputs), Layout())]
    if weights.quantisation and count and columns:
        starts = [each for source in sources for each in _layouts(weights, source, is_vocabulary)]
        extents = _extents(starts, outputs) or extents
    sections = [Section(extent, inputs, columns, weights.ops.device) for extent in extents]
    # A group may reach beyond this rank's columns, and is quantised whole.
    wanted = range(inputs) if any(section.format for section in sections) else columns
    for source in sources:
        held = source.held(wanted)
        declared = partial(_declared_layout, weights.quantisation, source, is_vocabulary)
        weights.bindings[source.name] = Binding(
            held,
            write=partial(_write, sections, source, held),
            check=partial(_check, sections, source, held),
            check_rounding=partial(_check_rounding, sections, source, held, declared),
            transposed=source.transposed,
            round=partial(_round, sections, source, held),
        )
    return sections


def _layouts(
    weights: Weights, source: Source, is_vocabulary: bool
) -> Iterator[tuple[int, int, Layout]]:
    """Each layout of the source, with the expert and the row at which it begins."""
    inputs = source.shape[-1]
    held = source.held(range(inputs))
    if weights.stored:
        cuts = weights.stored(source.name, held, source.transposed)
        for expert, first, rows in source.runs(held, cuts):
            yield expert, first, Layout.of(rows)
    elif 0 not in held.shape:
        layout = _declared_layout(weights.quantisation, source, is_vocabulary)
        for number in range(held.shape[0] if len(held.shape) == 3 else 1):
            yield source.expert + number, source.first, layout


def _declared_layout(
    quantisation: Quantisation | None, source: Source, is_vocabulary: bool
) -> Layout:
    """For a model that is built from plain or random weights."""
    if quantisation is None:
        return Layout()
    layer = source.name.removesuffix(".weight")
    scheme = quantisation.scheme_of(layer, is_vocabulary)
    format = quantisation.format_of(layer, source.shape[-1], is_vocabulary)
    return Layout(format, bool(scheme and scheme.act_order))


def _extents(starts: list[tuple[int, int, Layout]], outputs: int) -> list[Extent]:
    """Neighbours of one layout are joined, unless each may have an order of its own."""
    by_expert: dict[int, list[tuple[int, Layout]]] = defaultdict(list)
    for expert, first, layout in sorted(starts, key=lambda start: start[:2]):
        changes = by_expert[expert]
        if not changes or changes[-1][1] != layout or layout.act_order:
            changes.append((first, layout))
    extents = []
    for changes, alike in groupby(by_expert, key=by_expert.__getitem__):
        experts = list(alike)
        stops = [*(first for first, _ in changes[1:]), outputs]
        for (first, layout), stop in zip(changes, stops, strict=True):
            extents.append(Extent(range(experts[0], experts[-1] + 1), range(first, stop), layout))
    return extents


def _by_section(
    sections: list[Section], source: Source, held: Selection, cuts: Sequence[Block]
) -> Iterator[tuple[Section, _Run]]:
    for expert, first, values in source.runs(held, cuts):
        for section in sections:
            start = max(first, section.rows.start)
            stop = min(first + values.shape[0], section.rows.stop)
            if expert in section.experts and start < stop:
                rows = values[(slice(start - first, stop - first),)]
                yield section, (expert - section.experts.start, start - section.rows.start, rows)


def _write(sections: list[Section], source: Source, held: Selection, cuts: Sequence[Block]) -> None:
    for section, run in _by_section(sections, source, held, cuts):
        section.write(*run)


def _round(sections: list[Section], source: Source, held: Selection, cuts: Sequence[Block]) -> None:
    for section, (_, _, rows) in _by_section(sections, source, held, cuts):
        assert isinstance(rows, Tensor)
        section.round(rows)


def _check(sections: list[Section], source: Source, held: Selection, cuts: Sequence[Block]) -> None:
    for section, (_, _, rows) in _by_section(sections, source, held, cuts):
        if isinstance(rows, Packed):
            section.check(rows)


def _check_rounding(
    sections: list[Section],
    source: Source,
    held: Selection,
    declared: Callable[[], Layout],
    cuts: Sequence[Block],
    is_quantised: bool,
) -> None:
    """A quantised checkpoint's plain layers are loaded as they are; a plain one's as declared."""
    fresh = Layout() if is_quantised else declared()
    for section, (_, _, rows) in _by_section(sections, source, held, cuts):
        if isinstance(rows, Tensor) and fresh.rounding != section.layout.rounding:
            raise CheckpointError(
                f"the model holds {source.name} as ({section.layout}), but a replica that starts "
                f"from this checkpoint would hold it as ({fresh}): send named tensors instead"
            )
