"""vLLM behind Hocket's interface. `scripts/test-vllm` makes an environment that has it."""

import asyncio
import importlib.util
import json
import time

import openai
import psutil
import pytest
import transformers
from safetensors.torch import save_file

from hocket import (
    CheckpointError,
    Client,
    Engine,
    EngineConfig,
    EngineError,
    FatalRequestError,
    InvalidRequestError,
    SamplingParams,
)
from hocket.cli.main import main
from tests.support.checkpoints import REAL_MODEL, edited
from tests.support.engines import (
    greedy,
    is_idle,
    managed_replica,
    prompt,
    running,
    stats_when,
    whole,
)
from tests.support.processes import alive, beyond_loopback, family
from tests.support.servers import serving

HAS_VLLM = importlib.util.find_spec("vllm") is not None
needs_vllm = pytest.mark.skipif(not HAS_VLLM, reason="needs vLLM: run scripts/test-vllm")
FLAGS = ["--engine", "vllm", "--dtype", "float32", "--max-model-len", "512", "--enforce-eager"]


async def test_the_refusal_of_a_checkpoint_names_this_option(llama, tmp_path):
    model = edited(llama, tmp_path, quantization_config={"quant_method": "bitsandbytes"})
    with pytest.raises(CheckpointError, match='engine="vllm"'):
        async with running(model):
            pass


@pytest.mark.parametrize(
    "setting", [{"micro_batching": "on"}, {"kv_cache_tokens": 512}, {"quantization": "int4"}]
)
async def test_a_setting_that_it_cannot_honour_is_refused(llama, setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        async with running(llama, engine="vllm", **setting):
            pass


@pytest.mark.skipif(HAS_VLLM, reason="needs vLLM to be missing")
async def test_without_the_extra_the_error_says_so(llama):
    with pytest.raises(EngineError, match="extra `vllm`"):
        async with Engine(EngineConfig(llama, engine="vllm", executor="local")):
            pass


@needs_vllm
@pytest.mark.timeout(900)
async def test_behind_the_server_it_gives_hockets_greedy_tokens(tmp_path):
    prompts = ["The capital of France is", "def fibonacci(n):", "你好 🙂"]
    params = greedy(24, logprobs=2, prompt_logprobs=0)
    async with running(REAL_MODEL) as engine:
        expected = await engine.complete(prompts, params)
    with serving(REAL_MODEL, tmp_path / "log", *FLAGS) as (process, url):
        async with Client(url) as client:
            for ours, theirs in zip(expected, await client.complete(prompts, params), strict=True):
                assert (theirs.token_ids, theirs.text, theirs.usage) == (
                    ours.token_ids,
                    ours.text,
                    ours.usage,
                )
                pairs = zip(
                    ours.logprobs + ours.prompt_logprobs[1:],
                    theirs.logprobs + theirs.prompt_logprobs[1:],
                    strict=True,
                )
                for a, b in pairs:
                    assert (b.logprob, b.top) == (
                        pytest.approx(a.logprob, abs=1e-3),
                        pytest.approx(a.top, abs=1e-3),
                    )
            scored = await whole(client.generate(prompts[0], greedy(0, prompt_logprobs=0)))
            assert (scored.token_ids, len(scored.prompt_logprobs)) == ([], 5)

            bound = SamplingParams(temperature=0, regex=" (Oslo|Lima)!")
            (city,) = await client.complete(prompts[:1], bound)
            assert (city.text, city.finish_reason) in [(" Oslo!", "stop"), (" Lima!", "stop")]

            with pytest.raises(InvalidRequestError, match="temperature"):
                await client.complete(["hi"], greedy(1, temperature=5))
            with pytest.raises(InvalidRequestError, match="vllm"):
                await client.embed(["hi"])
            stream = client.generate("hi", greedy(500))
            await anext(stream)
            assert (await client.stats()).running == 1
            await stream.aclose()
            assert (await stats_when(client, is_idle, 5)).steps > 24

        with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as api:
            asked = [{"role": "user", "content": "What is the capital of France?"}]
            (choice,) = api.chat.completions.create(
                model=REAL_MODEL, messages=asked, temperature=0
            ).choices
        assert "Paris" in choice.message.content and choice.finish_reason == "stop"
        # Only the connection to the model hub leaves this machine.
        outside = [socket for _, socket in beyond_loopback(family(process.pid))]
        assert all(socket.raddr and socket.raddr.port == 443 for socket in outside)


@needs_vllm
@pytest.mark.timeout(900)
def test_a_batch_job_runs_an_architecture_that_hocket_lacks(tmp_path):
    body = {"prompt": "One, two, three,", "temperature": 0, "max_tokens": 1}
    (tmp_path / "in").write_text(
        json.dumps({"custom_id": "a", "url": "/v1/completions", "body": body})
    )
    files = ["-i", str(tmp_path / "in"), "-o", str(tmp_path / "out")]
    assert main(["batch", "openai-community/gpt2", *files, *FLAGS, "--executor", "local"]) == 0
    result = json.loads((tmp_path / "out").read_text())
    assert result["response"]["body"]["choices"][0]["text"] == " four"


@needs_vllm
@pytest.mark.timeout(900)
async def test_nan_fails_one_request_and_a_hang_replaces_the_replica(llama, tmp_path):
    model = edited(llama, tmp_path, head_dim=32, hidden_size=288, tie_word_embeddings=False)
    config = transformers.AutoConfig.from_pretrained(model)
    weights = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    weights["model.embed_tokens.weight"][0] = float("nan")
    save_file(weights, tmp_path / "model.safetensors")
    settings = {"engine": "vllm", "enforce_eager": True, "stuck_timeout": 3}
    async with running(model, **settings) as engine:
        (expected,) = await engine.complete([prompt(9)], greedy(4, logit_bias={0: -100}))
        with pytest.raises(EngineError, match="NaN or infinite"):
            await engine.complete([[5, 0, 5]], greedy(4))
        await asyncio.sleep(5)  # An idle replica is left alone.
        assert (await engine.stats()).migrations == 0

        (core,) = [p for p in psutil.Process().children() if "EngineCor" in p.name()]
        core.suspend()
        (result,) = await engine.complete([prompt(9)], greedy(4, logit_bias={0: -100}))
        assert result.token_ids == expected.token_ids
        assert (await engine.stats()).migrations == 1
        assert not alive([core])


@needs_vllm
@pytest.mark.timeout(900)
async def test_it_gets_the_overrides_and_another_tokenizer(llama, tmp_path):
    other = edited(llama, tmp_path, "tokenizer_config.json", chat_template="ab")
    overrides = {"head_dim": 32, "hidden_size": 288, "max_position_embeddings": 96}
    settings = {"engine": "vllm", "enforce_eager": True, "load_format": "dummy"}
    settings |= {"model_impl": "native", "hf_overrides": overrides, "tokenizer": other}
    async with running(llama, **settings) as engine:
        assert (engine.info.max_model_len, engine.info.hidden_size) == (96, 288)
        reply = await whole(engine.chat([{"role": "user", "content": "hi"}], greedy(2)))
    assert (len(reply.prompt_token_ids), len(reply.token_ids)) == (2, 2)


@pytest.fixture(scope="module")
async def one_slot(llama):
    overrides = {"head_dim": 32, "hidden_size": 288}
    settings = {"enforce_eager": True, "load_format": "dummy", "hf_overrides": overrides}
    async with running(llama, engine="vllm", max_num_seqs=1, **settings) as engine:
        yield engine


@needs_vllm
@pytest.mark.timeout(900)
async def test_its_queue_goes_by_priority_and_the_time_there_is_measured(one_slot):
    ended = []

    async def run(priority):
        await whole(one_slot.generate(prompt(5), greedy(2, priority=priority)))
        ended.append(priority)

    before = (await one_slot.stats()).queue
    blocker = one_slot.generate(prompt(5), greedy(200))
    await anext(blocker)
    began = time.monotonic()
    await asyncio.gather(*map(run, [3, 0, -2, 1]))
    seconds = time.monotonic() - began
    await blocker.aclose()
    assert ended == [-2, 0, 1, 3]
    queue = (await one_slot.stats()).queue
    assert sum(queue.counts) - sum(before.counts) == 5
    assert queue.total - before.total > seconds


@needs_vllm
@pytest.mark.timeout(900)
async def test_its_recoverable_error_fails_one_request_and_not_the_replica(one_slot, monkeypatch):
    replica = managed_replica(one_slot, "both").replica
    llm = replica.placement.scheduler.actor._llm
    add_request = llm.add_request

    async def failing(request_id, inputs, *args, **kwargs):
        if inputs["prompt_token_ids"] == [7, 7]:
            raise RuntimeError("a fault in one request")
        return await add_request(request_id, inputs, *args, **kwargs)

    monkeypatch.setattr(llm, "add_request", failing)
    neighbour = asyncio.create_task(whole(one_slot.generate(prompt(5), greedy(50))))
    with pytest.raises(FatalRequestError, match=r"vLLM failed the request.*a fault in one"):
        await one_slot.complete([[7, 7]], greedy(2))
    assert len((await neighbour).token_ids) == 50
    assert managed_replica(one_slot, "both").replica is replica
    assert (await one_slot.stats()).migrations == 0
