"""The other ways to write the values of settings: as text, as JSON, and as vLLM does."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

COUNTS = ("kv_cache_tokens", "max_model_len", "max_num_batched_tokens")
# Dicts that are passed on to another library.
FREE_FORM = (
    "default_chat_template_kwargs",
    "hf_overrides",
    "mm_processor_kwargs",
    "override_generation_config",
    "vllm_args",
)
_JSON_SETTINGS = (*FREE_FORM, "double_sparsity", "limit_mm_per_prompt", "prefill_overrides")
_NAMES = ("served_model_name", "served_model_aliases")
_HOST = re.compile(r"[\w.-]+|[\da-f]*:[\da-f]*:[\da-f:.]*")
_SYNONYMS: dict[str, dict[str, str | None]] = {
    "dtype": {"half": "float16", "float": "float32"},
    "kv_cache_dtype": {"fp8": "fp8_e4m3"},
    "model_impl": {"vllm": "native"},
    "quantization": {"auto_awq": "awq", "auto_gptq": "gptq", "gpt_oss_mxfp4": "mxfp4"},
    "reasoning_parser": {"": None},
}
_SCALED = re.compile(r"(\d+(?:\.\d+)?)([kmgt])", re.IGNORECASE | re.ASCII)


def read_count(text: str) -> int:
    """`32k` is 32,000 and `32K` is 32,768. Only the first kind may have decimals."""
    try:
        scaled = _SCALED.fullmatch(text.strip())
        if scaled is None:
            return int(text)
        number, unit = scaled.groups()
        power = "kmgt".index(unit.lower()) + 1
        if unit.islower():
            return int(float(number) * 1000**power)
        return int(number) * 1024**power
    except (ValueError, OverflowError):
        raise ValueError(
            "write a whole number, or one like 32k (32,000), 25.6k or 32K (32,768)"
        ) from None


def read_host(given: str) -> str:
    host = given.lower().strip("[]")
    if not _HOST.fullmatch(host):
        raise ValueError(
            f"allowed_media_domains names whole hosts, with no scheme, port or *, not {given!r}"
        )
    return host


def _read_lora_modules(given: Any) -> dict[Any, Any]:
    """Paths by name; or one module or a list of them, each `NAME=PATH`, or an object with both."""
    if isinstance(given, str) and given.lstrip().startswith(("{", "[")):
        given = json.loads(given)
    if isinstance(given, Mapping) and not _is_module(given):
        pairs = list(given.items())
    else:
        pairs = [
            _read_module(each) for each in (given if isinstance(given, list | tuple) else [given])
        ]
    modules = {}
    for name, path in pairs:
        if not isinstance(name, str):
            raise ValueError(f"the name {name!r} is not a text")
        if name in modules:
            raise ValueError(f"the name {name!r} is given twice")
        modules[name] = os.fspath(path) if isinstance(path, os.PathLike) else path
    return modules


def _is_module(given: Mapping[Any, Any]) -> bool:
    return "name" in given and "path" in given


def _read_module(given: Any) -> tuple[Any, Any]:
    if isinstance(given, str) and given.lstrip().startswith("{"):
        given = json.loads(given)
    if isinstance(given, str) and "=" in given:
        name, _, path = given.partition("=")
        return name, path
    if not (isinstance(given, Mapping) and _is_module(given)):
        raise ValueError('write each adapter as NAME=PATH, or as {"name": NAME, "path": PATH}')
    for key in given.keys() - {"name", "path", "base_model_name"}:  # The last is only a label.
        if given[key]:
            raise ValueError(f"{key} is not supported")
    return given["name"], given["path"]


def respell(name: str, value: Any) -> Any:
    """The value as `EngineConfig` keeps it. What is no known spelling comes back as it is."""
    if name == "max_model_len" and str(value).strip().lower() in ("-1", "auto"):
        return None
    if name in COUNTS and isinstance(value, str):
        return read_count(value)
    if name in _SYNONYMS and isinstance(value, str):
        return _SYNONYMS[name].get(value, value)
    if name == "placement_group" and hasattr(type(value), "bundle_specs"):  # Ray's own object
        return value.id.hex()
    if name == "lora_modules" and value is not None:
        return _read_lora_modules(value)
    if name == "limit_mm_per_prompt" and isinstance(value, dict):
        # The sizes beside a count are only those of the inputs with which vLLM measures memory.
        return {
            kind: limit.get("count", limit) if isinstance(limit, dict) else limit
            for kind, limit in value.items()
        }
    return value


def respell_all(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Of several served names, the first is the name and the others are aliases."""
    given = {}
    for name, value in settings.items():
        plain = os.fspath(value) if isinstance(value, os.PathLike) else value
        try:
            given[name] = respell(name, plain)
        except ValueError as error:
            raise ValueError(f"{name} cannot be {value!r}: {error}") from None
    if isinstance(alias := given.get("served_model_aliases"), str):
        given["served_model_aliases"] = [alias]
    names = given.get("served_model_name")
    aliases = given.get("served_model_aliases", ())
    if names and isinstance(names, list | tuple) and isinstance(aliases, list | tuple):
        given["served_model_name"] = names[0]
        given["served_model_aliases"] = [*names[1:], *aliases]
    return given


def from_json(settings: Mapping[str, Any]) -> dict[str, Any]:
    """With each text that stands for a dict or a list read."""
    given = {}
    for name, value in settings.items():
        try:
            given[name] = json.loads(value) if _is_json(name, value) else value
        except ValueError as error:
            raise ValueError(f"{name} is not JSON: {error}") from None
    return given


def _is_json(name: str, value: object) -> bool:
    if not isinstance(value, str):
        return False
    return name in _JSON_SETTINGS or (name in _NAMES and value.startswith('["'))
