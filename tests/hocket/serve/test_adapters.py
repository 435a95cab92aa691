"""Adapters over HTTP and in `Client`: loading, naming one as the model, and routing."""

import asyncio

import aiohttp
import anthropic
import openai
import peft
import pytest
from safetensors.torch import load_file

from hocket import Client, InvalidRequestError, WeightsChangedError, uploads, wire
from hocket.data.tasks import Generate
from hocket.serve.arguments import read_models
from hocket.serve.handle import HandleMethods
from tests.hocket.serve.test_resuming import HI, cutting
from tests.support import adapters, reference
from tests.support.engines import greedy, prompt, running, until, whole
from tests.support.sites import listening
from tests.support.tools import TEMPLATES

ADMIN = {"Authorization": "Bearer admin"}


@pytest.fixture(scope="module")
async def engine(llama):
    settings = {"served_model_name": "base", "chat_template": TEMPLATES["qwen"]}
    async with running(llama, enable_lora=True, **settings) as engine:
        yield engine


@pytest.fixture
async def site(engine, llama):
    await engine.load_lora("poet", adapters.make(llama).folder)
    async with listening(engine) as site:
        yield site
    for name in list(engine.loras):
        await engine.unload_lora(name)


async def post(site, path, headers=ADMIN, **body):
    async with (
        aiohttp.ClientSession(site.url, headers=headers) as http,
        http.post(path, json=body) as reply,
    ):
        is_json = reply.content_type == "application/json"
        return reply.status, (await reply.json())["error"] if is_json else await reply.text()


async def test_vllms_routes_load_and_unload_with_the_admin_key(site, engine, llama):
    load = {"lora_name": "bard", "lora_path": adapters.make(llama, seed=1).folder}
    for path in "/v1/load_lora_adapter", "/v1/unload_lora_adapter", wire.LOAD_LORA_PATH, "/sleep":
        assert (await post(site, path, {}, **load))[0] == 403
    added = "Success: LoRA adapter 'bard' added successfully."
    assert await post(site, "/v1/load_lora_adapter", **load) == (200, added)
    assert engine.loras.keys() == {"poet", "bard"}
    for changed, field in ({"lora_name": "base"}, "lora_name"), ({"lora_path": llama}, "lora_path"):
        status, error = await post(site, "/v1/load_lora_adapter", **load | changed)
        assert (status, error["param"]) == (400, field)
    assert (await post(site, "/v1/unload_lora_adapter", lora_name="bard"))[0] == 200
    status, error = await post(site, "/v1/unload_lora_adapter", lora_name="bard")
    assert (status, error["param"]) == (404, "lora_name")
    status, error = await post(site, "/v1/completions", model="bard", prompt="a")
    assert (status, error["code"]) == (404, "model_not_found")


async def test_every_api_takes_an_adapter_as_its_model_and_names_it(site, engine):
    tuned = await whole(engine.chat(HI, greedy(8, lora="poet")))
    assert tuned.text != (await whole(engine.chat(HI, greedy(8)))).text
    asked = {"model": "poet", "extra_body": {"temperature": 0, "ignore_eos": True}}
    async with openai.AsyncOpenAI(base_url=f"{site.url}/v1", api_key="none") as api:
        chat = await api.chat.completions.create(messages=HI, max_tokens=8, **asked)
        assert (chat.model, chat.choices[0].message.content) == ("poet", tuned.text)
        stream = await api.completions.create(
            prompt=tuned.prompt_token_ids, max_tokens=8, stream=True, **asked
        )
        events = [event async for event in stream]
        assert {event.model for event in events} == {"poet"}
        assert "".join(event.choices[0].text for event in events) == tuned.text
        response = await api.responses.create(input=HI, max_output_tokens=8, **asked)
        assert (response.model, response.output_text) == ("poet", tuned.text)
        vectors = await api.embeddings.create(model="poet", input="a", encoding_format="float")
        (expected,) = await engine.embed("a", lora="poet")
        assert (vectors.model, vectors.data[0].embedding) == ("poet", pytest.approx(expected))
        base, poet = (await api.models.list()).data
        assert (base.parent, poet.id, poet.parent) == (None, "poet", "base")
        assert poet.fingerprint == tuned.fingerprint != base.fingerprint
        assert (await api.models.retrieve("poet")).id == "poet"
    async with anthropic.AsyncAnthropic(base_url=site.url, api_key="none") as api:
        message = await api.messages.create(messages=HI, max_tokens=8, **asked)
        assert (message.model, message.content[0].text) == ("poet", tuned.text)
    async with Client(site.url, model="poet") as client:
        assert (await client.post("/tokenize", {"messages": HI}))[
            "tokens"
        ] == tuned.prompt_token_ids
        assert await client.embed("a") == [pytest.approx(expected)]
        assert (await whole(client.chat(HI, greedy(8)))).text == tuned.text
        with pytest.raises(InvalidRequestError, match="lora: differs"):
            await whole(client.chat(HI, greedy(8, lora="other")))
        assert b"poet" not in await client._get("/metrics")


async def test_a_client_uploads_tensors_within_a_limit(site, engine, llama, monkeypatch):
    made = adapters.make(llama, seed=1)
    tensors = load_file(f"{made.folder}/adapter_model.safetensors")
    config = peft.LoraConfig.from_pretrained(made.folder)

    async def unpacking(name, source, **options):
        await load_lora(name, uploads.unpack(source), **options)

    load_lora = engine.load_lora
    monkeypatch.setattr(engine, "load_lora", unpacking)
    async with Client(site.url, "admin") as client:
        await client.load_lora("bard", tensors, config=config)
        result = await whole(client.generate(prompt(9), greedy(8, lora="bard", logprobs=0)))
        reference.assert_greedy(made.merged, result)
        with pytest.raises(InvalidRequestError, match="source: a is not a tensor"):
            await client.load_lora("bard", {"a": "b"}, config=config)
        monkeypatch.setattr(uploads, "MAX_UPLOAD_BYTES", 1000)
        with pytest.raises(InvalidRequestError, match="at most 1000 bytes"):
            await client.load_lora("bard", tensors, config=config)
        await client.unload_lora("bard")
    assert engine.loras.keys() == {"poet"}


@pytest.mark.parametrize("seed", [0, 1])
async def test_a_cut_stream_goes_on_only_under_the_same_adapter(
    site, engine, llama, monkeypatch, seed
):
    params = greedy(60, lora="poet")
    expected = await whole(engine.generate(prompt(9), params))
    reloaded = asyncio.Event()
    cuts = cutting(monkeypatch, site, lambda: not cuts)
    monkeypatch.setattr("hocket.client.streams.back_off", lambda _: reloaded.wait())
    async with Client(site.url) as client:
        reading = asyncio.create_task(whole(client.generate(prompt(9), params)))
        await until(lambda: cuts)
        await engine.load_lora("poet", adapters.make(llama, seed=seed).folder)
        reloaded.set()
        if seed:
            with pytest.raises(WeightsChangedError):
                await reading
        else:
            assert (await reading).token_ids == expected.token_ids


async def test_among_several_models_a_name_finds_its_own_and_is_never_shared(engine, retrained):
    made = adapters.make(retrained)
    async with (
        running(retrained, enable_lora=True, served_model_name="other") as other,
        listening(engine, other) as site,
        Client(site.url, "admin") as client,
        Client(site.url, "admin", model="base") as of_base,
        Client(site.url, "admin", model="other") as of_other,
    ):
        with pytest.raises(InvalidRequestError, match="model: is required"):
            await client.load_lora("bard", made.folder)
        await of_other.load_lora("bard", made.folder)
        for name in "bard", "other":
            with pytest.raises(InvalidRequestError, match=f"name: '{name}' is"):
                await of_base.load_lora(name, made.folder)
        result = await whole(client.generate(prompt(9), greedy(8, lora="bard", logprobs=0)))
        reference.assert_greedy(made.merged, result)
        assert (await client.model("bard"))["parent"] == "other"
        await client.unload_lora("bard")
        await of_base.load_lora("bard", made.folder)
        assert (await client.model("bard"))["parent"] == "base"
        await client.unload_lora("bard")


async def test_a_handle_takes_an_adapter_as_its_model(site, engine):
    handle = HandleMethods()
    handle._gateway = site.gateway
    plain = await whole(engine.chat(HI, greedy(8)))
    tuned = await whole(engine.chat(HI, greedy(8, lora="poet")))
    assert plain.text != tuned.text
    for model, expected in (None, plain), ("base", plain), ("poet", tuned):
        results = [
            await whole(handle.chat(HI, greedy(8), model=model)),
            await whole(handle.generate(plain.prompt_token_ids, greedy(8), model=model)),
            *await handle.complete([HI], greedy(8), model=model),
            *await handle.complete([HI], params=[greedy(8)], model=model),
        ]
        assert [result.token_ids for result in results] == [expected.token_ids] * 4
    assert await handle.embed(["a"], model="poet") == await engine.embed(["a"], lora="poet")
    with pytest.raises(InvalidRequestError, match="lora: differs from the model"):
        await handle.complete([HI], greedy(8, lora="bard"), model="poet")
    with pytest.raises(InvalidRequestError, match="expected SamplingParams"):
        await handle.complete([HI], {"max_tokens": 8}, model="poet")


async def test_a_row_of_a_table_names_its_adapter(site, engine):
    task = Generate({"temperature": 0, "max_tokens": 8, "ignore_eos": True})
    for cell, lora in ('{"lora": "poet"}', "poet"), ({"lora": ""}, None):
        row = await task.run(engine, task.read("prompt", {"prompt": "a", "sampling_params": cell}))
        expected = await whole(engine.generate("a", greedy(8, lora=lora)))
        assert row["generated_text"] == expected.text


def test_two_models_cannot_start_with_one_adapters_name():
    shared = {"enable_lora": True, "lora_modules": {"poet": "path"}}
    with pytest.raises(ValueError, match="lora_modules: 'poet' is the name"):
        read_models(shared | {"models": [{"model": "a"}, {"model": "b"}]})
