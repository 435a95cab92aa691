"""One sequence's place in its grammar. Everything here may be slow, and runs on a thread."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from llguidance import LLMatcher

from hocket.runtime.messages import Admission, Word
from hocket.runtime.sampling.words import banned_words

TOO_SLOW = "it takes too long to match"
_FREE_SECONDS = 0.05  # of CPU, for each sequence and step
_MOST_DEBT = 1.0  # seconds beyond those, in all
_BAN_SECONDS = 60


@dataclass
class Grammar:
    """Shared by all its sequences, so that a slow one costs the others' time only once."""

    matcher: LLMatcher
    debt: float = 0.0
    banned_until: float = 0.0

    def charge(self, seconds: float) -> None:
        self.debt = max(0, self.debt + seconds - _FREE_SECONDS)
        if self.debt > _MOST_DEBT:
            self.ban()

    def ban(self) -> None:
        self.debt = 0
        self.banned_until = time.monotonic() + _BAN_SECONDS


class Guide:
    def __init__(self, grammar: Grammar, admission: Admission, vocab: int) -> None:
        self.grammar = grammar
        self._matcher = grammar.matcher
        self._earlier = admission.tokens[admission.prompt_len :]
        self._length = len(admission.tokens)
        self._drafts = 0
        self._earliest_stop = admission.prompt_len + admission.sampling.min_tokens
        self._prompt_len = admission.prompt_len
        sampling = admission.sampling
        self._stops = _packed(sampling.stop_ids, vocab)
        # The sampler never picks these, so a grammar that allows nothing else is at a dead end.
        suppressed = [token for token, bias in sampling.logit_bias.items() if bias == -math.inf]
        self._usable = ~_packed(suppressed, vocab)
        if sampling.allowed:
            self._usable &= np.frombuffer(sampling.allowed, np.uint8)[: len(self._usable)]
        self._usable_first = self._usable & ~_packed(sampling.suppressed_first, vocab)
        # By a word's other tokens: its last, and the first position at which that is banned.
        self._banned_after: dict[Word, list[tuple[int, int]]] = {}
        for word, since in banned_words(admission, vocab):
            self._banned_after.setdefault(word[:-1], []).append((word[-1], since))
        self._reach = max(map(len, self._banned_after), default=0)
        self._ending = admission.tokens[max(self._length - self._reach, 0) :]

    def masks(self, recent: list[int], length: int, drafts: list[int]) -> list[np.ndarray | str]:
        """What may follow `recent`, which is accepted and ends at `length`; and then each draft.

        The list ends early at a draft that it forbids, or with the reason why no token may come.
        """
        if time.monotonic() < self.grammar.banned_until:
            return [TOO_SLOW]
        began = time.thread_time()
        self._catch_up(recent[len(recent) - (length - self._length) :])
        found = [self._allowed([])]
        for count, draft in enumerate(drafts, 1):
            if isinstance(found[-1], str) or not self._consume_draft(draft, found[-1]):
                break
            found.append(self._allowed(drafts[:count]))
        self.grammar.charge(time.thread_time() - began)
        return found

    def _catch_up(self, new: list[int]) -> None:
        if self._matcher is self.grammar.matcher:
            self._matcher = self._matcher.deep_copy()
            self._matcher.consume_tokens(self._earlier)
        if self._drafts:
            self._matcher.rollback(self._drafts)
        self._matcher.consume_tokens(new)
        self._length += len(new)
        self._drafts = 0
        if self._reach:
            self._ending = (self._ending + new)[-self._reach :]

    def _consume_draft(self, draft: int, allowed: np.ndarray) -> bool:
        """False if no token can follow this draft, since it ends the reply or is forbidden."""
        if not (allowed[draft // 8] & ~self._stops[draft // 8]) >> draft % 8 & 1:
            return False
        self._drafts += 1
        return self._matcher.consume_token(draft)

    def _allowed(self, drafts: list[int]) -> np.ndarray | str:
        """After the drafts, which are consumed. A stop token may come only after a whole text."""
        matcher = self._matcher
        length = self._length + len(drafts)
        usable = self._usable_first if length == self._prompt_len else self._usable
        if self._reach:
            usable = self._without_words(usable, tuple(self._ending + drafts), length)
        stops = self._stops & usable
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)[: len(stops)] & (usable ^ stops)
        if matcher.is_error():
            return matcher.get_error()
        goes_on = bits.any()
        may_stop = not goes_on or length >= self._earliest_stop
        if may_stop and matcher.is_accepting() and stops.any():
            return bits | stops
        return bits if goes_on else "no token can continue it"

    def _without_words(self, usable: np.ndarray, ending: Word, length: int) -> np.ndarray:
        usable = usable.copy()
        for start in range(len(ending)):
            for token, since in self._banned_after.get(ending[start:], ()):
                if length >= since:
                    usable[token // 8] &= 255 ^ 1 << token % 8
        return usable


def _packed(tokens: Iterable[int], vocab: int) -> np.ndarray:
    """A bit for each token of the vocabulary, lowest first."""
    chosen = np.zeros(vocab, bool)
    chosen[[token for token in tokens if token < vocab]] = True
    return np.packbits(chosen, bitorder="little")
