"""Which tokens a grammar allows next, worked out on the host while the device runs the forward.

The tokens so far are copied from the device just before the forward is launched. So a constrained
step overlaps the last one like any other, and only its sampling waits for them.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from torch import Tensor

from hocket.runtime.execution.device import Device
from hocket.runtime.execution.slots import Slots
from hocket.runtime.messages import Admission
from hocket.runtime.settings import Settings

_CACHED = 64


@dataclass(frozen=True)
class Masks:
    rows: np.ndarray
    bits: np.ndarray  # [len(rows), bytes]: a bit for each token, lowest first, set if it may come
    failures: dict[int, str]  # by row


class _Guide:
    """One sequence's place in its grammar."""

    def __init__(self, matcher: LLMatcher, admission: Admission, vocab: int) -> None:
        self._matcher, self._length, self._drafts = matcher, len(admission.tokens), 0
        self._earliest_stop = admission.prompt_len + admission.sampling.min_tokens
        self._stops = np.packbits(
            np.isin(np.arange(vocab), [*admission.sampling.stop_ids]), bitorder="little"
        )
        matcher.consume_tokens(admission.tokens[admission.prompt_len :])

    def catch_up(self, recent: list[int], length: int) -> None:
        """Forget the drafts, and take in the tokens that stand. `recent` ends at `length`."""
        if self._drafts:
            self._matcher.rollback(self._drafts)
        self._matcher.consume_tokens(recent[len(recent) - (length - self._length) :])
        self._length, self._drafts = length, 0

    def suppose(self, draft: int, allowed: np.ndarray) -> bool:
        """False if no token can follow this draft, since it ends the reply or cannot stand."""
        if not (allowed[draft // 8] & ~self._stops[draft // 8]) >> draft % 8 & 1:
            return False
        self._drafts += 1
        return self._matcher.consume_token(draft)

    def allowed(self) -> np.ndarray | str:
        """Or else why nothing is. A stop token may come only where the text is complete."""
        matcher, stops = self._matcher, self._stops
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)[: len(stops)] & ~stops
        if matcher.is_error():
            return matcher.get_error()
        goes_on = bits.any()
        may_stop = not goes_on or self._length + self._drafts >= self._earliest_stop
        if may_stop and matcher.is_accepting():
            return bits | stops
        return bits if goes_on else "no token can continue it"


class Grammars:
    def __init__(self, settings: Settings, device: Device, slots: Slots) -> None:
        """This blocks. It holds the GIL too, which is why it does not wait for a first grammar."""
        self._device, self._slots, self._vocab = device, slots, settings.vocab_size
        self._recent = settings.max_drafts + 1  # the most tokens that one step adds
        self._compiled: dict[int, asyncio.Future[LLMatcher]] = {}
        self._guides: dict[int, _Guide] = {}  # by slot
        self._compile = lru_cache(_CACHED)(_compiler(settings))

    def compile(self, number: int, grammar: str, answer: Callable[[str], None]) -> None:
        """On a thread, while steps go on. `answer` gets the error, which is empty if none."""

        def done(future: asyncio.Future[LLMatcher]) -> None:
            if not future.cancelled():
                error = future.exception() or future.result().get_error()
                answer(error and _described(error))

        self._compiled[number] = self._compile(grammar)
        self._compiled[number].add_done_callback(done)

    def discard(self, number: int) -> None:
        del self._compiled[number]

    def admit(self, admission: Admission) -> None:
        self._guides.pop(admission.slot, None)
        if admission.grammar is not None:
            matcher = self._compiled[admission.grammar].result().deep_copy()
            self._guides[admission.slot] = _Guide(matcher, admission, self._vocab)

    def ask(
        self, which: np.ndarray, slots: Tensor, positions: Tensor
    ) -> Callable[[], Awaitable[Masks]] | None:
        """Start to fetch what these rows' masks depend on. None if no row has a grammar."""
        if not self._guides or not (rows := np.flatnonzero(np.isin(which, [*self._guides]))).size:
            return None
        picked = self._device.upload(rows.copy())
        lengths = positions[picked]
        at = lengths.unsqueeze(1) + torch.arange(-self._recent, 0, device=lengths.device)
        recent = self._slots.tokens[slots[picked].unsqueeze(1), at.clamp(min=0)]
        copies, arrived = self._device.download([recent, lengths])

        async def masks() -> Masks:
            await arrived
            return self._masks(rows, which[rows].tolist(), *(copy.tolist() for copy in copies))

        return masks

    def _masks(
        self, rows: np.ndarray, slots: list[int], recent: list[list[int]], lengths: list[int]
    ) -> Masks:
        """A sequence's first row follows its real tokens, and each later row one more draft."""
        bits, failures = np.full((len(rows), -(-self._vocab // 8)), 255, np.uint8), {}
        alive = False
        for i, slot in enumerate(slots):
            guide = self._guides[slot]
            if not i or slot != slots[i - 1]:
                guide.catch_up(recent[i], lengths[i])
            elif not (alive := alive and guide.suppose(recent[i][-1], bits[i - 1])):
                continue
            allowed = guide.allowed()
            if isinstance(allowed, str):
                failures[int(rows[i])], alive = _described(allowed), False
            else:
                bits[i], alive = allowed, True
        return Masks(rows, bits, failures)


def _compiler(settings: Settings) -> Callable[[str], asyncio.Future[LLMatcher]]:
    tokenizer: LLTokenizer | ValueError
    try:
        tokenizer = LLTokenizer(settings.tokenizer or "{}", eos_token=sorted(settings.eos))
    except ValueError as error:  # The model still serves requests that have no grammar.
        tokenizer = error.with_traceback(None)

    def build(grammar: str) -> LLMatcher:
        if isinstance(tokenizer, ValueError):
            raise ValueError(f"llguidance cannot read this model's tokenizer: {tokenizer}")
        limits = LLParserLimits(verbose_errors=False)
        return LLMatcher(tokenizer, grammar, log_level=0, limits=limits)

    return lambda grammar: asyncio.get_running_loop().run_in_executor(None, build, grammar)


def _described(error: object) -> str:
    return f"the schema or regex cannot be followed: {str(error)[:500]}"
