"""Hidden states reduced on the device, for an embedding."""

import torch
from torch import Tensor


def summarise(rows: Tensor, first: int) -> Tensor:
    """What any pooling needs of hidden states [rows, hidden] that start at position `first`.

    [5, hidden]: the sum, the sum weighted by position from 1, the maximum, the first and the last.
    """
    weights = torch.arange(first + 1, first + 1 + len(rows), dtype=rows.dtype, device=rows.device)
    weighted = (weights.unsqueeze(1) * rows).sum(0)
    return torch.stack([rows.sum(0), weighted, rows.amax(0), rows[0], rows[-1]])
