"""The engine's end of an update: gets each bucket to one shard, by the best way that is open.

`parcels` lists the ways. torch is imported only where a caller has given tensors on a GPU.
"""

import asyncio
import logging
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hocket.actors.channel import Address
from hocket.actors.hosts.host import Actor
from hocket.actors.supervision.parcels import (
    PROCESS,
    JoinLink,
    Linked,
    OpenLink,
    Parcel,
    Site,
    Survey,
    TransportError,
)
from hocket.actors.tasks import off_loop
from hocket.models.weights.pieces import Piece
from hocket.runtime.errors import EngineError

if TYPE_CHECKING:
    from torch import Tensor

    from hocket.actors.supervision.device_ways import DeviceLink

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Bucket:
    pieces: list[Piece[range]]
    file: Path
    on_card: "Tensor | None" = None  # the same bytes, if they came from a GPU


class Feed:
    """It lasts as long as its shard, and so does its link."""

    def __init__(self, shard: Actor, link_timeout: float) -> None:
        self._shard = shard
        self._link_timeout = link_timeout
        self._site: Site | None = None  # during an update
        self._link: DeviceLink | None = None
        self._has_failed = False  # from GPU to GPU. Each further try could take a timeout.

    async def send(self, bucket: Bucket) -> None:
        site = self._site = self._site or await self._ask(Survey(bucket.file))
        if bucket.on_card is not None and site.has_room and not self._has_failed:
            try:
                site.has_room = await self._send_on_card(bucket.pieces, bucket.on_card, site)
                return
            except TransportError as error:
                logger.warning("Weights now reach a shard through host memory: %s", error)
                self._has_failed = True
                await self.close()
        carrier = bucket.file if site.sees_files else await off_loop(bucket.file.read_bytes)
        await self._ask(Parcel(bucket.pieces, carrier))

    def end_update(self) -> None:
        self._site = None

    async def close(self) -> None:
        if link := self._link:
            self._link = None
            await off_loop(link.close)

    async def _ask(self, message: object) -> Any:
        return await self._shard.call("stage_weights", message)

    async def _send_on_card(self, pieces: list[Piece[range]], flat: "Tensor", site: Site) -> bool:
        """Returns whether the shard has room for more."""
        from hocket.actors.supervision.device_ways import card_of, share

        if site.process == PROCESS:
            return await self._ask(Parcel(pieces, flat))
        if site.card == card_of(flat.device):  # NCCL takes no two ranks on one card.
            return await self._ask(Parcel(pieces, share(flat)))
        link = self._link or await self._connect(flat)
        # Tensors of a model that is spread over several cards all leave from the first.
        moving = asyncio.create_task(link.move(await off_loop(_moved, flat, link)))
        try:
            return await self._ask(Parcel(pieces, Linked(len(flat))))
        except (TransportError, EngineError):
            moving.cancel()
            raise
        finally:  # The shard's answer says whether it has the bucket.
            await asyncio.gather(moving, return_exceptions=True)

    async def _connect(self, flat: "Tensor") -> "DeviceLink":
        from hocket.actors.supervision.device_ways import DeviceLink

        store = await self._ask(OpenLink())
        host = _own_address(store)
        link, joined = await asyncio.gather(
            off_loop(DeviceLink, store, 0, host, flat.device, self._link_timeout),
            self._ask(JoinLink(store)),
            return_exceptions=True,
        )
        if isinstance(link, BaseException):
            raise link
        self._link = link
        if isinstance(joined, BaseException):
            raise joined
        return link


def _moved(flat: "Tensor", link: "DeviceLink") -> "Tensor":
    from hocket.actors.supervision.device_ways import transporting
    from hocket.models.weights.staging import finish

    with transporting():
        moved = flat.to(link.device)
        finish(link.device)
    return moved


def _own_address(peer: Address) -> str:
    """Of the interface that leads to `peer`. No packet is sent."""
    family = socket.AF_INET6 if ":" in peer[0] else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(peer)
        return probe.getsockname()[0]
