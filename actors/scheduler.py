"""The scheduler actor: joins the scheduler's state machine to the engine and the shards."""

import asyncio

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
    StepResult,
)
from hocket.runtime.scheduling.limits import Limits
from hocket.runtime.scheduling.scheduler import Scheduler
from hocket.runtime.trace import Span, Spans, host_mark


class SchedulerActor:
    """Its life is `listen`, `serve`, `close`."""

    _scheduler: Scheduler
    _spans: Spans | None

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._listener = Listener(secret)
        self._shards: list[Channel[Answer]] = []
        self._heartbeats: list[Channel[Answer]] = []
        self._engine: Channel[Command] | None = None
        self._changed = asyncio.Event()
        self._queries = 0
        self._pongs = 0
        self._moved: dict[int, list[bool]] = {}

    async def listen(
        self, limits: Limits, shards: list[tuple[Address, Address]], host: str, traced: bool
    ) -> Address:
        self._scheduler = Scheduler(limits)
        self._spans = Spans() if traced else None
        for rank, (steps, heartbeat) in enumerate(shards):
            name = f"shard {rank}"
            self._shards.append(await Channel.connect(steps, self._secret, Answer, name))
            self._heartbeats.append(await Channel.connect(heartbeat, self._secret, Answer, name))
        return await self._listener.open(host)

    async def serve(self) -> None:
        """This ends only by raising."""
        engine = self._engine = await self._listener.accept(Command, "the engine")
        answers = [
            self._receive_answers(shard, engine) for shard in self._shards + self._heartbeats
        ]
        await together(self._receive_commands(engine), self._plan(engine), *answers)

    async def spans(self) -> list[Span]:
        return self._spans.read() if self._spans else []

    async def close(self) -> None:
        self._listener.close()
        for channel in filter(None, [self._engine, *self._shards, *self._heartbeats]):
            channel.close()

    async def _receive_commands(self, engine: Channel[Command]) -> None:
        while True:
            match await engine.receive():
                case Request() as request:
                    self._scheduler.add(request)
                case Abort(request_id):
                    self._scheduler.end(request_id)
                case Move() as move:
                    self._broadcast(self._scheduler.move(move))
                case CancelMove(request_id):
                    self._scheduler.cancel_move(request_id)
                case Ping() as ping:
                    if not self._scheduler.stepping:  # If it is, only progress proves it alive.
                        self._broadcast(ping)
                case _:
                    self._queries += 1
            self._changed.set()

    def _broadcast(self, order: Order) -> None:
        for shard in self._shards:
            shard.send(order)

    async def _receive_answers(self, shard: Channel[Answer], engine: Channel[Command]) -> None:
        while True:
            match await shard.receive():
                case StepResult() as result:
                    began = host_mark()
                    engine.send(self._scheduler.commit(result))
                    if self._spans:
                        self._spans.add("scheduler", f"commit {result.number}", began, host_mark())
                case Compiled() as answer:
                    self._scheduler.compiled(answer)
                case Moved(number, whole):
                    self._moved.setdefault(number, []).append(whole)
                    if len(self._moved[number]) == len(self._shards):
                        arrived = self._scheduler.moved(number, all(self._moved.pop(number)))
                        engine.send(arrived or [])
                case Ping():
                    self._pongs += 1
                    if self._pongs % len(self._shards) == 0:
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
            while step := self._scheduler.plan():
                self._broadcast(step)
                if self._spans:
                    ended = host_mark()
                    self._spans.add("scheduler", f"plan {step.number}", began, ended)
                    began = ended
            for order in self._scheduler.orders:
                self._broadcast(order)
            for report in self._scheduler.reports:
                engine.send(report)
            self._scheduler.orders.clear()
            self._scheduler.reports.clear()
            # To a caller whose last stream has ended the engine is idle, so it must look idle.
            while self._queries and not self._scheduler.settling:
                self._queries -= 1
                engine.send(self._scheduler.counters())
