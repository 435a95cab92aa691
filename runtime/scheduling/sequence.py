"""One request's state and progress, and the one place where its tokens are accepted."""

from enum import StrEnum, auto

from msgspec.structs import replace

from hocket.runtime.cache.manager import Lease
from hocket.runtime.cache.tree import Scope
from hocket.runtime.messages import FinishReason, Logprob, Output, Prefilled, Request
from hocket.runtime.scheduling.acceptance import Acceptance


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


class Sequence:
    """`computed` catches up with `known`; when it does, a token is sampled and `known` grows.

    Both count steps that are planned but not yet committed, so `known` runs ahead of `tokens`.
    They count every draft in flight as accepted. Only the device knows better, until the commit.
    """

    def __init__(self, request: Request, prefill_only: bool = False) -> None:
        self.request = request
        self.status = Status.NEW
        self.tokens = request.prompt + request.generated
        self.prompt_len = len(request.prompt)
        self.scope = Scope(request.cache_salt, self.prompt_len)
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
    def reusable(self) -> int:
        """Tokens that may come from the prefix cache: a row that must give a result cannot."""
        return self.unscored.start if self.unscored else len(self.tokens) - 1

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
        if token in self.request.sampling.stop_ids:
            reason = "stop"
        elif len(self.tokens) == self.max_len:
            reason = "length"
        output = Output(self.request.id, token, logprob, reason, self.prefilled)
        self.prefilled = None
        return output


def _rows_to_score(request: Request) -> range:
    if request.generated:
        return range(0)
    if request.pooled:
        return range(*request.pooled)
    if request.prompt_logprobs is not None:
        return range(len(request.prompt) - 1)
    return range(0)
