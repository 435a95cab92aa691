"""Starts a replica of Hocket's own: a scheduler and its shards."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec

from hocket.actors.channel import Channel
from hocket.actors.hosts.host import Actor, Placement, ShardLocation, load_host
from hocket.actors.names import ReplicaName
from hocket.actors.replica import Replica, serving
from hocket.actors.sparsity import SharedChannels
from hocket.actors.tasks import off_loop, together
from hocket.models.caches import PAGE_SIZE
from hocket.runtime.cache.memory import Memory, MemoryUse, check_weights_fit, memory_use, size_pools
from hocket.runtime.cache.sizes import Budget, PoolSizes, Sizing
from hocket.runtime.errors import EngineError
from hocket.runtime.log import ModelLog
from hocket.runtime.messages import Report
from hocket.runtime.scheduling.limits import Limits
from hocket.runtime.settings import EngineInfo, Settings
from hocket.runtime.trace import write_trace

logger = logging.getLogger(__name__)


@asynccontextmanager
async def loaded_shards(
    settings: Settings, secret: bytes
) -> AsyncIterator[tuple[Settings, Placement, list[Budget]]]:
    """Shards that have their weights and no pools yet, with the settings that they were given."""
    host = await load_host(settings.config)
    name = ReplicaName(settings.replica_id, settings.role)
    async with host.place(settings.config, secret, settings.replica_sizes, name) as placement:
        locations = placement.locations
        settings = msgspec.structs.replace(settings, device=locations[0].device.partition(":")[0])
        check_weights_fit(settings, await _memories(placement))
        if locations[0].host == "127.0.0.1":  # Shards fetch their own, but would show no progress.
            for model in settings, settings.draft:
                if model and model.weights:
                    await off_loop(model.weights.download_weights, model.model.num_layers)
        yield settings, placement, await _load(settings, placement)


@asynccontextmanager
async def start_sharded(
    settings: Settings, channels: SharedChannels, promised: int = 0
) -> AsyncIterator[Replica]:
    """`promised` is the length of sequence that the engine already accepts, if it serves."""
    secret = secrets.token_bytes(32)
    async with loaded_shards(settings, secret) as (settings, placement, budgets):
        memories = await _memories(placement)
        sizes = size_pools(settings, budgets, memories, promised)
        if settings.sparse_replies:
            await channels.give_to(placement.shards, settings)
        quantisation = settings.model.quantisation
        info = EngineInfo(
            device=settings.device,
            dtype=settings.dtype,
            max_model_len=_max_model_len(settings, sizes),
            vocab_size=settings.model.vocab_size,
            hidden_size=settings.model.hidden_size,
            quantization=quantisation.name if quantisation else None,
        )
        channel = await _connect(settings, placement, sizes, secret)
        replica = Replica(settings.config, info, placement, channel, sizes.pages)
        async with serving(replica):
            pools = [budget.needs(sizes) for budget in budgets]
            use = memory_use(settings, pools, memories, await _memories(placement))
            _log_summary(settings, info, sizes, use)
            try:
                yield replica
            finally:
                if settings.trace:
                    await _save_trace(settings, settings.trace, placement)


def _log(settings: Settings) -> ModelLog:
    return ModelLog(logger, settings.config.name)


def _log_summary(settings: Settings, info: EngineInfo, sizes: PoolSizes, use: MemoryUse) -> None:
    ranks = settings.config.data_parallel_size
    _log(settings).info(
        "%s has %s of weights and a KV pool of %s tokens in %s, with %s left on %s; "
        "max_model_len is %s, and %s sequences run at once",
        ReplicaName(settings.replica_id, settings.role),
        _size(use.weights),
        f"{ranks * sizes.pages * PAGE_SIZE:,}",
        _size(use.pools),
        _size(use.left),
        "its fullest GPU" if settings.device == "cuda" else "the host",
        f"{info.max_model_len:,}",
        f"{ranks * sizes.sequences:,}",
        extra={"lasting": True},
    )


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**30:.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.1f} MiB"


def _max_model_len(settings: Settings, sizes: PoolSizes) -> int:
    """What the pool leaves of the setting."""
    positions = sizes.pages * PAGE_SIZE
    if positions >= settings.max_model_len:
        return settings.length
    length = settings.model.length_within(positions)
    if length <= 0:
        raise EngineError(
            f"a KV pool of {positions} tokens cannot hold an encoder's input and a reply; "
            f"kv_cache_tokens should be {settings.max_model_len} or more"
        )
    _log(settings).warning("The KV pool limits a prompt and its reply to %d tokens", length)
    return length


async def _save_trace(settings: Settings, path: str, placement: Placement) -> None:
    """With the spans of whichever actors still answer."""
    actors = placement.named()
    calls = (asyncio.wait_for(actor.call("spans"), 10) for actor in actors)
    found = zip(actors.values(), await asyncio.gather(*calls, return_exceptions=True), strict=True)
    try:
        write_trace(path, {name: spans for name, spans in found if isinstance(spans, list)})
    except OSError as error:
        _log(settings).warning("The trace could not be written to %s: %s", path, error)


async def _memories(placement: Placement) -> list[Memory]:
    located = zip(placement.shards, placement.locations, strict=True)
    return await together(*(shard.call("memory", location) for shard, location in located))


async def _load(settings: Settings, placement: Placement) -> list[Budget]:
    shards = placement.shards
    locations = placement.locations
    device = settings.device.upper()
    _log(settings).info(
        "Loading the model on %d %s shard(s), %s", len(shards), device, _held_as(settings)
    )
    _log(settings).info("A first start also compiles kernels, for a minute or two")
    store = await shards[0].call("open_store", None, locations[0].host) if len(shards) > 1 else None
    size = settings.config.stage_shards
    if size > 1 and settings.device == "cpu":
        for first in range(0, len(shards), size):
            stage = slice(first, first + size)
            await _join_mesh(shards[stage], locations[stage])
    loads = (shard.call("load", settings, i, locations[i], store) for i, shard in enumerate(shards))
    return await together(*loads)


def _held_as(settings: Settings) -> str:
    model = settings.model
    if model.quantisation is None:
        return f"in {settings.dtype}"
    verb = "quantising it to" if model.quantisation.on_load else "quantised by"
    return (
        f"{verb} {model.quantisation.name}: about {model.layer_bits:.3g} bits a weight in its "
        f"layers, and {model.vocabulary_bits:.3g} in its embedding"
    )


async def _join_mesh(shards: list[Actor], locations: list[ShardLocation]) -> None:
    ranks = range(len(shards))
    calls = (shards[i].call("open_mesh", locations[i].host, ranks[i + 1 :]) for i in ranks)
    opened = await together(*calls)
    await together(*(shards[i].call("join_mesh", [each[i] for each in opened[:i]]) for i in ranks))


async def _connect(
    settings: Settings, placement: Placement, sizes: PoolSizes, secret: bytes
) -> Channel[Report]:
    config = settings.config
    each = " on each attention rank" if config.data_parallel_size > 1 else ""
    _log(settings).info("Preparing a KV pool of %d tokens%s", sizes.pages * PAGE_SIZE, each)
    calls = (shard.call("listen", sizes) for shard in placement.shards)
    addresses, splits, (drafts, *_) = zip(*await together(*calls), strict=True)
    shards = [(config.place_of(index)[1], *pair) for index, pair in enumerate(addresses)]
    # Of the stages that split any layer, the last: the first has the dense layers, if any has.
    policy = next((each for each in reversed(splits) if each.prefill), splits[-1])
    if config.micro_batching == "auto" and policy.prefill:
        gains = ", ".join(f"{gain:.2f}x at {rows}" for rows, gain in policy.prefill)
        _log(settings).info("A split step's speed, by tokens: %s", gains)
    limits = Limits(
        pools=sizes,
        groups=Sizing.of(settings).groups,
        step_tokens=settings.max_step_tokens,
        steps_in_flight=settings.steps_in_flight,
        stages=config.pipeline_parallel_size,
        attention_ranks=config.data_parallel_size,
        split=policy,
        drafts=drafts,
        prefill_only=settings.role == "prefill",
        max_loras=config.max_loras,
        prefix_caching=settings.prefix_caching,
        image_rows=settings.image_rows,
        sparse_replies=settings.sparse_replies,
    )
    host = placement.locations[0].host
    address = await placement.scheduler.call("listen", limits, shards, host, bool(settings.trace))
    channel: Channel[Report] = await Channel.connect(address, secret, Report, "the scheduler")
    if config.data_parallel_size > 1:  # Or the first request would take a step from all ranks.
        channel.batch_sends()
    return channel
