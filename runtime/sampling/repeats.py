"""Lowers the logits of tokens that a sequence has had already, as its slot shows them."""

import torch
from torch import Tensor

from hocket.runtime.devices.slots import History


def penalise(
    logits: Tensor, rows: Tensor, history: History, lengths: Tensor, penalties: Tensor
) -> None:
    """Repetition counts the prompt too, as in transformers; presence and frequency do not.

    `history` and `penalties` [n, 5] are those of `rows` [n]; `lengths` are of all rows. Only logits
    of the history's tokens are touched, and each occurrence of a token writes the same result.
    """
    by_block = penalties[history.owners].unsqueeze(2)
    presence, frequency, repetition, prompt_len, own_start = by_block.unbind(1)
    vocab = logits.shape[1]
    row = rows[history.owners].unsqueeze(1)
    tokens = history.tokens.clamp(0, vocab - 1)
    real = (history.positions < lengths[row]) & (history.tokens == tokens)
    real &= history.positions >= own_start
    generated = real & (history.positions >= prompt_len)
    cells = (row * vocab + tokens).flatten()
    flat = logits.view(-1)
    before = flat.gather(0, cells).view_as(tokens)

    def count(counted: Tensor) -> Tensor:
        """The cells serve as counters, until they get their new logits."""
        flat.scatter_(0, cells, 0).scatter_add_(0, cells, counted.flatten().float())
        return flat.gather(0, cells).view_as(tokens)

    seen = count(real) > 0
    counts = count(generated)
    repeated = torch.where(before > 0, before / repetition, before * repetition)
    after = torch.where(seen, repeated, before) - frequency * counts - presence * (counts > 0)
    flat.scatter_(0, cells, after.flatten())


def ban_repeats(
    logits: Tensor, rows: Tensor, history: History, endings: Tensor, starts: Tensor, lengths: Tensor
) -> None:
    """Bans each token that would complete an n-gram for the second time.

    `history`, whose blocks overlap by n - 1, the last n - 1 tokens in `endings`, and the `starts`
    from which tokens count are those of `rows`; `lengths` are of all rows.
    """
    overlap = endings.shape[1]
    vocab = logits.shape[1]
    row = rows[history.owners].unsqueeze(1)
    ngrams = history.tokens.unfold(1, overlap + 1, 1)  # [blocks, where each ends, its tokens]
    ends = history.positions[:, overlap:]
    banned = (ngrams[..., :overlap] == endings[history.owners].unsqueeze(1)).all(2)
    banned &= (ends - overlap >= starts[history.owners].unsqueeze(1)) & (ends < lengths[row])
    cells = row * vocab + ngrams[..., overlap].clamp(0, vocab - 1)
    logits.view(-1).index_add_(0, cells.flatten(), torch.where(banned, -torch.inf, 0.0).flatten())
