"""The official client against a real server."""

import itertools

import openai
import pytest
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support import checkpoints, reference
from tests.support.checkpoints import BOS, EOS
from tests.support.engines import greedy, prompt, whole

TOKENIZER = checkpoints.byte_level()
GREEDY = {"model": "tiny", "temperature": 0, "extra_body": {"ignore_eos": True}}
HI = [{"role": "user", "content": "hi"}]


async def test_models(api):
    assert [model.id async for model in api.models.list()] == ["tiny"]
    assert (await api.models.retrieve("tiny")).max_model_len == 65536
    with pytest.raises(openai.NotFoundError) as refused:
        await api.completions.create(model="gpt-4", prompt="hi")
    assert (refused.value.code, refused.value.param) == ("model_not_found", "model")


async def test_a_stream_joins_to_the_whole_completion(api, client):
    asked = GREEDY | {"prompt": prompt(40), "max_tokens": 60, "logprobs": 2}
    reply = await api.completions.create(**asked)
    Completion.model_validate(reply.to_dict())
    stream = await api.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )
    *events, last = [event async for event in stream]
    parts, (choice,) = [event.choices[0] for event in events], reply.choices

    assert choice.text == (await whole(client.generate(prompt(40), greedy(60)))).text
    assert "".join(part.text for part in parts) == choice.text
    assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
    for name in "tokens", "text_offset":
        joined = [item for part in parts for item in getattr(part.logprobs, name)]
        assert joined == getattr(choice.logprobs, name)
    assert (last.choices, {event.usage for event in events}) == ([], {None})
    usage = last.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (40, 60, 100)
    assert usage.prompt_tokens_details.cached_tokens == 32


@pytest.mark.parametrize("form", ["text", "texts", "ids", "lists of ids"])
async def test_echo_scores_a_prompt_as_the_reference_does(api, llama, form):
    text = "naïve 你"
    ids = TOKENIZER.encode(text).ids
    given = {"text": text, "texts": [text] * 2, "ids": ids, "lists of ids": [ids] * 2}[form]
    reply = await api.completions.create(
        model="tiny", prompt=given, echo=True, logprobs=1, max_tokens=0
    )
    expected = reference.logits(llama, ids).log_softmax(1)[range(len(ids) - 1), ids[1:]].tolist()
    assert [choice.index for choice in reply.choices] == (
        [0] if form in ("text", "ids") else [0, 1]
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        11 * len(reply.choices),
        0,
    )
    for choice in reply.choices:
        logprobs = choice.logprobs
        assert choice.text == (text if "text" in form else f"<s>{text}")
        assert logprobs.tokens[:5] == ["<s>", "n", "a", "bytes:\\xc3", "bytes:\\xaf"]
        assert (logprobs.token_logprobs[0], logprobs.top_logprobs[0]) == (None, None)
        assert logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-4)
        for token, offset, top in list(
            zip(logprobs.tokens, logprobs.text_offset, logprobs.top_logprobs, strict=True)
        )[1:]:
            assert token in top
            assert token.startswith("bytes:") or choice.text[offset] == token


async def test_chat_streamed_and_not(api, client):
    asked = GREEDY | {"max_completion_tokens": 30, "logprobs": True, "top_logprobs": 3}
    parts = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    reply = await api.chat.completions.create(messages=parts, **asked)
    events = [
        event
        async for event in await api.chat.completions.create(messages=HI, stream=True, **asked)
    ]
    ChatCompletion.model_validate(reply.to_dict())
    for event in events:
        ChatCompletionChunk.model_validate(event.to_dict())

    (choice,), ours = reply.choices, await whole(client.chat(HI, greedy(30, logprobs=0)))
    assert ours.prompt_token_ids.count(BOS) == 1
    assert (choice.message.content, reply.usage.prompt_tokens) == (
        ours.text,
        len(ours.prompt_token_ids),
    )
    assert "".join(event.choices[0].delta.content for event in events) == ours.text
    assert [event.choices[0].delta.role for event in events] == ["assistant"] + [None] * (
        len(events) - 1
    )
    entries = choice.logprobs.content
    visible = [entry for entry in ours.logprobs if entry.token_id not in (BOS, EOS)]
    assert [entry.logprob for entry in entries] == pytest.approx(
        [e.logprob for e in visible], abs=1e-4
    )
    assert all(len(e.top_logprobs) == 3 and e.top_logprobs[0].token == e.token for e in entries)
    shown = bytes(itertools.chain(*(e.bytes for e in entries)))
    assert shown.decode(errors="replace") == ours.text


async def test_stop_as_a_string_and_logit_bias_with_string_keys(api):
    bias = {str(TOKENIZER.token_to_id(letter)): 100 for letter in "abc"}
    asked = {
        "model": "tiny",
        "messages": HI,
        "logit_bias": bias,
        "seed": 1,
        "temperature": 2,
        "max_tokens": 40,
    }
    text = (await api.chat.completions.create(**asked)).choices[0].message.content
    (cut,) = (await api.chat.completions.create(stop=text[9:12], **asked)).choices
    assert set(text) <= set("abc")
    assert (cut.message.content, cut.finish_reason) == (text[: text.index(text[9:12])], "stop")


async def test_four_seeded_choices_for_each_prompt(api):
    asked = {
        "model": "tiny",
        "prompt": ["a", "b"],
        "n": 4,
        "seed": 5,
        "extra_body": {"ignore_eos": True},
    }
    reply = await api.completions.create(**asked)
    texts, endings = [""] * 8, []
    async for event in await api.completions.create(stream=True, **asked):
        (choice,) = event.choices
        texts[choice.index] += choice.text
        endings += [choice.index] if choice.finish_reason else []
    assert [choice.text for choice in reply.choices] == texts and len(set(texts)) == 8
    assert sorted(endings) == list(range(8))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (4, 8 * 16)


@pytest.mark.parametrize("encoding", [openai.omit, "float"])
async def test_embeddings(api, llama, encoding):
    reply = await api.embeddings.create(model="tiny", input=["a", "bc"], encoding_format=encoding)
    CreateEmbeddingResponse.model_validate(reply.to_dict())
    expected = [reference.embedding(llama, TOKENIZER.encode(text).ids) for text in ["a", "bc"]]
    assert [item.embedding for item in reply.data] == expected
    assert reply.usage.total_tokens == 5
    with pytest.raises(openai.BadRequestError, match="dimensions"):
        await api.embeddings.create(model="tiny", input="a", dimensions=8)


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
REFUSED = [
    *(("completions", "prompt", [5, bad]) for bad in (-1, 258, 2**63)),
    *(("completions", "logit_bias", {str(bad): 1}) for bad in (-1, 258, 2**63)),
    *(("chat", "stop_token_ids", [bad]) for bad in (-1, 258, 2**63)),
    ("completions", "prompt", []),
    ("completions", "prompt", ["a"] * 2049),
    ("completions", "suffix", "tail"),
    ("completions", "best_of", 3),
    ("completions", "n", 129),
    ("completions", "n", "two"),
    ("completions", "logprobs", 21),
    ("completions", "stop", ["x"] * 65),
    ("completions", "max_tokens", 10**6),
    ("completions", "use_beam_search", True),
    ("chat", "messages", IMAGE),
    ("chat", "top_logprobs", 2),
    ("chat", "tools", [{"type": "function", "function": {}}]),
    ("chat", "response_format", {"type": "json_schema"}),
    ("chat", "response_format", {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}),
    ("chat", "reasoning_effort", "utmost"),
]


@pytest.mark.parametrize("stream", [False, True])
async def test_what_cannot_be_honoured_gets_a_400_that_names_it(api, stream):
    calls = {
        "completions": lambda **more: api.completions.create(prompt="hi", **more),
        "chat": lambda **more: api.chat.completions.create(messages=HI, **more),
    }
    for endpoint, field, value in REFUSED:
        with pytest.raises(openai.BadRequestError) as refused:
            await calls[endpoint](model="tiny", stream=stream, extra_body={field: value})
        assert (refused.value.param, refused.value.type) == (field, "invalid_request_error")


async def test_fields_that_ask_for_nothing_are_accepted(api):
    harmless = {"user": "u", "tools": [], "response_format": {"type": "text"}, "audio": None}
    reply = await api.chat.completions.create(
        model="tiny", messages=HI, max_tokens=1, extra_body=harmless
    )
    assert reply.usage.completion_tokens == 1
