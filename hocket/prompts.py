"""The forms that a prompt may have: text, token ids, or a row of embeddings for each token."""

import asyncio
import hashlib
import operator
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from hocket.runtime.errors import InvalidRequestError

if TYPE_CHECKING:
    from torch import Tensor

Prompt: TypeAlias = "str | Sequence[int] | np.ndarray | Tensor"
MAX_CHARS_PER_TOKEN = 32  # longer text than this allows is refused without being tokenised

AudioFile: TypeAlias = bytes | str | os.PathLike[str]  # its content, its URL or its path


async def read_audio(audio: AudioFile) -> bytes | str:
    """A path must be a `Path`, so that a stranger's string never names a file."""
    if isinstance(audio, os.PathLike):
        return await asyncio.to_thread(Path(audio).read_bytes)
    if isinstance(audio, bytearray | memoryview):
        return bytes(audio)
    if not isinstance(audio, bytes | str):
        raise InvalidRequestError(
            f"file: expected bytes, a URL or a Path, not {type(audio).__name__}"
        )
    return audio


def check_ids(field: str, values: Any) -> list[int]:
    """Token ids as plain integers."""
    if values is None or isinstance(values, float):  # as a table marks a gap
        raise InvalidRequestError(f"{field}: is {values}, which is neither a text nor token ids")
    try:
        if isinstance(values := _array(values), list | tuple | range | dict | np.ndarray):
            return list(map(operator.index, values))
    except TypeError:
        pass
    raise InvalidRequestError(f"{field}: expected a list of integer token ids")


def check_text(field: str, text: str) -> str:
    try:
        text.encode()
    except UnicodeError as error:
        raise InvalidRequestError(f"{field}: not valid Unicode: {error}") from None
    return text


def read_embeds(prompt: Any) -> np.ndarray | None:
    """[tokens, hidden] in fp32, or None for a prompt of another form. One batch axis may lead."""
    array = _array(prompt)
    if not isinstance(array, np.ndarray) or array.dtype.kind != "f":
        return None
    array = array[0] if array.ndim == 3 and len(array) == 1 else array
    if array.ndim != 2:
        raise InvalidRequestError(f"prompt: embeddings are [tokens, hidden], not {array.shape}")
    return np.ascontiguousarray(array, np.float32)


def stand_in_ids(embeds: np.ndarray) -> list[int]:
    """A negative hash of each row, so the prefix cache matches equal rows, and never a token."""
    if not np.isfinite(embeds).all():
        raise InvalidRequestError("prompt: embeddings must be finite")
    digests = (hashlib.blake2b(row.data, digest_size=8).digest() for row in embeds)
    return [~(int.from_bytes(digest) >> 1) for digest in digests]


def _array(value: Any) -> Any:
    """A torch tensor as an array, without importing torch."""
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach().cpu()
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy()
