"""Asks transformers a question in a short-lived process, so that this one stays small.

The process takes seconds, so its answer is kept on disk, under a key of all that decides it.
"""

import errno
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from huggingface_hub import constants as hub_constants

from hocket.models.weights.digests import digest_bytes
from hocket.models.weights.scratch import Scratch, naming_the_disk

# For a question that is asked in this process: transformers' lazy imports are not thread-safe.
IMPORTING = threading.Lock()


def same_packages() -> dict[str, str]:
    """An environment in which Python imports what this process would."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}


def ask_a_process(script: str, question: object, answer_type: Any) -> Any:
    """`script` reads msgpack from its input, and writes msgpack to the file in its argument."""
    with Scratch() as folder:
        answer = folder / "answer.msgpack"
        ended = subprocess.run(
            [sys.executable, "-P", script, str(answer)],
            input=msgspec.msgpack.encode(question),
            capture_output=True,
            env=same_packages(),
        )
        if ended.returncode:
            if os.strerror(errno.ENOSPC).encode() in ended.stderr:
                with naming_the_disk():
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            said = ended.stderr.decode(errors="replace")[-500:]
            raise OSError(f"the process that runs {script} ended with {ended.returncode}: {said}")
        return msgspec.msgpack.decode(answer.read_bytes(), type=answer_type)


def kept_on_disk(topic: str, key: object, answer_type: type, ask: Callable[[], Any]) -> Any:
    """What `ask` returns. Only an `answer_type` is kept: a refusal may not hold the next time."""
    name = digest_bytes(msgspec.msgpack.encode(key))
    entry = Path(hub_constants.HF_ASSETS_CACHE, "hocket", topic, name)
    with suppress(OSError, ValueError, RuntimeError):  # It is absent or damaged, or has no home.
        return msgspec.msgpack.decode(entry.expanduser().read_bytes(), type=answer_type)
    answer = ask()
    if isinstance(answer, answer_type):
        _store(entry, answer)
    return answer


def _store(entry: Path, answer: object) -> None:
    with suppress(OSError, RuntimeError):  # A cache that cannot be written costs only time.
        entry = entry.expanduser()  # This raises for a user with no home.
        entry.parent.mkdir(parents=True, exist_ok=True)
        with Scratch(str(entry.parent)) as drafts:
            (drafts / entry.name).write_bytes(msgspec.msgpack.encode(answer))
            (drafts / entry.name).replace(entry)
