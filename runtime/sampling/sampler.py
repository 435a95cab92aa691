"""Chooses tokens. A token depends only on its logits, its sequence so far, its key and position.

The host knows each slot's settings, and skips a stage that no row of the step uses. Nothing is
carried from step to step: penalties are counted from the slot's tokens on the device.
"""

import math
from itertools import count

import numpy as np
import torch
from torch import Tensor

from hocket.runtime.devices.device import Device
from hocket.runtime.devices.slots import Slots
from hocket.runtime.messages import Admission, Timestamps
from hocket.runtime.sampling.grammars import Masks
from hocket.runtime.sampling.logprobs import Ranking, rank
from hocket.runtime.sampling.repeats import ban_repeats, penalise
from hocket.runtime.sampling.timestamps import order_timestamps
from hocket.runtime.sampling.words import BannedWords, ban_words

_GREEDY_BELOW = 1e-5  # a smaller temperature could overflow the logits, and changes nothing
_NEVER = 1 << 40  # past every position
_FORCING = 1000  # added to logits: far beyond any other, yet fp32 still tells them apart
_WIDTHS = (256, 4096)  # rows are grouped by how many of their best logits a cut needs

_SETTINGS = np.dtype(
    [
        ("noise_keys", np.int64, 3),  # two keys, and what to add to the position
        ("temperature", np.float32),
        ("penalties", np.float32, 5),  # presence, frequency, repetition, prompt length, own start
        ("ngrams", np.int64, 2),  # the size of those that may not repeat, and the same start
        ("timed_from", np.int64),  # the start of a reply with timestamps, or else 0
        ("cuts", np.float32, 3),  # top_k, top_p, log of min_p
        ("logprobs", np.int64),  # -1 for none
        ("restricted", bool),  # to some tokens
        ("bans_words", bool),
        ("edited", bool),
        ("penalised", bool),
        ("cut", bool),
        ("altered", bool),  # by any of those five, by n-grams, timestamps or the temperature
    ]
)


class Sampler:
    def __init__(self, device: Device, slots: Slots, vocab_size: int, processed: bool) -> None:
        self._device = device
        self._slots = slots
        self._vocab = vocab_size
        self._processed = processed
        # For each byte of a mask, what to add to its eight tokens' logits.
        allowed = np.unpackbits(np.arange(256, dtype=np.uint8), bitorder="little").reshape(256, 8)
        self._bans = device.upload(np.where(allowed, 0, -np.inf).astype(np.float32))
        self._settings = np.zeros(slots.padding, _SETTINGS)
        # By slot: [n, 3] of a token and the range of positions of its edit, and [n] to add.
        self._edits: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._allowed: dict[int, np.ndarray] = {}  # by slot, as a row of `Masks.bits`
        self._words: dict[int, BannedWords] = {}  # by slot
        self._timestamps: Timestamps | None = None  # the model's, so all requests have the same

    def admit(self, admission: Admission) -> None:
        sampling = admission.sampling
        vocab = self._vocab
        random = sampling.temperature >= _GREEDY_BELOW
        top_k = sampling.top_k if 0 < sampling.top_k < vocab else vocab
        noisy = random and top_k > 1 and sampling.top_p * top_k > 1
        penalties = (
            sampling.presence_penalty,
            sampling.frequency_penalty,
            sampling.repetition_penalty,
        )
        edits = [edit for edit in _edits(admission) if edit[0] < vocab]
        self._edits[admission.slot] = (
            np.array([edit[:3] for edit in edits], np.int64),
            np.array([edit[3] for edit in edits], np.float32),
        )
        # An encoder's input is no part of what the decoder has seen.
        own_start = admission.layout.decoder_start if admission.layout else 0
        ngram_size = sampling.no_repeat_ngram_size
        timed_from = admission.prompt_len if sampling.timestamps else 0
        self._timestamps = sampling.timestamps or self._timestamps
        log_min_p = math.log(sampling.min_p) if sampling.min_p else -math.inf
        cuts = (top_k, sampling.top_p, log_min_p) if random else (vocab, 1, -math.inf)
        temperature = sampling.temperature if random else 1
        if sampling.allowed:
            self._allowed[admission.slot] = np.frombuffer(sampling.allowed, np.uint8)
        if words := BannedWords.of(admission, vocab):
            self._words[admission.slot] = words
        stages = (
            bool(sampling.allowed),
            words is not None,
            bool(edits),
            penalties != (0, 0, 1),
            cuts != (vocab, 1, -math.inf),
        )
        self._settings[admission.slot] = (
            (*sampling.key, 0 if noisy else -_NEVER),
            temperature,
            (*penalties, admission.prompt_len, own_start),
            (ngram_size, own_start),
            timed_from,
            cuts,
            -1 if sampling.logprobs is None else sampling.logprobs,
            *stages,
            any(stages) or temperature != 1 or ngram_size > 0 or timed_from > 0,
        )

    def sample(
        self,
        logits: Tensor,
        host_slots: np.ndarray,
        slots: Tensor,
        positions: Tensor,
        longest: int,
        masks: Masks | None = None,
        drafting: bool = False,
    ) -> tuple[Tensor, Ranking | None]:
        """The tokens at `positions`, from fp32 `logits` [rows, outputs], which this overwrites.

        `host_slots` holds the same slots as `slots`, on the host.
        """
        settings = self._settings[host_slots]
        (ranked,) = (settings["logprobs"] >= 0).nonzero()
        wanted = not drafting and len(ranked) > 0
        ranked_rows = self._index(ranked, len(logits)) if wanted else None
        ops = self._device.ops
        logprobs = ops.log_softmax(logits[ranked_rows]) if wanted and not self._processed else None
        logits = logits[:, : self._vocab].contiguous()
        if masks or settings["altered"].any():
            self._alter(logits, settings, host_slots, positions, longest, masks)

        noise_keys = self._upload(settings["noise_keys"])
        noise_keys[:, 2].add_(positions)
        tokens = ops.gumbel_argmax(logits, noise_keys)
        if not wanted:
            return tokens, None
        if logprobs is None:
            logprobs = ops.log_softmax(logits[ranked_rows])
        counts = dict(zip(ranked.tolist(), settings["logprobs"][ranked].tolist(), strict=True))
        logprobs = logprobs[:, : self._vocab]
        return tokens, rank(ops, logprobs, tokens[ranked_rows], counts)

    def _alter(
        self,
        logits: Tensor,
        settings: np.ndarray,
        host_slots: np.ndarray,
        positions: Tensor,
        longest: int,
        masks: Masks | None,
    ) -> None:
        if settings["edited"].any():
            self._edit(logits, host_slots, np.flatnonzero(settings["edited"]), positions)
        if settings["penalised"].any():
            picked = np.flatnonzero(settings["penalised"])
            rows = self._upload(picked)
            penalties = self._upload(settings["penalties"][picked])
            history = self._slots.history(host_slots[picked], longest)
            penalise(logits, rows, history, positions, penalties)
        sizes, starts = settings["ngrams"].T
        for size in set(sizes.tolist()) - {0}:
            picked = np.flatnonzero(sizes == size)
            history = self._slots.history(host_slots[picked], longest, size - 1)
            rows, slots, first = self._picked(picked, host_slots, starts)
            endings = self._slots.last(slots, positions[rows], size - 1)
            ban_repeats(logits, rows, history, endings, first, positions)
        if self._timestamps and (starts := settings["timed_from"]).any():
            picked = np.flatnonzero(starts)
            history = self._slots.history(host_slots[picked], longest)
            rows, slots, first = self._picked(picked, host_slots, starts)
            lengths = positions[rows]
            endings = self._slots.last(slots, lengths, 2)
            logits[rows] = order_timestamps(
                logits[rows], self._timestamps, history, endings, first, lengths
            )
        if settings["bans_words"].any():
            picked = np.flatnonzero(settings["bans_words"])
            words = [self._words[slot] for slot in host_slots[picked]]
            ban_words(
                self._device, self._slots, logits, picked, host_slots[picked], words, positions
            )
        if settings["restricted"].any():
            picked = np.flatnonzero(settings["restricted"])
            bits = np.stack([self._allowed[slot] for slot in host_slots[picked]])
            self._mask(logits, Masks(picked, bits, {}))
        if masks:
            self._mask(logits, masks)
        if (settings["temperature"] != 1).any():
            logits /= self._upload(settings["temperature"]).unsqueeze(1)
        if settings["cut"].any():
            picked = np.flatnonzero(settings["cut"])
            self._cut(logits, picked, settings["cuts"][picked])

    def _upload(self, array: np.ndarray) -> Tensor:
        return self._device.upload(array.copy())

    def _picked(self, rows: np.ndarray, *columns: np.ndarray) -> Tensor:
        """`rows`, and each column's values in them, in one upload."""
        return self._upload(np.stack([rows, *(column[rows] for column in columns)]))

    def _index(self, rows: np.ndarray, total: int) -> Tensor | slice:
        """Picks `rows`, with no copy if they are all."""
        return slice(None) if len(rows) == total else self._upload(rows)

    def _edit(
        self, logits: Tensor, host_slots: np.ndarray, rows: np.ndarray, positions: Tensor
    ) -> None:
        """Add `logit_bias`, ban the stop tokens until `min_tokens`, and force tokens."""
        targets, amounts = zip(*(self._edits[slot] for slot in host_slots[rows]), strict=True)
        row = self._upload(np.repeat(rows, [len(part) for part in amounts]))
        token, since, until = self._upload(np.concatenate(targets)).T
        position = positions[row]
        applies = (since <= position) & (position < until)
        amount = torch.where(applies, self._upload(np.concatenate(amounts)), 0)
        logits.view(-1).index_add_(0, row * self._vocab + token, amount)

    def _mask(self, logits: Tensor, masks: Masks) -> None:
        bits = self._upload(masks.bits).int()
        bans = self._bans.index_select(0, bits.flatten()).view(len(bits), -1)
        logits.index_add_(0, self._upload(masks.rows), bans[:, : self._vocab])

    def _cut(self, logits: Tensor, rows: np.ndarray, cuts: np.ndarray) -> None:
        top_k, top_p, _ = cuts.T
        widths = np.where((top_k < self._vocab) | (top_p < 1), top_k, 1)
        groups = np.searchsorted(_WIDTHS, widths)
        for group in set(groups.tolist()):
            among = groups == group
            width = int(widths[among].max())
            self._device.ops.cut(
                logits, self._upload(rows[among]), self._upload(cuts[among]), width
            )


def _edits(admission: Admission) -> list[tuple[int, int, int, float]]:
    """Each is a token, the start and the stop of some positions, and what its logit gets there."""
    sampling = admission.sampling
    first = admission.prompt_len
    free = first + next(place for place in count() if place not in sampling.forced)
    edits = [(token, free, _NEVER, bias) for token, bias in sampling.logit_bias.items()]
    edits += [(token, free, free + 1, -math.inf) for token in sampling.suppressed_first]
    if sampling.min_tokens and admission.grammar is None:  # A grammar may leave no other token.
        until = first + sampling.min_tokens
        edits += [(token, 0, until, -math.inf) for token in sampling.stop_ids]
    forcing = _FORCING * max(sampling.temperature, 1)
    for place, tokens in sampling.forced.items():
        edits += [(token, first + place, first + place + 1, forcing) for token in tokens]
    return edits
