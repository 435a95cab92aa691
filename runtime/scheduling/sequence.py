"""One request's progress, and the one place where its tokens are accepted."""

from msgspec.structs import replace

from hocket.runtime.cache.pages import Lease
from hocket.runtime.messages import FinishReason, Logprob, Output, Prefilled, Request
from hocket.runtime.scheduling.acceptance import Acceptance


class Sequence:
    """`computed` catches up with `known`; when it does, a token is sampled and `known` grows.

    Both count steps that are planned but not yet committed, so `known` runs ahead of `tokens`.
    They count every draft in flight as accepted. Only the device knows better, until the commit.
    """

    def __init__(self, request: Request, one_token: bool = False) -> None:
        self.request = request
        self.tokens = request.prompt + request.generated
        self.known, self.prompt_len = len(self.tokens), len(request.prompt)
        self.computed = 0
        self.limit = self.prompt_len + request.max_tokens
        self.goal = max(self.limit - 1, self.prompt_len)  # the last sampled token needs no KV
        if one_token:
            self.goal = self.known
        # Prompt positions whose rows must still run for their logits or their hidden states.
        scored = 0 if request.prompt_logprobs is None else self.prompt_len - 1
        self.unscored = range(*request.pooled or (0, scored))
        self.prefilled: Prefilled | None = Prefilled(0, [], [])
        if request.generated:  # Its first output has been given, by another replica.
            self.unscored, self.prefilled = range(0), None
        self.incoming, self.moving = request.incoming, False
        self.slot: int | None = None
        self.lease = Lease(request.cache_salt)
        self.last_step = -1
        self.ended = False
        self.grammar: int | None = None  # its number on the shard
        self.told = 0  # tokens that every stage has been sent
        self.acceptance = Acceptance()
        self.behind = 0  # rows before `computed` for which a draft model may have no KV

    @property
    def decoding(self) -> bool:
        return self.computed + 1 == self.known > self.prompt_len

    def resumed(self, one_token: bool) -> "Sequence":
        """One that goes on from the tokens accepted so far, with none of this one's KV."""
        request = replace(self.request, generated=self.tokens[self.prompt_len :], incoming=False)
        sequence = Sequence(request, one_token)
        sequence.grammar = self.grammar
        return sequence

    def commit(self, token: int | None, logprob: Logprob | None = None) -> Output:
        """Accept a token. None ends a request that asked for no tokens."""
        reason: FinishReason | None = None
        if token is not None:
            self.tokens.append(token)
        if token in self.request.sampling.stop_ids:
            reason = "stop"
        elif len(self.tokens) == self.limit:
            reason = "length"
        self.ended = reason is not None
        prefilled, self.prefilled = self.prefilled, None
        return Output(self.request.id, token, logprob, reason, prefilled)
