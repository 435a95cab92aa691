"""Media is input from strangers: what is fetched, what is decoded, and what a refusal says."""

import asyncio
import base64
import struct
import zlib
from types import SimpleNamespace

import pytest
from aiohttp import web

from hocket import EngineConfig, InvalidRequestError
from hocket.media import urls
from hocket.media.messages import BadFileError
from tests.support import vision
from tests.support.engines import running, until, whole
from tests.support.vision import asking, data_url, file_of, picture, scored

PNG = file_of(picture())
# One pixel, with a frame of four billion that Pillow would fill while it opens the file.
HUGE_GIF = (
    b"GIF89a\1\0\1\0\x80\0\0"
    + bytes(6)
    + b"!\xf9\4\x08\0\0\0\0,\0\0\0\0\xff\xff\xff\xff\0\2\2D\1\0;"
)


@pytest.fixture(scope="module")
async def engine():
    settings = {"limit_mm_per_prompt": {"image": 3}, "max_model_len": 300}
    async with running(vision.checkpoint("idefics3"), **settings) as engine:
        yield engine


@pytest.fixture(scope="module")
async def site():
    """It has two names, of which tests allow only 127.0.0.1."""
    asked = []

    async def answer(request):
        asked.append(request.path)
        match request.path:
            case "/picture":
                return web.Response(body=PNG)
            case "/moved":
                raise web.HTTPFound(request.query["to"])
            case "/loop":
                raise web.HTTPFound("/loop")
            case "/large":
                reply = web.StreamResponse()
                await reply.prepare(request)
                for _ in range(26):
                    await reply.write(bytes(1 << 20))
                return reply
            case "/slow":
                await asyncio.sleep(1)
        raise web.HTTPNotFound

    runner = web.ServerRunner(web.Server(answer))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    port = runner.addresses[0][1]
    yield SimpleNamespace(url=f"http://127.0.0.1:{port}", port=port, asked=asked)
    await runner.cleanup()


def claiming(width, height):
    """A PNG of a few bytes that says it has this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (b"", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not an image"),
        (PNG[: len(PNG) // 2], "damaged"),
        (claiming(40_000, 25_000), "more than 67108864 pixels"),
        (HUGE_GIF, "more than 67108864 pixels"),
        (["data:image/png;base64,a*b\ud800"], "messages"),
        (["data:image/png;base64,a*b"], "not valid base64"),
        (["data:image/png,abc"], "must be in base64"),
        ([__file__], "reads no files"),
        ([f"file://{__file__}"], "reads no files"),
    ],
    ids=range(10),
)
async def test_a_bad_image_is_refused_with_its_place(engine, given, cause):
    with pytest.raises(InvalidRequestError, match=cause) as refused:
        await whole(engine.chat(asking(picture(), "and", given), scored(1)))
    assert "messages[0].content[2]" in str(refused.value) or cause == "messages"


async def test_limits_and_a_texts_own_placeholders(engine):
    refused = {
        "4 images; 3 are allowed": asking(*[b"never decoded"] * 4),
        "resulted in 302 tokens": asking(picture(), picture()),
        "a text may not hold <image>": asking(picture(), "<image>"),
    }
    for cause, chat in refused.items():
        with pytest.raises(InvalidRequestError, match=cause):
            await whole(engine.chat(chat, scored(1)))


async def test_base64_as_people_write_it(engine):
    wrapped = base64.encodebytes(PNG).decode().replace("\n", "\r\n")
    bare = base64.urlsafe_b64encode(PNG).decode().rstrip("=")
    forms = [
        data_url(PNG),
        f"DATA:;charset=utf-8;BASE64,{wrapped}",
        f"data:image/jpg;base64,{bare}",
    ]
    jobs = [await engine.validator.chat(asking([url]), None) for url in forms]
    assert jobs[0].encoder_inputs == jobs[1].encoder_inputs == jobs[2].encoder_inputs


async def test_by_default_nothing_is_fetched(engine, site):
    site.asked.clear()
    with pytest.raises(InvalidRequestError, match="allowed_media_domains"):
        await whole(engine.chat(asking([f"{site.url}/picture"]), scored(1)))
    assert site.asked == []


async def test_only_a_named_host_is_asked_redirects_included(site, monkeypatch):
    allowed = EngineConfig("any", allowed_media_domains=["127.0.0.1"]).allowed_media_domains
    for path in "/picture", "/moved?to=/picture":
        assert (await urls.open_url(site.url + path, allowed)).data == PNG
    site.asked.clear()
    other = f"localhost:{site.port}/picture"
    for url in (
        f"http://{other}",
        f"http://127.0.0.1@{other}",
        f"{site.url}/moved?to=http://{other}",
        f"{site.url}/moved?to=file://127.0.0.1/picture",
    ):
        with pytest.raises(BadFileError, match="allowed_media_domains"):
            await urls.open_url(url, allowed)
    assert site.asked == ["/moved", "/moved"]
    for path, cause in {"loop": "redirects", "large": "at most", "gone": "404"}.items():
        with pytest.raises(BadFileError, match=cause):
            await urls.open_url(f"{site.url}/{path}", allowed)
    monkeypatch.setattr(urls, "_SECONDS", 0.1)
    with pytest.raises(BadFileError, match="did not arrive"):
        await urls.open_url(f"{site.url}/slow", allowed)


@pytest.mark.parametrize(
    "host", ["*", "*.example.com", "https://example.com", "example.com:80", ""]
)
def test_a_host_is_named_whole(host):
    with pytest.raises(ValueError, match="allowed_media_domains"):
        EngineConfig("any", allowed_media_domains=[host])


async def test_streams_go_on_while_a_decoder_hangs_and_its_death_costs_one_request(engine):
    await whole(engine.chat(asking(picture(seed=7)), scored(1)))
    processes = list(engine.validator._media._processes._idle)
    for process in processes:
        process.send_signal(19)  # SIGSTOP
    stuck = asyncio.create_task(whole(engine.chat(asking(picture(seed=8)), scored(1))))
    assert len((await whole(engine.generate("a", scored(20)))).token_ids) == 20
    await until(lambda: len(engine.validator._media._processes._idle) < len(processes))
    assert not stuck.done()
    for process in processes:
        process.kill()
    with pytest.raises(InvalidRequestError, match="damaged"):
        await stuck
    assert (await whole(engine.chat(asking(picture(seed=8)), scored(1)))).token_ids


async def test_no_more_is_decoded_while_open_requests_hold_too_much(engine, monkeypatch):
    monkeypatch.setattr(engine.validator._media, "_most_bytes", 1)
    unread = engine.chat(asking(picture()), scored(120))
    await anext(unread)
    assert engine.validator._media._held_bytes > 0
    with engine.validator._media.holding(1):  # However soon the first one ends.
        second = asyncio.create_task(engine.validator.chat(asking(picture()), None))
        await whole(engine.generate("a", scored(10)))
        assert not second.done() and (await engine.stats()).waiting == 1
    await until(second.done)  # The first has ended, though its reader has not come back.
    assert second.result().encoder_inputs
    await unread.aclose()


async def test_a_text_model_says_why_before_its_template_can_fail(llama):
    template = "{% for m in messages %}{{ '>' + m.content }}{% endfor %}"
    async with running(llama, chat_template=template) as engine:
        with pytest.raises(InvalidRequestError, match="the model is a llama"):
            await whole(engine.chat(asking(picture()), scored(1)))
