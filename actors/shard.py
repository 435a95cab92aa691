"""The shard actor: owns one device and one rank's part of the model.

torch is imported inside the methods, so that a driver can name this class without loading it.
"""

import asyncio
import time
from datetime import timedelta
from typing import TYPE_CHECKING

from hocket.actors.channel import Address, Channel, Listener, Mesh
from hocket.actors.copier import Copier
from hocket.actors.hosts.host import Seat
from hocket.actors.mailbox import Mailbox
from hocket.actors.tasks import off_loop, together
from hocket.actors.transfers import Transfers
from hocket.models.checkpoint import Checkpoint
from hocket.models.pieces import Piece
from hocket.runtime.messages import Busy, Order, Step, Transfer
from hocket.runtime.scheduling.split import SplitPolicy
from hocket.runtime.settings import Settings
from hocket.runtime.trace import Span, Spans

if TYPE_CHECKING:
    from torch.distributed import TCPStore

    from hocket.models.update import Update
    from hocket.runtime.execution.collectives import Group
    from hocket.runtime.execution.runner import Runner


class Shard:
    """Its life is `open_store` (rank 0), `load`, `listen`, `serve`, `close`."""

    _runner: "Runner"
    _settings: Settings
    _seat: Seat

    def __init__(self, secret: bytes) -> None:
        self._listener, self._mailbox, self._copier = Listener(secret), Mailbox(), Copier()
        self._spans, self._transfers = Spans(), Transfers(0)
        self._mesh = Mesh(secret)
        self._channel: Channel[Order] | None = None
        self._stores: dict[int | None, TCPStore] = {}
        self._group: Group | None = None
        self._update: Update | None = None
        self._next_report = 0.0

    async def open_store(self, link: int | None, host: str | None = None) -> Address:
        """Where a link's ranks meet, or with None this replica's own."""
        from hocket.runtime.execution.collectives import open_store

        host = host or self._seat.host
        self._stores[link] = store = await off_loop(open_store, host)
        return host, store.port

    async def open_mesh(self, host: str, higher: range) -> dict[int, Address]:
        return await self._mesh.open(host, higher)

    async def join_mesh(self, lower: list[Address]) -> None:
        await self._mesh.join(lower)

    async def load(self, settings: Settings, rank: int, seat: Seat, store: Address | None) -> int:
        """Join the other ranks and read the weights. Returns how many KV pages would fit."""
        from hocket.runtime.execution.collectives import join_group
        from hocket.runtime.execution.device import open_device
        from hocket.runtime.execution.mesh import MeshGroup
        from hocket.runtime.execution.runner import Runner

        self._settings, self._seat = settings, seat
        self._transfers = Transfers(2 * settings.config.stuck_timeout)
        threads = seat.threads and min(seat.threads, settings.useful_threads)
        device = open_device(seat.device, settings.dtype, threads)
        size, nccl = settings.config.tensor_parallel_size, seat.device if seat.nccl else None
        self._group = await off_loop(join_group, store, rank, size, seat.host, nccl)
        if self._mesh.peers:
            self._group = MeshGroup(self._group, self._mesh.peers)
        self._runner = await off_loop(Runner, settings, device, self._group)
        await self._runner.warm_up()
        return self._runner.affordable_pages(seat.neighbours)

    async def listen(self, pages: int) -> tuple[Address, SplitPolicy]:
        from hocket.runtime.execution.calibration import choose_policy

        self._runner.prepare(pages)
        policy = await choose_policy(self._runner, self._settings)
        if self._settings.trace:
            self._spans = self._runner.start_timeline()
        self._runner.report_progress(self._report_progress)
        return await self._listener.open(self._seat.host), policy

    async def spans(self) -> list[Span]:
        return self._spans.read()

    async def forward(self, step: Step) -> None:
        """Launch a step in its turn. Its result goes to the scheduler through the copy actor."""
        async with self._mailbox.turn(step.number):
            if launched := await self._runner.launch(step):
                await self._copier.post(launched)

    async def serve(self) -> None:
        """Run the scheduler's steps. This ends only by raising."""
        channel = self._channel = await self._listener.accept(Order, "the scheduler")

        async def receive() -> None:
            while True:
                match await channel.receive():
                    case Step() as step:
                        await self.forward(step)
                    case Transfer() as transfer:
                        self._transfers.start(self._runner, transfer, channel.send)
                    case ping:
                        channel.send(ping)

        await together(receive(), self._copier.serve(channel.send))

    def _report_progress(self) -> None:
        if self._channel and time.monotonic() > self._next_report:
            self._next_report = time.monotonic() + self._settings.config.stuck_timeout / 10
            self._channel.send(Busy())

    async def link(
        self, number: int, store: Address, sizes: tuple[int, int], sending: bool
    ) -> None:
        """Meet the shards of another replica, while steps go on. `sizes` has the sender's first."""
        from hocket.runtime.execution.collectives import join_group
        from hocket.runtime.execution.transfer import Link

        seat, timeout = self._seat, timedelta(seconds=2 * self._settings.config.stuck_timeout)

        def join(name: str, side: int) -> "Group":
            return join_group(
                store, side, 2, seat.host, seat.device if seat.nccl else None, name, timeout
            )

        assert self._group is not None
        rank, spec = self._group.rank, self._settings.spec
        await self._transfers.add(number, await off_loop(Link, spec, sizes, sending, rank, join))

    async def unlink(self, number: int) -> None:
        await self._transfers.drop(number)
        self._stores.pop(number, None)

    async def stage_weights(self, part: Checkpoint | list[Piece] | None) -> None:
        """Check new weights and set them aside, while steps go on. None says that all have come."""
        from hocket.models.update import Update

        update = self._update = self._update or Update(self._runner.weights)
        await (off_loop(update.check) if part is None else off_loop(update.add, part))

    async def write_weights(self) -> None:
        await off_loop(self._runner.write_weights, self._update)

    async def drop_staged_weights(self) -> None:
        update, self._update = self._update, None
        if update:
            await off_loop(update.close)

    async def close(self) -> None:
        self._listener.close()
        self._mesh.close()
        if self._channel:
            self._channel.close()
        await asyncio.gather(*map(self.unlink, list(self._transfers.links)))
        if group := vars(self).pop("_group", None):
            await off_loop(group.close)
        self._stores.clear()
        if runner := vars(self).pop("_runner", None):
            from hocket.runtime.execution.device import release_memory

            vars(runner).clear()  # A cancelled step's traceback may still hold the runner itself.
            release_memory()
