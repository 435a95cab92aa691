"""Reads a server's arguments, as Python, a YAML file or a command line gives them."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from hocket.runtime.config import EngineConfig

LOG_LEVELS = ("debug", "info", "warning", "error", "critical")


@dataclass(frozen=True)
class ModelArguments:
    config: EngineConfig
    deployment: dict[str, Any]  # Serve's own options


def read_models(args: Mapping[str, Any]) -> list[ModelArguments]:
    """The one `model`; or each of `models`, with the other arguments as its defaults."""
    shared = {name: value for name, value in args.items() if name != "models"}
    if args.get("models") is None:
        return [_read_model(shared, {})]
    for name in shared.keys() & {"model", "served_model_name", "served_model_aliases"}:
        raise ValueError(f"{name} belongs in an item of models, not beside it")
    models = []
    for place, own in enumerate(_listed("models", args["models"], dict[str, Any])):
        try:
            models.append(_read_model(shared, own))
        except ValueError as error:
            raise ValueError(f"{error} (in models[{place}])") from None
    if not models:
        raise ValueError("models must not be empty")
    names = [name for model in models for name in model.config.names]
    for name in {name for name in names if names.count(name) > 1}:
        raise ValueError(f"two models are named {name!r}: give one another served_model_name")
    taken = {*names, *(model.config.model for model in models)}
    for name in (name for model in models for name in model.config.lora_modules or ()):
        if name in taken:
            raise ValueError(f"lora_modules: {name!r} is the name of a model or of another adapter")
        taken.add(name)
    return models


def _read_model(shared: Mapping[str, Any], own: Mapping[str, Any]) -> ModelArguments:
    settings = {**shared, **own}
    settings.pop("deployment_config", None)
    deployment = serve_options("deployment_config", shared) | serve_options(
        "deployment_config", own
    )
    return ModelArguments(EngineConfig.read(settings), deployment)


def serve_options(name: str, args: Mapping[str, Any]) -> dict[str, Any]:
    return _converted(name, args.get(name) or {}, dict[str, Any])


def read_log_level(given: object) -> int:
    if not isinstance(given, str) or given.lower() not in LOG_LEVELS:
        raise ValueError(f"log_level cannot be {given!r}: choose from {', '.join(LOG_LEVELS)}")
    return logging.getLevelNamesMapping()[given.upper()]


def read_origins(given: str | Sequence[str]) -> tuple[str, ...]:
    """vLLM takes them as one list in JSON."""
    origins: list[str] = []
    for each in [given] if isinstance(given, str) else _listed("allowed_origins", given, str):
        origins += _listed("allowed_origins", each, str) if each.startswith("[") else [each]
    for origin in origins:
        if origin != "*" and "://" not in origin:
            raise ValueError(f"allowed_origins are * or like https://example.com, not {origin!r}")
    return tuple(origin.rstrip("/") for origin in origins)


def _listed(name: str, given: object, kind: Any) -> list[Any]:
    return _converted(name, given, list[kind])


def _converted(name: str, given: object, kind: Any) -> Any:
    """`serve run` passes every value as a string."""
    try:
        return msgspec.convert(json.loads(given) if isinstance(given, str) else given, kind)
    except ValueError as error:
        raise ValueError(f"bad arguments for Hocket: {name}: {error}") from None
