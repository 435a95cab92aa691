"""Which tokens a grammar allows next, worked out on the host while the device runs the forward.

The tokens so far are copied from the device just before the forward is launched. So a constrained
step overlaps the last one like any other, and only its sampling waits for them.
"""

import asyncio
import json
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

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


@dataclass(frozen=True)
class _MaskJob:
    """A sequence's guide, and the arguments of its `masks`."""

    guide: Guide
    recent: list[int]
    length: int
    drafts: list[int]


class Grammars:
    def __init__(self, settings: Settings, device: Device, slots: Slots) -> None:
        """This blocks. It holds the GIL too, which is why it does not wait for a first grammar."""
        self._device = device
        self._slots = slots
        self._vocab = settings.vocab_size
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

    def start_masks(self, slots: np.ndarray, ahead: np.ndarray) -> PendingMasks | None:
        """Start to fetch what these rows' masks depend on. None if no row has a grammar.

        A row's token will lie so far `ahead` of its slot's computed tokens.
        """
        if not self._guides:
            return None
        rows = np.flatnonzero(np.isin(slots, list(self._guides)))
        if not len(rows):
            return None
        picked, further = self._device.upload(np.stack([slots[rows], ahead[rows]]))
        lengths = self._slots.computed[picked] + further
        recent = self._slots.last(picked, lengths, self._recent)
        copies, arrived = self._device.download([recent, lengths])

        async def masks(on_progress: Callable[[], None]) -> Masks:
            await arrived
            recent, lengths = (copy.tolist() for copy in copies)
            return await self._masks(rows, slots[rows], recent, lengths, on_progress)

        return masks

    async def _masks(
        self,
        rows: np.ndarray,
        slots: np.ndarray,
        recent: list[list[int]],
        lengths: list[int],
        on_progress: Callable[[], None],
    ) -> Masks:
        """Given each row's slot, the last tokens before it, and how many there are in all."""
        # A sequence's first row follows its real tokens, and each later row one more draft.
        firsts = np.flatnonzero(np.diff(slots, prepend=-1)).tolist()
        jobs = []
        for first, end in pairwise([*firsts, len(rows)]):
            drafts = [tokens[-1] for tokens in recent[first + 1 : end]]
            jobs.append(_MaskJob(self._guides[slots[first]], recent[first], lengths[first], drafts))
        bits = np.full((len(rows), -(-self._vocab // 8)), 255, np.uint8)
        failures = {}
        for first, found in zip(firsts, await self._run(jobs, on_progress), strict=True):
            for index, allowed in enumerate(found, first):
                if isinstance(allowed, str):
                    failures[int(rows[index])] = _described(allowed)
                else:
                    bits[index] = allowed
        return Masks(rows, bits, failures)

    async def _run(
        self, jobs: list[_MaskJob], on_progress: Callable[[], None]
    ) -> list[list[np.ndarray | str]]:
        """A thread cannot be stopped. One that is stuck is left behind, and another goes on."""
        results: list[list[np.ndarray | str]] = []
        while len(results) < len(jobs):
            left = deque(jobs[len(results) :])
            done = results.copy()  # A stuck thread may still add to it later.
            seen = -1
            work = asyncio.wrap_future(self._threads.submit(_work_through, left, done))
            while not work.done() and len(done) > seen:
                seen = len(done)
                await asyncio.wait([work], timeout=_PATIENCE)
                on_progress()
            if work.done():
                work.result()
            left.clear()
            results = done.copy()
            if len(results) < len(jobs):
                jobs[len(results)].guide.grammar.ban()
                results.append([TOO_SLOW])
        return results


def _work_through(jobs: deque[_MaskJob], results: list[list[np.ndarray | str]]) -> None:
    while jobs:
        job = jobs.popleft()
        results.append(job.guide.masks(job.recent, job.length, job.drafts))


def _compiler(settings: Settings) -> Callable[[str], asyncio.Future[Grammar]]:
    tokenizer: LLTokenizer | ValueError
    try:
        tokenizer = LLTokenizer(
            _readable(settings.tokenizer or "{}"), eos_token=sorted(settings.eos)
        )
    except ValueError as error:  # The model still serves requests that have no grammar.
        tokenizer = error.with_traceback(None)

    def build(grammar: str) -> Grammar:
        if isinstance(tokenizer, ValueError):
            raise ValueError(f"llguidance cannot read this model's tokenizer: {tokenizer}")
        limits = LLParserLimits(verbose_errors=False)
        return Grammar(LLMatcher(tokenizer, grammar, log_level=0, limits=limits))

    return lambda grammar: asyncio.get_running_loop().run_in_executor(None, build, grammar)


def _readable(tokenizer: str) -> str:
    """llguidance knows SentencePiece's spaces only as Llama's decoder spells them, not as T5's."""
    if '"Metaspace"' not in tokenizer:
        return tokenizer
    parts = json.loads(tokenizer)
    decoder = parts.get("decoder") or {}
    if decoder.get("type") == "Metaspace":
        spaces = {"type": "Replace", "pattern": {"String": decoder["replacement"]}, "content": " "}
        parts["decoder"] = {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}]}
    return json.dumps(parts)


def _described(error: object) -> str:
    return f"the schema or regex cannot be followed: {str(error)[:500]}"
