"""The same greedy requests go to vLLM's server and to Hocket's, in fp32. Run `scripts/test-vllm`.

Each value that vLLM gives must be in Hocket's reply too, but for those in `DELIBERATE`.
"""

import importlib.util
import json
import re
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

import pytest

from hocket.api.body import Fields
from hocket.api.routes import ROUTES
from tests.support.checkpoints import REAL_MODEL
from tests.support.parity import ask, differences
from tests.support.servers import serving
from tests.support.vllm_server import vllm_serving

pytestmark = [
    pytest.mark.skipif(
        importlib.util.find_spec("vllm") is None, reason="needs vLLM: run scripts/test-vllm"
    ),
    pytest.mark.timeout(900),
]

DOCS = Path(__file__).parents[1] / "docs"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TRANSCRIBER = "openai/whisper-tiny"
# The model's own template knows no tools.
TEMPLATE = r"""
{%- if tools %}
{{- '<|im_start|>system\nCall a tool as <tool_call>\n' }}
{{- '{"name": ..., "arguments": ...}\n</tool_call>\n' }}
{%- for tool in tools %}
{{- tool.function.name + ': ' + (tool.function.parameters | tojson) + '\n' }}
{%- endfor %}
{{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
{{- '<|im_start|>' + message.role + '\n' + (message.content or '') }}
{%- for call in message.tool_calls or [] %}
{{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
{{- (call.function.arguments | tojson) + '}\n</tool_call>' }}
{%- endfor %}
{{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""
FLAGS = ["--dtype", "float32", "--enforce-eager"]
CHAT_FLAGS = ["--max-model-len", "512", "--chat-template", TEMPLATE]
CHAT_FLAGS += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]


@dataclass(frozen=True)
class Case:
    path: str
    body: dict | None = None
    streams: bool = False
    model: str = REAL_MODEL
    status: int = 200


ASKED = [{"role": "user", "content": "What is the capital of France?"}]
SHORT = [{"role": "user", "content": "Say hello."}]
BEGUN = [*ASKED, {"role": "assistant", "content": "It is"}]
CONTINUED = {"messages": BEGUN, "continue_final_message": True, "add_generation_prompt": False}
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Paris", "Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": True}}]
CALL = {"name": "weather", "arguments": '{"city": "Oslo"}'}
# After two examples, this small model writes a call of its own accord.
CALLED = [
    {"role": "user", "content": "Weather in Oslo?"},
    {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": CALL}]},
    {"role": "tool", "tool_call_id": "a", "content": "Rain"},
] * 2 + [{"role": "user", "content": "Weather in Paris?"}]
# espeak-ng -v en-us -s 150 "The train leaves at seven in the morning.", at 16 kHz
SPEECH = Path(__file__).parent / "support/speech.ogg"
USAGE = {"include_usage": True}
PARIS = 7042
COMMA = 28


def completion(streams=True, **more):
    body = {"prompt": "The capital of France is", "temperature": 0, "max_tokens": 12}
    return Case("/v1/completions", body | more, streams=streams)


def chat(streams=True, **more):
    body = {"messages": ASKED, "temperature": 0, "max_tokens": 12}
    return Case("/v1/chat/completions", body | more, streams=streams)


def response(**more):
    body = {"input": ASKED[0]["content"], "temperature": 0, "max_output_tokens": 40}
    return Case("/v1/responses", body | more, streams=True)


def message(**more):
    body = {"messages": ASKED, "temperature": 0, "max_tokens": 40}
    return Case("/v1/messages", body | more, streams=True)


def embedding(**body):
    return Case("/v1/embeddings", body, model=EMBEDDER)


def ranking(path="/v1/rerank", **more):
    body = {"query": "Where is Paris?", "documents": ["Cats purr.", "Paris is in France.", "Oslo"]}
    return Case(path, body | more, model=RERANKER)


def transcription(path="/v1/audio/transcriptions", **more):
    body = {"file": SPEECH.read_bytes(), "language": "en"}
    return Case(path, body | more, model=TRANSCRIBER)


def refused(case, status=400):
    return replace(case, status=status, streams=False)


CASES = {
    "completion": completion(),
    "completion, 16 tokens by default": completion(max_tokens=None),
    "completion of several prompts": completion(prompt=["One, two,", "def f(x):"]),
    "completion of ids": completion(prompt=[[504, 3575], [504]], return_token_ids=True),
    "completion with logprobs": completion(logprobs=2),
    "completion with ids for tokens": completion(logprobs=1, return_tokens_as_token_ids=True),
    "completion with echo": completion(echo=True),
    "completion with echo and logprobs": completion(echo=True, logprobs=1, max_tokens=1),
    "completion with echo and ids": completion(echo=True, return_token_ids=True),
    "completion with echo, truncated": completion(echo=True, truncate_prompt_tokens=3),
    "completion with prompt_logprobs": completion(False, prompt_logprobs=2),
    "completion with prompt_logprobs alone": completion(False, prompt_logprobs=0),
    "completion to a stop": completion(stop=["city", "is."], logprobs=0),
    "completion with its stop": completion(stop="is.", include_stop_str_in_output=True, logprobs=0),
    "completion to a stop token": completion(stop_token_ids=[30], logprobs=0),
    "completion with its stop token": completion(
        stop_token_ids=[30], include_stop_str_in_output=True, logprobs=0
    ),
    "completion with special tokens": completion(
        prompt="<|im_start|>user\nSay hello.<|im_end|>\n<|im_start|>assistant\nHello!",
        logit_bias={"2": 20},
        ignore_eos=True,
        skip_special_tokens=False,
        logprobs=0,
        max_tokens=3,
    ),
    "completion truncated": completion(truncate_prompt_tokens=3, return_token_ids=True),
    "completion truncated on the right": completion(
        truncate_prompt_tokens=3, truncation_side="right", return_token_ids=True
    ),
    "completion with bad_words": completion(bad_words=["Paris", "the capital"]),
    "completion with allowed_token_ids": completion(allowed_token_ids=[PARIS, COMMA]),
    "completion with penalties": completion(
        repetition_penalty=1.3, presence_penalty=0.5, frequency_penalty=0.5, min_tokens=4
    ),
    "completion of a choice": completion(structured_outputs={"choice": [" Oslo", " Paris"]}),
    "completion of a regex": completion(structured_outputs={"regex": " [A-Z][a-z]+!"}),
    "completion with continuous usage": completion(
        False,
        prompt=["One,", "One, two,"],
        stream=True,
        stream_options=USAGE | {"continuous_usage_stats": True},
    ),
    "chat": chat(),
    "chat to its end": chat(messages=SHORT, max_completion_tokens=60, return_token_ids=True),
    "chat with neutral fields": chat(
        use_beam_search=False,
        length_penalty=1,
        spaces_between_special_tokens=True,
        echo=False,
        priority=0,
        include_reasoning=True,
        verbosity="low",
        user="someone",
    ),
    "chat with logprobs": chat(logprobs=True, top_logprobs=2),
    "chat with logprobs, to its end": chat(messages=SHORT, max_tokens=60, logprobs=True),
    "chat as TRL asks": chat(
        messages=SHORT,
        max_tokens=60,
        logprobs=True,
        top_logprobs=0,
        return_token_ids=True,
        return_tokens_as_token_ids=True,
    ),
    "chat with prompt_logprobs": chat(False, prompt_logprobs=1),
    "chat with its prompt's text": chat(return_prompt_text=True),
    "chat to a stop": chat(stop=" is"),
    "chat with its stop": chat(stop=" is", include_stop_str_in_output=True, logprobs=True),
    "chat with special tokens": chat(messages=SHORT, max_tokens=60, skip_special_tokens=False),
    "chat with its end token": chat(
        messages=SHORT,
        max_tokens=60,
        skip_special_tokens=False,
        include_stop_str_in_output=True,
        logprobs=True,
    ),
    "chat continued": chat(**CONTINUED),
    "chat continued, with echo": chat(**CONTINUED, echo=True),
    "chat truncated": chat(truncate_prompt_tokens=9, return_token_ids=True),
    "chat with a schema": chat(
        response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": CITY}},
        max_tokens=40,
    ),
    "chat with structured_outputs": chat(structured_outputs={"json": CITY["properties"]["city"]}),
    "chat with a grammar": chat(structured_outputs={"grammar": 'root ::= "It is " [A-Z] [a-z]+'}),
    "chat with a call": chat(messages=CALLED, tools=TOOLS, max_tokens=60),
    "chat with a required call": chat(
        messages=CALLED, tools=TOOLS, tool_choice="required", max_tokens=60
    ),
    "chat with a named call": chat(
        messages=CALLED,
        tools=TOOLS,
        tool_choice={"type": "function", "function": {"name": "weather"}},
        max_tokens=60,
    ),
    "chat with continuous usage": chat(
        False, stream=True, stream_options=USAGE | {"continuous_usage_stats": True}
    ),
    "health": Case("/health"),
    "models": Case("/v1/models"),
    "version": Case("/version"),
    "tokenize": Case("/tokenize", {"prompt": "Hello é 你"}),
    "tokenize with strings": Case("/tokenize", {"prompt": "Hi é 你", "return_token_strs": True}),
    "tokenize a chat": Case("/tokenize", {"messages": CALLED, "tools": TOOLS}),
    "tokenize a chat continued": Case("/tokenize", CONTINUED),
    "detokenize": Case("/detokenize", {"tokens": [1, 19556, 2]}),
    "response": response(input="Say hello."),
    "response cut short": response(max_output_tokens=3, instructions="Be brief."),
    "response with a schema": response(
        text={"format": {"type": "json_schema", "name": "a", "schema": CITY}}
    ),
    "response with a named call": response(
        input=CALLED[-1]["content"],
        tools=[{"type": "function", **TOOLS[0]["function"]}],
        tool_choice={"type": "function", "name": "weather"},
    ),
    "message with a named call": message(
        messages=CALLED[-1:],
        tools=[{"name": "weather", "input_schema": CITY, "strict": True}],
        tool_choice={"type": "tool", "name": "weather"},
    ),
    "message": message(messages=SHORT),
    "message cut short": message(max_tokens=3, system="Be brief."),
    "message to a stop": message(stop_sequences=[" is"]),
    "count_tokens": Case("/v1/messages/count_tokens", {"messages": ASKED, "system": "Be brief."}),
    "embeddings": embedding(input=["A cat", "Two dogs bark."]),
    "embeddings of ids": embedding(input=[101, 4937, 102]),
    "embeddings truncated": embedding(input="One two three four five", truncate_prompt_tokens=4),
    "embeddings with neutral fields": embedding(
        input="A cat", embed_dtype="float32", endianness="little", add_special_tokens=True
    ),
    "rerank": ranking(),
    "rerank the best": ranking("/v2/rerank", top_n=1),
    "rerank one document": ranking("/rerank", documents="Paris is in France."),
    "transcription": transcription(),
    "transcription with times": transcription(response_format="verbose_json"),
    "transcription, streamed": transcription(stream="true"),
    "translation": transcription("/v1/audio/translations"),
    "refusal of an unknown model": refused(chat(model="other"), 404),
    "refusal of a prompt past the context": refused(completion(prompt="a " * 600)),
    "refusal of a reply past the context": refused(chat(max_completion_tokens=600)),
    "refusal of a value out of range": refused(chat(temperature=-1)),
    "refusal of a value of another type": refused(completion(max_tokens="many")),
    "refusal of no messages": refused(chat(messages=None)),
    "refusal of an unknown token": refused(completion(prompt=[1 << 20])),
    "refusal of a response past the context": refused(response(input="a " * 600)),
    "refusal of a message past the context": refused(message(system="a " * 600)),
    "refusal of an input past the context": refused(embedding(input="a " * 600)),
}


def streamed(case):
    options = {"stream_options": USAGE} if case.path.endswith("completions") else {}
    return replace(case, body=case.body | options | {"stream": True})


CASES |= {f"{name}, streamed": streamed(case) for name, case in CASES.items() if case.streams}


class Difference(NamedTuple):
    reason: str
    cases: list[str]
    places: list[str]

    def covers(self, case, place):
        in_case = any(fnmatch(case, each) for each in self.cases)
        return in_case and any(fnmatch(place, each) for each in self.places)


DELIBERATE = [
    Difference(
        "Errors have OpenAI's types, codes and wording, and name the field that was sent",
        ["refusal of *"],
        ["error.*"],
    ),
    Difference(
        "JSON is on one line",
        ["* with a schema*", "response with a named call*", "message with a named call*"],
        ["*.content", "*.text", "*.delta", "*.arguments", "*.partial_json", "*usage.*_tokens"],
    ),
    Difference(
        "A chat's logprobs spell its content, so the EOS has none unless ids are asked for",
        ["chat with logprobs, to its end*"],
        ["choices.logprobs.content"],
    ),
    Difference(
        "A forced call ends as any other does, with no content and with tool_calls",
        ["chat with a required call", "chat with a named call*"],
        ["choices.message.content", "choices.finish_reason"],
    ),
    Difference(
        "echo adds no field that was not asked for",
        ["*with echo*"],
        ["*prompt_logprobs", "choices.prompt_token_ids"],
    ),
    Difference(
        "echo gives the prompt that the model read",
        ["completion with echo, truncated*"],
        ["choices.text"],
    ),
    Difference(
        "An offset is into the text, however tokens are named",
        ["completion with ids for tokens*"],
        ["choices.logprobs.text_offset"],
    ),
    Difference(
        "A response's defaults are OpenAI's",
        ["response*"],
        ["*service_tier", "*tool_choice", "*content.logprobs", "*part.logprobs"],
    ),
    Difference(
        "An item that was cut is incomplete",
        ["response cut short*"],
        ["*output.status", "*item.status"],
    ),
    Difference(
        "A transcript begins with no space, and its segments' tokens have their times",
        ["trans*"],
        ["text", "choices.delta.content", "segments.tokens"],
    ),
    Difference(
        "A segment has no scores, and a transcript's events have no head",
        ["transcription*"],
        [
            *("segments.avg_logprob", "segments.compression_ratio", "segments.seek"),
            *("segments.temperature", "id", "created", "model"),
        ],
    ),
    Difference("A model has no permissions", ["models"], ["data.permission"]),
]


def replies(url, model):
    return {
        name: ask(url, case.path, case.body and {"model": model} | case.body)
        for name, case in CASES.items()
        if case.model == model
    }


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """both(model) is vLLM's replies and Hocket's. One server runs at a time."""
    known = {}

    def both(model):
        if model not in known:
            known[model] = None  # A server that fails to start is not tried for each case.
            logs = tmp_path_factory.mktemp("logs")
            flags = FLAGS + CHAT_FLAGS if model == REAL_MODEL else FLAGS
            with vllm_serving(model, logs / "vllm", *flags) as url:
                theirs = replies(url, model)
            with serving(model, logs / "hocket", *flags) as (_, url):
                known[model] = theirs, replies(url, model)
        return known[model]

    return both


def compared(both, name):
    case = CASES[name]
    (their_status, theirs), (our_status, ours) = (side[name] for side in both(case.model))
    assert (their_status, our_status) == (case.status, case.status), (theirs, ours)
    return differences(theirs, ours)


@pytest.mark.parametrize("name", CASES)
def test_the_reply_is_vllms(both, name):
    assert not {
        place: values
        for place, values in compared(both, name).items()
        if not any(difference.covers(name, place) for difference in DELIBERATE)
    }


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].model == TRANSCRIBER])
def test_a_transcript_has_vllms_words(both, name):
    found = compared(both, name)
    theirs, ours = found.get("text") or found["choices.delta.content"]
    assert theirs == " " + ours


def test_json_has_vllms_value(both):
    theirs, ours = compared(both, "chat with a schema")["choices.message.content"]
    assert json.loads(theirs) == json.loads(ours)


@pytest.mark.parametrize("difference", DELIBERATE, ids=lambda difference: difference.reason)
def test_each_listed_difference_is_there(both, difference):
    assert any(difference.covers(name, place) for name in CASES for place in compared(both, name))


@pytest.mark.parametrize(
    ("case", "module", "name"),
    [
        (completion(), "openai.completion", "CompletionRequest"),
        (chat(), "openai.chat_completion", "ChatCompletionRequest"),
        (embedding(input="A cat"), "pooling.embed", "EmbeddingCompletionRequest"),
        (ranking(), "pooling.scoring", "RerankRequest"),
    ],
)
def test_each_field_of_vllms_is_documented_and_its_default_accepted(case, module, name):
    request_class = getattr(importlib.import_module(f"vllm.entrypoints.{module}.protocol"), name)
    body = request_class(**case.body).model_dump(mode="json")
    fields = Fields(body)
    ROUTES[case.path].read(fields)
    fields.finish()

    pages = [DOCS / f"{page}.md" for page in ("openai", "python", "embeddings")]
    words = set(re.findall(r"\w+", " ".join(page.read_text() for page in pages)))
    assert not body.keys() - words
