import aiohttp
import pytest

from tests.support.scripted import scripted_site, scripter


@pytest.fixture(scope="module")
async def site(tiny, tmp_path_factory):
    async with scripted_site(tiny("spare_rows"), tmp_path_factory.mktemp("scripted")) as site:
        yield site


@pytest.fixture
def script(site, monkeypatch):
    return scripter(site.tokenizer, monkeypatch)


@pytest.fixture
async def post(site):
    """The status and the JSON."""

    async def post(path, **body):
        async with http.post(path, json=body) as reply:
            return reply.status, await reply.json()

    async with aiohttp.ClientSession(site.url) as http:
        yield post
