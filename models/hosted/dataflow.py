"""Which of a forward's results each step of it depends on, read from autograd's graph.

A survey cuts the graph at every hook: what leaves one is a fresh leaf, and what enters one is an
end. So the graph between them is only the model's own code, whatever that does.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

Kind = Literal["linear", "attention", "convolution", "scan", "other"]

BEFORE_LAYERS = -1


@dataclass(eq=False)
class Node:
    kind: Kind
    layer: int
    name: str  # of the innermost module
    inputs: tuple[Tensor, ...]
    output: Tensor | None
    sources: set["Node"] = field(default_factory=set)  # whose outputs reach `inputs`
    users: set["Node"] = field(default_factory=set)

    @property
    def width(self) -> int:
        """The outputs of a linear layer, or the heads of a hook."""
        assert self.output is not None
        return self.output.shape[1]


def connect(nodes: Sequence[Node]) -> None:
    makers = {id(node.output): node for node in nodes if node.output is not None}
    for node in nodes:
        node.sources = {makers[id(leaf)] for leaf in _leaves(node.inputs) if id(leaf) in makers}
        for source in node.sources:
            source.users.add(node)


def _leaves(tensors: Iterable[Tensor]) -> Iterable[Tensor]:
    pending = [tensor.grad_fn for tensor in tensors if tensor.grad_fn]
    seen = set(pending)
    while pending:
        step = pending.pop()
        if hasattr(step, "variable"):
            yield step.variable
        earlier = {each for each, _ in step.next_functions if each} - seen
        seen |= earlier
        pending += earlier


# A part of a tensor: a dimension, and the indices along it.
Wanted = tuple[Tensor, int, range | Tensor]


@torch.inference_mode(False)
def needed(wanted: Iterable[Wanted], sources: Iterable[Node]) -> dict[Node, Tensor]:
    """For each source, a mask of the outputs on which the wanted parts depend, without its rows.

    The gradient is NaN, which no zero factor and no cancellation can hide.
    """
    ends = []
    seeds = []
    for tensor, dim, indices in wanted:
        if tensor.requires_grad:
            index = torch.as_tensor(indices, dtype=torch.int64)
            ends.append(tensor)
            seeds.append(torch.zeros_like(tensor).index_fill_(dim, index, torch.nan))
    leaves = {node: node.output for node in sources if node.output is not None}
    masks = {node: torch.zeros(leaf.shape[1:], dtype=torch.bool) for node, leaf in leaves.items()}
    if ends and leaves:
        found = torch.autograd.grad(
            ends, list(leaves.values()), seeds, retain_graph=True, allow_unused=True
        )
        for node, gradient in zip(leaves, found, strict=True):
            if gradient is not None:
                masks[node] = (gradient != 0).any(0)
    return masks


@torch.inference_mode(False)
def mixes_rows(nodes: Sequence[Node], rows: int) -> bool:
    """Whether one row of any node's input depends on another row of what came before."""
    middle = rows // 2
    ends = [x for node in nodes for x in node.inputs if x.requires_grad and _by_row(x, rows)]
    leaves = [node.output for node in nodes if node.output is not None]
    leaves = [leaf for leaf in leaves if _by_row(leaf, rows)]
    seeds = [torch.zeros_like(x, memory_format=torch.contiguous_format) for x in ends]
    for seed in seeds:
        seed.view(rows, -1)[middle] = 1
    found = torch.autograd.grad(ends, leaves, seeds, retain_graph=True, materialize_grads=True)
    reached = torch.stack([(each.reshape(rows, -1).abs() > 0).any(1) for each in found]).any(0)
    return bool(reached[:middle].any() or reached[middle + 1 :].any())


def _by_row(x: Tensor, rows: int) -> bool:
    return x.shape[:1] == (rows,) or x.shape[:2] == (1, rows)
