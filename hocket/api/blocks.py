"""A reply as blocks, of which one is open at a time: its thought, its text and its calls.

The Responses and Messages APIs both write a reply so. A whole reply is a stream of one chunk.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, Literal

from hocket.api.body import Fields, Json
from hocket.chat.replies import Piece, ReplyParser
from hocket.engine.jobs import Job
from hocket.outputs import Chunk, Result
from hocket.params import SamplingParams
from hocket.runtime.errors import InvalidRequestError

Kind = Literal["thought", "text", "call"]


@dataclass
class Block:
    kind: Kind
    name: str = ""  # of a call's tool
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


def params_of_one_reply(fields: Fields) -> SamplingParams:
    """Without those that blocks have no place for."""
    params = fields.params()
    if params.n not in (None, 1):
        raise InvalidRequestError("n: this route gives one reply")
    for name in "logprobs", "prompt_logprobs":
        if getattr(params, name) is not None:
            raise InvalidRequestError(f"{name}: is not supported on this route")
    return params


def set_param(params: SamplingParams, name: str, field: str, value: Any) -> dict[str, str]:
    """From the API's own `field` for it. Returns the body's name for it, by the engine's."""
    if value is None:
        return {}
    if getattr(params, name) is not None:
        raise InvalidRequestError(f"{field}: cannot be combined with {name}")
    setattr(params, name, value)
    return {name: field}


class BlockWriter(ABC):
    """One reply. Call `whole`; or `events` for each chunk, and then `last_events`."""

    def __init__(self, job: Job) -> None:
        self._parser = ReplyParser(job.form)
        self._events: list[Json] = []
        self._has_begun = False
        self._open: Block | None = None
        self._held: list[Block] = []  # A closed call cannot go on, so these wait for the end.

    def whole(self, result: Result) -> Json:
        self.events(result)
        return self._reply()

    def events(self, chunk: Chunk) -> list[Json]:
        self._events = []
        if not self._has_begun:
            self._has_begun = True
            self._begin_reply()
        is_last = chunk.finish_reason is not None
        piece = self._parser.push(chunk.text, is_last)
        self._note(chunk, piece)
        if piece.thinking:
            self._write("thought", piece.thinking)
        if answer := piece.answer:
            self._write("text", answer)
        for call in piece.calls:
            if call.name is not None:
                self._switch(Block("call", call.name))
            self._extend(call.arguments)
        if is_last:
            self._finish(chunk)
        return self._events

    def last_events(self) -> list[Json]:
        return []

    def _write(self, kind: Kind, text: str) -> None:
        if self._open and self._open.kind == "call":
            if not self._held or self._held[-1].kind != kind:
                self._held.append(Block(kind))
            self._held[-1].pieces.append(text)
            return
        if not self._open or self._open.kind != kind:
            self._switch(Block(kind))
        self._extend(text)

    def _switch(self, block: Block, is_cut: bool = False) -> None:
        if self._open:
            self._end_block(self._open, is_cut)
        self._open = block
        self._begin_block(block)

    def _extend(self, text: str) -> None:
        assert self._open is not None
        if text:
            self._open.pieces.append(text)
            self._extend_block(self._open, text)

    def _finish(self, last: Chunk) -> None:
        is_cut = last.finish_reason in ("length", "abort")
        for block in self._held:
            self._switch(Block(block.kind), is_cut)
            self._extend(block.text)
        if self._open is None:  # Clients read the first block without asking if there is one.
            self._switch(Block("text"))
        assert self._open is not None
        self._end_block(self._open, is_cut)
        self._end_reply(last)

    def _note(self, chunk: Chunk, piece: Piece) -> None:  # noqa: B027
        """Sees each chunk before its text is written."""

    @abstractmethod
    def _begin_reply(self) -> None: ...

    @abstractmethod
    def _begin_block(self, block: Block) -> None: ...

    @abstractmethod
    def _extend_block(self, block: Block, text: str) -> None: ...

    @abstractmethod
    def _end_block(self, block: Block, is_cut: bool) -> None: ...

    @abstractmethod
    def _end_reply(self, last: Chunk) -> None: ...

    @abstractmethod
    def _reply(self) -> Json:
        """As far as it has come."""
