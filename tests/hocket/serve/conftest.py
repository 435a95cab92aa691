import aiohttp
import openai
import pytest

from hocket import Client
from tests.support.engines import is_idle, stats_when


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
