"""Which layers each pipeline stage holds, and which part of them each of its shards."""

from dataclasses import dataclass, replace
from itertools import accumulate

from hocket.models.caches import share
from hocket.models.model import ModelInfo

_ALIGN = 8  # tensor cores want matrix sides in multiples of 16 bytes
_GROUP_ALIGN = 128  # the usual group or block of a quantised matrix, or a multiple of it
_LEAST_GROUPS = 8  # on a rank, so that one more or less leaves the shares nearly even


@dataclass(frozen=True)
class Partition:
    """Experts are spread over a stage's shards, and all else over those of one attention rank."""

    rank: int
    size: int
    layers: range
    vocab: range
    vocab_width: int  # `vocab`, padded so that every rank gathers logits of one shape
    is_quantised: bool = False
    attention_rank: int = 0
    attention_ranks: int = 1

    def for_rank(self, rank: int) -> "Partition":
        """Another rank's columns and experts."""
        return replace(self, rank=rank)

    def columns(self, width: int) -> range:
        """Of an MLP. A group that an edge cuts is held on both sides, and padded in every step."""
        is_wide = width >= _LEAST_GROUPS * _GROUP_ALIGN * self.size
        align = _GROUP_ALIGN if self.is_quantised and is_wide else _ALIGN
        blocks = share(-(-width // align), self.rank, self.size)
        return range(min(blocks.start * align, width), min(blocks.stop * align, width))

    def experts(self, count: int) -> range:
        shard = self.attention_rank * self.size + self.rank
        return share(count, shard, self.attention_ranks * self.size)


def partition(
    info: ModelInfo,
    rank: int,
    size: int,
    stage: int = 0,
    stages: int = 1,
    attention_rank: int = 0,
    attention_ranks: int = 1,
) -> Partition:
    width = -(-info.vocab_size // (size * _ALIGN)) * _ALIGN
    vocab = range(info.vocab_size)[rank * width : (rank + 1) * width]
    edges = _stage_edges(info, stages)
    layers = range(edges[stage], edges[stage + 1])
    is_quantised = info.quantisation is not None
    return Partition(
        rank, size, layers, vocab, width, is_quantised, attention_rank, attention_ranks
    )


def _stage_edges(info: ModelInfo, stages: int) -> list[int]:
    """Each stage's first layer, and the end: at the cuts that share out the parameters best.

    The last stage has the head too. Prompts' rows skip that, so half its weights count.
    """
    before = [0, *accumulate(layer.parameters for layer in info.layers)]
    total = before[-1] + info.vocab_size * info.hidden_size / 2
    edges = [0]
    for stage in range(1, stages):
        later = [cut for cut in info.cuts if cut > edges[-1]]
        possible = later[: len(later) - (stages - 1 - stage)]
        edges.append(min(possible, key=lambda cut: abs(before[cut] - total * stage / stages)))
    return [*edges, info.num_layers]
