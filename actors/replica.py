"""Starts one scheduler with its shards, and watches them until they fail or are closed."""

import asyncio
import importlib
import logging
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

import msgspec

from hocket.actors.channel import Channel, ChannelClosedError
from hocket.actors.hosts.host import Placement, Seat
from hocket.actors.tasks import cancel, off_loop, together
from hocket.models.checkpoint import Checkpoint
from hocket.models.spec import PAGE_SIZE
from hocket.runtime.errors import EngineError
from hocket.runtime.messages import Report
from hocket.runtime.scheduling.scheduler import Limits
from hocket.runtime.settings import Settings, pages_for

logger = logging.getLogger(__name__)

_HOSTS = {"ray": "hocket.actors.hosts.ray_actors", "local": "hocket.actors.hosts.local"}
_ECHO_SECONDS = 0.2  # one failure soon causes others; this long is waited for the first cause


@dataclass(frozen=True)
class Replica:
    settings: Settings  # with the device that it got, and the length that its pool holds
    seats: list[Seat]
    channel: Channel[Report]
    actors: dict[asyncio.Task[None], str]

    async def watch(self, deliver: Callable[[Report], None]) -> None:
        """Pass on the scheduler's reports until something fails, then raise `EngineError`."""

        async def receive() -> None:
            while True:
                deliver(await self.channel.receive())

        receiving = asyncio.create_task(receive())
        tasks = {**self.actors, receiving: "the engine"}
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait(tasks, timeout=_ECHO_SECONDS)
            failures = [(tasks[task], task.exception()) for task in tasks if task.done()]
        finally:
            await cancel(receiving)
        # A death explains a raised error, and either explains a closed channel.
        name, cause = min(
            failures,
            key=lambda f: (isinstance(f[1], ChannelClosedError), not isinstance(f[1], EngineError)),
        )
        plain = isinstance(cause, EngineError | ChannelClosedError)
        raise EngineError(str(cause) if plain else f"{name} failed: {cause!r}") from cause


@asynccontextmanager
async def start_replica(settings: Settings) -> AsyncIterator[Replica]:
    secret = secrets.token_bytes(32)
    host = await off_loop(importlib.import_module, _HOSTS[settings.config.executor])
    async with host.place(settings.config, secret) as placement:
        seats = placement.seats
        settings = msgspec.structs.replace(
            settings,
            device=seats[0].device.partition(":")[0],
            spans_hosts=len({seat.host for seat in seats}) > 1,
        )
        if settings.config.load_format != "dummy" and seats[0].host == "127.0.0.1":
            await off_loop(_download, settings.checkpoint)
        pages = _pool_size(settings, await _load(settings, placement))
        length = min(settings.max_model_len, pages * PAGE_SIZE)
        channel = await _connect(settings, placement, pages, secret)
        names = {shard: f"shard {rank}" for rank, shard in enumerate(placement.shards)}
        names[placement.scheduler] = "the scheduler"
        actors = {asyncio.create_task(actor.call("serve")): name for actor, name in names.items()}
        try:
            yield Replica(
                msgspec.structs.replace(settings, max_model_len=length), seats, channel, actors
            )
        finally:
            await asyncio.gather(*map(cancel, actors))
            channel.close()


def _download(checkpoint: Checkpoint) -> None:
    """Shards fetch their own weights. Those on this host find them cached, and progress shows."""
    for file in checkpoint.weight_files():
        checkpoint.path(file)


async def _load(settings: Settings, placement: Placement) -> int:
    """The pages that every shard can afford."""
    shards, seats = placement.shards, placement.seats
    logger.info("Loading the model on %d %s shard(s)", len(shards), settings.device.upper())
    store = await shards[0].call("open_store", seats[0].host) if len(shards) > 1 else None
    loads = (shard.call("load", settings, i, seats[i], store) for i, shard in enumerate(shards))
    return min(await together(*loads))


def _pool_size(settings: Settings, affordable: int) -> int:
    config, longest = settings.config, pages_for(settings.max_model_len)
    if config.kv_cache_tokens:
        pages = pages_for(config.kv_cache_tokens)
    elif affordable < (longest if config.max_model_len else 1):
        raise EngineError(
            f"after the weights, memory holds the KV of only {max(affordable, 0) * PAGE_SIZE} "
            "tokens; lower max_model_len, or raise gpu_memory_utilization or tensor_parallel_size"
        )
    else:
        pages = min(affordable, longest * config.max_num_seqs)
    if pages < longest:
        logger.warning("The KV pool limits a prompt and its reply to %d tokens", pages * PAGE_SIZE)
    return pages


async def _connect(
    settings: Settings, placement: Placement, pages: int, secret: bytes
) -> Channel[Report]:
    logger.info("Preparing a KV pool of %d tokens", pages * PAGE_SIZE)
    config, seated = settings.config, zip(placement.shards, placement.seats, strict=True)
    shards = await together(*(shard.call("listen", pages, seat.host) for shard, seat in seated))
    limits = Limits(
        pages=pages,
        slots=config.max_num_seqs,
        step_tokens=settings.max_step_tokens,
        steps_in_flight=2 if config.overlap_scheduling else 1,
        split_from=settings.split_from,
        prefix_caching=config.enable_prefix_caching,
    )
    address = await placement.scheduler.call("listen", limits, shards, placement.seats[0].host)
    return await Channel.connect(address, secret, Report, "the scheduler")
