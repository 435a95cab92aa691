"""`EngineConfig`'s fields as command-line flags, and back."""

import argparse
import os
import re
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import msgspec
from msgspec import inspect

from hocket.cli.words import read_object
from hocket.runtime.config import EngineConfig
from hocket.runtime.spellings import COUNTS, respell

_METAVARS = {
    "generation_config": "{auto,vllm,FOLDER}",
    "lora_modules": "NAME=PATH",
    "reasoning_parser": "NAME",
    "served_model_aliases": "NAME",
    "served_model_name": "NAME",
    "tool_call_parser": "NAME",
    "trace": "FILE",
}
_SHORT = {
    "data_parallel_size": ["-dp"],
    "pipeline_parallel_size": ["-pp"],
    "quantization": ["-q"],
    "tensor_parallel_size": ["-tp"],
}
_ADDRESS = re.compile(r"([\w.-]+|\[[\w:]+\]):\d+(/v1)?/?")


def add_engine_flags(parser: argparse.ArgumentParser, without: Collection[str] = ()) -> None:
    group = parser.add_argument_group("engine settings")
    for field in msgspec.structs.fields(EngineConfig):
        if field.name == "model" or field.name in without:
            continue
        described = inspect.type_info(field.type)
        assert isinstance(described, inspect.Metadata) and described.extra_json_schema
        about = described.extra_json_schema["description"]
        parsing = _parsing(described.type)
        if field.name == "lora_modules":  # `Translation` reads its words.
            parsing = {"nargs": "+"}
        if field.name in _METAVARS:
            parsing["metavar"] = _METAVARS[field.name]
        if not parsing.keys() & {"action", "nargs"}:
            parsing["type"] = partial(_read_value, field, parsing.get("type", str))
        if "choices" in parsing and field.default is None:
            parsing["metavar"] = "NAME"
            about += f". One of {', '.join(parsing['choices'])}"
            parsing["choices"] = (*parsing["choices"], None)
        group.add_argument(
            "--" + field.name.replace("_", "-"),
            *_SHORT.get(field.name, ()),
            default=argparse.SUPPRESS,
            help=about if field.default in (None, ()) else f"{about} (default: {field.default})",
            **parsing,
        )


def engine_config(arguments: argparse.Namespace) -> EngineConfig:
    return EngineConfig(arguments.model, **given_settings(arguments))


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    given = vars(arguments)
    if is_on("VLLM_BATCH_INVARIANT") and given.get("engine") != "vllm":  # vLLM reads it itself.
        given = {"batch_invariant": True} | given
    return {name: given[name] for name in EngineConfig.__struct_fields__[1:] if name in given}


def is_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true")


def is_url(arguments: argparse.Namespace) -> bool:
    if not arguments.model.startswith(("http://", "https://")):
        if _ADDRESS.fullmatch(arguments.model) and not os.path.exists(arguments.model):
            raise ValueError(f"a server's URL needs its scheme: http://{arguments.model}")
        return False
    for name in vars(arguments).keys() & set(EngineConfig.__struct_fields__):
        if name not in ("model", "served_model_name"):
            raise ValueError(f"--{name.replace('_', '-')} cannot change a server that is running")
    return True


def api_key(arguments: argparse.Namespace) -> str | None:
    return arguments.api_key or os.environ.get("HOCKET_API_KEY")


def _read_value(field: msgspec.structs.FieldInfo, read: Callable[[str], Any], text: str) -> Any:
    if text == "None" and field.default is None:  # as vLLM unsets a flag
        return None
    try:
        return respell(field.name, text if field.name in COUNTS else read(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None


def _read_whole(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"it takes a whole number, not {text!r}") from None


def _parsing(kind: inspect.Type) -> dict[str, Any]:
    match kind:
        case inspect.UnionType(types=(inspect.IntType(), inspect.LiteralType())):
            return {"type": lambda text: int(text) if text.isdigit() else text, "metavar": "N"}
        case inspect.TupleType():
            return {"type": int, "nargs": 2, "metavar": ("START", "STOP")}
        case inspect.VarTupleType(item_type=inspect.IntType()):
            return {"type": _read_whole, "nargs": "+", "metavar": "N"}
        case inspect.VarTupleType():
            return {"nargs": "+", "metavar": "HOST"}
        case inspect.Metadata(type=inner):
            return _parsing(inner)
        case inspect.DictType():
            return {"type": partial(read_object, "it"), "metavar": "JSON"}
        case inspect.UnionType(types=(first, *_)):
            return _parsing(first)
        case inspect.LiteralType():
            return {"choices": kind.values}
        case inspect.BoolType():
            return {"action": argparse.BooleanOptionalAction}
        case inspect.IntType():
            return {"type": _read_whole, "metavar": "N"}
        case inspect.FloatType():
            return {"type": float, "metavar": "X"}
    return {"metavar": "TEXT"}
