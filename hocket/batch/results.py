"""The output file, which is also the job's only record of what is done."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from hocket.api.body import Json
from hocket.api.errors import MODEL_NOT_FOUND, describe
from hocket.batch.identity import SERVER_FORMAT, ChangedError, JobIdentity, split_id
from hocket.batch.rows import Row
from hocket.batch.storage import Storage

_START = b'{"id":"batch_req_'
_RETRIED = "engine_error"


class _Error(msgspec.Struct):
    code: str


class _Body(msgspec.Struct):
    model: str | None = None


class _Response(msgspec.Struct):
    body: _Body


class _Stored(msgspec.Struct):
    id: str
    response: _Response | None = None
    error: _Error | None = None


@dataclass(frozen=True, slots=True)
class _Line:
    text: bytes
    version: int
    fingerprints: str
    row: int
    response: _Response | None
    error: _Error | None

    @property
    def runs_again(self) -> bool:
        """A server may have a model by now that it lacked."""
        code = self.error and self.error.code
        return code == _RETRIED or (code == MODEL_NOT_FOUND and self.version == SERVER_FORMAT)


class ResultFile:
    def __init__(self, storage: Storage, identity: JobIdentity, count: int) -> None:
        """Reads what earlier runs left. Nothing changes unless all of it belongs to this job.

        Errors alone are not worth keeping, and tie the output to no job: the cause of a job's
        failure is usually mended by changing its input or its settings.
        """
        self._storage = storage
        self._identity = identity
        self.done = np.zeros(count, bool)
        self.succeeded = 0
        self.refused = 0
        self.first_refusal: str | None = None
        self.model_names: dict[str, None] = {}  # in the replies of earlier runs, in order
        self._clean = storage.is_one_file
        if all(line.error for line in self._lines()):
            if any(storage.lines()):
                storage.replace([])
            return
        for line in self._standing():
            self.done[line.row] = True
            if line.response and line.response.body.model:
                self.model_names[line.response.body.model] = None
            if line.error:
                self.refused += 1
            else:
                self.succeeded += 1
        if not self._clean:
            storage.replace(line.text for line in self._standing())

    @property
    def remaining(self) -> int:
        """Rows that have not run, or that failed for the engine's reasons."""
        return len(self.done) - self.succeeded - self.refused

    def write(
        self, row: Row, custom_id: object, body: Json | None, outcome: Json | Exception
    ) -> None:
        row_id = self._identity.row_id(row.number, body)
        response: dict[str, Any] | None = None
        error: dict[str, Any] | None = None
        if isinstance(outcome, Exception):
            described = describe(outcome)[1]
            message = f"line {row.line}: {described['message']}"
            error = described | {"message": message, "line": row.line}
            custom_id = msgspec.Raw(json.dumps(custom_id))  # It may end in half an emoji.
        else:
            response = {"status_code": 200, "request_id": row_id, "body": outcome}
        result = {"id": row_id, "custom_id": custom_id, "response": response, "error": error}
        self._storage.append(msgspec.json.encode(result) + b"\n")
        if error is None:
            self.succeeded += 1
        elif error["code"] != _RETRIED:
            self.refused += 1
            self.first_refusal = self.first_refusal or error["message"]

    def _standing(self) -> Iterator[_Line]:
        """The first result of each row that need not run again."""
        seen = np.zeros_like(self.done)
        checked = set()
        for line in self._lines():
            if (line.version, line.fingerprints) not in checked:
                self._check(line)
                checked.add((line.version, line.fingerprints))
            if line.row >= len(seen):
                raise self._refusal(f"has a result for row {line.row}, which the input lacks")
            if seen[line.row] or line.runs_again:
                self._clean = False
                continue
            seen[line.row] = True
            yield line

    def _check(self, line: _Line) -> None:
        try:
            self._identity.check(line.version, line.fingerprints)
        except ChangedError as change:
            raise ValueError(
                f"{change} since {self._storage.name} was begun; "
                "undo that, or choose another output"
            ) from None

    def _lines(self) -> Iterator[_Line]:
        for count, line in enumerate(self._storage.lines(), 1):
            # A crash of the machine can leave zeros where the last writes should be.
            text = line.removeprefix(b"\xef\xbb\xbf").strip(b" \t\r\n\0")
            stored = _decode(text)
            torn = not line.endswith(b"\n") and _START.startswith(text[: len(_START)])
            if stored is None and (torn or not text):
                self._clean = False
                continue
            if stored is None or (parts := split_id(stored.id)) is None:
                raise self._refusal(f"has no result of `hocket batch` in line {count}")
            if not 1 <= parts[0] <= SERVER_FORMAT:
                raise self._refusal(f"has format {parts[0]}, from a later Hocket")
            self._clean &= line == text + b"\n"
            yield _Line(text + b"\n", *parts, stored.response, stored.error)

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(f"{self._storage.name} {reason}; choose another output")


def _decode(text: bytes) -> _Stored | None:
    try:
        try:
            return msgspec.json.decode(text, type=_Stored)
        except msgspec.DecodeError:  # msgspec reads no `custom_id` that has half an emoji.
            return msgspec.convert(json.loads(text), _Stored)
    except (ValueError, RecursionError):
        return None
