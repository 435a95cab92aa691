"""The tools that a chat offers, and the ways in which models write a call."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

MAX_TOOLS = 128
THINK, END_THINK = "<think>", "</think>"
PYTHON_TAG = "<|python_tag|>"  # Llama may open a call with it


@dataclass(frozen=True)
class CallFormat:
    """A call is `{"name": ..., key: {...}}`, between two markers if the format has them."""

    key: str
    opener: str = ""
    closer: str = ""


HERMES = CallFormat("arguments", "<tool_call>", "</tool_call>")
LLAMA = CallFormat("parameters")
MARKERS = frozenset([THINK, END_THINK, HERMES.opener, HERMES.closer])


def call_format(template: str) -> CallFormat | None:
    if HERMES.opener in template:  # Some models put XML of their own between these markers.
        return None if "<function=" in template or "<arg_key>" in template else HERMES
    signs = "<|start_header_id|>", PYTHON_TAG, "ipython", '"parameters"'
    return LLAMA if any(sign in template for sign in signs) else None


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


class _Called(Struct):
    name: str
    arguments: str | dict[str, Any] = ""


class PastCall(Struct):
    function: _Called
    id: str = ""

    def for_template(self) -> dict[str, Any]:
        """Templates want the arguments as an object. What a model got wrong stays as it was."""
        arguments: Any = self.function.arguments or {}
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        function = msgspec.structs.asdict(self.function) | {"arguments": arguments}
        return {"id": self.id, "type": "function", "function": function}
