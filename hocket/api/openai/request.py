"""A request for a completion or a chat completion, with what it asks of its reply's shape."""

from dataclasses import dataclass

from hocket.api.requests import GenerationRequest


@dataclass(frozen=True, kw_only=True)
class CompletionRequest(GenerationRequest):
    id: str | None = None  # the caller's own, for the reply's
    continuous_usage: bool = False
    with_token_ids: bool = False
    ids_as_tokens: bool = False  # logprobs name a token by its id
    with_reasoning: bool = True
    with_prompt_text: bool = False
    echoes_message: bool = False  # a chat's reply begins with the message that it goes on from
