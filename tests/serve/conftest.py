from types import SimpleNamespace

import aiohttp
import openai
import pytest

from hocket import Client
from tests.support.checkpoints import edited
from tests.support.engines import is_idle, stats_when
from tests.support.servers import serving


@pytest.fixture(scope="session")
def server(llama, tmp_path_factory):
    """One real server for this folder, with a context so long that a request outlasts a test."""
    folder = tmp_path_factory.mktemp("served")
    model, log = edited(llama, folder / "model", max_position_embeddings=65536), folder / "log"
    flags = "--served-model-name tiny --device cpu --max-num-seqs 4 --max-waiting-seqs 12"
    flags += " --max-num-batched-tokens 64 --api-key user"
    with serving(model, log, *flags.split(), HOCKET_ADMIN_KEY="admin") as (process, url):
        yield SimpleNamespace(process=process, url=url, log=log)


@pytest.fixture
async def client(server):
    async with Client(server.url, "user") as client:
        yield client
        await stats_when(client, is_idle)


@pytest.fixture
async def api(server, client):
    async with openai.AsyncOpenAI(
        base_url=f"{server.url}/v1", api_key="user", max_retries=0
    ) as api:
        yield api


@pytest.fixture
async def http(server, client):
    async with aiohttp.ClientSession(server.url, headers={"Authorization": "Bearer user"}) as http:
        yield http
