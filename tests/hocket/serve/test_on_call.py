"""What a server's log and metrics say, and how it meets proxies, browsers and scrapers."""

import asyncio
import json
import logging
import re
import shlex
import socket
from pathlib import Path
from unittest.mock import AsyncMock

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from hocket import Client, RequestTimeoutError
from hocket.serve.calls import Call
from hocket.serve.replies import answer
from hocket.serve.request_log import RequestLog
from tests.support.engines import greedy, is_idle, kill, running, stats_when, until, whole
from tests.support.sites import listening

DASHBOARD = Path(__file__).parents[3] / "docs/examples/grafana.json"
SECRET = "my-secret-text"
ENDLESS = {"prompt": [5], "max_tokens": 60_000, "ignore_eos": True}


async def samples(http):
    async with http.get("/metrics") as reply:
        families = text_string_to_metric_families(await reply.text())
    return [sample for family in families for sample in family.samples]


async def value(http, name, **labels):
    found = await samples(http)
    return sum(s.value for s in found if s.name == name and labels.items() <= s.labels.items())


async def logged(server, request_id):
    """The fields of that request's one line."""

    def lines():
        return re.findall(rf"request_id=\"?{request_id}.*", server.log.read_text())

    await until(lines)
    (line,) = lines()
    return dict(field.split("=", 1) for field in shlex.split(line))


async def test_each_request_has_a_line_with_its_id_and_counts_and_never_its_text(server, http):
    body = {"prompt": SECRET, "max_tokens": 3, "n": 2, "ignore_eos": True}
    async with http.post("/v1/completions", json=body) as reply:
        usage = (await reply.json())["usage"]
    line = await logged(server, reply.headers["X-Request-Id"])
    assert (line["status"], line["model"], line["finished"]) == ("200", "tiny", "length:2")
    assert int(line["completion_tokens"]) == usage["completion_tokens"] == 6
    assert int(line["prompt_tokens"]) == 2 * usage["prompt_tokens"]
    times = [float(line[name]) for name in ("queue_seconds", "first_token_seconds", "seconds")]
    assert times == sorted(times)

    forged = 'mine" status=200'
    for body in {"prompt": "a", SECRET: 1}, {"prompt": "a", "model": SECRET}, {"prompt": [SECRET]}:
        forged = "x" + forged
        headers = {"X-Request-Id": forged}
        async with http.post(f"/v1/completions?{SECRET}", json=body, headers=headers) as reply:
            assert reply.headers.getall("X-Request-Id") == [forged]
        line = await logged(server, forged.partition('"')[0])
        assert (line["request_id"], line["status"]) == (forged, str(reply.status))
    async with http.get("/%1b[2J%0d", headers={"X-Request-Id": "odd"}):
        assert (await logged(server, "odd"))["status"] == "404"
    assert not re.search(f"{SECRET}|\x1b", server.log.read_text())


async def test_refused_and_abandoned_requests_are_counted_and_logged(server, http, client):
    async def counts():
        statuses = [
            await value(http, "hocket_requests_total", status=s) for s in ("400", "401", "499")
        ]
        return [*statuses, await value(http, "hocket_finished_total", reason="abort")]

    before = await counts()
    for index in range(10):
        async with http.post("/v1/completions", json={"prompt": []}):
            pass
        async with http.post("/v1/completions", json={}, headers={"Authorization": "Bearer no"}):
            pass
        headers = {"X-Request-Id": f"left-{index}"}
        async with http.post("/v1/completions", json=ENDLESS | {"stream": True}, headers=headers):
            pass
        line = await logged(server, f"left-{index}")
        assert (line["status"], line["finished"]) == ("499", "abort:1")
        assert int(line["completion_tokens"]) > 0
    assert [now - then for now, then in zip(await counts(), before, strict=True)] == [10] * 4
    assert (await client.stats()).requests["499"] >= 10


async def test_the_histograms_have_a_value_for_each_sequence(http, client):
    names = "queue_seconds", "request_seconds", "prompt_length_tokens", "completion_length_tokens"

    async def read():
        counts = [await value(http, f"hocket_{name}_count") for name in names]
        return [*counts, *[await value(http, f"hocket_{name}_sum") for name in names[2:]]]

    before = await read()
    await client.complete([[5] * 7] * 3, greedy(2, n=2))
    growth = [now - then for now, then in zip(await read(), before, strict=True)]
    assert growth == [6, 6, 6, 6, 42, 12]


async def test_the_dashboard_asks_only_for_what_the_metrics_have(http):
    labels = {}
    for sample in await samples(http):
        labels.setdefault(sample.name, set()).update(sample.labels)
    targets = [t for panel in json.loads(DASHBOARD.read_text())["panels"] for t in panel["targets"]]
    assert len(targets) > 20
    for target in targets:
        query = target["expr"]
        selectors = re.findall(r"\$\{prefix\}(\w+)\{(\w+)=", query)
        grouped = {name for by in re.findall(r"by \((.*?)\)", query) for name in by.split(", ")}
        assert selectors and set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])) <= grouped
        for name, label in selectors:
            assert {label, *grouped} <= labels[f"hocket_{name}"], query
            assert name.endswith(("_total", "_bucket")) == bool(
                re.search(r"(rate|increase)\(", query)
            )


@pytest.mark.parametrize(
    ("accept", "expected"),
    [
        ("*/*", "text/plain; version=0.0.4"),
        ("text/plain;version=0.0.4", "text/plain; version=0.0.4"),
        ("application/openmetrics-text;version=1.0.0", "application/openmetrics-text"),
    ],
)
async def test_a_scraper_gets_the_format_that_it_asks_for(http, accept, expected):
    async with http.get("/metrics", headers={"Accept": accept}) as reply:
        assert reply.headers["Content-Type"].startswith(expected)
        assert (await reply.text()).endswith("# EOF\n") == ("openmetrics" in accept)


@pytest.fixture(scope="module")
async def engine(llama):
    async with running(llama) as engine:
        yield engine


async def test_a_stream_that_waits_is_kept_alive_and_a_client_still_times_out(engine, monkeypatch):
    monkeypatch.setattr("hocket.serve.replies.KEEP_ALIVE_SECONDS", 0.02)
    body = {"prompt": [5], "max_tokens": 2, "stream": True}
    async with (
        listening(engine) as site,
        aiohttp.ClientSession(site.url) as http,
        Client(site.url) as patient,
        Client(site.url, timeout=0.2) as hasty,
    ):
        async with engine._lifecycle.running.streams.paused():
            waiting = asyncio.create_task(whole(patient.generate([5], greedy(2))))
            reply = await http.post("/v1/completions", json=body)
            assert reply.headers["X-Accel-Buffering"] == "no"
            assert await reply.content.readuntil(b"\n\n") == b": keep-alive\n\n"
            with pytest.raises(RequestTimeoutError, match=r"timeout of 0\.2 seconds"):
                await whole(hasty.generate([5]))
            with pytest.raises(RequestTimeoutError):
                await hasty.embed([[5]])
        assert (await reply.read()).endswith(b"data: [DONE]\n\n")
        assert len((await waiting).token_ids) == 2


@pytest.mark.parametrize("origins", [(), ("https://a.example",), ("*",)])
async def test_a_browser_is_let_in_only_from_the_allowed_origins(engine, origins):
    asked = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    async with listening(engine, origins=origins) as site, aiohttp.ClientSession(site.url) as http:
        for origin in "https://a.example", "https://b.example":
            is_allowed = origin in origins or "*" in origins
            async with http.options("/v1/completions", headers=asked | {"Origin": origin}) as reply:
                assert (reply.status == 200) == is_allowed
            async with http.post("/v1/completions", json={}, headers={"Origin": origin}) as reply:
                assert ("Access-Control-Allow-Origin" in reply.headers) == is_allowed


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_every_ipv6_address_means_ipv4_too(monkeypatch):
    from hocket.serve.ingress import bind

    monkeypatch.setattr(socket.socket, "listen", lambda *_: None)  # Nobody may connect to it.
    with bind("::", 0) as bound:
        assert bound.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY) == 0


async def test_a_restart_is_counted_and_a_failed_stream_is_logged_as_one(llama, caplog):
    caplog.set_level(logging.INFO, "hocket")
    async with (
        running(llama) as engine,
        listening(engine) as site,
        aiohttp.ClientSession(site.url) as http,
        Client(site.url) as client,
    ):
        kill(engine)
        await stats_when(engine, lambda stats: stats.replica_restarts and stats.shards)
        assert await value(http, "hocket_replica_restarts_total") == 1
        router = engine._lifecycle.running.supervisor.router
        body = {"prompt": [5], "max_tokens": 400, "ignore_eos": True, "stream": True}
        async with http.post("/v1/completions", json=body) as reply:
            router._fail(*router._routes.values(), "it broke")
            assert (reply.status, b"it broke" in await reply.read()) == (200, True)
        assert (await stats_when(client, is_idle)).requests == {"503": 1}
        assert (await client.stats()).finished == {"error": 1}
    assert "status=503 error=engine_error" in caplog.text


async def test_an_internal_error_is_logged_by_its_types_and_frames_alone(caplog):
    async def handler(call, _):
        raise RuntimeError(call.body["prompt"]) from KeyError(call.body["prompt"])

    log = RequestLog()
    await answer(handler, Call("a", "POST", "/", {}, {"prompt": SECRET}), log, AsyncMock())
    assert log.counts == {"": {"500": 1}}
    assert re.search(r"RuntimeError at.*in handler.*caused by KeyError", caplog.text, re.S)
    assert SECRET not in caplog.text
