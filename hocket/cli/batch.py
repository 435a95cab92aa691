"""`hocket batch`."""

import argparse
import asyncio
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, suppress
from datetime import timedelta

import msgspec

from hocket.actors.tasks import off_loop, together
from hocket.batch.identity import Identity, JobIdentity
from hocket.batch.job import Backend, EngineBackend, run_rows
from hocket.batch.opening import open_input, open_output
from hocket.batch.requests import RequestFile
from hocket.batch.results import ResultFile
from hocket.batch.server import Server, ServerIdentity
from hocket.batch.storage import Storage
from hocket.cli.flags import api_key, engine_config, is_url
from hocket.cli.terminal import note, progress, show, started
from hocket.models.weights.scratch import remove_abandoned
from hocket.runtime.config import EngineConfig
from hocket.runtime.errors import EngineError

ROWS_REMAIN = 3

Start = Callable[[ResultFile], AbstractAsyncContextManager[Backend]]


async def batch(arguments: argparse.Namespace) -> int:
    config = None if is_url(arguments) else job_config(arguments)
    remove_abandoned()
    with ExitStack() as stack:
        with progress():
            requests = await open_input(arguments.input, stack)
            if config is None:
                identity, start = await _on_a_server(arguments, requests)
            else:
                identity, start = await _on_an_engine(config, requests)
            storage = await open_output(arguments.output, stack)
            results = await off_loop(ResultFile, storage, identity, requests.count)
            await storage.begin()
        earlier = requests.count - results.remaining
        try:
            if results.remaining:
                async with start(results) as backend:
                    await _run(backend, requests, results, storage)
        finally:
            await storage.finish(interrupted=isinstance(sys.exception(), asyncio.CancelledError))
    show(
        f"{requests.count} rows: {results.succeeded} succeeded, {results.refused} refused, "
        f"{results.remaining} left to retry ({earlier} were done before this run)\n"
    )
    if results.remaining:
        return ROWS_REMAIN
    if not results.succeeded:
        raise ValueError(f"no row succeeded; {results.first_refusal}")
    return 0


def job_config(arguments: argparse.Namespace) -> EngineConfig:
    """A job fills the free GPUs, unless it is told otherwise."""
    return engine_config(argparse.Namespace(**{"replicas": "auto"} | vars(arguments)))


async def _on_an_engine(config: EngineConfig, requests: RequestFile) -> tuple[JobIdentity, Start]:
    identity = await off_loop(Identity, config, requests.fingerprint)

    @asynccontextmanager
    async def start(results: ResultFile) -> AsyncIterator[Backend]:
        # Rows may name the model by a path that it has moved from.
        adapters = config.lora_modules or {}
        names = (name for name in results.model_names if name not in adapters)
        name = next(names, config.served_model_name)
        async with started(msgspec.structs.replace(config, served_model_name=name)) as engine:
            identity.bind(engine.weights.digests, engine.loras)
            yield EngineBackend(engine)

    return identity, start


async def _on_a_server(
    arguments: argparse.Namespace, requests: RequestFile
) -> tuple[JobIdentity, Start]:
    server = Server(arguments.model, api_key(arguments))
    default = vars(arguments).get("served_model_name")
    cards = await server.cards(await off_loop(requests.models), default)
    identity = ServerIdentity(cards, requests.fingerprint, server.unavailable.values())
    return identity, lambda _: server.backend(cards)


async def _run(
    backend: Backend, requests: RequestFile, results: ResultFile, storage: Storage
) -> None:
    ended = asyncio.Event()

    async def run() -> None:
        try:
            await run_rows(backend, requests, results)
        except EngineError as error:
            note(f"hocket: {error}")
        ended.set()

    await together(run(), _attend(storage, results, ended))


async def _attend(storage: Storage, results: ResultFile, ended: asyncio.Event) -> None:
    """Saves, and shows progress: in place on a terminal, and otherwise as a line now and then."""
    began = time.monotonic()
    at_first = results.remaining
    total = len(results.done)
    in_place = sys.stderr.isatty()
    while not ended.is_set():
        with suppress(TimeoutError):
            await asyncio.wait_for(ended.wait(), 0.5 if in_place else 5)
        await storage.save_if_due()
        rate = (at_first - results.remaining) / (time.monotonic() - began)
        left = timedelta(seconds=round(results.remaining / rate)) if rate else "unknown time"
        line = f"{total - results.remaining}/{total} rows, {rate:.1f} a second, {left} left"
        end = "\r" if in_place and not ended.is_set() else "\n"
        print(line.ljust(60) if in_place else line, end=end, file=sys.stderr, flush=True)
