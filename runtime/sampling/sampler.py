"""Chooses tokens. A token depends only on its logits, its sequence so far, its key and position.

The host knows each slot's settings, and skips a stage that no row of the step uses. Nothing is
carried from step to step: penalties are counted from the slot's tokens on the device.
"""

import math
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor

from hocket.runtime.devices.device import Device
from hocket.runtime.devices.slots import History, Slots
from hocket.runtime.messages import Admission
from hocket.runtime.sampling.grammars import Masks
from hocket.runtime.sampling.logprobs import Ranking, rank

_GREEDY_BELOW = 1e-5  # a smaller temperature could overflow the logits, and changes nothing
_NEVER = 1 << 40  # past every position
_WIDTHS = (256, 4096)  # rows are grouped by how many of their best logits a cut needs

_SETTINGS = np.dtype(
    [
        ("noise_keys", np.int64, 3),  # two keys, and what to add to the position
        ("temperature", np.float32),
        ("penalties", np.float32, 4),  # presence, frequency, repetition, prompt length
        ("cuts", np.float32, 3),  # top_k, top_p, log of min_p
        ("logprobs", np.int64),  # -1 for none
        ("edited", bool),
        ("penalised", bool),
        ("cut", bool),
    ]
)


class Sampler:
    def __init__(self, device: Device, slots: Slots, vocab_size: int, processed: bool) -> None:
        self._device = device
        self._slots = slots
        self._vocab = vocab_size
        self._processed = processed
        self._bit_values = device.upload(1 << np.arange(8, dtype=np.uint8))
        self._settings = np.zeros(slots.padding, _SETTINGS)
        # By slot: [n, 2] of a token and the position that an edit lasts until, and [n] to add.
        self._edits: dict[int, tuple[np.ndarray, np.ndarray]] = {}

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
        edits = [(token, _NEVER, bias) for token, bias in sampling.logit_bias.items()]
        edits += [
            (token, admission.prompt_len + 1, -math.inf) for token in sampling.suppressed_first
        ]
        if sampling.min_tokens and admission.grammar is None:  # A grammar may leave no other token.
            until = admission.prompt_len + sampling.min_tokens
            edits += [(token, until, -math.inf) for token in sampling.stop_ids]
        edits = [edit for edit in edits if edit[0] < vocab]
        self._edits[admission.slot] = (
            np.array([edit[:2] for edit in edits], np.int64),
            np.array([edit[2] for edit in edits], np.float32),
        )
        log_min_p = math.log(sampling.min_p) if sampling.min_p else -math.inf
        cuts = (top_k, sampling.top_p, log_min_p) if random else (vocab, 1, -math.inf)
        self._settings[admission.slot] = (
            (*sampling.key, 0 if noisy else -_NEVER),
            sampling.temperature if random else 1,
            (*penalties, admission.prompt_len),
            cuts,
            -1 if sampling.logprobs is None else sampling.logprobs,
            bool(edits),
            penalties != (0, 0, 1),
            cuts != (vocab, 1, -math.inf),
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
        ranked = np.flatnonzero(settings["logprobs"] >= 0)
        wanted = not drafting and len(ranked) > 0
        ranked_rows = self._index(ranked, len(logits)) if wanted else None
        logprobs = logits[ranked_rows].log_softmax(1) if wanted and not self._processed else None
        logits = logits[:, : self._vocab].contiguous()

        if settings["edited"].any():
            self._edit(logits, host_slots, np.flatnonzero(settings["edited"]), positions)
        if settings["penalised"].any():
            picked = np.flatnonzero(settings["penalised"])
            rows = self._upload(picked)
            penalties = self._upload(settings["penalties"][picked])
            history = self._slots.history(host_slots[picked], longest)
            logits[rows] = penalise(logits[rows], history, positions[rows], penalties)
        if masks:
            rows = self._upload(masks.rows)
            bits = self._upload(masks.bits)
            banned = (bits.unsqueeze(2) & self._bit_values) == 0
            logits[rows] = logits[rows].masked_fill_(banned.flatten(1)[:, : self._vocab], -math.inf)
        if (settings["temperature"] != 1).any():
            logits /= self._upload(settings["temperature"]).unsqueeze(1)
        if settings["cut"].any():
            picked = np.flatnonzero(settings["cut"])
            rows = self._upload(picked)
            logits[rows] = self._cut(logits[rows], settings["cuts"][picked])

        noise_keys = self._upload(settings["noise_keys"])
        noise_keys[:, 2].add_(positions)
        tokens = self._device.ops.gumbel_argmax(logits, noise_keys)
        if not wanted:
            return tokens, None
        if logprobs is None:
            logprobs = logits[ranked_rows].log_softmax(1)
        counts = dict(zip(ranked.tolist(), settings["logprobs"][ranked].tolist(), strict=True))
        return tokens, rank(logprobs[:, : self._vocab], tokens[ranked_rows], counts)

    def _upload(self, array: np.ndarray) -> Tensor:
        return self._device.upload(array.copy())

    def _index(self, rows: np.ndarray, total: int) -> Tensor | slice:
        """Picks `rows`, with no copy if they are all."""
        return slice(None) if len(rows) == total else self._upload(rows)

    def _edit(
        self, logits: Tensor, host_slots: np.ndarray, rows: np.ndarray, positions: Tensor
    ) -> None:
        """Add `logit_bias`, and ban the stop tokens until `min_tokens`."""
        targets, amounts = zip(*(self._edits[slot] for slot in host_slots[rows]), strict=True)
        row = self._upload(np.repeat(rows, [len(part) for part in amounts]))
        token, until = self._upload(np.concatenate(targets)).T
        amount = torch.where(positions[row] < until, self._upload(np.concatenate(amounts)), 0)
        logits.view(-1).index_add_(0, row * self._vocab + token, amount)

    def _cut(self, logits: Tensor, cuts: np.ndarray) -> Tensor:
        """Apply top-k, then top-p, then min-p. Each is a floor, so tied logits share one fate."""
        top_k, top_p, log_min_p = self._upload(cuts).unsqueeze(2).unbind(1)
        has_k = cuts[:, 0] < self._vocab
        has_p = cuts[:, 1] < 1
        # A full sort costs a CPU as much as the model does, so there a few tokens are tried first.
        tries = self._device.ops.host_reads_are_free
        open_ended = min(_WIDTHS[0], self._vocab) if tries else self._vocab
        needs = np.select([has_k, has_p], [cuts[:, 0], open_ended], 0)
        floor = logits.amax(1, keepdim=True) + log_min_p
        limits = [*(width for width in _WIDTHS if width < self._vocab), self._vocab]
        for limit, wider in zip_longest(limits, limits[1:], fillvalue=0):
            group = np.flatnonzero((needs > 0) & (needs <= limit))
            if not len(group):
                continue
            rows = self._index(group, len(logits))
            found, sure = _floor(logits[rows], top_k[rows], top_p[rows], int(needs[group].max()))
            floor[rows] = torch.maximum(floor[rows], found.where(sure, -math.inf))
            needs[group] = np.where(sure.flatten().tolist(), 0, wider) if tries else 0
        return logits.masked_fill_(logits < floor, -math.inf)


def _floor(logits: Tensor, top_k: Tensor, top_p: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The least logit that top-k and top-p keep, judged from the best `width`; and if sure."""
    vocab = logits.shape[1]
    best = logits.topk(width).values if width < vocab else logits.sort(descending=True).values
    kth = best.gather(1, top_k.long().clamp(max=width) - 1)
    k_floor = torch.where(top_k < vocab, kth, -math.inf)
    mass = logits.masked_fill(logits < k_floor, -math.inf).logsumexp(1, keepdim=True)
    short = ((best - mass).exp().cumsum(1) < top_p).sum(1, keepdim=True)
    p_floor = torch.where(top_p < 1, best.gather(1, short.clamp(max=width - 1)), -math.inf)
    return torch.maximum(k_floor, p_floor), (short < width) | (top_p >= 1) | (top_k < vocab)


def penalise(logits: Tensor, history: History, lengths: Tensor, penalties: Tensor) -> Tensor:
    """Repetition counts the prompt too, as in transformers; presence and frequency do not."""
    presence, frequency, repetition, prompt_len = penalties.unsqueeze(2).unbind(1)
    vocab = logits.shape[1]
    rows = history.owners.unsqueeze(1)
    real = (history.positions < lengths[rows]) & (history.tokens >= 0) & (history.tokens < vocab)
    generated = real & (history.positions >= prompt_len[history.owners])
    cells = (rows * vocab + history.tokens.clamp(0, vocab - 1)).flatten()

    def count(counted: Tensor) -> Tensor:
        totals = logits.new_zeros(logits.numel())
        return totals.scatter_add_(0, cells, counted.flatten().float()).view_as(logits)

    seen = count(real) > 0
    counts = count(generated)
    repeated = torch.where(logits > 0, logits / repetition, logits * repetition)
    return torch.where(seen, repeated, logits) - frequency * counts - presence * (counts > 0)
