"""Keeps Whisper's timestamps in order: each text stands between two, and they never go back."""

import torch
from torch import Tensor

from hocket.runtime.devices.slots import History
from hocket.runtime.messages import Timestamps


def order_timestamps(
    logits: Tensor,
    rules: Timestamps,
    history: History,
    endings: Tensor,
    starts: Tensor,
    lengths: Tensor,
) -> Tensor:
    """Bans what may not follow in `logits` [n, vocab], and returns them.

    `endings` [n, 2] are the last two tokens, and the replies lie from `starts` to `lengths`.
    """
    owners = history.owners
    in_reply = history.positions >= starts[owners].unsqueeze(1)
    in_reply &= history.positions < lengths[owners].unsqueeze(1)
    by_block = (history.tokens * in_reply).amax(1).long()
    latest = torch.zeros_like(starts).scatter_reduce_(0, owners, by_block, "amax") - rules.first

    count = (lengths - starts).unsqueeze(1)
    before_last, last = (endings >= rules.first).split(1, 1)
    is_empty = count == 0
    has_closed = last & ~before_last & (count > 1)
    has_opened = last & ~has_closed & ~is_empty

    # A segment may open when the last one closed, and must close later than it opened.
    earliest = latest.unsqueeze(1) + ~has_closed
    others = logits[:, : rules.first]
    times = logits[:, rules.first :]
    ticks = torch.arange(times.shape[1], device=logits.device)
    too_late = is_empty & (ticks > rules.latest_start)
    times.masked_fill_((ticks < earliest) | too_late | has_opened, -torch.inf)
    others[:, : rules.end_of_text].masked_fill_(has_closed, -torch.inf)

    # Neighbouring times share their probability, so together they compete with each other token.
    is_due = times.logsumexp(1, keepdim=True) > others.amax(1, keepdim=True)
    others.masked_fill_(is_due | is_empty, -torch.inf)
    return logits
