"""Counts a chat's tokens, and fits a long one to the context by leaving out its oldest turns."""

from typing import Any

from msgspec.structs import replace

from hocket.chat.tools import ChatOptions
from hocket.engine.jobs import Job
from hocket.engine.validation import Validator
from hocket.params import GRAMMAR_FIELDS, SamplingParams
from hocket.runtime.errors import ContextLengthError

_REPLY_SHARE = 8  # A reply that has no limit of its own is left one part in so many of the context.


async def count_tokens(
    validator: Validator, messages: list[Any], params: SamplingParams, options: ChatOptions
) -> int:
    """Of its prompt, even one past the context. No grammar is built."""
    has_grammar = any(getattr(params, name) is not None for name in GRAMMAR_FIELDS)
    return len(await validator.tokenize(messages, options, params.add_special_tokens, has_grammar))


async def fitted_chat(
    validator: Validator,
    messages: list[Any],
    params: SamplingParams,
    options: ChatOptions,
    context: int,
) -> Job:
    """A turn begins with a user's message. What stands before the first turn is always kept."""
    validator = validator.for_one_call()  # Its adapter is looked up again for the shortened chat.
    try:
        return await validator.chat(messages, params, options)
    except ContextLengthError:
        pass
    starts = [index for index, message in enumerate(messages) if message["role"] == "user"] or [0]
    usual = max(context // _REPLY_SHARE, params.min_tokens or 0)
    reply = min(params.max_tokens or usual, context // 2) or 1

    def from_turn(turn: int) -> list[Any]:
        return messages[: starts[0]] + messages[starts[turn] :]

    async def fits(turn: int) -> bool:
        try:
            tokens = await count_tokens(validator, from_turn(turn), params, options)
        except ContextLengthError:  # It is too long even to be counted.
            return False
        return tokens + reply <= context

    # The first turn from which all fits, or else the last.
    low = 0
    high = len(starts) - 1
    while low < high:
        middle = (low + high) // 2
        if await fits(middle):
            high = middle
        else:
            low = middle + 1
    cut = replace(params, truncate_prompt_tokens=context - reply)
    return await validator.chat(from_turn(low), cut, options, clamps=True)
