"""Bans the last token of a word wherever a sequence ends with the word's other tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from hocket.runtime.devices.device import Device
from hocket.runtime.devices.slots import Slots
from hocket.runtime.messages import Admission, Word


@dataclass(frozen=True)
class BannedWords:
    """One sequence's words of several tokens, unpadded."""

    endings: np.ndarray  # [words, 2]: the last token, and the first position at which it is banned
    prefixes: np.ndarray  # [their other tokens, 3]: which word, how far back, and the token

    @classmethod
    def of(cls, admission: Admission, vocab: int) -> Self | None:
        words = banned_words(admission, vocab)
        if not words:
            return None
        prefixes = [
            (index, len(word) - 1 - place, token)
            for index, (word, _) in enumerate(words)
            for place, token in enumerate(word[:-1])
        ]
        endings = [(word[-1], since) for word, since in words]
        return cls(np.array(endings, np.int64), np.array(prefixes, np.int64))


def banned_words(admission: Admission, vocab: int) -> list[tuple[Word, int]]:
    """Each with the first position at which it is banned.

    A request's word lies in the reply, as in vLLM. A checkpoint's may begin in the prompt, as in
    transformers.
    """
    sampling = admission.sampling
    own_start = admission.layout.decoder_start if admission.layout else 0
    words = [(word, admission.prompt_len + len(word) - 1) for word in sampling.bad_words]
    words += [(word, own_start + len(word) - 1) for word in sampling.bad_words_ids]
    return [(word, since) for word, since in words if word[-1] < vocab]


def ban_words(
    device: Device,
    slots: Slots,
    logits: Tensor,
    rows: np.ndarray,
    host_slots: np.ndarray,
    words: Sequence[BannedWords],
    positions: Tensor,
) -> None:
    """`host_slots` and `words` are those of `rows`; `positions` are of all rows."""
    counts = np.array([len(each.endings) for each in words])
    sizes = [len(each.prefixes) for each in words]
    owners = np.repeat(np.stack([rows, host_slots], 1), counts, 0)
    endings = np.concatenate([each.endings for each in words])
    prefixes = np.concatenate([each.prefixes for each in words])
    prefixes[:, 0] += np.repeat(counts.cumsum() - counts, sizes)
    row, slot, last, since = device.upload(np.hstack([owners, endings])).T
    word, back, expected = device.upload(prefixes).T

    position = positions[row]
    found = slots.read(slot[word], (position[word] - back).unsqueeze(1)).squeeze(1)
    misses = (position < since).long().index_add_(0, word, (found != expected).long())
    bans = torch.where(misses == 0, -torch.inf, 0.0)
    logits.view(-1).index_add_(0, row * logits.shape[1] + last, bans)
