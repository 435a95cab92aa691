"""A shard's regions, and the four moves of a sleep: save, release, take and restore.

Only `save` and `take` can lack room, and neither loses anything, so an engine makes each on all its
shards before it goes on. Whatever is in no region stays on the device: norms, biases, rope tables,
scales and channels.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from hocket.models.kernels.ops import Ops
from hocket.runtime.devices.regions import Backend, Region


class DeviceMemory:
    """Every move blocks, and needs the device's scope."""

    def __init__(self, ops: Ops, backend: Backend) -> None:
        self._ops = ops
        self._backend = backend
        self._weights = Region(backend)
        self._draft = Region(backend)  # No update brings these, so every level saves them.
        self.caches = Region(backend)
        self._regions = self._weights, self._draft, self.caches

    @property
    def nbytes(self) -> int:
        """torch does not count these."""
        return sum(region.nbytes for region in self._regions)

    @contextmanager
    def loading(self, draft: bool = False) -> Iterator[None]:
        """The matrices that are made meanwhile are the model's, or the draft model's."""
        before = self._ops.storage
        self._ops.storage = self._draft if draft else self._weights
        try:
            yield
        finally:
            self._ops.storage = before

    def save(self, level: int) -> None:
        self._draft.save()
        if level == 1:
            self._weights.save()
        self._backend.settle()

    def release(self, level: int) -> None:
        """Level 1 leaves alone any weights that it has not saved."""
        if level == 2:
            self._weights.forget()
            self._weights.release()
        for region in self._weights, self._draft:
            if region.is_spare:
                region.release()
        self.caches.release()
        self._backend.settle()

    def take(self) -> None:
        self._backend.settle()  # A trainer in this process may have cached what it has freed.
        self._backend.check_room(sum(each.nbytes for each in self._regions if each.released))
        for region in self._regions:
            region.take()

    def restore(self) -> None:
        for region in self._regions:
            region.restore()
        self._backend.settle()


class FixedMemory:
    """For a GPU whose driver has no virtual memory. It serves from torch's, and cannot sleep."""

    caches = None
    nbytes = 0

    def __init__(self, reason: str) -> None:
        self._reason = reason

    @contextmanager
    def loading(self, draft: bool = False) -> Iterator[None]:
        yield

    def save(self, level: int) -> None:
        raise MemoryError(f"this GPU's memory cannot be given back: {self._reason}")

    def release(self, level: int) -> None:
        pass

    def take(self) -> None:
        pass

    def restore(self) -> None:
        pass
