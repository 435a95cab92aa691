"""What a caller may ask of a generation, and the range of each setting."""

from typing import Annotated, Any

from msgspec import Meta, Struct

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_CHARS = 1024
MAX_TOKEN_LIST = 1024

_Count = Annotated[int, Meta(ge=0, le=1 << 31)]
_Alternatives = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Stop = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_CHARS)]
_Bias = Annotated[float, Meta(ge=-100, le=100)]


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
    json_schema: dict[str, Any] | str | None = None
    regex: str | None = None
