"""Finds the files that a model's name stands for, or says why there are none that Hocket reads."""

import errno
import json
import logging
import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import huggingface_hub as hub
from huggingface_hub.errors import (
    HfHubHTTPError,
    HFValidationError,
    OfflineModeIsEnabled,
    RemoteEntryNotFoundError,
)

logger = logging.getLogger(__name__)

WEIGHT_FORMATS = (".safetensors", ".bin", ".pt")  # vLLM reads the first that a folder has.
_URL = re.compile(r"([a-z][a-z0-9+]*)://")
_GGUF_NAME = re.compile(r"\.gguf$|gguf:\w+$", re.IGNORECASE)  # a file, or `repository:Q4_K_M`
_GGUF = "GGUF is not supported: use the original model, with a config.json and safetensors"
_ADAPTER = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
_PICKLED = re.compile(r"(pytorch_model|consolidated|model).*\.(bin|pth?)")
_INNER_CONFIG = re.compile(r"(?!\d+_)[^/]+/config\.json")  # not sentence-transformers' 1_Pooling
_LISTING_SECONDS = 30


class NotFoundError(Exception):
    """Its message is for the user."""


class Location(NamedTuple):
    name: str
    commit: str | None
    files: frozenset[str]
    listing_error: str | None = None  # why `files` are only those in this machine's cache


def locate(model: str, revision: str | None, first_file: str) -> Location:
    """On the hub, fetching `first_file` tells the commit."""
    if url := _URL.match(model):
        raise NotFoundError(
            f"{model} is a URL, and models are not read from {url[0]}: copy or mount it as a "
            "folder on every node, or give a hub model's name, as in org/name"
        )
    path = Path(model).expanduser()
    if model and path.is_dir():  # An empty path would mean the working folder.
        return Location(str(path.resolve()), None, list_folder(path))
    if _GGUF_NAME.search(model) and (path.is_file() or not _is_path(model)):
        raise NotFoundError(f"{model} is a GGUF file. {_GGUF}")
    if path.is_file():
        raise NotFoundError(f"{model} is a file: give the folder that holds it and its config.json")
    if _is_path(model):
        raise NotFoundError(
            f"{model!r} is neither a folder nor a model's name: {path.absolute()} does not exist"
        )
    return _on_the_hub(model, revision, first_file)


def list_folder(folder: Path) -> frozenset[str]:
    patterns = "*", "*/*.json", "*/*.jinja", "*Dense*/model.safetensors"
    paths = [path for pattern in patterns for path in folder.glob(pattern)]
    return frozenset(path.relative_to(folder).as_posix() for path in paths if path.is_file())


def why_not_a_model(name: str, files: Collection[str]) -> str | None:
    """Where the files show it at a glance."""
    adapter = ", ".join(file for file in _ADAPTER if file in files)
    if adapter and any(file.startswith(("model", "pytorch_model")) for file in files):
        return (
            f"{name} holds a PEFT adapter ({adapter}), which would not be applied. If the weights "
            "beside it are merged already, remove the adapter's files; if not, move them to a "
            "folder of their own, and name that in lora_modules"
        )
    if adapter:
        return (
            f"{name} holds only a PEFT adapter ({adapter}). Serve its base model, with "
            "enable_lora and this in lora_modules"
        )
    if "config.json" in files or any(file.endswith(WEIGHT_FORMATS) for file in files):
        return None
    if gguf := _gguf_file(files):
        return f"{name} has no config.json, and holds {gguf}. {_GGUF}"
    if inner := sorted(filter(_INNER_CONFIG.fullmatch, files)):
        return f"{name} has no config.json, but its folder {Path(inner[-1]).parent} has one"
    return None


def why_no_weights(name: str, files: Collection[str]) -> str:
    lack = f"{name} has no model.safetensors or model.safetensors.index.json"
    if gguf := _gguf_file(files):
        return f"{lack}, but holds {gguf}. {_GGUF}"
    if pickled := sorted(filter(_PICKLED.fullmatch, files)):
        return (
            f"{lack}. Its weights are pickled ({pickled[0]}), which is not supported: load it "
            "with transformers, and save_pretrained writes safetensors"
        )
    if other := sorted(file for file in files if file.endswith(".safetensors")):
        return f"{lack} that would list {other[0]}"
    return f"{lack}; other weight formats are not supported"


def _gguf_file(files: Collection[str]) -> str | None:
    return min((file for file in files if file.lower().endswith(".gguf")), default=None)


def _is_path(model: str) -> bool:
    """A hub model's name is `name` or `org/name`."""
    return model.startswith((".", "/", "~")) or model.endswith("/")


def download(model: str, file: str, revision: str | None) -> Path:
    """Into the hub's cache. The error of a full disk does not say by itself where that is."""
    full = os.strerror(errno.ENOSPC)
    try:
        return Path(hub.hf_hub_download(model, file, revision=revision))
    except (OSError, RuntimeError) as error:  # Xet's errors have only the text.
        if full not in str(error):
            raise
        place = f"the hub's cache {hub.constants.HF_HUB_CACHE}, which HF_HOME sets"
        raise OSError(errno.ENOSPC, f"{full} in {place}") from error


def _on_the_hub(model: str, revision: str | None, first_file: str) -> Location:
    try:
        snapshot = download(model, first_file, revision).parent
    except RemoteEntryNotFoundError as error:
        reason = None
        with suppress(HfHubHTTPError):
            reason = why_not_a_model(model, _list_repository(model, revision))
        raise NotFoundError(reason or f"{model} on the hub has no {first_file}") from error
    except (OSError, HFValidationError) as error:
        raise NotFoundError(
            f"{model!r} is neither a folder nor a hub model that can be fetched: {error}"
        ) from error
    try:
        return Location(model, snapshot.name, _list_repository(model, revision))
    except OfflineModeIsEnabled:
        reason = "HF_HUB_OFFLINE is set"
    except HfHubHTTPError as error:
        reason = f"the hub answered {error.response.status_code} when asked to list its files"
        if list_folder(snapshot) == {first_file}:
            raise NotFoundError(f"{model} is not in the cache, and {reason}") from error
        logger.warning("Only the cached files of %s are used: %s", model, reason)
    except Exception as error:  # Each version of the hub's client has an HTTP library of its own.
        reason = f"the hub could not be asked to list its files ({error})"
    return Location(model, snapshot.name, _cached_files(snapshot), reason)


def _list_repository(model: str, revision: str | None) -> frozenset[str]:
    siblings = hub.model_info(model, revision=revision, timeout=_LISTING_SECONDS).siblings
    return frozenset(sibling.rfilename for sibling in siblings or [])


def _cached_files(snapshot: Path) -> frozenset[str]:
    """With all that an index names, since each node holds only the weights that it reads."""
    files = list_folder(snapshot)
    with suppress(OSError, ValueError, LookupError):
        index = json.loads((snapshot / "model.safetensors.index.json").read_bytes())
        files |= set(index["weight_map"].values())
    return files
