"""Reads a JSON body. Every field is honoured, known to change nothing, or refused."""

import codecs
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from hocket.api.unread import check_unread, unsupported
from hocket.params import MAX_SEQUENCES, SamplingParams
from hocket.prompts import Prompt
from hocket.runtime.errors import InvalidRequestError

Json = dict[str, Any]

MAX_BODY_VALUES = 1 << 19  # strings, arrays and objects; numbers are cheap, and prompts have many
_NOT_OPENING = bytes(byte for byte in range(256) if byte not in b'"[{')
_BULKY_FIELDS = (
    *("chat_template_kwargs", "documents", "input", "json_schema", "logit_bias", "messages"),
    *("prompt", "response_format", "stop", "stop_token_ids", "tools"),
    *("bad_words", "guided_choice", "guided_json", "structured_outputs"),
)
_Bulky = msgspec.defstruct("_Bulky", [(name, msgspec.Raw, msgspec.Raw()) for name in _BULKY_FIELDS])


def decode(body: bytes) -> dict[str, Any]:
    try:
        body = body.removeprefix(codecs.BOM_UTF8)
        _check_values(body)
        return msgspec.json.decode(body, type=dict[str, Any])
    except InvalidRequestError:
        raise
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"expected a JSON object in UTF-8: {error}") from None


def _check_values(body: bytes) -> None:
    """Decoding holds the interpreter's lock, so what it would build is counted first."""
    if len(body) <= MAX_BODY_VALUES:
        return
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    signs = np.frombuffer(unescaped.translate(None, _NOT_OPENING), np.uint8)
    quotes = signs == ord('"')
    in_string = np.logical_xor.accumulate(quotes)
    if np.count_nonzero(quotes == in_string) <= MAX_BODY_VALUES:  # An opening quote is both.
        return
    fields = msgspec.structs.asdict(msgspec.json.decode(body, type=_Bulky))
    blamed = next((f"{name}: " for name, raw in fields.items() if 2 * len(raw) > len(body)), "")
    raise InvalidRequestError(
        f"{blamed}a request may have {MAX_BODY_VALUES} strings, arrays and objects"
    )


class Fields:
    """A body's fields, each taken once. A null is the same as a field left out."""

    def __init__(self, body: dict[str, Any]) -> None:
        self._left = {name: value for name, value in body.items() if value is not None}

    def take(self, name: str, kind: Any, default: Any = None, strict: bool = True) -> Any:
        """Unless it is `strict`, a text may stand for a number or a flag, as in a form."""
        if name not in self._left:
            return default
        try:
            return msgspec.convert(self._left.pop(name), kind, strict=strict)
        except msgspec.ValidationError as error:
            raise InvalidRequestError(f"{name}: {error}") from None

    def peek(self, name: str) -> Any:
        return self._left.get(name)

    def need(self, name: str, kind: Any) -> Any:
        if name not in self._left:
            raise InvalidRequestError(f"{name}: is required")
        return self.take(name, kind)

    def prompts(self, name: str) -> list[Prompt]:
        """One text, one list of ids, or a list of either."""
        given = self.need(name, str | list)
        if given == []:
            raise InvalidRequestError(f"{name}: is an empty list")
        is_many = isinstance(given, list) and isinstance(given[0], str | list)
        prompts = given if is_many else [given]
        if len(prompts) > MAX_SEQUENCES:
            raise InvalidRequestError(f"{name}: at most {MAX_SEQUENCES} fit in one request")
        return prompts

    def params(self) -> SamplingParams:
        """The validator checks the values."""
        given = {name: self.take(name, Any) for name in SamplingParams.__struct_fields__}
        if given["stop"] == "":
            given["stop"] = None
        if given["logprobs"] is False:
            given["logprobs"] = None
        return SamplingParams(**given)

    def ignore(self, *names: str) -> None:
        """They change nothing on this route."""
        for name in names:
            self._left.pop(name, None)

    def refuse(self, advice: Mapping[str, str], unless_empty: bool = False) -> None:
        """Called first, since one of these fields may explain why another is missing."""
        for name, instead in advice.items():
            if name in self._left and (self._left.pop(name) or not unless_empty):
                raise unsupported(name, instead)

    def finish(self) -> None:
        for name, value in self._left.items():
            check_unread(name, value)
