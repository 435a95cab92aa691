"""The values of `--lora-modules`: NAME=PATH, vLLM's JSON objects, or JSON from names to paths."""

import json
from collections.abc import Iterator, Sequence

import msgspec

from hocket.runtime.config import Name

_FORMS = '--lora-modules takes NAME=PATH, or {"name": NAME, "path": PATH}'


class _Module(msgspec.Struct, forbid_unknown_fields=True):
    name: Name
    path: Name
    # These change nothing: the parent is the served model, and tensors show their own layout.
    base_model_name: str | None = None
    is_3d_lora_weight: bool = False


def read_lora_modules(words: Sequence[str]) -> dict[str, str]:
    """Each adapter's path, by its name."""
    paths: dict[str, str] = {}
    for word in filter(None, words):
        try:
            modules = list(_modules(word))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{_FORMS}: {error}") from None
        for module in modules:
            if module.name in paths:
                raise ValueError(f"--lora-modules names {module.name!r} twice")
            paths[module.name] = module.path
    return paths


def _modules(given: object) -> Iterator[_Module]:
    if isinstance(given, list):
        for item in given:
            yield from _modules(item)
    elif isinstance(given, str) and given.lstrip().startswith(("{", "[")):
        yield from _modules(json.loads(given))
    elif isinstance(given, str):
        name, _, path = given.partition("=")
        if not (name and path):
            raise ValueError("a word has no name or no path; put MODEL before the flag")
        yield _Module(name, path)
    elif isinstance(given, dict) and not given.keys() & {"name", "path"}:
        for name, path in given.items():
            yield msgspec.convert({"name": name, "path": path}, _Module)
    else:
        yield msgspec.convert(given, _Module)
