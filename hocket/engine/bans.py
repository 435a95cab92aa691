"""Turns `bad_words` and `allowed_token_ids` into the sampler's bans, which must leave a token."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from msgspec.structs import replace

from hocket.engine.inputs import Inputs
from hocket.engine.resolve import ResolvedConfig
from hocket.runtime.errors import InvalidRequestError
from hocket.runtime.messages import Sampling, Word

MAX_WORD_TOKENS = 64
MAX_BANNED_TOKENS = 4096  # of all the words' forms together
# A vLLM worker that meets more than these may fail, with all its requests.
_VLLM_WORDS = 128
_VLLM_TOKENS = 1024
_REMEMBERED = 8  # The prompts of a list often share their params.


class Bans:
    def __init__(self, resolved: ResolvedConfig, inputs: Inputs) -> None:
        self._inputs = inputs
        self._by_vllm = resolved.config.engine == "vllm"
        tokenizer = resolved.request_settings.tokenizer
        # Ids past the tokenizer's are never sampled.
        self._sampled = min(inputs.vocab_size, tokenizer.size if tokenizer else inputs.vocab_size)
        self._words = lru_cache(_REMEMBERED)(self._tokenise)
        self._mask = lru_cache(_REMEMBERED)(self._pack)

    def added(self, sampling: Sampling, given: dict[str, Any]) -> Sampling:
        """With the request's bans. A word of one token is a bias of minus infinity."""
        if (ids := given.get("allowed_token_ids")) is not None:
            sampling = replace(sampling, allowed=self._mask(tuple(ids)))
        if texts := given.get("bad_words"):
            words = self._words(tuple(texts))
            singles = {word[0]: -math.inf for word in words if len(word) == 1}
            # A reply that cannot spell a word needs no ban of it.
            longer = [word for word in words if len(word) > 1 and all(map(sampling.allows, word))]
            sampling = replace(sampling, logit_bias=sampling.logit_bias | singles, bad_words=longer)
        if ids or texts:
            self._check_leaves_a_token("allowed_token_ids" if ids else "bad_words", sampling)
        return sampling

    def _pack(self, ids: Sequence[int]) -> bytes:
        most = _VLLM_TOKENS if self._by_vllm else self._inputs.vocab_size
        if len(ids) > most:
            raise InvalidRequestError(f"allowed_token_ids: at most {most} may be given")
        allowed = np.zeros(self._inputs.vocab_size, bool)
        allowed[self._inputs.token_ids("allowed_token_ids", ids)] = True
        return np.packbits(allowed, bitorder="little").tobytes()

    def _tokenise(self, texts: Sequence[str]) -> list[Word]:
        """As in vLLM, a word's form after a space counts if it is another of the same length."""
        tokenizer = self._inputs.need_tokenizer("bad_words")
        words: list[Word] = []
        for text in dict.fromkeys(texts):
            bare = tokenizer.encode_now(text.lstrip(), add_special_tokens=False)
            spaced = tokenizer.encode_now(" " + text.lstrip(), add_special_tokens=False)
            if not 0 < len(bare) <= MAX_WORD_TOKENS:
                raise InvalidRequestError(
                    f"bad_words: each must have 1 to {MAX_WORD_TOKENS} tokens after its leading "
                    f"white space; {text[:40]!r} has {len(bare)}"
                )
            words.append(tuple(bare))
            if len(spaced) == len(bare) and spaced[0] != bare[0]:
                words.append(tuple(spaced))
        counted = "with their forms after a space"
        if self._by_vllm and len(words) > _VLLM_WORDS:
            raise InvalidRequestError(f"bad_words: vLLM takes {_VLLM_WORDS}, {counted}")
        most = _VLLM_TOKENS if self._by_vllm else MAX_BANNED_TOKENS
        if sum(map(len, words)) > most:
            raise InvalidRequestError(f"bad_words: may have {most} tokens in all, {counted}")
        return [word for word in words if all(map(self._inputs.has_token, word))]

    def _check_leaves_a_token(self, field: str, sampling: Sampling) -> None:
        """The device could not say that it had no token to choose, so that is ruled out here."""
        banned = {token for token, bias in sampling.logit_bias.items() if bias == -math.inf}
        banned |= sampling.suppressed_first
        if sampling.min_tokens:
            banned |= sampling.stop_ids
        words = sampling.bad_words + sampling.bad_words_ids
        candidates: Iterable[int] = range(self._sampled)
        if sampling.allowed:
            bits = np.unpackbits(np.frombuffer(sampling.allowed, np.uint8), bitorder="little")
            candidates = map(int, np.flatnonzero(bits[: self._sampled]))
        endings = {word[-1] for word in words}
        usable = set()
        for token in candidates:
            if token not in banned:
                if token not in endings:
                    return
                usable.add(token)
        if not usable or any(usable <= tokens for tokens in _banned_together(words)):
            raise InvalidRequestError(
                f"{field}: could leave no token to choose, beside the other bans "
                "(bad_words, min_tokens and the checkpoint's own)"
            )


def also_allowing(allowed: bytes, tokens: Iterable[int]) -> bytes:
    """Given and as `Sampling.allowed`."""
    if not allowed:
        return allowed
    bits = bytearray(allowed)
    for token in tokens:
        bits[token // 8] |= 1 << token % 8
    return bytes(bits)


def _banned_together(words: list[Word]) -> Iterable[set[int]]:
    """For each word, all the tokens that are banned where its last one is."""
    after: dict[Word, set[int]] = defaultdict(set)
    for word in words:
        after[word[:-1]].add(word[-1])
    for prefix in after:
        yield set().union(*(after.get(prefix[start:], ()) for start in range(len(prefix))))
