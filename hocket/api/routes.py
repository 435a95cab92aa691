"""The routes of every API: how each reads its body, and writes a generated reply."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from hocket.api.anthropic import write as anthropic
from hocket.api.anthropic.read import read_prompt, read_request
from hocket.api.body import Fields, Json
from hocket.api.errors import NotFoundError
from hocket.api.openai import audio
from hocket.api.openai.read import READERS
from hocket.api.openai.write import CompletionWriter
from hocket.api.requests import AnyRequest, CountRequest, GenerationRequest
from hocket.api.responses import write as responses
from hocket.api.responses.read import read_response
from hocket.api.tokens import read_detokenize, read_tokenize
from hocket.engine.jobs import Job
from hocket.outputs import Chunk, Result
from hocket.runtime.errors import ContextLengthError

RESPONSES_PATH = "/v1/responses"
MESSAGES_PATH = "/v1/messages"


class Writer(Protocol):
    """One reply. Call `whole`; or `events` for each chunk, and then `last_events`."""

    def whole(self, result: Result) -> Json: ...

    def events(self, chunk: Chunk) -> list[Json]: ...

    def last_events(self) -> list[Json]: ...


@dataclass(frozen=True)
class Route:
    read: Callable[[Fields], AnyRequest]
    # Given the request that `read` gave, its jobs, the model's name and its tokenizer.
    writer: Callable[[Any, list[Job], str, Any], Writer] = CompletionWriter
    converts: bool = False  # `read` walks the whole conversation
    too_long: Callable[[ContextLengthError], ContextLengthError] = lambda error: error


def _counting(read: Callable[[Fields], GenerationRequest], write: Callable[[int], Json]) -> Route:
    return Route(lambda fields: CountRequest(read(fields), write), converts=True)


ROUTES = {
    **{path: Route(read) for path, read in READERS.items()},
    RESPONSES_PATH: Route(read_response, responses.ResponseWriter, converts=True),
    f"{RESPONSES_PATH}/input_tokens": _counting(read_response, responses.write_count),
    MESSAGES_PATH: Route(
        read_request, anthropic.MessageWriter, converts=True, too_long=anthropic.too_long
    ),
    f"{MESSAGES_PATH}/count_tokens": _counting(read_prompt, anthropic.write_count),
    "/tokenize": Route(read_tokenize),
    "/detokenize": Route(read_detokenize),
}
PATHS = tuple(ROUTES)
FORM_PATHS = tuple(audio.READERS)  # which also take an uploaded file


def route_of(path: str) -> Route:
    if path not in ROUTES:
        raise NotFoundError(f"url: {path!r} is not one of {', '.join(PATHS)}")
    return ROUTES[path]
