"""Which tokens a grammar allows next, worked out on the host while the device runs the forward.

The tokens so far are copied from the device just before the forward is launched. So a constrained
step overlaps the last one like any other, and only its sampling waits for them.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from torch import Tensor

from hocket.runtime.devices.device import Device
from hocket.runtime.devices.slots import Slots
from hocket.runtime.messages import Admission
from hocket.runtime.sampling.guide import TOO_SLOW, Grammar, Guide
from hocket.runtime.settings import Settings

_CACHED = 64
_PATIENCE = 1.5  # seconds for one sequence's masks
_THREADS = 64  # one works; the others may be stuck in grammars that were given up


@dataclass(frozen=True)
class Masks:
    rows: np.ndarray
    bits: np.ndarray  # [len(rows), bytes]: a bit for each token, lowest first, set if it may come
    failures: dict[int, str]  # by row


# Given what to call now and then, while the masks are getting on.
PendingMasks = Callable[[Callable[[], None]], Awaitable[Masks]]
_Question = tuple[Guide, list[int], int, list[int]]


class Grammars:
    def __init__(self, settings: Settings, device: Device, slots: Slots) -> None:
        """This blocks. It holds the GIL too, which is why it does not wait for a first grammar."""
        self._device, self._slots, self._vocab = device, slots, settings.vocab_size
        self._recent = settings.max_drafts + 1  # the most tokens that one step adds
        self._compiled: dict[int, asyncio.Future[Grammar]] = {}
        self._guides: dict[int, Guide] = {}  # by slot
        self._threads = ThreadPoolExecutor(_THREADS, "hocket-masks")
        self._compile = lru_cache(_CACHED)(_compiler(settings))

    def compile(self, number: int, grammar: str, answer: Callable[[str], None]) -> None:
        """On a thread, while steps go on. `answer` gets the error, which is empty if none."""

        def done(future: asyncio.Future[Grammar]) -> None:
            if not future.cancelled():
                error = future.exception() or future.result().matcher.get_error()
                answer(error and _described(error))

        self._compiled[number] = self._compile(grammar)
        self._compiled[number].add_done_callback(done)

    def discard(self, number: int) -> None:
        del self._compiled[number]

    def admit(self, admission: Admission) -> None:
        self._guides.pop(admission.slot, None)
        if admission.grammar is not None:
            grammar = self._compiled[admission.grammar].result()
            self._guides[admission.slot] = Guide(grammar, admission, self._vocab)

    def start_masks(
        self, which: np.ndarray, slots: Tensor, positions: Tensor
    ) -> PendingMasks | None:
        """Start to fetch what these rows' masks depend on. None if no row has a grammar."""
        if not self._guides or not (rows := np.flatnonzero(np.isin(which, [*self._guides]))).size:
            return None
        picked = self._device.upload(rows.copy())
        lengths = positions[picked]
        at = lengths.unsqueeze(1) + torch.arange(-self._recent, 0, device=lengths.device)
        recent = self._slots.tokens[slots[picked].unsqueeze(1), at.clamp(min=0)]
        copies, arrived = self._device.download([recent, lengths])

        async def masks(on_progress: Callable[[], None]) -> Masks:
            await arrived
            ends, at = (copy.tolist() for copy in copies)
            # A sequence's first row follows its real tokens, and each later row one more draft.
            firsts = np.flatnonzero(np.diff(which[rows], prepend=-1)).tolist()
            questions = [
                (self._guides[which[rows[i]]], ends[i], at[i], [end[-1] for end in ends[i + 1 : j]])
                for i, j in pairwise([*firsts, len(rows)])
            ]
            bits, failures = np.full((len(rows), -(-self._vocab // 8)), 255, np.uint8), {}
            for first, found in zip(
                firsts, await self._answer(questions, on_progress), strict=True
            ):
                for i, allowed in enumerate(found, first):
                    if isinstance(allowed, str):
                        failures[int(rows[i])] = _described(allowed)
                    else:
                        bits[i] = allowed
            return Masks(rows, bits, failures)

        return masks

    async def _answer(
        self, questions: list[_Question], on_progress: Callable[[], None]
    ) -> list[list[np.ndarray | str]]:
        """A thread cannot be stopped. One that is stuck is left behind, and another goes on."""
        answers: list[list[np.ndarray | str]] = []
        while len(answers) < len(questions):
            left, done, seen = deque(questions[len(answers) :]), answers[:], -1
            work = asyncio.wrap_future(self._threads.submit(_work_through, left, done))
            while not work.done() and len(done) > seen:
                seen = len(done)
                await asyncio.wait([work], timeout=_PATIENCE)
                on_progress()
            if work.done():
                work.result()
            left.clear()
            answers = done[:]
            if len(answers) < len(questions):
                questions[len(answers)][0].grammar.ban()
                answers.append([TOO_SLOW])
        return answers


def _work_through(questions: deque[_Question], answers: list[list[np.ndarray | str]]) -> None:
    while questions:
        guide, recent, length, drafts = questions.popleft()
        answers.append(guide.masks(recent, length, drafts))


def _compiler(settings: Settings) -> Callable[[str], asyncio.Future[Grammar]]:
    tokenizer: LLTokenizer | ValueError
    try:
        tokenizer = LLTokenizer(settings.tokenizer or "{}", eos_token=sorted(settings.eos))
    except ValueError as error:  # The model still serves requests that have no grammar.
        tokenizer = error.with_traceback(None)

    def build(grammar: str) -> Grammar:
        if isinstance(tokenizer, ValueError):
            raise ValueError(f"llguidance cannot read this model's tokenizer: {tokenizer}")
        limits = LLParserLimits(verbose_errors=False)
        return Grammar(LLMatcher(tokenizer, grammar, log_level=0, limits=limits))

    return lambda grammar: asyncio.get_running_loop().run_in_executor(None, build, grammar)


def _described(error: object) -> str:
    return f"the schema or regex cannot be followed: {str(error)[:500]}"
