"""What the APIs share: one answer, keys, names, images, token routes and batch jobs."""

import base64
import copy
import json
import random
from importlib.metadata import version

import aiohttp
import anthropic
import openai
import pytest
from openai.types.responses import Response

from hocket.api.routes import PATHS
from hocket.api.service import Service
from hocket.cli.main import main
from tests.support import vision
from tests.support.batches import LOCAL, row
from tests.support.engines import running
from tests.support.sites import listening
from tests.support.tools import CITY

HI = [{"role": "user", "content": "hi"}]


async def three_answers(url, key, model, chat, items, messages):
    """Of each API, greedy: its text and its prompt's length."""
    async with (
        openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key) as first,
        anthropic.AsyncAnthropic(base_url=url, api_key=key) as second,
    ):
        asked = {"model": model, "extra_body": {"temperature": 0}}
        completion = await first.chat.completions.create(**asked, messages=chat, max_tokens=8)
        async with first.responses.stream(**asked, input=items, max_output_tokens=8) as stream:
            response = await stream.get_final_response()
        async with second.messages.stream(**asked, messages=messages, max_tokens=8) as stream:
            message = await stream.get_final_message()
        counted = await second.messages.count_tokens(model=model, messages=messages)
    return {
        (completion.choices[0].message.content, completion.usage.prompt_tokens),
        (response.output_text, response.usage.input_tokens),
        (message.content[0].text, message.usage.input_tokens),
        (message.content[0].text, counted.input_tokens),
    }


async def test_a_real_server_gives_one_answer_and_each_apis_own_errors(server):
    ((text, _),) = await three_answers(server.url, "user", "tiny", HI, "hi", HI)
    assert text
    asked = {"model": "tiny", "messages": HI, "max_tokens": 1}
    async with anthropic.AsyncAnthropic(base_url=server.url, api_key="wrong") as api:
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            await api.messages.create(**asked)
        assert refusal.value.body["error"]["type"] == "authentication_error"
        assert refusal.value.request_id
        api = api.with_options(api_key="user")
        with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
            await api.messages.create(**asked | {"model": "claude"})
        assert [model.id async for model in api.models.list()] == ["tiny"]
    async with aiohttp.ClientSession(server.url) as http:
        assert {(await http.post(path, json={})).status for path in PATHS} == {401}


async def test_images_give_one_answer_in_each_api():
    image = vision.file_of(vision.picture())
    url = vision.data_url(image)
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(image).decode()}
    contents = [
        [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}],
        [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "What?"}],
        [{"type": "image", "source": source}, {"type": "text", "text": "What?"}],
    ]
    asked = [[{"role": "user", "content": content}] for content in contents]
    async with (
        running(vision.checkpoint("qwen2_vl"), served_model_name="seer") as engine,
        listening(engine) as site,
    ):
        ((_, tokens),) = await three_answers(site.url, "-", "seer", *asked)
        (plain,) = await engine.complete([[{"role": "user", "content": "What?"}]], vision.scored(1))
    assert tokens > plain.usage.prompt_tokens


async def test_each_served_name_is_listed_and_answers_as_the_first(site, post):
    async with aiohttp.ClientSession(site.url) as http:
        listed = await (await http.get("/v1/models")).json()
        assert [card["id"] for card in listed["data"]] == ["tiny", "alias"]
        assert (await (await http.get("/v1/models/alias")).json())["id"] == "alias"
        assert await (await http.get("/version")).json() == {"version": version("hocket")}
    _, reply = await post("/v1/completions", model="alias", prompt="a", max_tokens=1)
    assert reply["model"] == "tiny"


async def test_tokens_are_those_that_generation_uses_and_go_back_to_their_text(site, post):
    text = "é " + "x" * 600
    expected = site.tokenizer.encode(text)
    _, reply = await post("/tokenize", prompt=text, return_token_strs=True)
    assert reply == {
        "count": len(expected.ids),
        "max_model_len": 512,
        "tokens": expected.ids,
        "token_strs": expected.tokens,
    }
    _, reply = await post("/tokenize", messages=HI, add_generation_prompt=False)
    assert await post("/detokenize", tokens=reply["tokens"]) == (200, {"prompt": "[user]hi[end]"})


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": HI}, "prompt"),
        ("/tokenize", {"prompt": [1]}, "prompt"),
        ("/tokenize", {"messages": []}, "messages"),
        ("/tokenize", {"messages": HI, "chat_template": "{{ 1 }}"}, "chat_template"),
        ("/detokenize", {}, "tokens"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/detokenize", {"tokens": [1 << 70]}, "tokens"),
        ("/detokenize", {"tokens": [0] * ((1 << 20) + 1)}, "tokens"),
    ],
)
async def test_bad_input_to_the_token_routes_names_its_field(post, path, body, field):
    status, reply = await post(path, **body)
    assert (status, reply["error"]["param"]) == (400, field)


BODIES = {
    "/v1/responses": {
        "instructions": "a",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "summary": [{"text": "a"}], "content": [{"text": "a"}]},
            {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "a", "status": "completed"},
        ],
        "tools": [{"type": "function", "name": "f", "parameters": CITY}],
        "tool_choice": {
            "type": "allowed_tools",
            "mode": "auto",
            "tools": [{"type": "function", "name": "f"}],
        },
        "text": {"format": {"type": "text"}},
        "reasoning": {"effort": "low"},
        "include": ["message.output_text.logprobs"],
        "n": 1,
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": "a"}],
        "messages": [
            {
                "role": "user",
                "content": [{"type": "document", "source": {"type": "text", "data": "a"}}],
            },
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "a", "content": "a"}],
            },
        ],
        "tools": [{"name": "f", "input_schema": CITY, "input_examples": [{}]}],
        "tool_choice": {"type": "auto"},
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "stop_sequences": ["a"],
    },
}


def places(value):
    keys = value if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@pytest.mark.parametrize(
    ("path", "field", "value", "other"),
    [
        ("/v1/responses", "max_output_tokens", 1, "max_tokens"),
        ("/v1/messages", "stop_sequences", ["a"], "stop"),
    ],
)
async def test_a_field_is_given_by_one_of_its_names(post, path, field, value, other):
    _, reply = await post(path, **BODIES[path] | {"max_tokens": 1, field: value, other: value})
    assert reply["error"]["message"] == f"{field}: cannot be combined with {other}"


async def test_the_prompts_of_a_row_do_not_share_the_seed_that_its_job_gives(site):
    body = {"prompt": ["a", "a"], "max_tokens": 12, "ignore_eos": True, "return_token_ids": True}
    replies = [await Service(site.engine).answer("/v1/completions", body, seed=3) for _ in "12"]
    first, second = ([choice["token_ids"] for choice in reply["choices"]] for reply in replies)
    assert first == second and first[0] != first[1]


@pytest.mark.parametrize("path", BODIES)
async def test_any_value_in_any_place_is_answered_or_refused_by_a_field_that_was_sent(post, path):
    draw = random.Random(0)
    statuses = set()
    for _ in range(150):
        body = copy.deepcopy(BODIES[path])
        container, key = draw.choice(list(places(body)))
        container[key] = draw.choice([None, "", "x", 0, 1.5, True, [], [[]], {}, {"type": {}}])
        status, reply = await post(path, **body, max_tokens=1)
        statuses.add(status)
        assert status == 200 or (status == 400 and reply["error"]["param"] in body), (body, reply)
    assert statuses == {200, 400}


def test_a_batch_job_takes_responses_and_messages(llama, tmp_path):
    rows = [
        row("a", "/v1/responses", input="hi", max_output_tokens="4.0", temperature=0),
        row("b", "/v1/messages", messages=HI, max_tokens=4, temperature=0),
        row("c", "/v1/responses", input="hi", previous_response_id="resp_1"),
    ]
    (tmp_path / "in").write_text("\n".join(rows))
    assert main(["batch", llama, "-i", f"{tmp_path}/in", "-o", f"{tmp_path}/out", *LOCAL]) == 0
    results = map(json.loads, (tmp_path / "out").read_text().splitlines())
    response, message, refused = sorted(results, key=lambda result: result["custom_id"])
    text = Response.model_validate(response["response"]["body"]).output_text
    assert text and text == message["response"]["body"]["content"][0]["text"]
    assert refused["error"]["param"] == "previous_response_id"


def test_with_a_seed_a_row_gets_its_own_reply_wherever_the_job_resumes(llama, tmp_path):
    rows = [row(name, "/v1/responses", input="hi", max_output_tokens=12) for name in "abcd"]
    (tmp_path / "in").write_text("\n".join(rows))
    out = tmp_path / "out"

    def texts():
        assert (
            main(["batch", llama, "-i", f"{tmp_path}/in", "-o", str(out), *LOCAL, "--seed=3"]) == 0
        )
        results = map(json.loads, out.read_text().splitlines())
        return {
            result["custom_id"]: Response.model_validate(result["response"]["body"]).output_text
            for result in results
        }

    whole = texts()
    assert len(set(whole.values())) == 4
    out.write_text("".join(out.read_text().splitlines(keepends=True)[:2]))
    assert texts() == whole


async def test_a_schema_beside_the_formats_type_is_held(post):
    response_format = {"type": "json_object", "schema": {"const": {"a": 1}}}
    _, reply = await post("/v1/chat/completions", messages=HI, response_format=response_format)
    assert json.loads(reply["choices"][0]["message"]["content"]) == {"a": 1}
