"""The tools that a chat offers, and the ways in which models write a call."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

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
