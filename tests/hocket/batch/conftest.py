from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from hocket.batch import job as feeding
from hocket.cli import batch
from hocket.engine.resolve import read_version
from hocket.runtime.errors import InvalidRequestError
from tests.support.batches import Job


@pytest.fixture
def job(llama, tmp_path, capsys):
    return Job(llama, tmp_path, capsys)


@pytest.fixture
def echo(monkeypatch):
    """Jobs get an engine that starts at once and repeats each prompt. `answered` lists them."""

    @asynccontextmanager
    async def started(config):
        yield SimpleNamespace(
            weights=read_version(config), loras={}, capacity=1, check=lambda: None, config=config
        )

    async def answer(url, body, seed):
        if "model" in body:
            raise InvalidRequestError("model: is not served here")
        echo.answered.append(body["prompt"])
        await echo.on_answer()
        return {"choices": [{"text": body["prompt"]}]}

    async def nothing():
        pass

    echo = SimpleNamespace(answered=[], on_answer=nothing)
    monkeypatch.setattr(batch, "started", started)
    monkeypatch.setattr(feeding, "Service", lambda *_, **__: SimpleNamespace(answer=answer))
    return echo
