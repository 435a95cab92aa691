"""Reads a body's numbers and flags as a table's cells have them, for batch jobs and Ray Data."""

import math
from contextlib import suppress
from typing import Any

import msgspec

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
