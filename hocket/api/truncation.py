"""Fits a long chat to the context by leaving out its oldest turns."""

from typing import Any

from msgspec.structs import replace

from hocket.chat.tools import ChatOptions
from hocket.engine.jobs import Job
from hocket.engine.validation import Validator
from hocket.params import SamplingParams
from hocket.runtime.errors import ContextLengthError

_REPLY_SHARE = 8  # A reply that has no limit of its own is left one part in so many of the context.


async def fitted_chat(
    validator: Validator,
    messages: list[Any],
    params: SamplingParams,
    options: ChatOptions,
    context: int,
) -> Job:
    """A turn begins with a user's message. What stands before the first turn is always kept."""
    try:
        return await validator.chat(messages, params, options)
    except ContextLengthError:
        pass
    starts = [index for index, message in enumerate(messages) if message["role"] == "user"] or [0]
    reply = min(params.max_tokens or context // _REPLY_SHARE, context // 2) or 1

    def from_turn(turn: int) -> list[Any]:
        return messages[: starts[0]] + messages[starts[turn] :]

    # The first turn from which all fits, or else the last.
    low = 0
    high = len(starts) - 1
    while low < high:
        middle = (low + high) // 2
        try:
            await validator.chat(from_turn(middle), replace(params, max_tokens=reply), options)
            high = middle
        except ContextLengthError:
            low = middle + 1
    cut = replace(params, truncate_prompt_tokens=context - reply)
    return await validator.chat(from_turn(low), cut, options, clamps=True)
