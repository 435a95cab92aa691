"""The scheduler actor: joins each attention rank's scheduler to the engine and the shards."""

import asyncio
from dataclasses import dataclass, field

from hocket.actors.channel import Address, Channel, Listener
from hocket.actors.tasks import together
from hocket.runtime.messages import (
    Abort,
    Answer,
    Busy,
    CancelMove,
    Command,
    Compiled,
    Move,
    Moved,
    Order,
    Ping,
    Request,
    Started,
    StepResult,
    UnloadAdapter,
)
from hocket.runtime.scheduling.limits import Limits
from hocket.runtime.scheduling.ranks import plan_steps, settling, total_counters
from hocket.runtime.scheduling.scheduler import Scheduler
from hocket.runtime.scheduling.split import SplitPolicy
from hocket.runtime.trace import Span, Spans, host_mark


@dataclass
class _Rank:
    """An attention rank, and its shards in every stage."""

    scheduler: Scheduler
    shards: list[Channel[Answer]] = field(default_factory=list)
    moved: dict[int, list[bool]] = field(default_factory=dict)  # by transfer: the answers so far

    def send(self, order: Order) -> None:
        for shard in self.shards:
            shard.send(order)


class SchedulerActor:
    """Its life is `listen`, `serve`, `close`."""

    _split: SplitPolicy
    _spans: Spans | None

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._listener = Listener(secret)
        self._ranks: list[_Rank] = []
        self._channels: dict[Channel[Answer], _Rank] = {}  # of steps and of heartbeats
        self._engine: Channel[Command] | None = None
        self._changed = asyncio.Event()
        self._queries = 0
        self._pongs = 0

    @property
    def _schedulers(self) -> list[Scheduler]:
        return [rank.scheduler for rank in self._ranks]

    async def listen(
        self, limits: Limits, shards: list[tuple[int, Address, Address]], host: str, traced: bool
    ) -> Address:
        """Given each shard's attention rank, and the addresses of its steps and its heartbeat."""
        self._ranks = [_Rank(Scheduler(limits)) for _ in range(limits.attention_ranks)]
        self._split = limits.split
        self._spans = Spans() if traced else None
        for index, (number, steps, heartbeat) in enumerate(shards):
            rank = self._ranks[number]
            rank.shards.append(await self._connect(steps, rank, index))
            await self._connect(heartbeat, rank, index)
        return await self._listener.open(host)

    async def serve(self) -> None:
        """This ends only by raising."""
        engine = self._engine = await self._listener.accept(Command, "the engine")
        answers = [
            self._receive_answers(shard, rank, engine) for shard, rank in self._channels.items()
        ]
        await together(self._receive_commands(engine), self._plan(engine), *answers)

    async def spans(self) -> list[Span]:
        return self._spans.read() if self._spans else []

    async def close(self) -> None:
        self._listener.close()
        for channel in filter(None, [self._engine, *self._channels]):
            channel.close()

    async def _connect(self, address: Address, rank: _Rank, index: int) -> Channel[Answer]:
        channel: Channel[Answer]
        channel = await Channel.connect(address, self._secret, Answer, f"shard {index}")
        self._channels[channel] = rank
        return channel

    async def _receive_commands(self, engine: Channel[Command]) -> None:
        while True:
            match await engine.receive():
                case Request() as request:
                    self._schedulers[request.attention_rank].add(request)
                case Abort(request_id):
                    for scheduler in self._schedulers:
                        scheduler.end(request_id)
                case Move() as move:
                    rank = next(rank for rank in self._ranks if move.id in rank.scheduler)
                    rank.send(rank.scheduler.move(move))
                case CancelMove(request_id):
                    for scheduler in self._schedulers:
                        scheduler.cancel_move(request_id)
                case UnloadAdapter() as unload:
                    for rank in self._ranks:
                        rank.send(unload)
                case Ping() as ping:
                    # While steps are in flight, only progress proves the replica alive.
                    if not any(scheduler.stepping for scheduler in self._schedulers):
                        for rank in self._ranks:
                            rank.send(ping)
                case _:
                    self._queries += 1
            self._changed.set()

    async def _receive_answers(
        self, shard: Channel[Answer], rank: _Rank, engine: Channel[Command]
    ) -> None:
        scheduler = rank.scheduler
        while True:
            match await shard.receive():
                case StepResult() as result:
                    began = host_mark()
                    engine.send(scheduler.commit(result))
                    if self._spans:
                        self._spans.add("scheduler", f"commit {result.number}", began, host_mark())
                case Compiled() as answer:
                    scheduler.compiled(answer)
                case Moved(number, whole):
                    rank.moved.setdefault(number, []).append(whole)
                    if len(rank.moved[number]) == len(rank.shards):
                        engine.send(scheduler.moved(number, all(rank.moved.pop(number))) or [])
                case Ping():
                    self._pongs += 1
                    if self._pongs % (len(rank.shards) * len(self._ranks)) == 0:
                        engine.send([])
                case Busy():
                    engine.send([])
            self._changed.set()

    async def _plan(self, engine: Channel[Command]) -> None:
        """A task of its own, so that all the messages that arrive together share a step."""
        while True:
            await self._changed.wait()
            self._changed.clear()
            began = host_mark()
            while steps := plan_steps(self._schedulers, self._split):
                for rank, step in zip(self._ranks, steps, strict=True):
                    rank.send(step)
                if self._spans:
                    ended = host_mark()
                    self._spans.add("scheduler", f"plan {steps[0].number}", began, ended)
                    began = ended
            for rank in self._ranks:
                for order in rank.scheduler.orders:
                    rank.send(order)
                for report in rank.scheduler.reports:
                    engine.send(report)
                if rank.scheduler.started:
                    engine.send(Started(rank.scheduler.started))
                rank.scheduler.started = []
                rank.scheduler.orders.clear()
                rank.scheduler.reports.clear()
            # To a caller whose last stream has ended the engine is idle, so it must look idle.
            while self._queries and not settling(self._schedulers):
                self._queries -= 1
                engine.send(total_counters(self._schedulers))
