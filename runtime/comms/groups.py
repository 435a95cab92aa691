"""The groups that one shard belongs to."""

from dataclasses import dataclass, field

from torch import Tensor

from hocket.runtime.comms.collectives import ALONE, Group
from hocket.runtime.comms.pipe import Pipe


@dataclass(frozen=True)
class Groups:
    tensor: Group = ALONE  # the shards of its attention rank, which run the same rows
    exchange: Group = ALONE  # the shard in its place in each attention rank
    pipe: Pipe = field(default_factory=Pipe)
    in_order: bool = False  # a model's sums over ranks must round alike at every size

    @property
    def capturable(self) -> bool:
        return self.tensor.capturable and self.exchange.capturable

    @property
    def stage_size(self) -> int:
        return self.tensor.size * self.exchange.size

    async def sum_over_stage(self, x: Tensor) -> None:
        """In place."""
        await self.tensor.all_reduce(x)
        await self.exchange.all_reduce(x)
