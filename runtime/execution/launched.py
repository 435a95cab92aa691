"""A step's results, from their launch until the host has read them."""

from collections.abc import Awaitable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from hocket.runtime.devices.device import Device
from hocket.runtime.messages import StepResult
from hocket.runtime.sampling.logprobs import Ranking


@dataclass
class Results:
    tokens: Tensor
    checksums: Tensor  # [rows]: finite only if the row's hidden state and logits all are
    sampled: list[Ranking] = field(default_factory=list)  # of the rows that want logprobs
    scored: list[Ranking] = field(default_factory=list)
    sums: list[Tensor] = field(default_factory=list)
    failures: dict[int, str] = field(default_factory=dict)


def checksums_of(x: Tensor) -> Tensor:
    """Each row's sum. Only whether it is finite counts, and `same_bits` lets one with `out` by."""
    return torch.sum(x, 1, dtype=torch.float32, out=x.new_empty(len(x), dtype=torch.float32))


class Launched:
    """Starts the copy to the host. `result` may be read once `arrived` has been awaited."""

    arrived: Awaitable[None]

    def __init__(self, number: int, results: Results, device: Device) -> None:
        self._number = number
        self._results = results
        rankings = results.sampled + results.scored
        ranked = [tensor for ranking in rankings for tensor in ranking.tensors]
        tensors = [results.tokens, results.checksums, *ranked, *results.sums]
        self._copies, self.arrived = device.download(tensors)

    async def read(self) -> StepResult:
        await self.arrived
        return self.result()

    def result(self) -> StepResult:
        copies = iter(self._copies)
        result = StepResult(self._number, next(copies).tolist(), failures=self._results.failures)
        result.not_finite = (~np.isfinite(next(copies).numpy())).nonzero()[0].tolist()
        for ranking in self._results.sampled:
            result.logprobs |= ranking.on_host(copies).entries()
        for ranking in self._results.scored:
            result.scored += ranking.on_host(copies).entries().values()
        result.sums = [total.numpy().tobytes() for total in copies]
        return result
