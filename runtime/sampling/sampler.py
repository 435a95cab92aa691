"""Chooses tokens. A token depends only on its logits, its sequence so far, its key and position.

Nothing is carried from step to step: penalties are counted from the slot's tokens on the device.
The usual settings lie there too, so a graph can hold `draw`. `sample` adds the stages for which the
host must list something, and skips those that no row uses.
"""

import math
from itertools import count

import numpy as np
import torch
from torch import Tensor

from hocket.models.kernels.sampling import Draws, SlotSettings
from hocket.runtime.devices.device import Device
from hocket.runtime.devices.slots import Slots
from hocket.runtime.messages import Admission, Timestamps
from hocket.runtime.sampling.grammars import Masks
from hocket.runtime.sampling.logprobs import Ranking, rank
from hocket.runtime.sampling.repeats import ban_repeats
from hocket.runtime.sampling.timestamps import order_timestamps
from hocket.runtime.sampling.words import BannedWords, ban_words

_GREEDY_BELOW = 1e-5  # a smaller temperature could overflow the logits, and changes nothing
_NEVER = 1 << 40  # past every position
_FORCING = 1000  # added to logits: far beyond any other, yet fp32 still tells them apart

# Which stages a slot uses, as the host knows it.
_STAGES = np.dtype(
    [
        ("penalises", bool),
        ("cuts", bool),
        ("edits", bool),
        ("ngram_size", np.int64),  # of those that may not repeat, or 0
        ("own_start", np.int64),  # from which they count
        ("timed_from", np.int64),  # the start of a reply with timestamps, or else 0
        ("bans_words", bool),
        ("restricted", bool),  # to some tokens
        ("bans", bool),  # by any of n-grams, timestamps, words or that restriction
        ("logprobs", np.int64),  # -1 for none
        ("needs_host", bool),  # for edits, bans, logprobs or a grammar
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
        self._settings = device.upload(np.array([SlotSettings()] * (slots.padding + 1), np.float64))
        self._stages = np.zeros(slots.padding, _STAGES)
        # By slot: [n, 3] of a token and the range of positions of its edit, and [n] to add.
        self._edits: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._allowed: dict[int, np.ndarray] = {}  # by slot, as a row of `Masks.bits`
        self._words: dict[int, BannedWords] = {}  # by slot
        self._timestamps: Timestamps | None = None  # the model's, so all requests have the same

    def admit(self, admission: Admission) -> None:
        sampling = admission.sampling
        slot = admission.slot
        settings = _slot_settings(admission, self._vocab)
        self._device.upload_into(self._settings[slot], np.array(settings, np.float64))
        if edits := [edit for edit in _edits(admission) if edit[0] < self._vocab]:
            self._edits[slot] = (
                np.array([edit[:3] for edit in edits], np.int64),
                np.array([edit[3] for edit in edits], np.float32),
            )
        if sampling.allowed:
            self._allowed[slot] = np.frombuffer(sampling.allowed, np.uint8)
        if words := BannedWords.of(admission, self._vocab):
            self._words[slot] = words
        self._timestamps = sampling.timestamps or self._timestamps
        bans = any([sampling.no_repeat_ngram_size, sampling.timestamps, words, sampling.allowed])
        ranked = sampling.logprobs is not None
        self._stages[slot] = (
            settings.penalises,
            settings.cuts,
            bool(edits),
            sampling.no_repeat_ngram_size,
            settings.own_start,
            admission.prompt_len if sampling.timestamps else 0,
            words is not None,
            bool(sampling.allowed),
            bans,
            sampling.logprobs if ranked else -1,
            bool(edits) or bans or ranked or admission.grammar is not None,
        )

    def needs_host(self, host_slots: np.ndarray) -> bool:
        """Whether any of these slots needs more than `draw` does."""
        return bool(self._stages["needs_host"][host_slots].any())

    def narrows(self, host_slots: np.ndarray) -> bool:
        """Whether any has penalties or cuts."""
        return bool((self._stages["penalises"] | self._stages["cuts"])[host_slots].any())

    def draw(self, logits: Tensor, slots: Tensor, positions: Tensor, narrows: bool) -> Tensor:
        """As `sample`, for slots that do not need the host. It uploads nothing."""
        logits = logits.contiguous()
        draws = Draws(slots, positions, self._settings, self._vocab)
        if narrows:
            self._device.ops.penalise(logits, draws, self._slots.tokens)
        return self._device.ops.sample(logits, draws, narrows)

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
        ops = self._device.ops
        stages = self._stages[host_slots]
        (ranked,) = (stages["logprobs"] >= 0).nonzero()
        wanted = not drafting and len(ranked) > 0
        ranked_rows = self._index(ranked, len(logits)) if wanted else None
        logprobs = ops.log_softmax(logits[ranked_rows]) if wanted and not self._processed else None

        logits = logits.contiguous()
        draws = Draws(slots, positions, self._settings, self._vocab)
        if stages["edits"].any():
            self._edit(logits, host_slots, np.flatnonzero(stages["edits"]), positions)
        if stages["penalises"].any():
            ops.penalise(logits, draws, self._slots.tokens)
        if stages["bans"].any():
            self._ban(logits, stages, host_slots, positions, longest)
        if masks:
            self._mask(logits, masks)
        tokens = ops.sample(logits, draws, bool(stages["cuts"].any()), wanted and self._processed)
        if not wanted:
            return tokens, None

        if logprobs is None:
            logprobs = ops.log_softmax(logits[ranked_rows, : self._vocab])
        counts = dict(zip(ranked.tolist(), stages["logprobs"][ranked].tolist(), strict=True))
        return tokens, rank(ops, logprobs[:, : self._vocab], tokens[ranked_rows], counts)

    def _ban(
        self,
        logits: Tensor,
        stages: np.ndarray,
        host_slots: np.ndarray,
        positions: Tensor,
        longest: int,
    ) -> None:
        sizes = stages["ngram_size"]
        for size in set(sizes.tolist()) - {0}:
            picked = np.flatnonzero(sizes == size)
            history = self._slots.history(host_slots[picked], longest, size - 1)
            rows, slots, first = self._picked(picked, host_slots, stages["own_start"])
            endings = self._slots.last(slots, positions[rows], size - 1)
            ban_repeats(logits, rows, history, endings, first, positions)
        if self._timestamps and stages["timed_from"].any():
            picked = np.flatnonzero(stages["timed_from"])
            history = self._slots.history(host_slots[picked], longest)
            rows, slots, first = self._picked(picked, host_slots, stages["timed_from"])
            lengths = positions[rows]
            endings = self._slots.last(slots, lengths, 2)
            logits[rows, : self._vocab] = order_timestamps(
                logits[rows, : self._vocab], self._timestamps, history, endings, first, lengths
            )
        if stages["bans_words"].any():
            picked = np.flatnonzero(stages["bans_words"])
            words = [self._words[slot] for slot in host_slots[picked]]
            ban_words(
                self._device, self._slots, logits, picked, host_slots[picked], words, positions
            )
        if stages["restricted"].any():
            picked = np.flatnonzero(stages["restricted"])
            bits = np.stack([self._allowed[slot] for slot in host_slots[picked]])
            self._mask(logits, Masks(picked, bits, {}))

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
        logits.view(-1).index_add_(0, row * logits.shape[1] + token, amount)

    def _mask(self, logits: Tensor, masks: Masks) -> None:
        bits = self._upload(masks.bits).int()
        bans = self._bans.index_select(0, bits.flatten()).view(len(bits), -1)
        logits[:, : self._vocab].index_add_(0, self._upload(masks.rows), bans[:, : self._vocab])


def _slot_settings(admission: Admission, vocab: int) -> SlotSettings:
    sampling = admission.sampling
    greedy = SlotSettings(
        presence=sampling.presence_penalty,
        frequency=sampling.frequency_penalty,
        repetition=sampling.repetition_penalty,
        own_start=admission.layout.decoder_start if admission.layout else 0,
        prompt_len=admission.prompt_len,
    )
    if sampling.temperature < _GREEDY_BELOW:
        return greedy
    top_k = sampling.top_k if 0 < sampling.top_k < vocab else 0
    return greedy._replace(
        key0=sampling.key[0],
        key1=sampling.key[1],
        noisy=sampling.top_p * (top_k or vocab) > 1,  # or else only the best token is left
        temperature=sampling.temperature,
        top_k=top_k,
        top_p=float(np.float32(sampling.top_p)),  # What rounds to 1 cuts nothing.
        log_min_p=math.log(sampling.min_p) if sampling.min_p else -math.inf,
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
