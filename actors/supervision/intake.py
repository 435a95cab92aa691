"""A shard's end of an update: takes new weights as they come, and keeps them until the write."""

import os
import traceback
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed import TCPStore

from hocket.actors.channel import Address
from hocket.actors.hosts.host import ShardLocation
from hocket.actors.supervision import device_ways
from hocket.actors.supervision.device_ways import DeviceLink, open_shared, transporting
from hocket.actors.supervision.parcels import (
    PROCESS,
    JoinLink,
    Linked,
    OpenLink,
    Parcel,
    Shared,
    Site,
    Survey,
    TransportError,
)
from hocket.actors.tasks import off_loop
from hocket.models.weights import buckets
from hocket.models.weights.bindings import Weights
from hocket.models.weights.checkpoint import Checkpoint, CheckpointError
from hocket.models.weights.flat import map_file, unpack
from hocket.models.weights.staging import Keep, Staging, finish
from hocket.models.weights.update import Update
from hocket.runtime.comms.collectives import open_store


class Intake:
    """It lasts as long as its shard, and so does its link."""

    def __init__(self, weights: Weights, location: ShardLocation, link_timeout: float) -> None:
        self._weights = weights
        self._device = weights.ops.device
        self._host = location.host
        self._link_timeout = link_timeout
        self._store: TCPStore | None = None
        self._link: DeviceLink | None = None
        self._staging = Staging(self._device)
        self.update = Update(weights)

    async def take(self, part: object) -> object:
        """A checkpoint or a message of `parcels`. None says that all weights have come."""
        try:
            return await self._take(part)
        except CheckpointError as error:
            traceback.clear_frames(error.__traceback__)  # They would keep what was set aside.
            raise

    async def _take(self, part: object) -> object:
        match part:
            case Survey(file):
                return await off_loop(self._site, file)
            case OpenLink():
                return await self._open_link()
            case JoinLink(store):
                self._link = await off_loop(
                    DeviceLink, store, 1, self._host, self._device, self._link_timeout
                )
            case Parcel(carrier=Linked(size)):
                return await off_loop(self._add, Parcel(part.pieces, await self._receive(size)))
            case Parcel():
                return await off_loop(self._add, part)
            case Checkpoint():
                await off_loop(self.update.add, part)
            case _:
                await off_loop(self.update.check)
        return None

    async def drop(self) -> None:
        update = self.update
        staging = self._staging
        self.update = Update(self._weights)
        self._staging = Staging(self._device)
        await off_loop(update.close)
        await off_loop(staging.close)

    async def close(self) -> None:
        await self.drop()
        await self._close_link()

    def _site(self, file: Path) -> Site:
        card = device_ways.card_of(self._device)
        return Site(os.access(file, os.R_OK), PROCESS, card, self._has_room())

    def _has_room(self) -> bool:
        """For a bucket as it arrives, and for this shard's slices of it."""
        return self._staging.has_room(2 * buckets.BUCKET_BYTES)

    def _add(self, parcel: Parcel) -> bool:
        staging = self._staging
        keep: Keep = staging.on_device
        match parcel.carrier:
            case Path() as file:  # Nobody writes to it again.
                flat = map_file(file)
                keep = list
            case bytes() as data:
                flat = torch.frombuffer(bytearray(data or b"\0"), dtype=torch.uint8)
                keep = staging.on_disk
            case Shared() as shared:
                flat = open_shared(shared, self._device)
            case tensor:
                flat = tensor
        pairs = zip(parcel.pieces, unpack(flat, [each.data for each in parcel.pieces]), strict=True)
        try:
            self.update.add([piece.having(data) for piece, data in pairs], keep)
        finally:  # After the answer, the sender may use the bucket's memory for the next.
            finish(flat.device)
        return keep == staging.on_device and self._has_room()

    async def _receive(self, size: int) -> Tensor:
        assert self._link
        try:
            with transporting():
                flat = torch.empty(size, dtype=torch.uint8, device=self._device)
            self._staging.used_device = True
            await self._link.move(flat)
        except TransportError:
            await self._close_link()  # Its other end then fails at once.
            raise
        return flat

    async def _open_link(self) -> Address:
        await self._close_link()
        self._store = await off_loop(open_store, self._host)
        return self._host, self._store.port

    async def _close_link(self) -> None:
        if link := self._link:
            self._link = None
            await off_loop(link.close)
        self._store = None
