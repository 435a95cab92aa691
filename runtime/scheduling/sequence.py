"""One request's state and progress, and the one place where its tokens are accepted."""

from dataclasses import dataclass
from enum import StrEnum, auto

from msgspec.structs import replace

from hocket.runtime.cache.manager import Lease
from hocket.runtime.cache.tree import Scope
from hocket.runtime.messages import EncoderInput, FinishReason, Logprob, Output, Prefilled, Request
from hocket.runtime.scheduling.acceptance import Acceptance

GroupKey = tuple[int, int | None, int | None]  # priority; the request's group, or else its id


class Status(StrEnum):
    NEW = auto()
    COMPILING = auto()  # out of the queue until its grammar is ready
    WAITING = auto()
    RUNNING = auto()
    PREFILLED = auto()  # on a prefill replica: it holds its blocks until they are asked for
    RESERVED = auto()  # on a decode replica: it has blocks for KV that is yet to be sent
    RECEIVING = auto()
    RECEIVED = auto()
    FINISHED = auto()  # or aborted, failed or handed off


# A sequence that returns to WAITING, or is FINISHED, gives up its slot and blocks.
TRANSITIONS: dict[Status, set[Status]] = {
    Status.NEW: {Status.COMPILING, Status.WAITING},
    Status.COMPILING: {Status.WAITING, Status.FINISHED},
    Status.WAITING: {Status.RUNNING, Status.RESERVED, Status.FINISHED},
    Status.RUNNING: {Status.WAITING, Status.PREFILLED, Status.FINISHED},
    Status.PREFILLED: {Status.FINISHED},
    Status.RESERVED: {Status.RECEIVING, Status.WAITING, Status.FINISHED},
    Status.RECEIVING: {Status.RECEIVED, Status.WAITING, Status.FINISHED},
    Status.RECEIVED: {Status.RUNNING, Status.FINISHED},
    Status.FINISHED: set(),
}


@dataclass(frozen=True, slots=True)
class Span:
    """Positions of a prompt that are an image's, or that attend both ways, or both."""

    start: int
    stop: int
    both_ways: bool  # then it is never cut
    image: EncoderInput | None = None


class Sequence:
    """`computed` catches up with `known`; when it does, a token is sampled and `known` grows.

    Both count steps that are planned but not yet committed, so `known` runs ahead of `tokens`.
    They count every draft in flight as accepted. Only the device knows better, until the commit.
    """

    def __init__(self, request: Request, prefill_only: bool = False) -> None:
        self.request = request
        self.status = Status.NEW
        alone = request.id if request.group is None else None
        self.group: GroupKey = request.priority, request.group, alone
        self.tokens = request.prompt + request.generated
        self.prompt_len = len(request.prompt)
        self.adapter = request.adapter
        self.scope = Scope.of(request)
        self.decoder_start = request.layout.decoder_start if request.layout else 0
        self.spans = _spans(request, self.decoder_start)
        self.known = len(self.tokens)
        self.computed = 0
        self.max_len = self.prompt_len + request.max_tokens
        # The last sampled token needs no KV.
        self.max_computed = self.known if prefill_only else max(self.max_len - 1, self.prompt_len)
        # Prompt positions whose rows must still run for their logits or their hidden states.
        self.unscored = _rows_to_score(request)
        # With tokens from another replica, its first output has been given already.
        self.prefilled = None if request.generated else Prefilled(0, [], [])
        self.incoming = request.incoming  # its KV is to come from a prefill replica
        self.interrupted = bool(request.generated) and not request.incoming
        self.grammar: int | None = None  # its number on the shard
        self.acceptance = Acceptance()

        self.slot: int | None = None
        self.lease = Lease()
        # Slot and blocks are in use until this step is committed, and any transfer has ended.
        self.last_step = -1
        self.in_transfer = False
        self.tokens_sent = 0  # to every stage of a pipeline
        self.draft_lag = 0  # rows before `computed` that a draft model has yet to compute

    @property
    def decoding(self) -> bool:
        return self.computed + 1 == self.known > self.prompt_len

    @property
    def uncomputed(self) -> int:
        return self.known - self.computed

    @property
    def ending(self) -> bool:
        """Whether its last step is in flight, unless drafts are rejected."""
        return self.computed == self.max_computed

    @property
    def reusable(self) -> int:
        """Tokens that may come from the prefix cache: a row that must give a result cannot."""
        return self.unscored.start if self.unscored else len(self.tokens) - 1

    def uncut_at(self, position: int) -> Span | None:
        """The span that attends both ways and has this position."""
        holding = (span for span in self.spans if span.start <= position < span.stop)
        return next((span for span in holding if span.both_ways), None)

    def restarted(self, prefill_only: bool) -> "Sequence":
        """One that goes on from the tokens accepted so far, with none of this one's KV."""
        request = replace(self.request, generated=self.tokens[self.prompt_len :], incoming=False)
        sequence = Sequence(request, prefill_only)
        sequence.grammar = self.grammar
        sequence.interrupted = True
        return sequence

    def commit(self, token: int | None, logprob: Logprob | None = None) -> Output:
        """Accept a token. None ends a request that asked for no tokens."""
        reason: FinishReason | None = None
        if token is not None:
            self.tokens.append(token)
        sampling = self.request.sampling
        if token in sampling.stop_ids:
            reason = "stop"
        # A stop token that is forced at the limit still means that the reply was cut.
        if len(self.tokens) == self.max_len and (
            not reason or self.request.max_tokens - 1 in sampling.forced
        ):
            reason = "length"
        output = Output(self.request.id, token, logprob, reason, self.prefilled)
        self.prefilled = None
        return output


def _spans(request: Request, decoder_start: int) -> list[Span]:
    if decoder_start:
        return [Span(0, decoder_start, both_ways=True)]
    both_ways = request.layout.both_ways if request.layout else []
    if not request.encoder_inputs:
        return [Span(start, stop, both_ways=True) for start, stop in both_ways]
    return [
        Span(image.start, image.start + image.rows, bool(both_ways), image)
        for image in request.encoder_inputs
    ]


def _rows_to_score(request: Request) -> range:
    if request.generated:
        return range(0)
    if request.pooled:
        return range(*request.pooled)
    if request.prompt_logprobs is not None:
        return range(len(request.prompt) - 1)
    return range(0)
