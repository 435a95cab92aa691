"""Which layers each pipeline stage holds, and which part of them each tensor-parallel rank."""

from dataclasses import dataclass

from hocket.models.spec import ModelSpec

_ALIGN = 8  # tensor cores want matrix sides in multiples of 16 bytes


@dataclass(frozen=True)
class Partition:
    rank: int
    size: int
    layers: range
    heads: range
    kv_heads: range
    vocab: range
    vocab_width: int  # `vocab`, padded so that every rank gathers logits of one shape

    def columns(self, width: int) -> range:
        """Of an MLP."""
        blocks = _share(-(-width // _ALIGN), self.rank, self.size)
        return range(width)[blocks.start * _ALIGN : blocks.stop * _ALIGN]

    def experts(self, count: int) -> range:
        return _share(count, self.rank, self.size)


def partition(spec: ModelSpec, rank: int, size: int, stage: int = 0, stages: int = 1) -> Partition:
    """A rank holds whole groups of query heads or, with few KV heads, a part of one group.

    Either way each of its KV heads serves equally many query heads, as the kernels need.
    """
    groups = spec.num_key_value_heads
    group = spec.num_attention_heads // groups
    if size <= groups:
        kv_heads = _share(groups, rank, size)
        heads = range(kv_heads.start * group, kv_heads.stop * group)
    else:
        teams = [_share(size, kv_head, groups) for kv_head in range(groups)]
        kv_head, team = next((i, team) for i, team in enumerate(teams) if rank in team)
        part = _share(group, rank - team.start, len(team))
        kv_heads = range(kv_head, kv_head + 1)
        heads = range(kv_head * group + part.start, kv_head * group + part.stop)

    width = -(-spec.vocab_size // (size * _ALIGN)) * _ALIGN
    vocab = range(spec.vocab_size)[rank * width : (rank + 1) * width]
    layers = range(_first_layer(spec, stage, stages), _first_layer(spec, stage + 1, stages))
    return Partition(rank, size, layers, heads, kv_heads, vocab, width)


def _first_layer(spec: ModelSpec, stage: int, stages: int) -> int:
    """The last stage has the head too. Prompts' rows skip that, so half its weights count."""
    count = spec.num_hidden_layers
    head = spec.vocab_size / (3 * (spec.intermediate_size + spec.hidden_size)) / 2  # in layers
    return min(round((count + head) * stage / stages), count - (stages - stage))


def _share(total: int, index: int, parts: int) -> range:
    return range(total * index // parts, total * (index + 1) // parts)
