"""The tools that a chat offers, and its other options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypedDict, get_args

import msgspec
from msgspec import Meta, Struct

from hocket.runtime.errors import InvalidRequestError

MAX_TOOLS = 128

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[str, ...] = get_args(Effort)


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
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    documents: list[dict[str, Any]] = field(default_factory=list)
    is_restricted: bool = False  # `allowed_tools` has barred all that are not `callable`


class ChatArguments(TypedDict, total=False):
    """The same as callers give it, in OpenAI's names and shapes."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    reasoning_effort: str | None
    documents: Sequence[Mapping[str, Any]] | None


class _Name(Struct):
    name: str


class _NamedChoice(Struct, tag="function"):
    function: _Name


class _Allowed(Struct):
    mode: Literal["auto", "required"]
    tools: Annotated[list[_NamedChoice], Meta(max_length=MAX_TOOLS)]


class _AllowedChoice(Struct, tag="allowed_tools"):
    allowed_tools: _Allowed


_Choice = Literal["auto", "none", "required"] | _NamedChoice | _AllowedChoice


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
    choice = read("tool_choice", _Choice, "auto")
    functions, must_call = _chosen(functions, choice)
    is_restricted = isinstance(choice, _AllowedChoice)
    if is_restricted:  # The model would call any that it is shown.
        allowed = {function.name for function in functions}
        tools = [tool for tool in tools if tool["function"]["name"] in allowed]
    continues = read("continue_final_message", bool, False)
    adds_prompt = read("add_generation_prompt", bool, not continues)
    if continues and adds_prompt:
        raise InvalidRequestError(
            "continue_final_message: cannot be combined with add_generation_prompt"
        )
    return ChatOptions(
        tools=tools,
        callable=functions,
        must_call=must_call,
        one_call=not read("parallel_tool_calls", bool, True) or isinstance(choice, _NamedChoice),
        template_kwargs=read("chat_template_kwargs", dict[str, Any], {}),
        add_generation_prompt=adds_prompt,
        continue_final_message=continues,
        reasoning_effort=read("reasoning_effort", Effort, None),
        documents=read("documents", list[dict[str, Any]], []),
        is_restricted=is_restricted,
    )


def _chosen(functions: list[Function], choice: _Choice) -> tuple[list[Function], bool]:
    """Those that the reply may call, and whether it must call one."""
    if isinstance(choice, _NamedChoice):
        names = {choice.function.name}
        must_call = True
    elif isinstance(choice, _AllowedChoice):
        names = {tool.function.name for tool in choice.allowed_tools.tools}
        must_call = choice.allowed_tools.mode == "required"
    else:
        names = set() if choice == "none" else {function.name for function in functions}
        must_call = choice == "required"
    chosen = [function for function in functions if function.name in names]
    if len(chosen) < len(names) or (must_call and not chosen):
        raise InvalidRequestError("tool_choice: asks for a tool that is not in tools")
    return chosen, must_call


def check_unused(options: ChatOptions) -> None:
    """For a prompt that goes through no chat template."""
    for field_name, value in (
        ("tools", options.tools),
        ("chat_template_kwargs", options.template_kwargs),
        ("continue_final_message", options.continue_final_message),
        ("documents", options.documents),
    ):
        if value:
            raise InvalidRequestError(f"{field_name}: needs a conversation, not a plain prompt")
