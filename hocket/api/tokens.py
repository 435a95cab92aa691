"""Reads and writes vLLM's routes between text and token ids."""

from typing import Annotated, Any

from msgspec import Meta

from hocket.api.body import Fields, Json
from hocket.api.openai.read import read_chat_options
from hocket.api.requests import DetokenizeRequest, TokenizeRequest
from hocket.chat.tools import ChatOptions
from hocket.runtime.errors import InvalidRequestError
from hocket.text.tokenizer import Tokenizer

MAX_DETOKENIZED = 1 << 20


def read_tokenize(fields: Fields) -> TokenizeRequest:
    messages = fields.take("messages", Annotated[list[dict[str, Any]], Meta(min_length=1)])
    prompt = fields.take("prompt", str)
    if (prompt is None) == (messages is None):
        raise InvalidRequestError("prompt: either it or messages is required, and not both")
    return TokenizeRequest(
        prompt=messages or prompt,
        options=read_chat_options(fields) if messages else ChatOptions(),
        add_special_tokens=fields.take("add_special_tokens", bool),
        with_pieces=fields.take("return_token_strs", bool, False),
    )


def read_detokenize(fields: Fields) -> DetokenizeRequest:
    return DetokenizeRequest(
        fields.need("tokens", Annotated[list[int], Meta(max_length=MAX_DETOKENIZED)])
    )


def write_tokens(
    request: TokenizeRequest, ids: list[int], tokenizer: Tokenizer, max_model_len: int
) -> Json:
    return {
        "count": len(ids),
        "max_model_len": max_model_len,
        "tokens": ids,
        "token_strs": tokenizer.pieces(ids) if request.with_pieces else None,
    }
