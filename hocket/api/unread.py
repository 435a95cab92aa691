"""What becomes of the fields of OpenAI's and vLLM's requests that a route does not read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from hocket.runtime.errors import InvalidRequestError

_NO_EFFECT = {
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


class _Unsupported(NamedTuple):
    neutral: Sequence[Any] = ()  # values that ask for nothing, which clients send by default
    advice: str = ""


_UNSUPPORTED = {
    "chat_template": _Unsupported(advice="start the server with --chat-template"),
    "chunking_strategy": _Unsupported(["auto"]),
    "ec_transfer_params": _Unsupported([{}]),
    "enable_thinking": _Unsupported(advice="put it in chat_template_kwargs"),
    "extra_body": _Unsupported(advice="put its keys in the body itself"),
    "function_call": _Unsupported(["none", "auto"], "send tool_choice"),
    "functions": _Unsupported([[]], "send tools"),
    "kv_transfer_params": _Unsupported([{}]),
    "logprob_token_ids": _Unsupported(
        [[]], "ask for the likeliest tokens, or score a prompt with prompt_logprobs"
    ),
    "media_io_kwargs": _Unsupported([{}]),
    "mm_processor_kwargs": _Unsupported([{}]),
    "modalities": _Unsupported([["text"]]),
    "repetition_detection": _Unsupported([{}]),
    "routed_experts_prompt_start": _Unsupported([0]),
    "suffix": _Unsupported([""]),
    "thinking_token_budget": _Unsupported([-1], "send max_tokens, or reasoning_effort"),
    "use_beam_search": _Unsupported([False], "send n for several samples"),
    "vllm_xargs": _Unsupported([{}]),
    "watermarking": _Unsupported([False]),
    # Of embeddings and rankings.
    "add_special_tokens": _Unsupported([True]),
    "chat_template_kwargs": _Unsupported([{}]),
    "embed_dtype": _Unsupported(["float32"]),
    "endianness": _Unsupported(["native", "little"]),
    "max_tokens_per_doc": _Unsupported([0], "send truncate_prompt_tokens"),
    "max_tokens_per_query": _Unsupported([0], "send truncate_prompt_tokens"),
    "padding": _Unsupported(["do_not_pad"]),
    "truncation_side": _Unsupported(["right"]),
    "use_activation": _Unsupported([True]),
}


def check_unread(name: str, value: Any) -> None:
    """Refuses it unless it cannot change a result."""
    known = _UNSUPPORTED.get(name, _Unsupported())
    if name not in _NO_EFFECT and value not in known.neutral:
        raise unsupported(name, known.advice)


def unsupported(name: str, advice: str) -> InvalidRequestError:
    return InvalidRequestError(f"{name}: is not supported" + (f"; {advice}" if advice else ""))
