"""Batch jobs, from file to file."""

import json
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

from hocket import Engine
from hocket.batch.identity import Identity
from hocket.batch.job import EngineBackend, run_rows
from hocket.batch.requests import RequestFile
from hocket.batch.results import ResultFile
from hocket.batch.storage import Storage


def write_requests(
    path: Path, bodies: Iterable[dict[str, Any]], url: str = "/v1/completions", prefix: str = ""
) -> None:
    """A batch job's input. Each row's id is its number, after the `prefix`."""
    with path.open("w") as file:
        for number, body in enumerate(bodies):
            row = {"custom_id": f"{prefix}{number}", "url": url, "body": body}
            print(json.dumps(row), file=file)


async def run_batch(engine: Engine, source: Path, target: Path) -> int:
    """What `hocket batch` does besides starting its engine. Returns the rows that succeeded."""
    requests = RequestFile(str(source))
    identity = Identity(engine.config, requests.fingerprint)
    with closing(Storage(str(target))) as storage:
        results = ResultFile(storage, identity, requests.count)
        await storage.begin()
        identity.bind(engine.weights.digests, engine.loras)
        await run_rows(EngineBackend(engine), requests, results)
        await storage.finish(interrupted=False)
    return results.succeeded
