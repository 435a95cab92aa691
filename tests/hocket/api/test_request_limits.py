"""Limits are checked before their cost is paid, and large replies leave the event loop alone."""

import gc
import threading

import msgspec
import pytest

from hocket.api.body import MAX_BODY_VALUES, decode
from hocket.api.openai.choices import TextChoices
from hocket.api.service import Service
from hocket.runtime.errors import InvalidRequestError
from tests.support.checkpoints import edited
from tests.support.engines import greedy, running

HI = [{"role": "user", "content": "hi"}]
ROUTES = {"/v1/completions": {"prompt": "hi"}, "/v1/chat/completions": {"messages": HI}}


@pytest.fixture(scope="module")
async def engine(llama, tmp_path_factory):
    model = edited(llama, tmp_path_factory.mktemp("long"), max_position_embeddings=4096)
    async with running(model) as engine:
        yield engine


@pytest.mark.parametrize(
    ("field", "item"), [("messages", b"{}"), ("prompt", b"[]"), ("stop", rb'"\\"'), ("x", b"[]")]
)
def test_a_body_is_counted_before_it_is_decoded(field, item):
    body = b'{"%b": [%b]}' % (field.encode(), b",".join([item] * MAX_BODY_VALUES))
    with pytest.raises(InvalidRequestError, match="strings, arrays and objects") as refusal:
        decode(body)
    assert refusal.value.field == (None if field == "x" else field)


def test_token_ids_and_signs_inside_strings_do_not_count():
    body = {"prompt": [1] * MAX_BODY_VALUES, "user": '\\"[{' * MAX_BODY_VALUES}
    assert decode(msgspec.json.encode(body)) == body


async def test_a_huge_schema_is_refused_before_it_is_printed(engine):
    schema = {"enum": [object()] * 300_000}
    with pytest.raises(InvalidRequestError, match=r"^json_schema: is too large"):
        await engine.validator.completion("hi", greedy(1, json_schema=schema))


async def test_a_replys_logprobs_are_bounded(engine):
    params = greedy(2000, n=128, logprobs=20)
    with pytest.raises(InvalidRequestError, match=r"^logprobs: "):
        await engine.complete(["hi"], params)
    with pytest.raises(InvalidRequestError, match=r"^logprobs: "):
        await anext(engine.chat(HI, params))
    body = {"prompt": ["hi"] * 2, "n": 128, "logprobs": 20, "max_tokens": 1000}
    with pytest.raises(InvalidRequestError, match=r"^logprobs: "):
        await Service(engine).answer("/v1/completions", body)
    job = await engine.validator.chat(HI, greedy(None, n=128, logprobs=20))
    assert job.max_tokens == 4_194_304 // (128 * 21)


@pytest.mark.parametrize("path", ROUTES)
async def test_a_reply_keeps_no_object_for_each_alternative(engine, path):
    def containers(value):
        return gc.is_tracked(value) + sum(map(containers, gc.get_referents(value)))

    wanted = {"logprobs": True, "top_logprobs": 20} if "chat" in path else {"logprobs": 20}
    body = ROUTES[path] | wanted | {"max_tokens": 30, "ignore_eos": True}
    assert containers(await Service(engine).answer(path, body)) < 20


async def test_many_short_choices_are_rendered_on_a_thread(engine, monkeypatch):
    threads = set()
    render = TextChoices.__call__

    def watched(choices, chunk):
        threads.add(threading.current_thread())
        return render(choices, chunk)

    monkeypatch.setattr(TextChoices, "__call__", watched)
    body = {"prompt": "hi", "n": 16, "logprobs": 20, "max_tokens": 4, "ignore_eos": True}
    await Service(engine).answer("/v1/completions", body)
    assert threads and threading.current_thread() not in threads
