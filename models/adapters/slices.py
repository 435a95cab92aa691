"""What one rank holds of an adapter: the same slices as its matrices hold of the weights."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from hocket.models.adapters.deltas import Delta
from hocket.models.weights.bindings import Selection
from hocket.models.weights.checkpoint import CheckpointError
from hocket.models.weights.matrices import Source
from hocket.models.weights.places import Block

Deltas = Mapping[str, list[Delta]]


class Slices:
    """Of the matrix that has these `sources`, or of a stack of `experts` matrices."""

    def __init__(
        self,
        sources: Sequence[Source],
        outputs: int,
        columns: range | None = None,
        experts: int | None = None,
        turned: bool = False,
    ) -> None:
        """With `turned`, PEFT takes a stack's inputs for its outputs."""
        self.sources = sources
        self.columns = columns if columns is not None else range(sources[0].shape[-1])
        self.count = 1 if experts is None else experts
        # PEFT changes an expert's gate and up as one matrix, so a stack has one part.
        firsts = [source.first for source in sources] if experts is None else [0]
        self.widths = [stop - first for first, stop in pairwise([*firsts, outputs])]
        self._turned = turned

    def factors(self, deltas: Deltas, capacity: int) -> tuple[Tensor, Tensor] | None:
        """As `LowRank.pack` takes them. Several changes of one part lie along the rank."""
        found = [
            (number % len(self.widths), source, *each)
            for number, source in enumerate(self.sources)
            for each in self._held(source, deltas.get(source.name, []))
        ]
        if not found:
            return None
        spans: dict[tuple[int, int, str], slice] = {}
        used: dict[tuple[int, int], int] = defaultdict(int)
        for part, source, expert, delta in found:
            if (expert, part, delta.change.name) not in spans:
                first = used[expert, part]
                used[expert, part] += delta.change.rank
                spans[expert, part, delta.change.name] = slice(first, used[expert, part])
            if used[expert, part] > capacity:
                raise CheckpointError(
                    f"the adapter's changes of {source.name} have rank {used[expert, part]} "
                    "together: raise max_lora_rank"
                )
        rank = max(used.values())
        a = torch.zeros(self.count, len(self.widths), rank, len(self.columns))
        b = torch.zeros(self.count, sum(self.widths), rank)
        for part, source, expert, delta in found:
            span = spans[expert, part, delta.change.name]
            a[expert, part, span] = delta.a[:, self.columns.start : self.columns.stop]
            held = Selection.of(source.shape, *source.part).ranges[-2]
            block = Block(source.name, (delta.joined.number * len(delta.b), 0), delta.b)
            for cut in Selection.of(delta.b.shape, held).cut(block):
                first = source.first + cut.start[0]
                b[expert, first : first + cut.values.shape[0], span] += cut.tensor
        return a, b

    def _held(self, source: Source, deltas: list[Delta]) -> Iterator[tuple[int, Delta]]:
        """With the number of its expert on this rank."""
        for given in deltas:
            kind = given.change.kind
            is_turned = (kind == "parameter" and source.transposed) or (
                kind == "experts" and self._turned
            )
            delta = given.turned() if is_turned else given
            experts = (delta.expert.total,) if delta.expert else ()
            shape = (*experts, len(delta.b) * delta.joined.total, delta.a.shape[1])
            if shape != source.shape:
                raise CheckpointError(
                    f"the adapter's lora_A and lora_B of {delta.change.name} make a weight of "
                    f"shape {shape}, but the model's has {source.shape}"
                )
            if delta.expert is None:
                yield source.expert, delta
            elif delta.expert.number in (held := source.held(self.columns).ranges[0][0]):
                yield source.expert + held.index(delta.expert.number), delta
