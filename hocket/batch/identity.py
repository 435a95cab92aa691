"""What a job's results depend on, as the `id` of each result row records it.

Format 2 is `batch_req_2_INPUT_MODEL_PARTS_ROW`, and format 1 is `batch_req_1_INPUT_MODEL_ROW`.
ROW counts the input's rows from 0, and the rest are fingerprints. MODEL decides; PARTS has a few
digits for each kind of file and each setting in it, so that a refusal can name those that differ.
A job on a server writes format 3, `batch_req_3_INPUT_MODEL_ROW`, with each row's own model.
"""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Protocol

import msgspec

from hocket.api.body import Json
from hocket.batch import format_1
from hocket.engine.adapters import read_modules
from hocket.engine.channel_file import read_channel_file
from hocket.engine.resolve import describe_model, read_version, resolve_config
from hocket.models.weights.checkpoint import Checkpoint
from hocket.models.weights.digests import names_weights
from hocket.runtime.config import REPLY_SETTINGS, EngineConfig

FORMAT = 2
SERVER_FORMAT = 3
# A change to either list makes a new format.
_FILES = ("its weights", "config.json", "generation_config.json", "its tokenizer or other files")
SETTINGS = (
    "served_model_name",
    "chat_template",
    "logprobs_mode",
    "dtype",
    "kv_cache_dtype",
    "load_format",
    "engine",
    "max_model_len",
)
# A fingerprint ends with the last of these groups in which a setting is given, so a new group
# changes the id of no earlier row.
_OPTIONAL = (
    ("hf_overrides", "trust_remote_code"),
    ("quantization",),
    ("double_sparsity",),
    ("mm_processor_kwargs",),
    REPLY_SETTINGS,
    ("batch_invariant",),
    ("lora_modules",),
)
_PART_DIGITS = 3
_ID = re.compile(r"batch_req_(\d+)_([0-9a-f_]+)_(\d+)")


class ChangedError(ValueError):
    """The row is a result of another job."""


def split_id(row_id: str) -> tuple[int, str, int] | None:
    """Its format, its fingerprints and its row; or None if it is not an id of ours."""
    match = _ID.fullmatch(row_id)
    return (int(match[1]), match[2], int(match[3])) if match else None


class JobIdentity(Protocol):
    def check(self, version: int, fingerprints: str) -> None:
        """Raises `ChangedError` unless a row with these is this job's. It blocks."""

    def row_id(self, number: int, body: Json | None) -> str:
        """`body` is the row's, if it has a reply."""


class Identity:
    """Of a job with its own engine. Hashing a model takes long, so it waits for rows to check."""

    def __init__(self, config: EngineConfig, input_fingerprint: str) -> None:
        self._config = config
        self._input = input_fingerprint
        # A mistyped model is refused here, before the output is made.
        self._checkpoint = Checkpoint.open(config.model, config.revision)
        self._settings = _settings(config, self._checkpoint)
        self._checked: dict[str, object] | None = None
        self._prefix: str | None = None

    def check(self, version: int, fingerprints: str) -> None:
        stored_input, _, stored_model = fingerprints.partition("_")
        if stored_input != self._input:
            raise ChangedError("the input has changed")
        if version == SERVER_FORMAT:
            raise ChangedError("the job has moved from a server to a model of its own")
        if version == 1:
            self._check_format_1(stored_model)
        if self._checked is None:
            weights = read_version(self._config)
            self._checked = self._parts(weights.digests, self._read_loras(weights.base))
        if version != 1:
            _compare(stored_model, self._checked)

    def bind(self, digests: Mapping[str, str], loras: Mapping[str, str]) -> None:
        """Takes the digests of the files, and of the adapters, that the engine has loaded."""
        parts = self._parts(digests, loras)
        if self._checked not in (None, parts):
            raise ValueError("the model has changed while it was loading")
        self._prefix = f"batch_req_{FORMAT}_{self._input}_{_fingerprints(parts)}"

    def row_id(self, number: int, body: Json | None) -> str:
        assert self._prefix is not None
        return f"{self._prefix}_{number}"

    def _check_format_1(self, stored_model: str) -> None:
        newer = [name for group in _OPTIONAL for name in group if self._settings[name]]
        if self._config.tokenizer:
            newer.append("tokenizer")
        if newer:
            raise ChangedError(f"the model has changed ({', '.join(newer)})")
        if stored_model != self._format_1_model:
            raise ChangedError(
                "the model has changed (its files, served_model_name, chat_template, "
                "logprobs_mode or load_format)"
            )

    def _read_loras(self, base: Checkpoint | None) -> dict[str, str]:
        if not self._config.lora_modules:
            return {}
        adapters = read_modules(resolve_config(self._config), base)
        return {name: adapter.digest for name, adapter in adapters.items()}

    def _parts(self, digests: Mapping[str, str], loras: Mapping[str, str]) -> dict[str, object]:
        files: dict[str, list[tuple[str, str]]] = {kind: [] for kind in _FILES}
        for name, digest in sorted(digests.items()):
            files[_kind(name)].append((name, digest))
        # Adapters count by their names and content, wherever their files lie.
        return {**files, **self._settings, "lora_modules": sorted(loras.items()) or None}

    @cached_property
    def _format_1_model(self) -> str:
        return format_1.model_fingerprint(self._checkpoint, self._config)


def _settings(config: EngineConfig, checkpoint: Checkpoint) -> dict[str, object]:
    """Two ways to say one thing come out the same."""
    settings = {name: getattr(config, name) for name in SETTINGS}
    if config.chat_template and os.path.isfile(config.chat_template):
        settings["chat_template"] = Path(config.chat_template).read_text("utf-8-sig")
    quantization = config.quantization
    if config.engine == "hocket":  # vLLM chooses by rules of its own.
        model = describe_model(msgspec.structs.replace(config, dtype="auto"), checkpoint)
        if config.dtype == model.dtype:
            settings["dtype"] = "auto"
        if config.max_model_len == model.max_positions:
            settings["max_model_len"] = None
        if model.quantisation and not model.quantisation.on_load:
            quantization = None
    overrides = json.dumps(config.hf_overrides, sort_keys=True) if config.hf_overrides else None
    settings["hf_overrides"] = overrides
    code = checkpoint.code_digests() if config.trust_remote_code else ()
    settings["trust_remote_code"] = code or None  # Trust changes nothing where there is no code.
    settings["quantization"] = quantization
    settings["double_sparsity"] = _sparsity(config)
    options = config.mm_processor_kwargs
    settings["mm_processor_kwargs"] = json.dumps(options, sort_keys=True) if options else None
    settings |= dict.fromkeys(REPLY_SETTINGS) | config.changed(REPLY_SETTINGS)
    settings["batch_invariant"] = config.batch_invariant or None
    settings["lora_modules"] = config.lora_modules
    return settings


def _sparsity(config: EngineConfig) -> object:
    sparsity = config.sparsity
    if sparsity is None:
        return None
    path = sparsity.channel_file
    return sparsity.channels, sparsity.tokens, path and read_channel_file(path).channels


def _kind(file: str) -> str:
    if names_weights(file):
        return _FILES[0]
    return file if file in _FILES else _FILES[-1]


def _compare(stored: str, parts: dict[str, object]) -> None:
    if stored == _fingerprints(parts):
        return
    stored_parts = stored.partition("_")[2]
    while len(stored_parts) < len(parts) * _PART_DIGITS:
        stored_parts += _hash(None)[:_PART_DIGITS]
    changed = [
        name
        for index, (name, value) in enumerate(parts.items())
        if not stored_parts.startswith(_hash(value)[:_PART_DIGITS], index * _PART_DIGITS)
    ]
    raise ChangedError(f"the model has changed ({', '.join(changed) or 'a file or a setting'})")


def _fingerprints(parts: dict[str, object]) -> str:
    for group in reversed(_OPTIONAL):
        if any(parts[name] for name in group):
            break
        parts = {name: value for name, value in parts.items() if name not in group}
    hashes = [_hash(value) for value in parts.values()]
    return _hash(hashes) + "_" + "".join(digits[:_PART_DIGITS] for digits in hashes)


def _hash(value: object) -> str:
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=8).hexdigest()
