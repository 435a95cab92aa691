"""Sequences in scattered pages, and their attention in plain torch."""

import random
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch.nn.functional import pad

from hocket.models.batch import Batch, Cache
from hocket.models.caches import PAGE_SIZE, Paged, pages_for
from hocket.runtime.devices.rows import Rows
from tests.support.kernels import plain, randn

NAN_PAGE = 0
LABELS = 2


def first_visible(attending, position):
    window = {"window": attending.window, "chunked": attending.chunked}
    return Paged(layer=0, heads=1, head_dim=1, query_heads=1, **window).first_visible(position)


def attention_of(queries, keys, values, attending, kept=None):
    """A whole sequence's, all [rows, heads, dim]. `kept` [kv_heads, rows, rows] narrows it.

    `attending` has the firsts and the stops of all its rows.
    """
    rows, heads, _ = queries.shape
    group = heads // keys.shape[1]
    scores = torch.einsum("qhd,khd->hqk", queries, keys.repeat_interleave(group, 1))
    scores *= attending.scale
    if attending.soft_cap:
        scores = attending.soft_cap * torch.tanh(scores / attending.soft_cap)
    if attending.distance_bias is not None:
        far = attending.distance_bias.shape[1] // 2
        distances = torch.arange(rows) - torch.arange(rows).unsqueeze(1)
        scores += plain(attending.distance_bias)[:, distances.clamp(-far, far) + far]
    for row in range(rows):
        scores[:, row, : first_visible(attending, row)] = -torch.inf
        if attending.firsts is not None:
            scores[:, row, : attending.firsts[row]] = -torch.inf
        scores[:, row, row + 1 if attending.stops is None else attending.stops[row] :] = -torch.inf
    if kept is not None:
        scores[~kept.repeat_interleave(group, 0)] = -torch.inf
    if attending.sinks is not None:
        scores = torch.cat([scores, plain(attending.sinks)[:, None, None].expand(-1, rows, 1)], 2)
    weights = scores.softmax(2)[..., :rows].nan_to_num()  # for a row that sees nothing
    return torch.einsum("hqk,khd->qhd", weights, values.repeat_interleave(group, 1))


class Sequences:
    """Their pages lie scattered over the second layer of a pool that is full of NaN at first."""

    def __init__(self, ops, steps, kv_heads, dim, dtype=None, parts=2):
        self.ops = ops
        self.steps = steps
        self.labels = None
        slots = range(len(set().union(*steps)))
        self.lengths = [sum(step.get(slot, 0) for step in steps) for slot in slots]
        count = len(slots) * pages_for(max(self.lengths))
        pages = random.Random(0).sample(range(1, count + 1), count)
        self.table = torch.tensor(pages, dtype=torch.int32, device=ops.device).view(len(slots), -1)
        self.pool = ops.kv_pool((2, parts, count + 1, kv_heads), dim, dtype or ops.dtype)
        self.pool.view(torch.uint8).fill_(255)

    def randn(self, *shape):
        return [randn(self.ops, length, *shape) for length in self.lengths]

    def add_labels(self, dim):
        """They are cache LABELS, and the others become sparse."""
        self.labels = self.ops.label_pool((1, 1, *self.pool.shape[2:4]), dim)
        self.labels.view(torch.uint8).fill_(255)

    def run(self, attending=None, prompt_lengths=None, fused=None):
        """Yields each step's batch, and a function that picks its rows from whole sequences.

        Replies after `prompt_lengths` are singles. Up to the lengths in `fused`, runs are known.
        """
        upload = partial(torch.tensor, device=self.ops.device)
        sparse = self.labels is not None
        caches = {layer: Cache(pool, self.table, sparse) for layer, pool in enumerate(self.pool)}
        if sparse:
            caches[LABELS] = Cache(self.labels[0], self.table)
        done = np.zeros(len(self.lengths), np.int64)
        for step in self.steps:
            for slot in step if attending else []:
                self.table[slot, : first_visible(attending, done[slot]) // PAGE_SIZE] = NAN_PAGE
            rows = Rows.of(np.array([*step]), np.array([*step.values()]))
            if prompt_lengths:
                alone = done[rows.slots] + rows.offsets >= np.array(prompt_lengths)[rows.slots]
                rows = replace(rows, alone=alone)
            slots, _, singles, tiles, *_ = map(upload, rows.arrays(self.ops.tile_rows))
            if not self.ops.host_reads_are_free:  # A graph pads both.
                singles = pad(singles, (0, 1), value=-1)
                tiles = pad(tiles, (0, 2))
            positions = upload(done[rows.slots] + rows.offsets)
            spans = {slot: slice(done[slot], done[slot] + count) for slot, count in step.items()}
            batch = Batch(None, positions, positions, slots, singles, tiles.view(-1, 2), caches)
            if prompt_lengths:
                batch = replace(batch, prompt_lengths=upload(prompt_lengths))
            if fused:
                known = done[rows.slots] + rows.offsets
                known[known >= np.array(fused)[rows.slots]] = -1
                runs = replace(rows, prompt_positions=known).prompt_runs()
                batch = replace(batch, prompt_runs=runs)
            yield batch, partial(rows_of, spans)
            done[[*step]] += [*step.values()]
        assert self.pool[0].view(torch.uint8).eq(255).all()

    def values(self, slot):
        """What the pool holds, [length, kv_heads, lanes]."""
        pages = plain(self.pool[1, 1])[self.table[slot].cpu()]
        return pages.transpose(1, 2).flatten(0, 1)[: self.lengths[slot]]


def rows_of(spans, wholes):
    return torch.cat([wholes[slot][span] for slot, span in spans.items()])
