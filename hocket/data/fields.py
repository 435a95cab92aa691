"""Reads the fields of a row's request, in the forms that tables give them."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from hocket.api.cells import with_numbers
from hocket.data.values import RowError, plain, without_nulls
from hocket.params import SamplingParams

_POOLING = ("prompt_name", "truncate_prompt_tokens", "lora")
_VLLM_GRAMMARS = ("guided_decoding", "structured_outputs")  # its older name, and today's


def read_nested(name: str, value: Any) -> Any:
    """A list or a dict, which a CSV file can hold only as JSON. An empty cell is None."""
    if not isinstance(value, str):
        return plain(value)
    try:
        return json.loads(value) if value.strip() else None
    except ValueError as error:
        raise RowError(f"{name}: a text here must be JSON: {error}") from None


def read_sampling(value: Any) -> dict[str, Any]:
    """The fields of `SamplingParams` that are set. The engine checks their values."""
    if isinstance(value, SamplingParams):
        value = msgspec.structs.asdict(value)
    given = _read_settings("sampling_params", value)
    grammar: dict[str, Any] = {}
    for name in _VLLM_GRAMMARS:
        grammar |= _read_settings(name, given.pop(name, None))
    if grammar:
        given["structured_outputs"] = grammar
    _check_names("sampling_params", given, SamplingParams.__struct_fields__)
    if "logit_bias" in given:
        given["logit_bias"] = _read_bias(given["logit_bias"])
    return given


def read_pooling(value: Any) -> dict[str, Any]:
    """The keywords of `Engine.embed` that are set."""
    given = _read_settings("pooling_params", value)
    _check_names("pooling_params", given, _POOLING)
    return given


def _read_settings(name: str, value: Any) -> dict[str, Any]:
    given = read_nested(name, value)
    if given is None:
        return {}
    if not isinstance(given, dict):
        raise RowError(f"{name}: expected a dict, not {type(given).__name__}")
    filled = {key: each for key, each in without_nulls(given).items() if each != ""}
    return with_numbers(filled)


def _check_names(name: str, given: Mapping[str, Any], known: tuple[str, ...]) -> None:
    for key in given:
        if key not in known:
            raise RowError(f"{name}: {key!r} is not supported")


def _read_bias(value: Any) -> Any:
    """Arrow gives a map as pairs. The engine refuses any other list by name."""
    if isinstance(value, list):
        with suppress(TypeError, ValueError):
            return dict(value)
    return value
