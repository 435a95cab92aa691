"""What a caller may ask of a generation, and the range of each setting."""

from collections.abc import Iterable, Mapping, Sequence, Sized
from functools import lru_cache
from typing import Annotated, Any, Literal, TypeAlias, TypeGuard

import msgspec
import numpy as np
from msgspec import Meta, Struct

from hocket.prompts import Prompt, check_text
from hocket.runtime.errors import InvalidRequestError

MAX_CHOICES = 128
MAX_SEQUENCES = 2048  # prompts times choices, or inputs, in one HTTP request
MAX_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_CHARS = 2048  # of all stop strings together
MAX_TOKEN_LIST = 1024
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_CHARS = 1 << 14  # of all together
MAX_ALLOWED_IDS = 1 << 20  # The engine allows as many as its vocabulary has.
MAX_LORA_NAME_CHARS = 256
GRAMMAR_FIELDS = ("json_schema", "regex", "structured_outputs")  # A request has one at most.

_Count = Annotated[int, Meta(ge=0, le=1 << 31)]
_Alternatives = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Stop = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_CHARS)]
_Bias = Annotated[float, Meta(ge=-100, le=100)]
_BadWords = Annotated[list[Annotated[str, Meta(min_length=1)]], Meta(max_length=MAX_BAD_WORDS)]
_AllowedIds = Annotated[list[int], Meta(min_length=1, max_length=MAX_ALLOWED_IDS)]


class SamplingParams(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """One left at None takes the checkpoint's generation_config.json, then OpenAI's default."""

    max_tokens: _Count | None = None
    min_tokens: _Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=1000)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=1 << 31)] | None = None  # 0 and -1 keep every token
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    seed: int | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=MAX_STOPS)] | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=MAX_TOKEN_LIST)] | None = None
    ignore_eos: bool | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.001, le=1000)] | None = None
    logit_bias: Annotated[dict[int, _Bias], Meta(max_length=MAX_TOKEN_LIST)] | None = None
    logprobs: _Alternatives | None = None
    prompt_logprobs: _Alternatives | None = None
    cache_salt: Annotated[str, Meta(max_length=1024)] | None = None
    json_schema: Any = None  # a dict, its text, or a Pydantic class
    regex: str | None = None
    priority: Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)] | None = None
    structured_outputs: dict[str, Any] | None = None  # in vLLM's shape
    bad_words: _BadWords | None = None
    allowed_token_ids: _AllowedIds | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, le=(1 << 63) - 1)] | None = None
    truncation_side: Literal["left", "right"] | None = None
    lora: str | None = None  # the name of a loaded adapter


class TranscriptionParams(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    language: str | None = None  # its ISO 639-1 code; by default it is detected
    prompt: str | None = None  # earlier text, whose style and spellings the model follows
    temperature: float | None = None
    seed: int | None = None
    translate: bool = False  # into English
    timestamps: bool = False  # segments are then phrases, and not whole windows
    lora: str | None = None  # the name of a loaded adapter


Messages = Sequence[Mapping[str, Any]]
AnyPrompt: TypeAlias = "Prompt | Messages"
ManyParams = SamplingParams | Sequence[SamplingParams] | None

_FIELDS = {field.name: field.type for field in msgspec.structs.fields(SamplingParams)}
_FIELDS["json_schema"] = dict[str, Any] | str


def check_params(params: SamplingParams | None) -> dict[str, Any]:
    if not isinstance(params, SamplingParams | None):
        raise InvalidRequestError(f"params: expected SamplingParams, not {type(params).__name__}")
    values = msgspec.structs.asdict(params) if params else {}
    if schema_class := reply_class(params):
        if values["json_schema"] is schema_class:
            values["json_schema"] = _schema_of("json_schema", schema_class)
        else:
            schema = _schema_of("structured_outputs", schema_class)
            values["structured_outputs"] = values["structured_outputs"] | {"json": schema}
    given = check_fields(values)
    if sum(map(len, given.get("stop", ""))) > MAX_STOP_CHARS:
        raise InvalidRequestError(f"stop: at most {MAX_STOP_CHARS} characters in all")
    if sum(map(len, given.get("bad_words", ""))) > MAX_BAD_WORD_CHARS:
        raise InvalidRequestError(f"bad_words: at most {MAX_BAD_WORD_CHARS} characters in all")
    check_text("bad_words", "".join(given.get("bad_words", "")))
    if given.get("truncate_prompt_tokens") == 0:
        raise InvalidRequestError("truncate_prompt_tokens: must be -1, or 1 or more")
    for name in "cache_salt", "regex":
        check_text(name, given.get(name, ""))
    if "lora" in given:
        check_lora_name("lora", given["lora"])
    return given


def check_lora_name(field: str, name: object) -> None:
    """It appears in logs, labels and lists of models."""
    if not isinstance(name, str):
        kind = type(name).__name__
        raise InvalidRequestError(f"{field}: expected an adapter's name, not {kind}")
    if not 0 < len(name) <= MAX_LORA_NAME_CHARS:
        raise InvalidRequestError(
            f"{field}: an adapter's name has 1 to {MAX_LORA_NAME_CHARS} characters"
        )
    if not name.isprintable() or name != name.strip():
        raise InvalidRequestError(
            f"{field}: an adapter's name is printable, with no space at either end; {name!r} is not"
        )


def reply_class(params: SamplingParams | None) -> Any:
    """The Pydantic class that was given as the schema, if one was."""
    schema = getattr(params, "json_schema", None)
    if schema is None and isinstance(outputs := getattr(params, "structured_outputs", None), dict):
        schema = outputs.get("json")
    return schema if isinstance(schema, type) and hasattr(schema, "model_json_schema") else None


@lru_cache(64)  # Pydantic takes a millisecond, and many prompts share a class.
def _schema_of(field: str, schema_class: Any) -> dict[str, Any]:
    try:
        return _closed(schema_class.model_json_schema())
    except (TypeError, RuntimeError) as error:
        raise InvalidRequestError(f"{field}: {error}") from None


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """Pydantic drops the keys that a class does not declare, so the model need not write any."""
    for each in schema, *schema.get("$defs", {}).values():
        if "properties" in each:
            each.setdefault("additionalProperties", False)
    return schema


def check_fields(values: Mapping[str, Any], strict: bool = True) -> dict[str, Any]:
    """The values that are set, each of its declared type and within its range."""
    checked = {}
    for name, value in values.items():
        if value is not None:
            try:
                plain = value.item() if isinstance(value, np.generic) else value
                checked[name] = msgspec.convert(plain, _FIELDS[name], strict=strict, str_keys=True)
            except (msgspec.ValidationError, UnicodeError) as error:
                raise InvalidRequestError(f"{name}: {error}") from None
    return checked


def check_transcription(params: TranscriptionParams | None) -> TranscriptionParams:
    if not isinstance(params, TranscriptionParams | None):
        kind = type(params).__name__
        raise InvalidRequestError(f"params: expected TranscriptionParams, not {kind}")
    try:
        return msgspec.convert(
            msgspec.structs.asdict(params) if params else {}, TranscriptionParams
        )
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"params: {error}") from None


def is_conversation(prompt: object) -> TypeGuard[Messages]:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def pair_up(prompts: Iterable[Any], params: ManyParams) -> Iterable[tuple[Any, Any]]:
    """Each of `complete`'s prompts with its params. An iterator stays one, if it can."""
    if isinstance(prompts, str):
        raise InvalidRequestError("prompts: expected a list of prompts, not one string")
    if is_conversation(prompts):
        raise InvalidRequestError("prompts: expected a list of prompts, not one conversation")
    if not isinstance(params, Sequence):
        pairs = ((prompt, params) for prompt in prompts)
        return list(pairs) if isinstance(prompts, Sized) else pairs
    prompts = list(prompts)
    if len(params) != len(prompts):
        raise InvalidRequestError(f"params: {len(params)} given for {len(prompts)} prompts")
    return list(zip(prompts, params, strict=True))
