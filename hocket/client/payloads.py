"""Makes requests' bodies, within the server's limits."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Any

import aiohttp
import msgspec
import numpy as np

from hocket import wire
from hocket.prompts import Prompt, check_ids, check_text, read_embeds
from hocket.runtime.errors import InvalidRequestError

_INPUTS_AT_ONCE = 256
_INLINE_BYTES = 1 << 20  # aiohttp writes a larger body piece by piece only from a file


def payload(body: Mapping[str, Any]) -> Callable[[], Any]:
    """Makes it anew for each attempt: as JSON, as a form if it has a file, or as an upload."""
    file = body.get("file")
    if isinstance(file, bytes):
        return _form(body, file)
    is_upload = isinstance(body.get("source"), bytes)
    kind = wire.MSGPACK if is_upload else "application/json"
    encode = msgspec.msgpack.encode if is_upload else msgspec.json.encode
    try:
        data = encode(body, enc_hook=_builtin)
    except (TypeError, UnicodeError, RecursionError) as error:
        raise InvalidRequestError(f"the request cannot be sent as JSON: {error}") from None
    if len(data) > _INLINE_BYTES:
        return lambda: aiohttp.BytesIOPayload(io.BytesIO(data), content_type=kind)
    return lambda: aiohttp.BytesPayload(data, content_type=kind)


def _builtin(value: object) -> object:
    """What `Engine` takes too."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it has a {type(value).__name__}")


def _form(body: Mapping[str, Any], file: bytes) -> Callable[[], Any]:
    if len(file) > wire.MAX_FILE_BYTES:
        raise InvalidRequestError(f"file: may have at most {wire.MAX_FILE_BYTES} bytes")
    texts = []
    for name, value in body.items():
        if isinstance(value, list | tuple):
            listed = name.removesuffix("[]") + "[]"  # OpenAI's reference shows the brackets.
            texts += [(listed, check_text(name, str(each))) for each in value]
        elif name != "file" and value is not None:
            texts.append((name, check_text(name, str(value))))
    return lambda: aiohttp.FormData([*texts, ("file", io.BytesIO(file))])


def plain(field: str, prompt: Prompt) -> str | list[int]:
    return check_text(field, prompt) if isinstance(prompt, str) else check_ids(field, prompt)


def plain_prompt(prompt: Prompt) -> str | list[int] | wire.Embeds:
    embeds = read_embeds(prompt)
    return plain("prompt", prompt) if embeds is None else wire.Embeds.of(embeds)


def groups(
    inputs: Sequence[Sized] | Mapping[int, Sized], places: Sequence[int]
) -> Iterator[list[int]]:
    """Runs of places that fit one request. No character or token id takes over 12 bytes of JSON."""
    group: list[int] = []
    size = 0
    for place in places:
        needed = 12 * len(inputs[place]) + 4
        if group and (len(group) == _INPUTS_AT_ONCE or size + needed > wire.MAX_BODY_BYTES):
            yield group
            group = []
            size = 0
        group.append(place)
        size += needed
    if group:
        yield group
