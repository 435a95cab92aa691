"""`hocket batch`."""

import argparse
import asyncio
import sys
import time
from contextlib import closing, suppress
from datetime import timedelta

from hocket.actors.tasks import off_loop, to_the_end, together
from hocket.batch.job import model_fingerprint, run_rows
from hocket.batch.requests import RequestFile
from hocket.batch.results import ResultFile
from hocket.batch.storage import Storage
from hocket.cli.flags import engine_config
from hocket.cli.terminal import note, show, started
from hocket.runtime.errors import EngineError

ROWS_REMAIN = 3


async def batch(arguments: argparse.Namespace) -> int:
    config = engine_config(arguments)
    try:
        requests = await off_loop(RequestFile, arguments.input)
        model, storage = await off_loop(model_fingerprint, config), Storage(arguments.output)
    except ImportError as error:  # fsspec names the package that a URL needs.
        raise ValueError(str(error)) from None
    with closing(storage):
        results = await off_loop(ResultFile, storage, requests, model)
        earlier = requests.count - results.remaining
        await off_loop(storage.save)  # An output that cannot be written shows before the work.
        try:
            if results.remaining:
                async with started(config) as engine:
                    ended = asyncio.Event()

                    async def run() -> None:
                        try:
                            await run_rows(engine, requests, results)
                        except EngineError as error:
                            note(f"hocket: {error}")
                        ended.set()

                    await together(run(), _attend(storage, results, ended))
        finally:
            storage.save(now=True)
    show(
        f"{requests.count} rows: {results.succeeded} succeeded, {results.refused} refused, "
        f"{results.remaining} left to retry ({earlier} were done before this run)\n"
    )
    return ROWS_REMAIN if results.remaining else 0


async def _attend(storage: Storage, results: ResultFile, ended: asyncio.Event) -> None:
    """Saves, and shows progress: in place on a terminal, and otherwise as a line now and then."""
    began, at_first, total = time.monotonic(), results.remaining, len(results.done)
    in_place = sys.stderr.isatty()
    while not ended.is_set():
        with suppress(TimeoutError):
            await asyncio.wait_for(ended.wait(), 0.5 if in_place else 5)
        await to_the_end(asyncio.to_thread(storage.save))
        rate = (at_first - results.remaining) / (time.monotonic() - began)
        left = timedelta(seconds=round(results.remaining / rate)) if rate else "unknown time"
        line = f"{total - results.remaining}/{total} rows, {rate:.1f} a second, {left} left"
        end = "\r" if in_place and not ended.is_set() else "\n"
        print(line.ljust(60 * in_place), end=end, file=sys.stderr, flush=True)
