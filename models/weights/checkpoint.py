"""Where a model's files are, in a folder or one commit of a hub repository, and what they hold.

A folder can be rewritten at any time. So its files are pinned to their digests, and whoever reads
a pinned file gets that content or `ChangedError`. A commit never changes, and needs no pins.
"""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import huggingface_hub as hub
import msgspec
from huggingface_hub.errors import SafetensorsParsingError
from safetensors import SafetensorError, safe_open

from hocket.models.weights.digests import (
    Stamp,
    digest_bytes,
    digest_file,
    fingerprint_of,
    read_stamp,
    settled_stamp,
)
from hocket.models.weights.locate import (
    WEIGHT_FORMATS,
    NotFoundError,
    download,
    list_folder,
    locate,
    why_no_weights,
    why_not_a_model,
)
from hocket.models.weights.names import is_spare, layer_of

# The files beside the weights that decide a result. A trainer's logs, state and configs do not.
_SETTINGS = re.compile(
    r"((generation|sentence_[\w-]+|\w*processor|\w*quant\w*)_)?config\.json"
    r"|config_sentence_transformers\.json|modules\.json|params\.json"
    r"|tokenizer[\w.]*\.json|[^/]*\.model(\.v\d+)?|tekken\.json|vocab\.(json|txt)|merges\.txt"
    r"|special_tokens_map\.json|added_tokens\.json"
    r"|chat_template\.(json|jinja)|additional_chat_templates/.*"
)
_TRAINER_STATE = ("optimizer", "scheduler", "scaler", "training_args")


class CheckpointError(ValueError):
    """The checkpoint is missing, broken, or needs something that Hocket does not implement."""


class UnsupportedError(CheckpointError):
    """A sound checkpoint that only another engine can run."""

    def __str__(self) -> str:
        return f'{self.args[0]}. vLLM may run it: set engine="vllm" (--engine vllm)'


class ChangedError(CheckpointError):
    """A pinned file holds something else, or is gone."""


class Pin(msgspec.Struct, frozen=True):
    digest: str
    stamp: Stamp  # while the file has this one, it need not be hashed again


class Checkpoint(msgspec.Struct, frozen=True):
    """A description that any node can turn into files. `commit` is None for a folder."""

    name: str
    commit: str | None
    files: frozenset[str]
    listing_error: str | None = None  # why `files` are only those in the hub's cache
    pinned_settings: dict[str, Pin] = {}
    pinned_weights: dict[str, Pin] = {}

    @classmethod
    def open(cls, model: str, revision: str | None = None) -> Self:
        checkpoint = cls.find(model, revision, "config.json")
        if reason := why_not_a_model(checkpoint.name, checkpoint.files):
            raise CheckpointError(reason)
        return checkpoint

    @classmethod
    def open_tokenizer(cls, name: str, revision: str | None = None) -> Self:
        """It needs no config.json and no weights, and may be an adapter's."""
        return cls.find(name, revision, "tokenizer_config.json")

    @classmethod
    def find(cls, model: str, revision: str | None, first_file: str) -> Self:
        """Whatever it holds. On the hub it must have `first_file`."""
        try:
            return cls(*locate(model, revision, first_file))
        except NotFoundError as error:
            raise CheckpointError(str(error)) from error.__cause__

    def path(self, file: str) -> Path:
        """The file on this machine, downloaded if need be."""
        if file not in self.files:
            raise self._not_cached(file) or CheckpointError(f"{self.name} has no {file}")
        if self.commit is None:
            return Path(self.name, file)
        with self.naming_the_file(file):
            return download(self.name, file, self.commit)

    def settings(self, file: str, kind: type = dict) -> Any:
        """The JSON in an optional file: empty if there is no such file."""
        if file not in self.files:
            return kind()
        data = self.path(file).read_bytes()
        if file in self.pinned_settings and digest_bytes(data) != self.pinned_settings[file].digest:
            raise self._changed(file)
        try:
            settings = json.loads(data)
        except ValueError as error:
            raise CheckpointError(f"{file} of {self.name} is not valid JSON: {error}") from error
        if not isinstance(settings, kind):
            raise CheckpointError(f"{file} of {self.name} does not hold a {kind.__name__}")
        return settings

    def download_weights(self, num_layers: int | None = None) -> None:
        """Ahead of shards on this machine. They fetch files of only towers if they need them."""
        needed = set()
        for name, file in self.tensor_files().items():
            if not is_spare(name) and (num_layers is None or (layer_of(name) or 0) < num_layers):
                needed.add(file)
        for file in sorted(needed):
            self.path(file)

    def weight_files(self) -> list[str]:
        if self.pinned_weights:
            return list(self.pinned_weights)
        entry = self._weights_entry()
        files = set(self._index().values()) if entry.endswith(".json") else {entry}
        if not files:
            raise self._not_cached("weights") or CheckpointError(
                why_no_weights(self.name, self.files)
            )
        return sorted(files)

    def tensor_names(self) -> set[str]:
        """No weights are downloaded for this."""
        file, *_ = self.weight_files()
        if not self.commit or self._index() or self._is_cached(file):
            return set(self.tensor_files())
        with self.naming_the_file(file):
            header = hub.parse_safetensors_file_metadata(self.name, file, revision=self.commit)
        return set(header.tensors)

    def tensor_files(self) -> dict[str, str]:
        """The file of each stored tensor. On the hub an index tells, so no weights are fetched."""
        if self.commit and (index := self._index()):
            return index
        files: dict[str, str] = {}
        for file in self.weight_files():
            with self.naming_the_file(file), self.open_file(file, "numpy") as opened:
                files |= dict.fromkeys(opened.keys(), file)
        return files

    def open_file(self, file: str, framework: str) -> Any:
        return safe_open(self.path(file), framework)

    @contextmanager
    def naming_the_file(self, file: str) -> Iterator[None]:
        try:
            yield
        except (SafetensorError, SafetensorsParsingError) as error:
            hint = ""
            if "deserializing header" in str(error):
                hint = " is cut short or damaged, so download or copy it again"
            raise CheckpointError(f"{file} of {self.name}{hint}: {error}") from error
        except OSError as error:
            if self.commit is None:
                raise
            raise CheckpointError(f"{file} of {self.name} could not be fetched: {error}") from error

    def pin_settings(self, code: bool = False) -> Self:
        """Pins the small files, so that a model can be refused before its weights are read.

        `code` pins its Python files too, for where they may run.
        """
        modules = self.settings("modules.json", list)
        folders = tuple(f"{each.get('path')}/" for each in modules if isinstance(each, dict))
        files = [f for f in self.files if _SETTINGS.fullmatch(f) or f.startswith(folders)]
        if code:
            files += self._code()
        return msgspec.structs.replace(self, pinned_settings=self._pin(files))

    def pin_weights(self, any_format: bool = False) -> Self:
        """`any_format` pins every file that vLLM's loader may read."""
        pins = self._pin(self._first_format() if any_format else self.weight_files())
        self._verify(self.pinned_settings)  # Both must be of one moment.
        return msgspec.structs.replace(self, pinned_weights=pins)

    @property
    def digests(self) -> dict[str, str]:
        """Of each pinned file, or the commit in their place."""
        if self.commit:
            return {"commit": self.commit}
        pins = self.pinned_settings | self.pinned_weights
        return {file: pins[file].digest for file in sorted(pins)}

    def code_digests(self) -> tuple[str, ...]:
        """Of a folder's Python files as they are now. Those of a commit cannot change."""
        if self.commit:
            return ()
        return tuple(digest_file(self.path(file)) for file in self._code())

    @property
    def fingerprint(self) -> str:
        """Of all that is pinned. It is the same wherever a folder is copied to."""
        return fingerprint_of(self.digests)

    def verify_weights(self) -> None:
        """Hashes them again: a write through a memory map may leave no trace in a stamp."""
        self._verify(self.pinned_weights)

    def verify_settings(self) -> None:
        self._verify(self.pinned_settings)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Around a read of the weights. It hashes only files whose stamps are not the pins'."""
        stamps = {}
        for file, pin in self.pinned_weights.items():
            with self._reading(file) as path:
                stamps[file] = stamp = settled_stamp(path)
                if stamp != pin.stamp and _digest_once(path, stamp) != pin.digest:
                    raise self._changed(file)
        try:
            yield
        finally:  # A change also explains any other error of the read.
            for file, stamp in stamps.items():
                with self._reading(file) as path:
                    if read_stamp(path) != stamp:
                        raise self._changed(file)

    def _code(self) -> list[str]:
        return sorted(file for file in self.files if file.endswith(".py"))

    def _weights_entry(self) -> str:
        """The one file of weights, or the index of several."""
        usual = "model.safetensors"
        if usual not in self.files:
            usual += ".index.json"
        return str(self.settings("config.json").get("transformers_weights") or usual)

    def _index(self) -> dict[str, str]:
        entry = self._weights_entry()
        index = self.settings(entry).get("weight_map", {}) if entry.endswith(".json") else {}
        try:
            return msgspec.convert(index, dict[str, str])
        except msgspec.ValidationError as error:
            raise CheckpointError(f"weight_map in {entry} of {self.name}: {error}") from error

    def _is_cached(self, file: str) -> bool:
        return isinstance(hub.try_to_load_from_cache(self.name, file, revision=self.commit), str)

    def _not_cached(self, what: str) -> CheckpointError | None:
        """None where the list of files is whole, so that what it lacks does not exist."""
        if self.listing_error is None:
            return None
        return CheckpointError(f"the cache has no {what} of {self.name}, and {self.listing_error}")

    def _first_format(self) -> list[str]:
        files = [file for file in self.files if not file.startswith(_TRAINER_STATE)]
        for suffix in WEIGHT_FORMATS:
            if found := [file for file in files if file.endswith(suffix)]:
                return found
        return []

    def _pin(self, files: Iterable[str]) -> dict[str, Pin]:
        if self.commit:
            return {}
        pins = {}
        for file in sorted(files):
            with self._reading(file) as path:
                stamp = settled_stamp(path)
                pins[file] = Pin(digest_file(path), stamp)
                if read_stamp(path) != stamp:
                    raise self._changed(file)
        return pins

    def _verify(self, pins: dict[str, Pin]) -> None:
        for file, pin in pins.items():
            with self._reading(file) as path:
                if digest_file(path) != pin.digest:
                    raise self._changed(file)

    @contextmanager
    def _reading(self, file: str) -> Iterator[Path]:
        try:
            yield self.path(file)
        except FileNotFoundError as error:
            raise ChangedError(f"{file} of {self.name} is gone") from error

    def _changed(self, file: str) -> ChangedError:
        return ChangedError(f"{file} of {self.name} has changed since it was first read")


def folder_stamps(model: str) -> list[Stamp]:
    """Of the files that may be part of a version, even in a broken checkpoint. Logs are not."""
    folder = Path(model).expanduser()
    suffixes = (*WEIGHT_FORMATS, ".index.json", "/config.json", ".py")
    try:
        files = [f for f in list_folder(folder) if _SETTINGS.fullmatch(f) or f.endswith(suffixes)]
        return sorted(read_stamp(folder / f) for f in files if not f.startswith(_TRAINER_STATE))
    except OSError:
        return []


@lru_cache(maxsize=1024)
def _digest_once(path: Path, stamp: Stamp) -> str:
    """Another node's copy of a folder has stamps of its own."""
    return digest_file(path)
