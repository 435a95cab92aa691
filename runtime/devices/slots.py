"""Each running sequence's tokens and length, kept on the device.

A sampled token is written to its sequence's slot, and the next step reads it from there. So that
step can be launched before the host knows the token, and no placeholder ever stands in for it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from hocket.models.batch import Batch, Cache, Marks
from hocket.runtime.devices.device import Device
from hocket.runtime.devices.marks import MARKS, PromptMarks
from hocket.runtime.devices.rows import Packer, Rows
from hocket.runtime.messages import Step

_BLOCK = 128


@dataclass(frozen=True)
class History:
    """Several sequences' tokens, cut into blocks so that none is padded to another's length.

    A sequence's last block may run past its end, into whatever its slot held before.
    """

    owners: Tensor  # [blocks]: which of the sequences
    positions: Tensor  # [blocks, width]
    tokens: Tensor  # [blocks, width]


class Slots:
    def __init__(self, device: Device, count: int, max_len: int) -> None:
        self._device = device
        self.padding = count  # an extra slot that stays at position 0 of the padding block
        self.tokens = torch.zeros(count + 1, max_len, dtype=torch.int32, device=device.ops.device)
        self.computed = self.tokens.new_zeros(count + 1, dtype=torch.int64)
        self._prompt_lengths = torch.zeros_like(self.computed)
        self._host_prompt_lengths = np.zeros(count + 1, np.int64)
        # Only the device knows a sequence's length. The host counts every draft as accepted.
        self._admitted = np.zeros(count + 1, np.int64)
        self._most_computed = np.zeros(count + 1, np.int64)
        self.adapters = np.zeros(count + 1, np.int64)  # their numbers, or 0
        self._marks = PromptMarks(count + 1)
        self.assume_longest = False  # for a warm-up, which must reach the peak of memory

    def update(self, step: Step) -> None:
        """Take in the step's new sequences, in one upload."""
        admissions = step.admissions
        if not admissions:
            return
        table = np.array([(each.slot, each.computed, each.prompt_len) for each in admissions])
        texts = [np.maximum(each.tokens, -1) for each in admissions]  # -1: an embedding
        packer = Packer()
        places = packer.add([*table.T, *texts])
        buffer = self._device.upload(packer.buffer())
        slots, computed, prompt_lengths, *uploaded = [buffer[place] for place in places]
        self.computed[slots] = computed
        self._prompt_lengths[slots] = prompt_lengths
        for admission, tokens in zip(admissions, uploaded, strict=True):
            self.tokens[admission.slot, : len(tokens)].copy_(tokens)
            self._admitted[admission.slot] = len(tokens)
            self._most_computed[admission.slot] = admission.computed
            self._host_prompt_lengths[admission.slot] = admission.prompt_len
            self.adapters[admission.slot] = admission.adapter
            self._marks.admit(admission)

    def write(self, slots: Tensor, positions: Tensor, tokens: Tensor) -> None:
        """Take in tokens that a later stage has sampled. All before them are then computed."""
        self.tokens[slots, positions] = tokens.int()
        self.computed.scatter_reduce_(0, slots, positions, "amax")

    def in_reply(self, rows: Rows) -> np.ndarray:
        """Which of the next step's rows lie past their prompts."""
        return self._most_positions(rows) >= self._host_prompt_lengths[rows.slots]

    def prompt_positions(self, rows: Rows) -> np.ndarray:
        """Of the next step's rows, as `Rows` has them."""
        return np.where(self.in_reply(rows), -1, self._most_positions(rows))

    def marked(self, rows: Rows) -> Rows:
        """The next step's rows, with their marks."""
        return replace(rows, marks=self._marks.of(rows.slots, self._most_positions(rows)))

    def _most_positions(self, rows: Rows) -> np.ndarray:
        """Exact within a prompt."""
        return self._most_computed[rows.slots] + rows.offsets

    def expect(self, slots: np.ndarray, counts: np.ndarray) -> None:
        """A step is about to compute so many more rows of these slots."""
        self._most_computed[slots] += counts

    def advance(self, slots: Tensor, counts: Tensor) -> None:
        self.computed.index_add_(0, slots, counts)

    def history(self, host_slots: np.ndarray, longest: int, overlap: int = 0) -> History:
        """A block begins with the `overlap` tokens that come before it."""
        lengths = np.maximum(self._admitted[host_slots], self._most_computed[host_slots])
        lengths = np.minimum(lengths, longest)
        if self.assume_longest:
            lengths.fill(longest)
        blocks = Rows.of(np.arange(len(host_slots)), -(-lengths // _BLOCK))
        table = np.stack([blocks.slots, host_slots[blocks.slots], blocks.offsets * _BLOCK])
        owners, slots, starts = self._device.upload(table)
        positions = starts.unsqueeze(1) + torch.arange(-overlap, _BLOCK, device=starts.device)
        return History(owners, positions, self.read(slots, positions))

    def read(self, slots: Tensor, positions: Tensor) -> Tensor:
        """[n], [n, width] -> [n, width]. A position outside its slot reads the nearest end."""
        return self.tokens[slots.unsqueeze(1), positions.clamp(0, self.tokens.shape[1] - 1)]

    def last(self, slots: Tensor, lengths: Tensor, count: int) -> Tensor:
        """[n], [n] -> [n, count]: the tokens with which sequences of these lengths end."""
        return self.read(slots, lengths.unsqueeze(1) + torch.arange(-count, 0, device=slots.device))

    def batch(
        self,
        arrays: list[Tensor],
        caches: Mapping[int, Cache],
        layers: range,
        hidden: Tensor | None,
        rank_rows: Sequence[int] = (),
        added: Tensor | None = None,
    ) -> Batch:
        """`arrays` are those of `Rows`, on the device."""
        slots, offsets, singles, tiles, wanted, marks, adapters = arrays
        positions = self.computed[slots] + offsets
        return Batch(
            ids=self.tokens[slots, positions].long().clamp_(min=0),
            positions=positions,
            rope_positions=positions,
            slots=slots,
            singles=singles,
            tiles=tiles.view(-1, 2),
            caches=caches,
            layers=layers,
            hidden=hidden,
            wanted=wanted if wanted.numel() else None,
            rank_rows=rank_rows,
            padding_slot=self.padding,
            prompt_lengths=self._prompt_lengths,
            marks=_by_name(marks.view(MARKS, -1)) if marks.numel() else None,
            added=added,
            adapters=adapters if adapters.numel() else None,
        )


def _by_name(marks: Tensor) -> Marks:
    return Marks(marks[:3], *marks[3:])
