"""Reads a request for a response."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from hocket.api.blocks import params_of_one_reply, set_param
from hocket.api.body import Fields, Json
from hocket.api.conversation import Conversation, Part, read_typed
from hocket.api.errors import blaming
from hocket.api.requests import GenerationRequest
from hocket.api.responses.items import STATELESS, ends_unfinished, read_input
from hocket.api.responses.tools import Tool, flat_name, read_choice, read_tools
from hocket.chat.tools import read_options
from hocket.params import MAX_LOGPROBS
from hocket.runtime.errors import InvalidRequestError

_LOGPROBS = "message.output_text.logprobs"
_NEED_STATE = {
    "previous_response_id": STATELESS,
    "conversation": STATELESS,
    "context_management": STATELESS,
    "prompt": "the server stores no prompts, so send its text as instructions or input",
    "background": "the server stores nothing, so wait for the reply, or stream it",
}
_OF_CHATS = {
    "max_completion_tokens": "send max_output_tokens",
    "messages": "send input",
    "reasoning_effort": "send reasoning.effort",
    "response_format": "send text.format",
}
# The last counts only the calls of tools that a server runs.
_IGNORED = ("client_metadata", "storage_routing", "stream_options", "max_tool_calls")
_FIELD_NAMES = {"messages": "input", "reasoning_effort": "reasoning"}


class _PlainFormat(Struct):
    type: str


class _SchemaFormat(Struct):
    schema: dict[str, Any]


_FORMATS = {"text": _PlainFormat, "json_object": _PlainFormat, "json_schema": _SchemaFormat}


@dataclass(frozen=True, kw_only=True)
class ResponseRequest(GenerationRequest):
    tools: dict[str, Tool]  # by the name that the model calls
    with_reasoning: bool
    echoed: Json  # what a response repeats of its request


def read_response(fields: Fields) -> ResponseRequest:
    fields.refuse(_NEED_STATE, unless_empty=True)
    fields.refuse(_OF_CHATS)
    fields.ignore(*_IGNORED)
    echoed = {
        "instructions": fields.take("instructions", str),
        "metadata": fields.take("metadata", dict, {}),
        "parallel_tool_calls": fields.take("parallel_tool_calls", bool, True),
        "reasoning": fields.take("reasoning", dict),
        "text": {"format": {"type": "text"}} | fields.take("text", dict, {}),
        "tool_choice": fields.take("tool_choice", str | dict, "auto"),
        "tools": fields.take("tools", list, []),
        "top_logprobs": fields.take("top_logprobs", Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)], 0),
        "truncation": fields.take("truncation", Literal["auto", "disabled"], "disabled"),
        "user": fields.take("user", str),
    }

    conversation = Conversation()
    if instructions := echoed["instructions"]:
        conversation.say("system", [Part("instructions", instructions)], "instructions")
    given = fields.need("input", str | list)
    read_input(given, conversation)
    continues = ends_unfinished(given) and conversation.ends_with_assistant
    messages, places = conversation.finish()
    if not given and isinstance(given, list):
        raise InvalidRequestError("input: is empty")

    tools = read_tools(echoed["tools"])
    arguments = {
        "tools": [tool.for_chat for tool in tools],
        "tool_choice": read_choice(echoed["tool_choice"], tools),
        "parallel_tool_calls": echoed["parallel_tool_calls"],
        "chat_template_kwargs": fields.take("chat_template_kwargs", Any),
        "reasoning_effort": (echoed["reasoning"] or {}).get("effort"),
        "continue_final_message": continues,
    }
    field_names = _FIELD_NAMES | places
    with blaming(field_names):
        options = read_options(arguments)

    params = params_of_one_reply(fields)
    max_tokens = fields.take("max_output_tokens", Annotated[int, Meta(ge=1)])
    field_names |= set_param(params, "max_tokens", "max_output_tokens", max_tokens)
    field_names |= set_param(params, "json_schema", "text", _schema(echoed["text"]["format"]))
    if _LOGPROBS in fields.take("include", list[str], []) or echoed["top_logprobs"]:
        params.logprobs = echoed["top_logprobs"]
        field_names["logprobs"] = "top_logprobs"
    drops_turns = echoed["truncation"] == "auto" and params.truncate_prompt_tokens is None
    if drops_turns:
        field_names["truncate_prompt_tokens"] = "truncation"
    return ResponseRequest(
        params=params,
        messages=messages,
        options=options,
        drops_turns=drops_turns,
        stream=fields.take("stream", bool, False),
        field_names=field_names,
        tools={flat_name(tool.namespace, tool.name): tool for tool in tools},
        with_reasoning=fields.take("include_reasoning", bool, True),
        echoed=echoed,
    )


def _schema(given: Any) -> Json | None:
    if given is None:
        return None
    text_format = read_typed(given, _FORMATS, "text.format")
    if isinstance(text_format, _SchemaFormat):
        return text_format.schema
    return {"type": "object"} if text_format.type == "json_object" else None
