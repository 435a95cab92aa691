"""What a stage can do with a row: its request, the engine's call, and the columns it gives."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol

import msgspec
import numpy as np
import pyarrow as pa

from hocket.api.cells import with_numbers
from hocket.chat.parts import with_parts
from hocket.chat.tools import ChatArguments, ChatOptions, read_options
from hocket.data.fields import read_nested, read_pooling, read_sampling
from hocket.data.values import Row, RowError, is_missing, plain, without_nulls
from hocket.engine import Engine
from hocket.engine.jobs import Job
from hocket.outputs import Chunk, Result
from hocket.params import GRAMMAR_FIELDS, SamplingParams, is_conversation
from hocket.runtime.errors import InvalidRequestError

_CHAT_KEYS = tuple(ChatArguments.__annotations__)
_TOOL_CHOICES = ("auto", "none", "required")
_CHAT_SCALARS = (
    *("add_generation_prompt", "continue_final_message"),
    *("parallel_tool_calls", "reasoning_effort"),
)
_NO_OPTIONS = ChatOptions()


@dataclass(frozen=True)
class Request:
    prompt: Any
    keywords: dict[str, Any]  # for the task's own `run`
    seed: int | None = None  # for a generation that has none


class Task(Protocol):
    INPUTS: ClassVar[tuple[str, ...]]  # a request has exactly one of these keys
    KEYS: ClassVar[tuple[str, ...]]  # and any of these
    COLUMNS: ClassVar[dict[str, pa.DataType]]

    async def check(self, engine: Engine) -> None:
        """Raises `InvalidRequestError` for a model or defaults with which no row could run."""

    def read(self, input_key: str, given: Mapping[str, Any]) -> Request: ...

    async def run(self, engine: Engine, request: Request) -> Row: ...


class Generate:
    INPUTS: ClassVar[tuple[str, ...]] = ("prompt", "messages")
    KEYS: ClassVar[tuple[str, ...]] = ("sampling_params", *_CHAT_KEYS)
    # None is nested, so that every writer takes them, CSV's too.
    COLUMNS: ClassVar = {
        "generated_text": pa.string(),
        "reasoning_content": pa.string(),
        "tool_calls": pa.string(),
        "choices": pa.string(),
        "finish_reason": pa.string(),
        "num_input_tokens": pa.int64(),
        "num_generated_tokens": pa.int64(),
    }

    def __init__(self, sampling_params: object) -> None:
        self._defaults = read_sampling(sampling_params)

    async def check(self, engine: Engine) -> None:
        await engine.validator.completion([0], SamplingParams(**self._defaults))

    def read(self, input_key: str, given: Mapping[str, Any]) -> Request:
        own = read_sampling(given.get("sampling_params"))
        replaced = GRAMMAR_FIELDS if own.keys() & GRAMMAR_FIELDS else ()
        defaults = {name: value for name, value in self._defaults.items() if name not in replaced}
        keys = [key for key in _CHAT_KEYS if key in given]
        if "documents" in keys and not (input_key == "messages" and _are_documents(given)):
            keys.remove("documents")
        chat = {key: _read_chat_field(key, given[key]) for key in keys}
        read_input = _read_messages if input_key == "messages" else _read_prompt
        params = SamplingParams(**defaults | own)
        options = read_options(with_numbers(chat)) if chat else _NO_OPTIONS
        return Request(read_input(given[input_key]), {"params": params, "options": options})

    async def run(self, engine: Engine, request: Request) -> Row:
        keywords = request.keywords
        job = await engine.validator.prompt(request.prompt, keywords["params"], keywords["options"])
        if request.seed is not None and keywords["params"].seed is None:
            job = replace(job, seed=request.seed)
        stream = with_parts(engine.run([job], patient=True), job.form)
        return _generated(await Result.collect(stream))


class Embed:
    INPUTS: ClassVar[tuple[str, ...]] = ("prompt",)
    KEYS: ClassVar[tuple[str, ...]] = ("pooling_params",)
    COLUMNS: ClassVar = {"embeddings": pa.list_(pa.float32())}

    def __init__(self, pooling_params: object) -> None:
        self._defaults = read_pooling(pooling_params)

    async def check(self, engine: Engine) -> None:
        await _embedding(engine, [0], self._defaults, "model")

    def read(self, input_key: str, given: Mapping[str, Any]) -> Request:
        own = read_pooling(given.get("pooling_params"))
        return Request(_read_prompt(given[input_key]), self._defaults | own)

    async def run(self, engine: Engine, request: Request) -> Row:
        job = await _embedding(engine, request.prompt, request.keywords, "input")
        result = await Result.collect(engine.run([job], patient=True))
        return {"embeddings": np.array(result.embedding, np.float32)}


async def _embedding(engine: Engine, prompt: Any, pooling: Mapping[str, Any], field: str) -> Job:
    name = pooling.get("prompt_name")
    cut = pooling.get("truncate_prompt_tokens")
    adapter = engine.validator.adapter(pooling.get("lora"))
    job = await engine.validator.vectors.embedding(prompt, None, name, cut, field)
    return replace(job, lora=adapter)


def read_request(task: Task, given: Mapping[str, Any], row: Row) -> Request:
    """`given` is the row itself, or what `preprocess` made of it."""
    present = [key for key in task.INPUTS if _is_given(key, given.get(key))]
    if len(present) > 1:  # In a CSV file, the cell of the one that is not given is empty.
        present = [key for key in present if not _is_empty(given[key])]
    # `{**row, "messages": ...}` carries a table's own `prompt` along.
    inputs = [key for key in present if given[key] is not row.get(key)] or present
    if not inputs:
        raise RowError(f"{' or '.join(task.INPUTS)}: is required")
    if len(inputs) > 1:
        raise RowError(f"{' and '.join(inputs)}: only one may be given; preprocess can choose")
    try:
        return task.read(inputs[0], given)
    except InvalidRequestError as error:
        raise RowError(str(error)) from None
    except RecursionError:
        raise RowError("the request is nested too deeply") from None


def _is_given(key: str, value: object) -> bool:
    return not (is_missing(value) or (key == "messages" and _is_empty(value)))


def _is_empty(value: object) -> bool:
    return isinstance(value, str) and not value


def _read_prompt(value: Any) -> Any:
    is_embeds = isinstance(value, np.ndarray) and value.ndim > 1
    prompt = value if is_embeds else plain(value)
    if isinstance(prompt, int | float | bytes | dict):
        raise RowError(f"prompt: expected a text or token ids, not {type(prompt).__name__}")
    return prompt


def _read_messages(value: Any) -> Any:
    messages = read_nested("messages", value)
    if not is_conversation(messages):
        raise RowError("messages: expected a list of messages, each a dict")
    return messages


def _read_chat_field(key: str, value: Any) -> Any:
    is_word = key == "tool_choice" and isinstance(value, str) and value in _TOOL_CHOICES
    if is_word or key in _CHAT_SCALARS:
        return None if _is_empty(value) else plain(value)
    return read_nested(key, value)


def _are_documents(given: Mapping[str, Any]) -> bool:
    """Many tables have a column of this name for their own ends. A chat's is a list of dicts."""
    try:
        documents = read_nested("documents", given["documents"])
    except RowError:
        return False
    return isinstance(documents, list) and all(isinstance(each, dict) for each in documents)


def _generated(result: Result) -> Row:
    usages = [choice.usage for choice in result.choices if choice.usage]
    has_logprobs = result.logprobs is not None or result.prompt_logprobs is not None
    has_more = has_logprobs or len(result.choices) > 1
    return {
        "generated_text": result.content,
        "reasoning_content": result.reasoning or None,
        "tool_calls": _json(result.message["tool_calls"]) if result.tool_calls else None,
        "choices": _json([_choice(choice) for choice in result.choices]) if has_more else None,
        "finish_reason": result.finish_reason,
        "num_input_tokens": usages[0].prompt_tokens,
        "num_generated_tokens": sum(usage.completion_tokens for usage in usages),
    }


def _choice(choice: Chunk) -> dict[str, Any]:
    fields = {
        "generated_text": choice.content,
        "reasoning_content": choice.reasoning or None,
        "tool_calls": choice.message.get("tool_calls"),
        "finish_reason": choice.finish_reason,
        "token_ids": choice.token_ids,
        "logprobs": choice.logprobs,
        "prompt_logprobs": choice.prompt_logprobs,
    }
    return without_nulls(fields)


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
