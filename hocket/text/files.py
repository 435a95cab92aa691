"""Hands a checkpoint's tokenizer files to transformers, and keeps torch out of this process."""

import codecs
import logging
import os
import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
from huggingface_hub import constants as hub_constants

from hocket.models.weights.checkpoint import Checkpoint, CheckpointError
from hocket.models.weights.digests import digest_bytes
from hocket.models.weights.scratch import Scratch
from hocket.text import resolver
from hocket.text.resolver import Resolved

logger = logging.getLogger(__name__)

_SETTINGS = re.compile(
    r"(config|tokenizer[\w.]*|special_tokens_map|added_tokens)\.json"
    r"|chat_template\.jinja|additional_chat_templates/[^/]+\.jinja"
)
_OTHER_VOCABULARY = re.compile(
    r"vocab\.(json|txt)|merges\.txt|tekken\.json|[\w.-]+\.model(\.v\d+)?"
)
_IMPORTING = threading.Lock()  # transformers' lazy imports are not safe on two threads.


def read_tokenizer(checkpoint: Checkpoint, options: dict[str, Any]) -> Resolved | None:
    """None for a model that takes only ids. `options` are `AutoTokenizer`'s. This blocks."""
    files = sorted(filter(_SETTINGS.fullmatch, checkpoint.files))
    if "tokenizer.json" in files:
        answer = _ask(checkpoint, files, options)
        if isinstance(answer, Resolved):
            return answer
        for file in files:
            if file.endswith(".json"):
                checkpoint.settings(file)  # Names a file that is broken, as transformers does not.
        raise CheckpointError(
            f"transformers cannot load the tokenizer.json and tokenizer_config.json of "
            f"{checkpoint.name}, whose own code Hocket never runs: {answer}"
        )
    vocabulary = sorted(filter(_OTHER_VOCABULARY.fullmatch, checkpoint.files))
    answer = _ask(checkpoint, files + vocabulary, options) if vocabulary else "it has none"
    if isinstance(answer, Resolved):
        return answer
    wanted = ", ".join(vocabulary) or "tokenizer.json"
    logger.warning("Only token ids work: cannot load %s of %s: %s", wanted, checkpoint.name, answer)
    return None


def _ask(checkpoint: Checkpoint, files: list[str], options: dict[str, Any]) -> Resolved | str:
    """transformers sees copies, which come from the one commit and have no byte-order mark."""
    contents = {
        file: checkpoint.path(file).read_bytes().removeprefix(codecs.BOM_UTF8) for file in files
    }
    if "transformers.configuration_utils" in sys.modules:  # So the import is paid for.
        with _copies(contents) as folder, _IMPORTING:
            return resolver.resolve(folder, checkpoint.name, options)
    entry = _cache_entry(checkpoint, contents, options)
    with suppress(OSError, ValueError, RuntimeError):  # It is absent or damaged, or has no home.
        return msgspec.msgpack.decode(entry.expanduser().read_bytes(), type=Resolved)
    with _copies(contents) as folder:
        answer = _ask_a_process(folder, checkpoint.name, options)
    if isinstance(answer, Resolved):
        _store(entry, answer)
    return answer


@contextmanager
def _copies(contents: dict[str, bytes]) -> Iterator[Path]:
    with Scratch() as folder:
        for file, content in contents.items():
            (folder / file).parent.mkdir(exist_ok=True)
            (folder / file).write_bytes(content)
        yield folder


def _ask_a_process(folder: Path, name: str, options: dict[str, Any]) -> Resolved | str:
    (folder / resolver.QUESTION).write_bytes(msgspec.msgpack.encode([name, options]))
    command = [sys.executable, "-P", resolver.__file__, str(folder)]
    same_packages = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    ended = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, env=same_packages
    )
    if ended.returncode:
        said = ended.stderr.decode(errors="replace")[-500:]
        raise OSError(f"the process that reads the tokenizer ended with {ended.returncode}: {said}")
    return msgspec.msgpack.decode((folder / resolver.ANSWER).read_bytes(), type=Resolved | str)


def _cache_entry(
    checkpoint: Checkpoint, contents: dict[str, bytes], options: dict[str, Any]
) -> Path:
    """The process takes seconds, so its answer is kept, under all that decides it."""
    question = [
        contents,
        options,
        checkpoint.name if checkpoint.commit else None,  # A folder's name decides nothing.
        version("transformers"),
        version("tokenizers"),
        Path(resolver.__file__).read_bytes(),
    ]
    key = digest_bytes(msgspec.msgpack.encode(question))
    return Path(hub_constants.HF_ASSETS_CACHE, "hocket", "tokenizers", key)


def _store(entry: Path, answer: Resolved) -> None:
    with suppress(OSError, RuntimeError):  # A cache that cannot be written costs only time.
        entry = entry.expanduser()  # This raises for a user with no home.
        entry.parent.mkdir(parents=True, exist_ok=True)
        with Scratch(str(entry.parent)) as drafts:
            (drafts / entry.name).write_bytes(msgspec.msgpack.encode(answer))
            (drafts / entry.name).replace(entry)
