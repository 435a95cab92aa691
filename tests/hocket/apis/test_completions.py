"""vLLM's extra fields on completions and chat completions, through the official client."""

import json

import openai
import pytest

from hocket.api.body import Fields
from hocket.api.openai.read import read_rerank
from tests.support import reference
from tests.support.checkpoints import BOS, EOS
from tests.support.scripted import call

HI = [{"role": "user", "content": "hi"}]
YES = {"const": "yes"}


@pytest.fixture
async def api(site):
    async with openai.AsyncOpenAI(base_url=f"{site.url}/v1", api_key="none") as api:
        yield api


@pytest.fixture(params=["whole", "streamed"])
def ask(api, request):
    """Events as dicts; a whole reply is one. It is a chat unless it has a `prompt`."""

    async def ask(**fields):
        asked = {"model": "tiny", "stream": request.param == "streamed", "extra_body": fields}
        if "prompt" in fields:
            reply = await api.completions.create(prompt=fields["prompt"], **asked)
        else:
            reply = await api.chat.completions.create(messages=HI, **asked)
        if request.param == "whole":
            return [reply.to_dict()]
        return [event.to_dict() async for event in reply]

    return ask


def choices(events):
    return [choice for event in events for choice in event["choices"]]


def messages(events):
    return [choice.get("message") or choice.get("delta") or {} for choice in choices(events)]


def text(events):
    texts = [choice.get("text", "") for choice in choices(events)]
    return "".join(texts + [message.get("content") or "" for message in messages(events)])


def token_ids(events):
    return [token for choice in choices(events) for token in choice.get("token_ids") or []]


def entries(events):
    return [entry for choice in choices(events) for entry in choice["logprobs"]["content"]]


async def test_a_completions_ids(ask, script, site):
    script("ab")
    events = await ask(
        prompt="hi", return_token_ids=True, return_tokens_as_token_ids=True, logprobs=1
    )
    ids = [*site.tokenizer.encode("ab").ids[1:], EOS]
    assert choices(events)[0]["prompt_token_ids"] == site.tokenizer.encode("hi").ids
    assert (text(events), token_ids(events)) == ("ab", ids)
    names = [name for choice in choices(events) for name in choice["logprobs"]["tokens"]]
    assert names == [f"token_id:{token}" for token in ids]


async def test_a_chats_ids_each_have_a_logprob(ask, script, site):
    said = "<think>a</think>b"
    prompt = script(said)
    events = await ask(return_token_ids=True, return_prompt_text=True, logprobs=True)
    assert site.tokenizer.decode(events[0]["prompt_token_ids"], False) == prompt()
    assert events[0]["prompt_text"] == prompt()
    assert site.tokenizer.decode(token_ids(events), False) == f"{said}</s>"
    assert [entry["token"] for entry in entries(events)] == [*said, "</s>"]

    named = await ask(return_tokens_as_token_ids=True, logprobs=True, top_logprobs=1)
    names = [f"token_id:{token}" for token in token_ids(events)]
    assert [entry["token"] for entry in entries(named)] == names
    assert [entry["top_logprobs"][0]["token"] for entry in entries(named)] == names


async def test_nothing_spells_a_thought_that_is_left_out(ask, script):
    script("<think>a</think>b")
    events = await ask(include_reasoning=False, return_token_ids=True, logprobs=True)
    assert not any(message.get("reasoning") for message in messages(events))
    assert (text(events), token_ids(events)) == ("b", [])
    assert [entry["token"] for entry in entries(events)] == ["b"]


@pytest.mark.parametrize("route", [{"prompt": "hello"}, {}])
async def test_prompt_logprobs_have_vllms_shape(ask, site, tiny, route):
    events = await ask(**route, prompt_logprobs=2, return_token_ids=True, max_tokens=1)
    holder = choices(events)[0] if route else events[0]
    ids = holder["prompt_token_ids"]
    first, *places = holder["prompt_logprobs"]
    assert first is None
    rows = reference.logits(tiny("spare_rows"), ids).log_softmax(1)
    for token, place, row in zip(ids[1:], places, rows[:-1], strict=True):
        assert list(map(int, place)) == list(dict.fromkeys([token, *row.topk(2).indices.tolist()]))
        for other, entry in place.items():
            assert entry == {
                "logprob": pytest.approx(row[int(other)].item(), abs=1e-4),
                "rank": (row >= row[int(other)]).sum().item(),
                "decoded_token": site.tokenizer.decode([int(other)], False),
            }


@pytest.mark.parametrize("shown", [False, True])
async def test_a_stop_is_named_and_logprobs_spell_what_is_shown(ask, script, site, shown):
    script("a<s>bcd")
    letter = site.tokenizer.token_to_id("c")
    options = {"include_stop_str_in_output": shown, "skip_special_tokens": not shown}
    for stop, reason, expected in [
        ({"stop": ["x", "c"]}, "c", "a<s>bc" if shown else "ab"),
        ({"stop_token_ids": [letter]}, letter, "a<s>bc" if shown else "ab"),
        ({}, None, "a<s>bcd</s>" if shown else "abcd"),
    ]:
        events = await ask(**stop, **options, logprobs=True)
        assert (text(events), choices(events)[-1]["stop_reason"]) == (expected, reason)
        assert "".join(entry["token"] for entry in entries(events)) == expected

        events = await ask(**stop, **options, prompt="hi", logprobs=0)
        assert (text(events), choices(events)[-1]["stop_reason"]) == (expected, reason)
        offsets = [at for choice in choices(events) for at in choice["logprobs"]["text_offset"]]
        assert offsets[2] == expected.index("b")


async def test_echo(ask, script):
    script("c")
    begun = [*HI, {"role": "assistant", "content": [{"type": "text", "text": "ab"}]}]
    continued = {"messages": begun, "continue_final_message": True}
    assert text(await ask(**continued, echo=True)) == "abc"
    assert text(await ask(**continued, echo=False)) == text(await ask(echo=True)) == "c"
    cut = {"truncate_prompt_tokens": 2, "truncation_side": "left"}
    assert text(await ask(prompt="xyab", echo=True, **cut)) == "abc"


@pytest.mark.parametrize(
    ("constraint", "expected"),
    [
        ({"guided_json": YES}, '"yes"'),
        ({"guided_json": json.dumps(YES), "guided_decoding_backend": "xgrammar"}, '"yes"'),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": YES}}}, '"yes"'),
        ({"guided_json": {"const": [1, 2]}, "guided_whitespace_pattern": ""}, "[1,2]"),
        ({"guided_regex": "y(es)"}, "yes"),
        ({"guided_choice": ["yes"]}, "yes"),
        ({"guided_grammar": 'root ::= "yes"'}, "yes"),
        ({"structured_outputs": {"choice": ["yes"], "json": None}}, "yes"),
    ],
)
async def test_each_spelling_of_a_constraint(ask, constraint, expected):
    assert text(await ask(prompt="hi", stop="\n", **constraint)) == expected


async def test_allowed_tools_narrow_a_required_call(ask, script):
    script(call("first", "{}"))
    closed = {"type": "object", "properties": {}, "additionalProperties": False}
    tools = [
        {"type": "function", "function": {"name": name, "parameters": closed}}
        for name in ("first", "other")
    ]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    events = await ask(tools=tools, tool_choice=choice, parallel_tool_calls=False)
    calls = [each for message in messages(events) for each in message.get("tool_calls", [])]
    assert calls[0]["function"]["name"] == "other"


async def test_bans(ask, site):
    allowed = list(map(site.tokenizer.token_to_id, "ab"))
    events = await ask(prompt="hi", allowed_token_ids=allowed, bad_words=["a"], max_tokens=3)
    assert text(events) == "bbb"


async def test_each_event_counts_its_own_choice(api):
    asked = {"model": "tiny", "n": 2, "max_tokens": 5, "stream": True}
    asked["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    asked["extra_body"] = {"ignore_eos": True, "return_token_ids": True}
    for stream, prompts in [
        (await api.completions.create(prompt=[[BOS], [BOS, 5]], **asked), [1, 2]),
        (await api.chat.completions.create(messages=HI, **asked), [24]),
    ]:
        *events, last = [event.to_dict() async for event in stream]
        counts = [0] * 2 * len(prompts)
        for event in events:
            index = event["choices"][0]["index"]
            counts[index] += len(token_ids([event]))
            usage = event["usage"]
            assert usage["prompt_tokens"] == prompts[index // 2]
            assert usage["completion_tokens"] == counts[index]
        assert last["usage"]["total_tokens"] == sum(prompts) + 5 * len(counts)


# The defaults of vLLM's request classes, as a client that dumps one sends them.
DEFAULTS = {
    "bad_words": [],
    "stop": [],
    "stop_token_ids": [],
    "echo": False,
    "min_tokens": 0,
    "n": 1,
    "ignore_eos": False,
    "include_stop_str_in_output": False,
    "length_penalty": 1.0,
    "mm_payload": "tensors",
    "priority": 0,
    "request_id": "mine",
    "use_beam_search": False,
    "return_token_offsets": False,
    "routed_experts_prompt_start": 0,
    "vllm_xargs": None,
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
    "best_of": 1,
    "logit_bias": {},
    "top_k": -1,
    "min_p": 0,
    "user": "someone",
    "stream_interval": 1,
}
OF_A_CHAT = {
    "add_generation_prompt": True,
    "add_special_tokens": False,
    "include_reasoning": True,
    "continue_final_message": False,
    "logprobs": False,
    "top_logprobs": 0,
    "store": False,
    "parallel_tool_calls": True,
    "tool_choice": "none",
    "reasoning_effort": "low",
    "verbosity": "low",
    "prediction": {"type": "content", "content": "x"},
}


@pytest.mark.parametrize("own", [OF_A_CHAT, {"prompt": "hi", "add_special_tokens": True}])
async def test_defaults_and_hints_change_nothing(ask, script, own):
    script("ab")
    events = await ask(**DEFAULTS, **own)
    assert text(events) == "ab"
    assert events[0]["id"].endswith("cmpl-mine")


async def test_an_embeddings_defaults_change_nothing(post):
    defaults = {"embed_dtype": "float32", "endianness": "native", "add_special_tokens": True}
    _, plain = await post("/v1/embeddings", input="hi")
    _, reply = await post("/v1/embeddings", input="hi", priority=0, request_id="a", **defaults)
    assert reply["data"] == plain["data"]


async def test_embeddings_and_rankings_have_a_priority_and_a_salt(post, site, monkeypatch):
    jobs = []
    run = site.engine.run
    monkeypatch.setattr(site.engine, "run", lambda own, *rest: jobs.extend(own) or run(own, *rest))
    await post("/v1/embeddings", input="hi", priority=-3, cache_salt="a")
    assert [(job.priority, job.cache_salt) for job in jobs] == [(-3, "a")]
    body = {"query": "a", "documents": "bc", "priority": -3, "cache_salt": "a"}
    request = read_rerank(Fields(body))
    assert (request.documents, request.priority, request.cache_salt) == (["bc"], -3, "a")


CHAT = ("/v1/chat/completions", {"messages": HI})
TEXT = ("/v1/completions", {"prompt": "hi"})


@pytest.mark.parametrize(
    ("route", "field", "value", "others"),
    [
        (CHAT, "max_completion_tokens", -1, {"max_tokens": 1}),
        (CHAT, "guided_json", {"type": 1}, {}),
        (CHAT, "guided_json", 1, {}),
        (CHAT, "guided_choice", [], {}),
        (CHAT, "guided_regex", "(", {}),
        (CHAT, "guided_grammar", "root ::= missing", {}),
        (CHAT, "response_format", {"type": "structural_tag", "format": {}}, {}),
        (CHAT, "guided_regex", "a", {"response_format": {"type": "json_object"}}),
        (CHAT, "response_format", {"type": "json_object"}, {"structured_outputs": {"regex": "a"}}),
        (CHAT, "guided_whitespace_pattern", " ", {}),
        (CHAT, "chat_template", "{{ 1 }}", {}),
        (CHAT, "thinking_token_budget", 5, {}),
        (CHAT, "web_search_options", {}, {}),
        (CHAT, "request_id", "a" * 257, {}),
        (TEXT, "logprobs", 21, {"echo": True}),
        (TEXT, "prompt_logprobs", -1, {}),
        (TEXT, "logprob_token_ids", [1], {"logprobs": 0}),
        (TEXT, "prompt_embeds", "AAAA", {"prompt": None}),
        (TEXT, "return_token_ids", "yes", {}),
        (("/v1/embeddings", {}), "messages", HI, {}),
        (("/v1/embeddings", {"input": "hi"}), "embed_dtype", "float16", {}),
        (("/v1/embeddings", {"input": "hi"}), "priority", 1 << 63, {}),
    ],
)
async def test_a_refusal_names_the_field_that_was_sent(post, route, field, value, others):
    path, body = route
    status, reply = await post(path, **body | others | {field: value})
    assert (status, reply["error"]["param"]) == (400, field)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("messages", [{"role": "user", "content": "a" * 3000}]),
        ("prompt", "a" * 3000),
        ("max_tokens", 10**6),
        ("max_completion_tokens", 10**6),
    ],
)
async def test_past_the_context(ask, field, value):
    with pytest.raises(openai.BadRequestError, match="maximum context length is") as refusal:
        await ask(**{field: value})
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", field)
