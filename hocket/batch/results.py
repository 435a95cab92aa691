"""The output file, which is also the job's only record of what is done.

Format 1: OpenAI's result rows, with the id `batch_req_1_INPUT_MODEL_ROW`. INPUT and MODEL are
fingerprints, and ROW counts the input's rows from 0.
"""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from hocket.api.errors import describe
from hocket.batch.requests import RequestFile, Row
from hocket.batch.storage import Storage
from hocket.runtime.errors import InvalidRequestError

FORMAT = 1
_START = b'{"id":"batch_req_'
_ID = re.compile(r"batch_req_(\d+)_([0-9a-f]+)_([0-9a-f]+)_(\d+)")


class _Error(msgspec.Struct):
    code: str


class _Stored(msgspec.Struct):
    id: str
    error: _Error | None = None


class ResultFile:
    def __init__(self, storage: Storage, requests: RequestFile, model: str) -> None:
        """Reads what earlier runs left. Nothing changes unless all of it belongs to this job."""
        self._storage, self._input, self._model = storage, requests.fingerprint, model
        self.done = np.zeros(requests.count, bool)
        self.succeeded = self.refused = 0
        self._clean = True
        for _, number, failed in self._earlier():
            self.done[number] = True
            self.succeeded, self.refused = self.succeeded + (not failed), self.refused + failed
        if not self._clean:
            storage.replace(line for line, _, _ in self._earlier())

    @property
    def remaining(self) -> int:
        """Rows that have not run, or that failed for the engine's reasons."""
        return len(self.done) - self.succeeded - self.refused

    def write(self, row: Row, custom_id: str | None, outcome: dict[str, Any] | Exception) -> None:
        row_id = f"batch_req_{FORMAT}_{self._input}_{self._model}_{row.number}"
        response = error = None
        if isinstance(outcome, Exception):
            described = describe(outcome)[1]
            message = f"line {row.line}: {described['message']}"
            error = described | {"message": message, "line": row.line}
            self.refused += isinstance(outcome, InvalidRequestError)
        else:
            response = {"status_code": 200, "request_id": row_id, "body": outcome}
            self.succeeded += 1
        result = {"id": row_id, "custom_id": custom_id, "response": response, "error": error}
        self._storage.append(msgspec.json.encode(result) + b"\n")

    def _earlier(self) -> Iterator[tuple[bytes, int, bool]]:
        """The lines that stand, each with its row and whether it is an error."""
        seen = np.zeros_like(self.done)
        for count, line in enumerate(self._storage.lines(), 1):
            # A crash of the machine can leave zeros where the last writes should be.
            text = line.removeprefix(b"\xef\xbb\xbf").strip(b" \t\r\n\0")
            try:
                stored = msgspec.json.decode(text, type=_Stored)
            except ValueError:
                torn = not line.endswith(b"\n") and _START.startswith(text[: len(_START)])
                if text and not torn:
                    raise ValueError(_foreign(count)) from None
                self._clean = False
                continue
            number = self._row_of(stored.id, count)
            stands = not seen[number] and (not stored.error or stored.error.code != "engine_error")
            self._clean &= bool(stands) and line == text + b"\n"
            if stands:
                seen[number] = True
                yield text + b"\n", number, stored.error is not None

    def _row_of(self, row_id: str, count: int) -> int:
        match = _ID.fullmatch(row_id)
        if not match:
            raise ValueError(_foreign(count))
        if int(match[1]) != FORMAT:
            raise ValueError(f"the output has format {match[1]}, from a later Hocket")
        for what, stored, ours in (
            ("input", match[2], self._input),
            ("model", match[3], self._model),
        ):
            if stored != ours:
                raise ValueError(
                    f"the {what} has changed since the output was begun; choose another output"
                )
        if int(match[4]) >= len(self.done):
            raise ValueError(_foreign(count))
        return int(match[4])


def _foreign(count: int) -> str:
    return f"line {count} of the output is not a result of `hocket batch`; choose another output"
