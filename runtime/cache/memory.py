"""Sizes a replica's pools, and refuses weights or pools that its devices could not hold.

It must be known before they are allocated: a host hands out memory that it lacks, and kills the
process when that is used. Nothing here needs torch.
"""

from collections import defaultdict
from dataclasses import dataclass

from hocket.models.caches import PAGE_SIZE, pages_for
from hocket.models.model import ModelInfo
from hocket.models.partition import Partition, partition
from hocket.models.weights.checkpoint import CheckpointError
from hocket.runtime.cache.sizes import Budget, PoolSizes, Sizing
from hocket.runtime.errors import EngineError
from hocket.runtime.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Memory:
    """What one shard finds on its device."""

    name: str
    free: int
    total: int
    neighbours: int  # shards of all replicas that share it


@dataclass(frozen=True, kw_only=True)
class MemoryUse:
    """A replica's bytes."""

    weights: int  # on all its shards
    pools: int
    left: int  # on its fullest device


def memory_use(
    settings: Settings, pools: list[int], before: list[Memory], after: list[Memory]
) -> MemoryUse:
    """Given each shard's pools, and its memory before and after they were allocated.

    A host counts a pool as free until it is written. A GPU also loses memory to graphs.
    """
    left = min(
        min(before[shards[0]].free - sum(pools[shard] for shard in shards), after[shards[0]].free)
        for shards in _sharing(before)
    )
    return MemoryUse(weights=sum(_weight_bytes(settings)), pools=sum(pools), left=max(left, 0))


def check_weights_fit(settings: Settings, memories: list[Memory]) -> None:
    """`memories` has each shard's, before any has loaded."""
    weights = _weight_bytes(settings)
    if shortage := _shortage(memories, weights, held=[0] * len(weights)):
        sizes = "tensor_parallel_size or pipeline_parallel_size"
        if settings.model.has_experts:
            sizes = f"data_parallel_size, {sizes}"
        advice = f"raise {sizes} to use more devices"
        if smaller := _smaller_weights(settings):
            advice = f"set {' or '.join(smaller)}, or {advice}"
        if len(settings.replica_sizes) > 1:
            advice += ", or lower replicas"
        raise CheckpointError(f"the weights of {settings.config.model} need {shortage}; {advice}")


def _smaller_weights(settings: Settings) -> list[str]:
    """The settings that would shrink them."""
    quantisation = settings.model.quantisation
    smaller = []
    if quantisation is None:
        if settings.dtype == "float32":
            smaller.append('dtype="bfloat16"')
        smaller.append('quantization="int8"')
    if quantisation is None or (quantisation.on_load and quantisation.name != "int4"):
        smaller.append('quantization="int4"')
    return smaller


def size_pools(
    settings: Settings, budgets: list[Budget], memories: list[Memory], promised: int
) -> PoolSizes:
    """Given each shard's, after all have loaded. `promised` tokens are what the engine accepts.

    A budget leaves a margin, which a fixed size or a promise may use.
    """
    config = settings.config
    sizing = Sizing.of(settings)
    if config.kv_cache_tokens:
        sizes = sizing.for_context(pages_for(config.kv_cache_tokens), budgets)
        advice = "lower kv_cache_tokens"
    else:
        least = settings.model.sequence_len(promised or config.max_model_len or 0)
        sizes = sizing.for_budgets(budgets, pages_for(least))
        advice = "lower max_model_len"
        if not promised:
            _check_budgets(settings, sizing, budgets)
    if all(budget.holds(sizes) for budget in budgets):
        return sizes
    needs = [budget.needs(sizes) for budget in budgets]
    if shortage := _shortage(memories, needs, held=_weight_bytes(settings)):
        raise EngineError(
            f"the caches of {sizes.pages * PAGE_SIZE} tokens need {shortage} after the weights; "
            f"{advice}, or raise tensor_parallel_size"
        )
    return sizes


def _check_budgets(settings: Settings, sizing: Sizing, budgets: list[Budget]) -> None:
    """A stated `max_model_len` must fit. The model's own gives way."""
    least = sizing.for_one_sequence(sizing.longest if settings.config.max_model_len else 1)
    for budget in budgets:
        if not budget.holds(least):
            raise EngineError(
                f"the caches of {least.pages * PAGE_SIZE} tokens need "
                f"{_bytes(budget.needs(least))} on a shard, but after the weights only "
                f"{_bytes(budget.nbytes)} are free for them; lower max_model_len, "
                "or raise gpu_memory_utilization or tensor_parallel_size"
            )


def _shortage(memories: list[Memory], needs: list[int], held: list[int]) -> str | None:
    """Given the bytes that each shard is about to take, and those that it has taken.

    Other replicas may have taken their memory, or not yet, or not touched it. So what is free must
    hold this replica's needs, and the total must hold as much again for each of them.
    """
    for shards in _sharing(memories):
        memory = memories[shards[0]]
        needed = sum(needs[shard] for shard in shards)
        share = memory.total * len(shards) // max(memory.neighbours, len(shards))
        free = min(memory.free, share - sum(held[shard] for shard in shards))
        if needed > free:
            return f"{_bytes(needed)} on {memory.name}, where only {_bytes(free)} are free"
    return None


def _sharing(memories: list[Memory]) -> list[list[int]]:
    """The shards that draw on each memory."""
    sharing: dict[str | int, list[int]] = defaultdict(list)
    for shard, memory in enumerate(memories):
        # Under Ray, each shard calls its own GPU cuda:0.
        sharing[memory.name if memory.neighbours > 1 else shard].append(shard)
    return list(sharing.values())


def _weight_bytes(settings: Settings) -> list[int]:
    """On each shard, at least: what every rank holds whole counts as if they shared it out."""
    config = settings.config
    ranks = config.tensor_parallel_size
    stages = config.pipeline_parallel_size
    model = settings.model
    nbytes = []
    for stage in range(stages):
        part = partition(model, 0, ranks, stage, stages)
        experts = sum(model.layers[layer].expert_parameters for layer in part.layers)
        elsewhere = experts - experts // config.data_parallel_size
        bits = _bits(model, part) - elsewhere * model.layer_bits
        if settings.draft and settings.max_drafts and stage == 0:
            draft = settings.draft.model
            bits += _bits(draft, partition(draft, 0, ranks))
        nbytes += [int(bits) // 8 // ranks] * config.stage_shards
    return nbytes


def _bits(info: ModelInfo, part: Partition) -> float:
    """Of a stage, on all its ranks."""
    has_embedding = part.layers.start == 0
    has_head = part.layers.stop == info.num_layers and not info.headless
    vocabulary = info.vocab_size * info.hidden_size * info.vocabulary_bits
    bits = sum(info.layers[layer].parameters for layer in part.layers) * info.layer_bits
    if has_embedding:
        bits += vocabulary
    if has_head and not (has_embedding and info.tied):
        bits += vocabulary
    return bits


def _bytes(count: int) -> str:
    count = max(count, 0)
    return f"{count:,} bytes ({count / 2**30:.1f} GiB)"
