"""Divides a model among ranks by following its dataflow, so that it needs no plan of its own.

A rank attends and recurs on its own heads. The layer that closes such a block, or an MLP, takes
only the rank's columns and ends in an all-reduce. A layer that opens one computes only the outputs
on which those depend. Whatever does not fit that pattern stays whole on every rank.
"""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from hocket.models.caches import Paged, scaled
from hocket.models.hosted.dataflow import Node, Wanted, needed
from hocket.models.hosted.linear import Share
from hocket.models.hosted.structure import HookCall, Structure, heads_of_scan
from hocket.models.hosted.survey import ROWS, stored_tensors
from hocket.models.partition import Partition


@dataclass(frozen=True)
class Sharding:
    shares: dict[str, Share]  # by the name of a linear layer
    summed: set[Node]  # hooks whose results every rank needs whole


def shard(structure: Structure, part: Partition) -> Sharding:
    if part.size == 1:
        return Sharding({}, set())
    return _Planner(structure, part).plan()


def heads_held(structure: Structure, call: HookCall, part: Partition) -> range | Tensor:
    """The rank's indices in dimension 1 of the hook's result."""
    cache = structure.caches[call.index]
    if isinstance(cache, Paged):
        return cache.queries(part.rank, part.size)
    held = cache.held(part.rank, part.size)
    if call.channels is not None:
        return call.channels[held.start : held.stop].flatten()
    return scaled(held, call.node.inputs[2].shape[1] // cache.heads)


class _Planner:
    """Every rank must end in the same collectives, so each choice is tried for all of them."""

    def __init__(self, structure: Structure, part: Partition) -> None:
        self._structure = structure
        self._part = part
        self._parts = [part.for_rank(rank) for rank in range(part.size)]
        self._hooks = {call.node: call for call in structure.hook_calls}
        trace = structure.trace
        linears = [node for node in trace.nodes if node.kind == "linear"]
        module = structure.survey.module
        # A matrix that is called twice, or has two names, stays whole.
        calls = Counter(node.name for node in linears)
        names = Counter(tensor for _, _, tensor in stored_tensors(module))
        self._linears = {
            node
            for node in linears
            if calls[node.name] == 1
            and names[module.get_submodule(node.name).weight] == 1
            and node.name not in trace.weights_read
            # Code that reads values may call a layer on some steps and not on others.
            and not (structure.survey.unmasked.reads_values and len(node.inputs[0]) != ROWS)
        }
        self._closing = {node for node in self._linears if self._closes(node)}

    def plan(self) -> Sharding:
        divided = self._closing | self._hooks.keys()
        opening = [node for node in self._linears - self._closing if node.users <= divided]
        summed = set()
        shares = {}
        for part in self._parts:
            wanted = [each for node in divided for each in self._wanted(node, part)]
            masks = needed(wanted, [*opening, *self._hooks])
            for node in self._hooks:
                mask = masks[node] if node.users <= divided else torch.ones_like(masks[node])
                if not self._holds(node, mask, part):
                    summed.add(node)
            if part == self._part:
                ours = [node for node in opening if masks[node].any() and not masks[node].all()]
                shares = {node.name: Share(outputs=_runs(masks[node])) for node in ours}
        for node in self._closing:
            shares[node.name] = Share(inputs=self._columns(node, self._part))
        return Sharding(shares, summed)

    def _closes(self, node: Node) -> bool:
        """Whether a rank can compute its columns of this layer's input without the others'."""
        if not node.sources or any(source.kind == "other" for source in node.sources):
            return False
        mixers = self._mixers(node)
        width = node.inputs[0].shape[1]
        if len(mixers) > 1 or (mixers and width % mixers[0].node.width):
            return False
        if not mixers and node.width != self._structure.hidden_size:
            return False
        columns = [self._columns(node, part) for part in self._parts]
        if not all(columns) or sum(map(len, columns)) != width:
            return False
        for part in self._parts:
            masks = needed(self._wanted(node, part), node.sources)
            if mixers:
                if not self._holds(mixers[0].node, masks[mixers[0].node], part):
                    return False
            elif any(source.kind != "linear" or mask.all() for source, mask in masks.items()):
                return False
        return True

    def _mixers(self, node: Node) -> list[HookCall]:
        return [self._hooks[each] for each in node.sources if each.kind in ("attention", "scan")]

    def _columns(self, node: Node, part: Partition) -> range:
        width = node.inputs[0].shape[1]
        for call in self._mixers(node):
            heads = heads_held(self._structure, call, part)
            assert isinstance(heads, range)
            return scaled(heads, width // call.node.width)
        return part.columns(width)

    def _wanted(self, node: Node, part: Partition) -> list[Wanted]:
        """The parts of a divided node's inputs that a rank uses."""
        if node.kind == "linear":
            return [(node.inputs[0], 1, self._columns(node, part))]
        call = self._hooks[node]
        ours = heads_held(self._structure, call, part)
        held = self._structure.caches[call.index].held(part.rank, part.size)
        if node.kind == "scan":
            return heads_of_scan(node, held)
        return [(node.inputs[0], 1, ours), *((x, 1, held) for x in node.inputs[1:])]

    def _holds(self, node: Node, mask: Tensor, part: Partition) -> bool:
        """Whether the rank computes all that `mask` marks of a hook's result."""
        ours = torch.as_tensor(heads_held(self._structure, self._hooks[node], part))
        return not mask.index_fill(0, ours, False).any()


def _runs(mask: Tensor) -> tuple[range, ...]:
    """[0, 1, 1, 0, 1] -> (range(1, 3), range(4, 5))"""
    steps = torch.nn.functional.pad(mask.int(), (1, 1)).diff()
    edges = steps.nonzero().view(-1, 2).tolist()
    return tuple(range(start, stop) for start, stop in edges)
