"""Hidden states on their way from each pipeline stage to the next, between ranks of one number."""

from collections import deque
from collections.abc import Awaitable

from torch import Tensor

from hocket.runtime.comms.collectives import Group

_UNCONFIRMED = 4  # sends that may be on their way while this stage goes on


class Pipe:
    """A stage and its neighbour are a group of two, in which the earlier one broadcasts."""

    def __init__(
        self, stage: int = 0, before: Group | None = None, after: Group | None = None
    ) -> None:
        self.stage = stage
        self.before = before
        self.after = after
        self._sent: deque[tuple[Tensor, Awaitable[None]]] = deque()

    async def receive(self, into: Tensor) -> Tensor:
        assert self.before is not None
        await self.before.broadcast(into)
        return into

    async def send(self, x: Tensor) -> None:
        assert self.after is not None
        x = x.clone()  # A graph's next replay would overwrite it.
        self._sent.append((x, self.after.broadcast(x)))
        if len(self._sent) > _UNCONFIRMED:
            _, oldest = self._sent[0]  # Its tensor stays in the queue until it has left.
            await oldest
            self._sent.popleft()
