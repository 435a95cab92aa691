"""What a device's sampling operations read: a row of settings for each slot."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class SlotSettings(NamedTuple):
    """A row of the table, in fp64, which holds keys and lengths exactly. The defaults are greedy.

    Kernels round the other numbers to fp32, and rely on this order.
    """

    key0: int = 0
    key1: int = 0
    noisy: bool = False
    temperature: float = 1.0
    top_k: int = 0  # 0 for all tokens
    top_p: float = 1.0
    log_min_p: float = -math.inf
    presence: float = 0.0
    frequency: float = 0.0
    repetition: float = 1.0
    own_start: int = 0  # an encoder's input, before this, is no part of what the decoder has seen
    prompt_len: int = 0

    @property
    def cuts(self) -> bool:
        return self.top_k > 0 or self.top_p < 1 or self.log_min_p > -math.inf

    @property
    def penalises(self) -> bool:
        return (self.presence, self.frequency, self.repetition) != (0, 0, 1)


@dataclass(frozen=True, slots=True)
class Draws:
    """The tokens that rows of logits are to give."""

    slots: Tensor  # [rows]
    positions: Tensor  # [rows], of the new tokens
    settings: Tensor  # [all slots, the fields of `SlotSettings`]
    vocab: int  # Logits may have more columns than this, which are no tokens.
