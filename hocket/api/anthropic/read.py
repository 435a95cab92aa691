"""Reads a request for a message, or for the count of its tokens."""

import json
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from hocket.api.anthropic.content import Message, read_message, read_system
from hocket.api.blocks import params_of_one_reply, set_param
from hocket.api.body import Fields, Json
from hocket.api.conversation import Conversation, function_tool, read_typed
from hocket.api.errors import blaming
from hocket.api.requests import GenerationRequest
from hocket.chat.tools import ChatOptions, read_options
from hocket.runtime.errors import InvalidRequestError

_NEED_STATE = dict.fromkeys(
    ("container", "mcp_servers", "compaction", "thread", "resumption"),
    "the server stores nothing, and runs no tools",
)
_OF_CHATS = {
    "max_completion_tokens": "send max_tokens",
    "reasoning_effort": "send output_config.effort",
    "response_format": "send output_config.format",
}
_IGNORED = ("diagnostics", "inference_geo", "speed", "user_profile_id", "workspace_id")
# The API needs a `max_tokens`, so clients send up to this much, whatever the context.
_LARGEST_USUAL_LIMIT = 1 << 17
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class _Tool(Struct):
    name: str
    input_schema: dict[str, Any]
    description: str | None = None
    strict: bool | None = None
    input_examples: list[dict[str, Any]] | None = None


class _Choice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[float, Meta(ge=0)] | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _OutputConfig(Struct, forbid_unknown_fields=True):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: _Format | None = None


class _Edit(Struct):
    type: str
    keep: Any = None


class _ContextManagement(Struct):
    edits: list[_Edit] | None = None


_Messages = Annotated[list[Message], Meta(min_length=1)]


@dataclass(frozen=True, kw_only=True)
class MessageRequest(GenerationRequest):
    asks_for_caching: bool  # Only then does Anthropic count cached tokens apart.


def read_request(fields: Fields) -> MessageRequest:
    max_tokens = fields.need("max_tokens", Annotated[int, Meta(ge=1)])
    request = read_prompt(fields)
    request.params.max_tokens = max_tokens
    return replace(request, clamps=max_tokens <= _LARGEST_USUAL_LIMIT)


def read_prompt(fields: Fields) -> MessageRequest:
    """All but `max_tokens` is checked, which a count of tokens does without."""
    fields.refuse(_NEED_STATE, unless_empty=True)
    fields.refuse(_OF_CHATS)
    fields.ignore(*_IGNORED)
    _check_edits(fields)
    system = fields.take("system", str | list, "")
    turns = fields.need("messages", _Messages)
    conversation = Conversation()
    read_system(system, "system", conversation)
    for index, turn in enumerate(turns):
        read_message(turn, f"messages[{index}]", conversation)
    continues = conversation.ends_with_assistant
    messages, field_names = conversation.finish()

    tools = fields.take("tools", list, [])
    config = fields.take("output_config", _OutputConfig, _OutputConfig())
    with blaming({"reasoning_effort": "output_config"}):
        options = _options(fields, tools, config.effort, continues)

    params = params_of_one_reply(fields)
    stops = fields.take("stop_sequences", list[str])
    field_names |= set_param(params, "stop", "stop_sequences", stops)
    name = "output_config" if config.format else "output_format"  # The second is the older name.
    if output_format := config.format or fields.take(name, _Format):
        field_names |= set_param(params, "json_schema", name, output_format.schema)
    lists = [tools, system, *(turn.content for turn in turns)]
    return MessageRequest(
        params=params,
        messages=messages,
        options=options,
        stream=fields.take("stream", bool, False),
        field_names=field_names,
        asks_for_caching=bool(fields.take("cache_control", dict)) or any(map(_is_marked, lists)),
    )


def _check_edits(fields: Fields) -> None:
    management = fields.take("context_management", _ContextManagement, _ContextManagement())
    for edit in management.edits or ():
        if not (edit.type.startswith("clear_thinking") and edit.keep in ("all", {"type": "all"})):
            raise InvalidRequestError(
                "context_management: only an edit that keeps all thinking is supported; "
                "shorten the messages before sending them"
            )


def _options(fields: Fields, tools: list[Any], effort: str | None, continues: bool) -> ChatOptions:
    choice = fields.take("tool_choice", _Choice, _Choice("auto"))
    if choice.type == "tool" and choice.name is None:
        raise InvalidRequestError("tool_choice: the type `tool` needs a `name`")
    named = {"type": "function", "function": {"name": choice.name}}
    variables = fields.take("chat_template_kwargs", dict, {})
    thinking = fields.take("thinking", _Thinking)
    if thinking and thinking.type == "disabled":
        effort = "none"
    elif thinking:
        variables = {"enable_thinking": True} | variables
    return read_options(
        {
            "tools": [_tool(each, f"tools[{index}]") for index, each in enumerate(tools)],
            "tool_choice": _CHOICES.get(choice.type, named),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "chat_template_kwargs": variables,
            "reasoning_effort": effort,
            "continue_final_message": continues,
        }
    )


def _tool(given: Any, place: str) -> Json:
    tool = read_typed(given, {"custom": _Tool}, place, default="custom")
    examples = [
        f"Example: {json.dumps(each, ensure_ascii=False)}" for each in tool.input_examples or ()
    ]
    description = "\n".join(filter(None, [tool.description, *examples]))
    return function_tool(tool.name, description or None, tool.input_schema, tool.strict)


def _is_marked(blocks: str | list[Json]) -> bool:
    return isinstance(blocks, list) and any(block.get("cache_control") for block in blocks)
