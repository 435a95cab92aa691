"""The tools that a chat offers, and the ways in which models write a call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypedDict

import msgspec
from msgspec import Meta, Struct

from hocket.runtime.errors import InvalidRequestError

MAX_TOOLS = 128
THINK = "<think>"
END_THINK = "</think>"
ARGUMENT_KEYS = ("arguments", "parameters")  # models mix them up
PYTHON_TAG = "<|python_tag|>"  # Llama may open a call with it


@dataclass(frozen=True)
class CallFormat:
    """A call is `{"name": ..., key: {...}}`, between two markers if the format has them."""

    key: str
    opener: str = ""
    closer: str = ""


HERMES = CallFormat("arguments", "<tool_call>", "</tool_call>")
LLAMA = CallFormat("parameters")
FORMATS = (HERMES, LLAMA)
MARKERS = frozenset([THINK, END_THINK, HERMES.opener, HERMES.closer])


class Function(Struct):
    name: Annotated[str, Meta(pattern=r"\A[\w.:/-]{1,128}\Z")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct):
    type: Literal["function"]
    function: Function


@dataclass(frozen=True)
class ChatOptions:
    """What a chat request may ask for beside its messages and `SamplingParams`."""

    tools: list[dict[str, Any]] = field(default_factory=list)  # as given, for the template
    callable: list[Function] = field(default_factory=list)  # those that the reply may call
    must_call: bool = False
    one_call: bool = False
    template_kwargs: dict[str, Any] = field(default_factory=dict)


class ChatArguments(TypedDict, total=False):
    """The same as callers give it, in OpenAI's names and shapes."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None


class _Name(Struct):
    name: str


class _NamedChoice(Struct):
    type: Literal["function"]
    function: _Name


def read_options(given: Mapping[str, Any]) -> ChatOptions:
    """From `ChatArguments`."""
    for name in given.keys() - ChatArguments.__annotations__.keys():
        raise TypeError(f"got an unexpected keyword argument {name!r}")

    def read(name: str, kind: Any, default: Any) -> Any:
        try:
            return default if given.get(name) is None else msgspec.convert(given[name], kind)
        except msgspec.ValidationError as error:
            raise InvalidRequestError(f"{name}: {error}") from None

    # The template gets them as they were sent.
    tools = read("tools", Annotated[list[dict[str, Any]], Meta(max_length=MAX_TOOLS)], [])
    functions = [tool.function for tool in read("tools", list[Tool], [])]
    if len({function.name for function in functions}) < len(functions):
        raise InvalidRequestError("tools: two have the same name")
    choice = read("tool_choice", Literal["auto", "none", "required"] | _NamedChoice, "auto")
    is_named = isinstance(choice, _NamedChoice)
    must_call = is_named or choice == "required"
    if is_named:
        functions = [function for function in functions if function.name == choice.function.name]
    elif choice == "none":
        functions = []
    if must_call and not functions:
        raise InvalidRequestError("tool_choice: asks for a tool that is not in tools")
    one_call = not read("parallel_tool_calls", bool, True) or is_named
    template_kwargs = read("chat_template_kwargs", dict[str, Any], {})
    return ChatOptions(tools, functions, must_call, one_call, template_kwargs)


def check_unused(options: ChatOptions) -> None:
    """For a prompt that goes through no chat template."""
    for field_name, value in (
        ("tools", options.tools),
        ("chat_template_kwargs", options.template_kwargs),
    ):
        if value:
            raise InvalidRequestError(f"{field_name}: needs a conversation, not a plain prompt")
