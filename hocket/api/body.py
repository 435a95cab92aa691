"""Reads a JSON body. Every field is honoured, known to change nothing, or refused."""

import codecs
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from hocket.params import MAX_SEQUENCES, SamplingParams
from hocket.prompts import Prompt
from hocket.runtime.errors import InvalidRequestError

Json = dict[str, Any]

# What becomes of the fields of OpenAI's and vLLM's requests that a route does not read.
_IGNORED = {
    # These label or route a request.
    *("metadata", "safety_identifier", "service_tier", "session_id", "store", "user"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "request_id"),
    # These are about how a reply is made or sent, and not what it says.
    *("guided_decoding_backend", "prediction", "stream_interval"),
    # Only OpenAI's own models are given this hint.
    "verbosity",
    # These belong to beam search, which is refused.
    *("early_stopping", "length_penalty"),
    # vLLM reads these only on routes that Hocket lacks.
    *("mm_payload", "return_mm_kwargs", "return_token_offsets"),
    # Special tokens are spelt as the tokenizer spells them, with no space added.
    "spaces_between_special_tokens",
}

# Clients send these with a value that asks for nothing.
_NEUTRAL: dict[str, list[Any]] = {
    "chunking_strategy": ["auto"],
    "ec_transfer_params": [{}],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "kv_transfer_params": [{}],
    "logprob_token_ids": [[]],
    "media_io_kwargs": [{}],
    "mm_processor_kwargs": [{}],
    "modalities": [["text"]],
    "repetition_detection": [{}],
    "routed_experts_prompt_start": [0],
    "suffix": [""],
    "thinking_token_budget": [-1],
    "use_beam_search": [False],
    "vllm_xargs": [{}],
    "watermarking": [False],
    # Of embeddings and rankings.
    "add_special_tokens": [True],
    "chat_template_kwargs": [{}],
    "embed_dtype": ["float32"],
    "endianness": ["native", "little"],
    "max_tokens_per_doc": [0],
    "max_tokens_per_query": [0],
    "padding": ["do_not_pad"],
    "truncation_side": ["right"],
    "use_activation": [True],
}

_INSTEAD = {
    "chat_template": "start the server with --chat-template",
    "enable_thinking": "put it in chat_template_kwargs",
    "extra_body": "put its keys in the body itself",
    "function_call": "send tool_choice",
    "functions": "send tools",
    "logprob_token_ids": "ask for the likeliest tokens, or score a prompt with prompt_logprobs",
    "max_tokens_per_doc": "send truncate_prompt_tokens",
    "max_tokens_per_query": "send truncate_prompt_tokens",
    "thinking_token_budget": "send max_tokens, or reasoning_effort",
    "use_beam_search": "send n for several samples",
}

_INTEGERS = (
    *("best_of", "dimensions", "logprobs", "max_completion_tokens", "max_tokens", "min_tokens"),
    *("n", "priority", "prompt_logprobs", "seed", "top_k", "top_logprobs", "top_n"),
    *("max_output_tokens", "truncate_prompt_tokens"),
)
_REALS = (
    *("frequency_penalty", "min_p", "presence_penalty"),
    *("repetition_penalty", "temperature", "top_p"),
)
_FLAGS = (
    *("add_generation_prompt", "add_special_tokens", "background", "continue_final_message"),
    *("echo", "ignore_eos", "include_reasoning", "include_stop_str_in_output"),
    *("return_documents", "return_prompt_text", "return_token_ids", "return_tokens_as_token_ids"),
    *("parallel_tool_calls", "skip_special_tokens", "stream", "timestamps", "use_beam_search"),
)
_SCALARS: dict[str, type] = {
    **dict.fromkeys(_INTEGERS, int),
    **dict.fromkeys(_REALS, float),
    **dict.fromkeys(_FLAGS, bool),
}

MAX_BODY_VALUES = 1 << 19  # strings, arrays and objects; numbers are cheap, and prompts have many
_NOT_OPENING = bytes(byte for byte in range(256) if byte not in b'"[{')
_BULKY_FIELDS = (
    *("chat_template_kwargs", "documents", "input", "json_schema", "logit_bias", "messages"),
    *("prompt", "response_format", "stop", "stop_token_ids", "tools"),
    *("bad_words", "guided_choice", "guided_json", "structured_outputs"),
)
_Bulky = msgspec.defstruct("_Bulky", [(name, msgspec.Raw, msgspec.Raw()) for name in _BULKY_FIELDS])


def decode(body: bytes) -> dict[str, Any]:
    try:
        body = body.removeprefix(codecs.BOM_UTF8)
        _check_values(body)
        return msgspec.json.decode(body, type=dict[str, Any])
    except InvalidRequestError:
        raise
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"expected a JSON object in UTF-8: {error}") from None


def _check_values(body: bytes) -> None:
    """Decoding holds the interpreter's lock, so what it would build is counted first."""
    if len(body) <= MAX_BODY_VALUES:
        return
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    signs = np.frombuffer(unescaped.translate(None, _NOT_OPENING), np.uint8)
    quotes = signs == ord('"')
    in_string = np.logical_xor.accumulate(quotes)
    if np.count_nonzero(quotes == in_string) <= MAX_BODY_VALUES:  # An opening quote is both.
        return
    fields = msgspec.structs.asdict(msgspec.json.decode(body, type=_Bulky))
    blamed = next((f"{name}: " for name, raw in fields.items() if 2 * len(raw) > len(body)), "")
    raise InvalidRequestError(
        f"{blamed}a request may have {MAX_BODY_VALUES} strings, arrays and objects"
    )


def with_numbers(body: dict[str, Any]) -> dict[str, Any]:
    """pandas writes 8 as `8.0`, and a spreadsheet as `"8"`. Likewise flags, and token ids.

    What cannot be read stays as it is, for the service to refuse by name.
    """
    body = dict(body)
    kinds = _SCALARS | {"logprobs": bool} if body.get("messages") else _SCALARS
    for name in body.keys() & kinds.keys():
        body[name] = _cell(body[name], kinds[name])
    for name in body.keys() & {"input", "prompt"}:
        body[name] = _token_ids(body[name])
    for name in body.keys() & {"allowed_token_ids", "stop_token_ids"}:
        if isinstance(body[name], list):
            body[name] = [_cell(token, int) for token in body[name]]
    if isinstance(biases := body.get("logit_bias"), dict):
        # From Parquet, each row has the tokens of all rows, with null for those of the others.
        cells = {str(_cell(token, int)): _cell(bias, float) for token, bias in biases.items()}
        body["logit_bias"] = {token: bias for token, bias in cells.items() if bias is not None}
    if isinstance(variables := body.get("chat_template_kwargs"), dict):
        body["chat_template_kwargs"] = _template_variables(variables)
    return body


def _cell(value: Any, kind: type) -> Any:
    """None for one that is empty."""
    if type(value) is kind and value == value:  # NaN differs from itself.
        return value
    plain = value.strip() if isinstance(value, str) else value
    is_blank = isinstance(plain, str) and not plain
    if is_blank or (isinstance(plain, float) and math.isnan(plain)):
        return None
    with suppress(msgspec.ValidationError):
        if kind is bool:  # It may be `1.0`.
            plain = _cell(plain, int)
        return msgspec.convert(plain, kind, strict=False)
    return value


def _token_ids(given: Any, nested: bool = False) -> Any:
    """A string among prompts is a text, whatever it spells."""
    if not isinstance(given, list) or not given:
        return given
    if isinstance(given[0], list) and not nested:
        return [_token_ids(prompt, nested=True) for prompt in given]
    return [_cell(token, int) if isinstance(token, float) else token for token in given]


def _template_variables(given: dict[str, Any]) -> dict[str, Any]:
    """To a template, `"false"` is true. The types of its other variables are not known."""
    variables = dict(given)
    for name in variables.keys() & {"enable_thinking", "thinking"}:
        variables[name] = _cell(variables[name], bool)
        if variables[name] is None:
            del variables[name]
    return variables


class Fields:
    """A body's fields, each taken once. A null is the same as a field left out."""

    def __init__(self, body: dict[str, Any]) -> None:
        self._left = {name: value for name, value in body.items() if value is not None}

    def take(self, name: str, kind: Any, default: Any = None, strict: bool = True) -> Any:
        """Unless it is `strict`, a text may stand for a number or a flag, as in a form."""
        if name not in self._left:
            return default
        try:
            return msgspec.convert(self._left.pop(name), kind, strict=strict)
        except msgspec.ValidationError as error:
            raise InvalidRequestError(f"{name}: {error}") from None

    def peek(self, name: str) -> Any:
        return self._left.get(name)

    def need(self, name: str, kind: Any) -> Any:
        if name not in self._left:
            raise InvalidRequestError(f"{name}: is required")
        return self.take(name, kind)

    def prompts(self, name: str) -> list[Prompt]:
        """One text, one list of ids, or a list of either."""
        given = self.need(name, str | list)
        if given == []:
            raise InvalidRequestError(f"{name}: is an empty list")
        is_many = isinstance(given, list) and isinstance(given[0], str | list)
        prompts = given if is_many else [given]
        if len(prompts) > MAX_SEQUENCES:
            raise InvalidRequestError(f"{name}: at most {MAX_SEQUENCES} fit in one request")
        return prompts

    def params(self) -> SamplingParams:
        """The validator checks the values."""
        given = {name: self.take(name, Any) for name in SamplingParams.__struct_fields__}
        if given["stop"] == "":
            given["stop"] = None
        if given["logprobs"] is False:
            given["logprobs"] = None
        return SamplingParams(**given)

    def refuse(self, instead: Mapping[str, str]) -> None:
        """Other APIs' fields, each with this one's name for it."""
        for name in sorted(self._left.keys() & instead.keys()):
            raise InvalidRequestError(
                f"{name}: is not supported on this route; send {instead[name]}"
            )

    def finish(self) -> None:
        for name, value in self._left.items():
            if name not in _IGNORED and value not in _NEUTRAL.get(name, []):
                hint = f"; {_INSTEAD[name]}" if name in _INSTEAD else ""
                raise InvalidRequestError(f"{name}: is not supported{hint}")
