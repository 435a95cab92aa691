"""Keeps a config from pointing transformers to code that the user has not trusted."""

from typing import Any


def without_code(config: dict[str, Any]) -> dict[str, Any]:
    """An `object_hook` for config.json, so that it reaches every sub-config.

    Transformers does not pass `trust_remote_code=False` on to a model's parts. For a part with an
    `auto_map`, it would ask on the terminal whether to run the code.
    """
    return {key: value for key, value in config.items() if key != "auto_map"}
