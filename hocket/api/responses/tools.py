"""Reads a response's tools and its choice among them. To the model, each tool is a function."""

from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct

from hocket.api.body import Json
from hocket.api.conversation import function_tool, read_typed, refusal

CUSTOM_ARGUMENT = "input"  # A custom tool takes free text, as this one argument.
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_ARGUMENT: {"type": "string"}},
    "required": [CUSTOM_ARGUMENT],
    "additionalProperties": False,
}


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Format(Struct):
    type: Literal["text", "grammar"]


class _Custom(Struct):
    name: str
    description: str | None = None
    format: _Format | None = None


class _Namespace(Struct):
    name: str
    tools: list[Any]


class _Named(Struct):
    name: str
    namespace: str | None = None


class _Allowed(Struct):
    mode: Literal["auto", "required"]
    tools: list[Any]


_CALLABLE: dict[str, type] = {"function": _Function, "custom": _Custom}
_NAMED: dict[str, type] = {"function": _Named, "custom": _Named}


@dataclass(frozen=True)
class Tool:
    name: str
    namespace: str | None
    is_custom: bool
    for_chat: Json


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def read_tools(given: list[Any]) -> list[Tool]:
    tools = []
    for index, each in enumerate(given):
        place = f"tools[{index}]"
        if isinstance(each, dict) and "function" in each:
            raise refusal(place, "a tool is flat on this route: move the keys of `function` up")
        tool = read_typed(each, _CALLABLE | {"namespace": _Namespace}, place)
        if not isinstance(tool, _Namespace):
            tools.append(_tool(tool, None, place))
            continue
        for within, member in enumerate(tool.tools):
            inner = f"{place}.tools[{within}]"
            tools.append(_tool(read_typed(member, _CALLABLE, inner), tool.name, inner))
    return tools


def _tool(tool: _Function | _Custom, namespace: str | None, place: str) -> Tool:
    name = flat_name(namespace, tool.name)
    if isinstance(tool, _Function):
        function = function_tool(name, tool.description, tool.parameters, tool.strict)
    elif tool.format and tool.format.type == "grammar":
        raise refusal(place, "a custom tool's grammar is not supported; leave its format out")
    else:
        function = function_tool(name, tool.description, _CUSTOM_PARAMETERS, None)
    return Tool(tool.name, namespace, isinstance(tool, _Custom), function)


def read_choice(given: str | Json, tools: list[Tool]) -> str | Json:
    """As a chat's `tool_choice`."""
    if isinstance(given, str):
        return given
    names = {tool.name: flat_name(tool.namespace, tool.name) for tool in tools}
    names |= {tool.name: tool.name for tool in tools if not tool.namespace}

    def named(choice: _Named) -> Json:
        name = flat_name(choice.namespace, choice.name)
        return {"type": "function", "function": {"name": names.get(name, name)}}

    choice = read_typed(given, _NAMED | {"allowed_tools": _Allowed}, "tool_choice")
    if isinstance(choice, _Named):
        return named(choice)
    allowed = [
        named(read_typed(each, _NAMED, f"tool_choice.tools[{index}]"))
        for index, each in enumerate(choice.tools)
    ]
    return {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": allowed}}
