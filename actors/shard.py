"""The shard actor: owns one device and one rank's part of the model.

torch is imported inside the methods, so that a driver can name this class without loading it.
"""

import asyncio
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING

from hocket.actors.channel import Address, Channel, Listener, Mesh
from hocket.actors.copier import Copier
from hocket.actors.hosts.host import ShardLocation
from hocket.actors.mailbox import Mailbox
from hocket.actors.supervision.heartbeat import beating
from hocket.actors.tasks import off_loop, together
from hocket.actors.transfers import Transfers
from hocket.models.adapters.adapter import Adapter
from hocket.models.channels import Channels
from hocket.models.weights.whole import serving_names, superseding_names
from hocket.runtime.cache.memory import Memory
from hocket.runtime.cache.sizes import Budget, PoolSizes
from hocket.runtime.config import EngineConfig
from hocket.runtime.execution.sleep import Move, move_memory
from hocket.runtime.messages import (
    Compile,
    Compiled,
    Discard,
    Order,
    Step,
    StepResult,
    Transfer,
    UnloadAdapter,
)
from hocket.runtime.scheduling.speculation import DraftPolicy
from hocket.runtime.scheduling.split import SplitPolicy
from hocket.runtime.settings import Settings
from hocket.runtime.trace import Span, Spans

if TYPE_CHECKING:
    import numpy as np
    from torch.distributed import TCPStore

    from hocket.actors.supervision.intake import Intake
    from hocket.runtime.comms.collectives import Group
    from hocket.runtime.comms.groups import Groups
    from hocket.runtime.devices.device import Device
    from hocket.runtime.execution.runner import Runner


class Shard:
    """Its life is `memory`, `open_store` (rank 0), `load`, `listen`, `serve`, `close`.

    In place of `serve`, a caller may plan the steps itself and await `forward`.
    """

    _device: "Device"
    _runner: "Runner"
    _settings: Settings
    _location: ShardLocation
    _stage: int
    _attention_rank: int
    _rank: int  # among that one's shards in its stage

    def __init__(self, secret: bytes, copier: Copier | None = None) -> None:
        self._listener = Listener(secret)
        self._mailbox = Mailbox()
        self._copier = copier or Copier()
        self._spans = Spans()
        self._transfers = Transfers(0)
        self._heartbeat_listener = Listener(secret)
        self._mesh = Mesh(secret)
        self._channel: Channel[Order] | None = None
        self._stores: dict[int | None, TCPStore] = {}
        self._groups: list[Group] = []
        self._intake: Intake | None = None

    async def memory(self, location: ShardLocation) -> Memory:
        from hocket.runtime.devices.device import measure_memory, release_memory

        if not hasattr(self, "_runner"):  # Afterwards, what torch has cached is the steps' own.
            release_memory()
        free, total = measure_memory(location.device)
        name = f"{location.device} of {location.host}"
        return Memory(name=name, free=free, total=total, neighbours=location.neighbours)

    async def open_store(self, link: int | None, host: str | None = None) -> Address:
        """Where a link's ranks meet, or with None this replica's own."""
        from hocket.runtime.comms.collectives import open_store

        host = host or self._location.host
        self._stores[link] = store = await off_loop(open_store, host)
        return host, store.port

    async def open_mesh(self, host: str, higher: range) -> dict[int, Address]:
        return await self._mesh.open(host, higher)

    async def join_mesh(self, lower: list[Address]) -> None:
        await self._mesh.join(lower)

    async def load(
        self, settings: Settings, index: int, location: ShardLocation, store: Address | None
    ) -> Budget:
        """Join the other shards, read the weights and test them. Returns the room for the pools."""
        from hocket.runtime.comms.collectives import set_nccl_variables
        from hocket.runtime.devices.device import open_device
        from hocket.runtime.execution.runner import Runner

        config = settings.config
        self._settings = settings
        self._location = location
        self._stage, self._attention_rank, self._rank = config.place_of(index)
        self._transfers = Transfers(settings.link_timeout, config.name)
        if location.nccl:  # Only a shard with a process of its own uses NCCL.
            # A trainer's tensors may come over a link while the replica's own groups are at work.
            concurrent = settings.role != "both" or config.shards > 1
            set_nccl_variables(timedelta(seconds=settings.link_timeout), concurrent)
        threads = location.threads and min(location.threads, settings.useful_threads)
        device = self._device = open_device(
            location.device, settings.dtype, threads, location.neighbours, config.batch_invariant
        )
        self._runner = await off_loop(Runner, settings, device, await self._join_groups(store))
        await self._runner.probe()
        await self._runner.warm_up()
        return self._runner.budget(location.neighbours, location.memory_share)

    async def _join_groups(self, store: Address | None) -> "Groups":
        from hocket.runtime.comms.collectives import join_group
        from hocket.runtime.comms.groups import Groups
        from hocket.runtime.comms.mesh import MeshGroup
        from hocket.runtime.comms.pipe import Pipe

        config = self._settings.config
        location = self._location
        stage = self._stage
        width = config.tensor_parallel_size
        first = self._attention_rank * width
        ours = first + self._rank  # within the stage

        async def join(name: str, place: int, size: int) -> "Group":
            nccl = location.device if location.nccl else None
            self._groups.append(
                await off_loop(join_group, store, place, size, location.host, nccl, name)
            )
            return self._groups[-1]

        async def join_in_stage(members: range) -> "Group":
            group = await join(f"stage {stage} {members}", members.index(ours), len(members))
            sockets = self._mesh.peers
            peers = {place: sockets[each] for place, each in enumerate(members) if each in sockets}
            return MeshGroup(group, peers) if peers else group

        tensor = await join_in_stage(range(first, first + width))
        exchange = await join_in_stage(range(self._rank, config.stage_shards, width))
        pipe = Pipe(stage)
        if stage:
            pipe.before = await join(f"pipe {stage} {ours}", 1, 2)
        if stage + 1 < config.pipeline_parallel_size:
            pipe.after = await join(f"pipe {stage + 1} {ours}", 0, 2)
        return Groups(tensor, exchange, pipe, config.batch_invariant)

    async def measure_channels(self, text: list[int]) -> "dict[int, np.ndarray]":
        """Between `load` and `listen`, on all shards at once."""
        return await self._runner.measure_channels(text)

    async def use_channels(self, channels: Channels) -> None:
        self._runner.use_channels(channels)

    async def listen(
        self, sizes: PoolSizes
    ) -> tuple[tuple[Address, Address], SplitPolicy, DraftPolicy | None]:
        """Allocate the pools. The addresses are those of the steps and of the heartbeat."""
        from hocket.runtime.execution import calibration

        await calibration.choose_split_layers(self._runner, self._settings)
        self._runner.prepare(sizes)
        split = await calibration.choose_split(self._runner, self._settings)
        drafts = await calibration.choose_drafts(self._runner, self._settings)
        if self._settings.trace:
            self._spans = self._runner.start_timeline()
        steps = await self._listener.open(self._location.host)
        heartbeat = await self._heartbeat_listener.open(self._location.host)
        return (steps, heartbeat), split, drafts

    async def spans(self) -> list[Span]:
        return self._spans.read()

    async def forward(self, step: Step) -> StepResult | None:
        """Launch a step in its turn. In the last stage, each rank's first shard has a result.

        The copy actor sends it to the scheduler. With no scheduler, it is returned instead.
        """
        async with self._mailbox.turn(step.number):
            launched = await self._runner.launch(step)
            if launched and self._copier.serving:
                await self._copier.post(launched)
                return None
        return await launched.read() if launched else None

    async def serve(self) -> None:
        """Run the scheduler's steps. This ends only by raising."""
        channel = self._channel = await self._listener.accept(Order, "the scheduler")
        heartbeat = await self._heartbeat_listener.accept(Order, "the scheduler")
        grammars = self._runner.sampler.grammars

        def answer(number: int, error: str) -> None:
            channel.send(Compiled(number, error))

        async def receive() -> None:
            while True:
                match await channel.receive():
                    case Step() as step:
                        await self.forward(step)
                    case Transfer() as transfer:
                        self._transfers.start(self._runner, transfer, channel.send)
                    case Compile(number, grammar):
                        if grammars:
                            grammars.compile(number, grammar, partial(answer, number))
                    case Discard(number):
                        if grammars:
                            grammars.discard(number)
                    case UnloadAdapter(number):
                        await self.unload_adapter(number)
                    case ping:
                        channel.send(ping)

        self._runner.report_progress(self._device.mark)  # Only the heartbeat clears the marks.
        with beating(heartbeat, self._device.advanced, self._settings.config.stuck_timeout):
            # The copier starts first, so that it is serving when the first step comes.
            await together(self._copier.serve(channel.send), receive())

    async def link(self, number: int, store: Address, other: EngineConfig, sending: bool) -> None:
        """Meet the shards of another replica, which has the `other` config, while steps go on."""
        from hocket.runtime.cache.transfer import Link
        from hocket.runtime.comms.collectives import join_group

        config = self._settings.config
        host = self._location.host
        nccl = self._location.device if self._location.nccl else None
        timeout = timedelta(seconds=self._settings.link_timeout)

        def sender_first(ours: int, theirs: int) -> tuple[int, int]:
            return (ours, theirs) if sending else (theirs, ours)

        def join(peer: int, pair: str) -> "Group":
            # Each stage meets the same one over there.
            name = f"{self._stage} {sender_first(self._attention_rank, peer)} {pair}"
            return join_group(store, 0 if sending else 1, 2, host, nccl, name, timeout)

        sizes = sender_first(config.tensor_parallel_size, other.tensor_parallel_size)
        pools = self._runner.target_pools
        ranks = sender_first(config.data_parallel_size, other.data_parallel_size)
        link = await off_loop(
            Link, pools, sizes, sending, self._rank, ranks, self._attention_rank, join
        )
        await self._transfers.add(number, link)

    async def unlink(self, number: int) -> None:
        await self._transfers.drop(number)
        self._stores.pop(number, None)

    async def load_adapter(self, number: int, adapter: Adapter, accepted: bool = False) -> None:
        """Check it against this shard's layers, and keep its slices in host memory."""
        assert self._runner.model.adapters
        await off_loop(self._runner.model.adapters.load, number, adapter, accepted)

    async def unload_adapter(self, number: int) -> None:
        assert self._runner.model.adapters
        self._runner.model.adapters.unload(number)

    async def weight_names(self) -> list[str]:
        return serving_names(self._runner.model.weights)

    async def stage_weights(self, part: object) -> object:
        """Check new weights and set them aside, while steps go on. See `Intake.take`."""
        from hocket.actors.supervision.intake import Intake

        weights = self._runner.model.weights
        self._intake = self._intake or Intake(weights, self._location, self._settings.link_timeout)
        return await self._intake.take(part)

    async def write_weights(self) -> None:
        assert self._intake
        await off_loop(self._runner.write_weights, self._intake.update)

    async def drop_staged_weights(self) -> None:
        if self._intake:
            await self._intake.drop()

    async def superseding_names(self) -> list[str] | None:
        return superseding_names(self._runner.model.weights, self._settings.model.tied)

    async def move_memory(self, move: Move, *args: int) -> None:
        """One move of a sleep or a wake."""
        await off_loop(move_memory, self._device, self._runner, move, *args)

    async def close(self) -> None:
        if intake := self._intake:
            self._intake = None
            await intake.close()
        self._listener.close()
        self._heartbeat_listener.close()
        self._mesh.close()
        if self._channel:
            self._channel.close()
        await asyncio.gather(*map(self.unlink, list(self._transfers.links)))
        groups = self._groups
        self._groups = []
        await asyncio.gather(*(off_loop(group.close) for group in groups))
        self._stores.clear()
        vars(self).pop("_device", None)
        if runner := vars(self).pop("_runner", None):
            from hocket.runtime.devices.device import release_memory

            vars(runner).clear()  # A cancelled step's traceback may still hold the runner itself.
            release_memory()
