"""Clients that stall or crowd in, and requests that must not be sent again. No engine is needed."""

import asyncio
import resource
import socket
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import openai
import pytest
import uvloop

from hocket import Client, FatalRequestError
from hocket.bench.server import free_port
from hocket.serve.http import HttpApp
from hocket.serve.ingress import Ingress
from hocket.serve.replies import Streamed, json_response
from hocket.serve.request_log import RequestLog
from tests.support.engines import until, whole

STALL = 0.5


def post(path, length):
    return f"POST {path} HTTP/1.1\r\nHost: h\r\nContent-Length: {length}\r\n\r\n".encode()


HALVES = {
    "nothing": b"",
    "headers": post("/slow", 2)[:30],
    "body": post("/slow", 500) + b'{"a',
    "refused body": post("/slow", 1 << 30) + b'{"a',
}


@pytest.fixture
async def site(monkeypatch):
    monkeypatch.setattr("hocket.serve.http.STALL_SECONDS", STALL)
    paths = []

    async def flood():
        while True:
            yield "x" * 2**20
            await asyncio.sleep(0)

    async def handle(call, _):
        paths.append(call.path)
        if call.path == "/flood":
            return Streamed(flood())
        if "file" in call.body:
            return json_response(call.body)
        if call.path == "/slow":
            await asyncio.sleep(2 * STALL)
            return json_response("done")
        raise FatalRequestError("the request keeps failing its replica")

    port = free_port()
    app = HttpApp(handle, lambda *_: None, RequestLog()).asgi()
    ingress = Ingress(app, "127.0.0.1", port)
    yield SimpleNamespace(port=port, app=app, ingress=ingress, paths=paths)
    await ingress.close()


async def send(site, data):
    reader, writer = await asyncio.open_connection("127.0.0.1", site.port)
    writer.write(data)
    return reader, writer


@pytest.mark.parametrize("trickle", [False, True])
async def test_a_half_sent_request_times_out(site, trickle):
    async def outcome(data):
        reader, writer = await send(site, data)
        reading = asyncio.create_task(reader.read())
        while not reading.done():
            if trickle and data:
                writer.write(b"a")
            await asyncio.wait([reading], timeout=STALL / 5)
        writer.close()
        with suppress(ConnectionError):
            return reading.result()
        return None

    # After a reply, silence is an idle connection's, which may last longer.
    halves = [data for name, data in HALVES.items() if trickle or name != "refused body"]
    async with asyncio.timeout(30):
        replies = await asyncio.gather(*map(outcome, halves))
    assert trickle or replies[2].startswith(b"HTTP/1.1 408")
    assert not site.paths


async def test_a_slow_reply_is_not_cut_but_a_second_half_request_is(site):
    reader, writer = await send(site, post("/slow", 2) + b"{}")
    assert (await reader.readuntil(b'"done"')).startswith(b"HTTP/1.1 200")
    writer.write(HALVES["headers"])
    assert await asyncio.wait_for(reader.read(), 30) == b""
    writer.close()


async def test_closing_waits_for_open_requests_but_not_for_stalled_clients(site):
    stalled = [await send(site, data) for data in [*HALVES.values(), post("/flood", 2) + b"{}"]]
    reader, writer = await send(site, post("/slow", 2) + b"{}")
    await until(lambda: len(site.paths) == 2)
    await asyncio.wait_for(site.ingress.close(), 30)
    assert (await reader.read()).endswith(b'"done"')
    for _, each in [*stalled, (reader, writer)]:
        each.close()


OFFER = b"Host: h\r\nConnection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n"
BODIES = {
    "sized": b'Content-Length: 10\r\n\r\n{"file":7}',
    "chunked": b'Transfer-Encoding: chunked\r\n\r\na\r\n{"file":7}\r\n0\r\n\r\n',
}


@pytest.mark.parametrize("piece", [1, 50, 1000])
@pytest.mark.parametrize("body", BODIES)
async def test_an_offer_of_http2_is_declined_and_the_body_is_read(site, monkeypatch, body, piece):
    monkeypatch.setattr("hocket.serve.http.STALL_SECONDS", 60)
    head = b"POST /echo HTTP/1.1\r\n" + OFFER
    data = head + BODIES[body] + head + b"Connection: close\r\n" + BODIES[body]
    reader, writer = await send(site, b"")
    for start in range(0, len(data), piece):
        writer.write(data[start : start + piece])
        await asyncio.sleep(0.001)
    replies = await asyncio.wait_for(reader.read(), 30)
    writer.close()
    assert replies.count(b"HTTP/1.1 200") == replies.count(b'{"file":7}') == 2


async def test_a_connect_is_refused_and_not_parsed_without_end(site):
    reader, writer = await send(site, b"CONNECT /echo HTTP/1.1\r\n" + OFFER + b"\r\n")
    assert (await asyncio.wait_for(reader.readline(), 30)).startswith(b"HTTP/1.1 4")
    writer.close()


@pytest.mark.parametrize("body", BODIES)
async def test_a_body_that_serves_proxy_drops_is_not_taken_for_none(site, monkeypatch, body):
    """The proxy has uvicorn's own protocol. Without its body, a sleep would be of level 1."""
    monkeypatch.setattr("hocket.serve.ingress._Connection", "httptools")
    proxy = SimpleNamespace(port=free_port())
    ingress = Ingress(site.app, "127.0.0.1", proxy.port)
    reader, writer = await send(proxy, b"POST /sleep HTTP/1.1\r\n" + OFFER + BODIES[body])
    reply = await asyncio.wait_for(reader.readuntil(b"}}"), 30)
    writer.close()
    await ingress.close()
    assert reply.startswith(b"HTTP/1.1 400")
    assert b"set the client to HTTP/1.1" in reply
    assert not site.paths


async def test_an_upgrade_header_alone_is_no_offer(site):
    head = b"POST /sleep?file=7 HTTP/1.1\r\nHost: h\r\nUpgrade: h2c\r\n"
    reader, writer = await send(site, head + b"Transfer-Encoding: chunked\r\n\r\n0\r\n\r\n")
    assert (await asyncio.wait_for(reader.readline(), 30)).startswith(b"HTTP/1.1 200")
    writer.close()


@pytest.fixture
def few_descriptors():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_a_crowd_is_accepted_in_few_turns_of_the_loop_and_past_the_usual_limit(few_descriptors):
    crowd = 320
    calls = []

    async def handle(call, _):
        calls.append(call)
        return json_response("done")

    async def count_turns(stack):
        port = free_port()
        ingress = Ingress(HttpApp(handle, lambda *_: None, RequestLog()).asgi(), "127.0.0.1", port)
        for _ in range(crowd):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            client.sendall(post("/", 2) + b"{}")
        turns = 0
        while len(calls) < crowd and turns < crowd:
            await asyncio.sleep(0)
            turns += 1
        await ingress.close()
        return turns

    with ExitStack() as stack:
        assert uvloop.run(count_turns(stack)) < crowd / 8


async def test_a_client_has_a_socket_for_each_of_its_requests(few_descriptors):
    async with Client("http://127.0.0.1:1", max_concurrency=1000):
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 1000


@pytest.mark.parametrize("name", ["timestamp_granularities", "timestamp_granularities[]"])
async def test_a_form_has_a_bodys_lists_and_leaves_out_its_nulls(site, monkeypatch, name):
    monkeypatch.setattr("hocket.serve.http.STALL_SECONDS", 60)
    body = {"file": b"abc", "prompt": None, name: ["segment"], "seed": 1}
    async with Client(f"http://127.0.0.1:{site.port}") as client:
        read = await client.post("/v1/audio/transcriptions", body)
    assert read == {"file": "YWJj", "timestamp_granularities": ["segment"], "seed": "1"}


async def test_no_client_sends_a_fatal_request_again(site, monkeypatch):
    monkeypatch.setattr("hocket.serve.http.STALL_SECONDS", 60)
    url = f"http://127.0.0.1:{site.port}"
    async with Client(url) as client:
        with pytest.raises(FatalRequestError, match="keeps failing"):
            await whole(client.generate([5]))
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="-") as api:
        with pytest.raises(openai.UnprocessableEntityError):
            await api.completions.create(model="m", prompt="hi")
    assert len(site.paths) == 2
