"""Bans the n-grams that a sequence has had already, as its slot shows them."""

import torch
from torch import Tensor

from hocket.runtime.devices.slots import History


def ban_repeats(
    logits: Tensor, rows: Tensor, history: History, endings: Tensor, starts: Tensor, lengths: Tensor
) -> None:
    """Bans each token that would complete an n-gram for the second time.

    `history`, whose blocks overlap by n - 1, the last n - 1 tokens in `endings`, and the `starts`
    from which tokens count are those of `rows`; `lengths` are of all rows.
    """
    overlap = endings.shape[1]
    width = logits.shape[1]
    row = rows[history.owners].unsqueeze(1)
    ngrams = history.tokens.unfold(1, overlap + 1, 1)  # [blocks, where each ends, its tokens]
    ends = history.positions[:, overlap:]
    banned = (ngrams[..., :overlap] == endings[history.owners].unsqueeze(1)).all(2)
    banned &= (ends - overlap >= starts[history.owners].unsqueeze(1)) & (ends < lengths[row])
    cells = row * width + ngrams[..., overlap].clamp(0, width - 1)
    logits.view(-1).index_add_(0, cells.flatten(), torch.where(banned, -torch.inf, 0.0).flatten())
