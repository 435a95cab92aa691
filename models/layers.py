"""Sharded layers. A "partial" result is this rank's term of a sum that the caller all-reduces."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hocket.models.adapters.sites import EmbeddingSite, Site, whole_site
from hocket.models.adapters.slices import Slices
from hocket.models.kernels.ops import SILU, Activation
from hocket.models.partition import Partition
from hocket.models.weights.bindings import Weights
from hocket.models.weights.matrices import Source, bind_matrix

_ROWS_AT_ONCE = 256  # that are copied out of a matrix, when the KV pool has left little memory


class _Linear:
    _bias: Tensor | None

    def __init__(
        self, weights: Weights, sources: list[Source], outputs: int, columns: range | None = None
    ) -> None:
        self._matrix = bind_matrix(weights, sources, outputs, columns)
        self._site = Site(weights, Slices(sources, outputs, columns))

    def __call__(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        y = self._matrix.multiply(x, self._bias)
        return y if adapters is None else self._site.add(y, x, adapters)


class ColumnLinear(_Linear):
    """Projections of one input, fused. `parts` maps each name to its size and this rank's rows."""

    def __init__(
        self, weights: Weights, inputs: int, parts: dict[str, tuple[int, range]], bias: bool
    ) -> None:
        outputs = sum(len(rows) for _, rows in parts.values())
        self._bias = weights.zeros(outputs) if bias else None
        sources = []
        first = 0
        for name, (size, rows) in parts.items():
            sources.append(Source(f"{name}.weight", (size, inputs), (rows,), first))
            if self._bias is not None:
                place = self._bias[first : first + len(rows)]
                weights.bind(f"{name}.bias", (size,), place.copy_, rows)
            first += len(rows)
        super().__init__(weights, sources, outputs)

    def bounds(self, outputs: range, inputs: Tensor, dim: int) -> Tensor:
        """How large these outputs can be, if the input is a unit vector times `inputs` [inputs].

        They come as [heads, dim].
        """
        index = torch.arange(outputs.start, outputs.stop, device=inputs.device)
        blocks = (self._matrix.rows(block) * inputs for block in index.split(_ROWS_AT_ONCE))
        bounds = torch.cat([block.norm(dim=1) for block in blocks])
        if self._bias is not None:
            bounds += self._bias[index].abs()
        return self._site.make_room(outputs, inputs, bounds.view(-1, dim))


class RowLinear(_Linear):
    """A projection of this rank's `columns` of the input, with a partial result."""

    def __init__(
        self, weights: Weights, name: str, shape: tuple[int, int], columns: range, bias: bool
    ) -> None:
        super().__init__(weights, [Source(f"{name}.weight", shape)], shape[0], columns)
        self._bias = weights.zeros(shape[0]) if bias and 0 in columns else None  # on one rank only
        if bias:
            write_bias = (lambda _: None) if self._bias is None else self._bias.copy_
            weights.bind(f"{name}.bias", shape[:1], write_bias)


class WideLinear:
    """A small projection in fp32, which every rank holds whole and nothing quantises."""

    def __init__(self, weights: Weights, name: str, outputs: int, inputs: int) -> None:
        self.weight = weights.whole(f"{name}.weight", outputs, inputs, dtype=torch.float32)
        self._site = whole_site(weights, f"{name}.weight", (outputs, inputs))

    def __call__(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        y = x.float() @ self.weight.T
        return y if adapters is None else self._site.add(y, x, adapters)


@dataclass(frozen=True)
class MlpForm:
    """down(activation(gate(x)) * up(x)), with the names of the three projections."""

    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    activation: Activation = SILU


USUAL_MLP = MlpForm()


class Mlp:
    """A gated MLP: [rows, hidden] -> partial [rows, hidden]."""

    def __init__(
        self,
        weights: Weights,
        name: str,
        part: Partition,
        hidden: int,
        width: int,
        bias: bool,
        form: MlpForm = USUAL_MLP,
    ) -> None:
        ours = part.columns(width)
        parts = {f"{name}.{form.gate}": (width, ours), f"{name}.{form.up}": (width, ours)}
        self._ops = weights.ops
        self._activation = form.activation
        self._gate_up = ColumnLinear(weights, hidden, parts, bias)
        self._down = RowLinear(weights, f"{name}.{form.down}", (hidden, width), ours, bias)

    def __call__(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        return self._down(self._ops.gate(self._gate_up(x, adapters), self._activation), adapters)


class AddNorm:
    """Adds a block's output to the residual stream, in place, and normalises the sum."""

    def __init__(self, weights: Weights, name: str, hidden: int, eps: float) -> None:
        self._ops = weights.ops
        self._eps = eps
        self.weight = weights.whole(f"{name}.weight", hidden)

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        return self._ops.add_norm(x, residual, self.weight, self._eps)


class Vocabulary:
    """This rank's rows of the matrix of an embedding, of an output head, or of both."""

    def __init__(
        self, weights: Weights, name: str, part: Partition, vocab_size: int, hidden: int
    ) -> None:
        self.part = part
        self.size = vocab_size
        self._source = Source(f"{name}.weight", (vocab_size, hidden), (part.vocab,))
        self.matrix = bind_matrix(weights, [self._source], part.vocab_width, is_vocabulary=True)

    def slices(self, name: str) -> Slices:
        """Tied layers each have an adapter of their own."""
        return Slices([replace(self._source, name=f"{name}.weight")], self.part.vocab_width)


class Embedding:
    def __init__(self, weights: Weights, name: str, vocabulary: Vocabulary) -> None:
        part = vocabulary.part
        self._first = part.rank * part.vocab_width
        self._width = part.vocab_width
        self._whole = len(part.vocab) == vocabulary.size
        self._matrix = vocabulary.matrix
        self._site = EmbeddingSite(weights, vocabulary.slices(name))

    def __call__(self, ids: Tensor, adapters: Tensor | None) -> Tensor:
        """[rows] -> partial [rows, hidden]"""
        if self._whole:
            return self._rows(ids, adapters)
        local = ids - self._first
        held = local.clamp(0, self._width - 1)
        return torch.where((held == local).unsqueeze(1), self._rows(held, adapters), 0)

    def _rows(self, ids: Tensor, adapters: Tensor | None) -> Tensor:
        rows = self._matrix.rows(ids)
        return rows if adapters is None else self._site.add(rows, ids, adapters)


class Head:
    def __init__(self, weights: Weights, name: str, vocabulary: Vocabulary) -> None:
        self._matrix = vocabulary.matrix
        self._site = Site(weights, vocabulary.slices(name))

    def __call__(self, hidden: Tensor, adapters: Tensor | None) -> Tensor:
        """[rows, hidden] -> [rows, vocab_width]"""
        logits = self._matrix.multiply(hidden)
        return logits if adapters is None else self._site.add(logits, hidden, adapters)
