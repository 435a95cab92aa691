"""Sharded layers. A "partial" result is this rank's term of a sum that the caller all-reduces."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hocket.models.kernels.ops import SILU, Activation
from hocket.models.partition import Partition
from hocket.models.weights.bindings import Weights
from hocket.models.weights.matrices import Source, bind_matrix

_ROWS_AT_ONCE = 256  # that are copied out of a matrix, when the KV pool has left little memory


class ColumnLinear:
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
        self._matrix = bind_matrix(weights, sources, outputs)

    def __call__(self, x: Tensor) -> Tensor:
        return self._matrix.multiply(x, self._bias)

    def bounds(self, outputs: range, inputs: Tensor) -> Tensor:
        """How large these outputs can be, if the input is a unit vector times `inputs` [inputs]."""
        index = torch.arange(outputs.start, outputs.stop, device=inputs.device)
        blocks = (self._matrix.rows(block) * inputs for block in index.split(_ROWS_AT_ONCE))
        bounds = torch.cat([block.norm(dim=1) for block in blocks])
        return bounds if self._bias is None else bounds + self._bias[index].abs()


class RowLinear:
    """A projection of this rank's `columns` of the input, with a partial result."""

    def __init__(
        self, weights: Weights, name: str, shape: tuple[int, int], columns: range, bias: bool
    ) -> None:
        self._matrix = bind_matrix(weights, [Source(f"{name}.weight", shape)], shape[0], columns)
        self._bias = weights.zeros(shape[0]) if bias and 0 in columns else None  # on one rank only
        if bias:
            write_bias = (lambda _: None) if self._bias is None else self._bias.copy_
            weights.bind(f"{name}.bias", shape[:1], write_bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._matrix.multiply(x, self._bias)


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

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._ops.gate(self._gate_up(x), self._activation))


class AddNorm:
    """Adds a block's output to the residual stream, in place, and normalises the sum."""

    def __init__(self, weights: Weights, name: str, hidden: int, eps: float) -> None:
        self._ops = weights.ops
        self._eps = eps
        self.weight = weights.whole(f"{name}.weight", hidden)

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        return self._ops.add_norm(x, residual, self.weight, self._eps)


class Vocabulary:
    """This rank's rows of an embedding or an output head."""

    def __init__(
        self, weights: Weights, name: str, part: Partition, vocab_size: int, hidden: int
    ) -> None:
        self._first = part.rank * part.vocab_width
        self._width = part.vocab_width
        self._whole = len(part.vocab) == vocab_size
        source = Source(f"{name}.weight", (vocab_size, hidden), (part.vocab,))
        self._matrix = bind_matrix(weights, [source], part.vocab_width, is_vocabulary=True)

    def embed(self, ids: Tensor) -> Tensor:
        """[rows] -> partial [rows, hidden]"""
        if self._whole:
            return self._matrix.rows(ids)
        local = ids - self._first
        held = local.clamp(0, self._width - 1)
        return torch.where((held == local).unsqueeze(1), self._matrix.rows(held), 0)

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] -> [rows, vocab_width]"""
        return self._matrix.multiply(hidden)
