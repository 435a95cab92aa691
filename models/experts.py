"""How the tokens that a router has sent to experts reach those of one rank, and come back."""

import torch
from torch import Tensor

from hocket.models.partition import Partition


class Dispatch:
    def __init__(self, count: int, part: Partition, device: torch.device) -> None:
        self.held = part.experts(count)
        self._edges = torch.arange(self.held.start, self.held.stop + 1, device=device)

    def __call__(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's experts, [rows, chosen] -> the `order` and `bounds` of `Stack.multiply`."""
        experts, order = chosen.flatten().sort()
        return order, torch.searchsorted(experts, self._edges)


def combine(results: Tensor, shares: Tensor) -> Tensor:
    """[rows * chosen, hidden] and [rows, chosen] -> [rows, hidden]"""
    by_row = results.reshape(*shares.shape, -1)
    return (shares.to(results.dtype).unsqueeze(1) @ by_row).squeeze(1)
