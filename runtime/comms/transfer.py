"""Moves KV pages from one replica's shards straight to another's, whatever their sizes."""

from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hocket.models.partition import partition
from hocket.models.spec import ModelSpec
from hocket.runtime.comms.collectives import Group
from hocket.runtime.execution.coordinator import within
from hocket.runtime.execution.device import Device


def routes(spec: ModelSpec, senders: int, receivers: int) -> dict[tuple[int, int], list[int]]:
    """For each sending and receiving rank, the KV heads that pass between them."""
    held = [partition(spec, rank, senders).kv_heads for rank in range(senders)]
    pairs: dict[tuple[int, int], list[int]] = {}
    for receiver in range(receivers):
        for head in partition(spec, receiver, receivers).kv_heads:
            holders = [rank for rank, heads in enumerate(held) if head in heads]
            pairs.setdefault((holders[receiver % len(holders)], receiver), []).append(head)
    return dict(sorted(pairs.items()))


class Link:
    """One rank's end. Each pair of ranks is a group of two, in which the sender broadcasts."""

    def __init__(
        self,
        spec: ModelSpec,
        sizes: tuple[int, int],
        sending: bool,
        rank: int,
        join: Callable[[str, int], Group],
    ) -> None:
        """This blocks until the other ends have come. All ranks meet their peers in one order."""
        self._sending, side = sending, 0 if sending else 1
        first = partition(spec, rank, sizes[side]).kv_heads.start
        self._pairs = [
            (join(str(pair), side), slice(heads[0] - first, heads[-1] - first + 1))
            for pair, heads in routes(spec, *sizes).items()
            if pair[side] == rank
        ]

    def start(self, device: Device, kv: Tensor, pages: list[int]) -> Coroutine[Any, Any, None]:
        """Starts now, and returns the rest. Both ends must start their transfers in one order.

        What arrives is copied into the pool only at the end, so the rest may safely be cancelled.
        """
        parts: list[tuple[Tensor, Tensor, Awaitable[None]]] = []
        with device.scope():
            index = device.upload(np.array(pages, np.int64))
            for group, heads in self._pairs if pages else []:
                ours = kv.view(torch.uint8)[:, :, :, heads]  # Collectives know no fp8.
                shape = *ours.shape[:2], len(pages), *ours.shape[3:]
                buffer = ours[:, :, index].contiguous() if self._sending else ours.new_empty(shape)
                parts.append((ours, buffer, group.deliver(buffer)))

        async def finish() -> None:
            for ours, buffer, arrived in parts:
                await arrived
                if not self._sending:
                    ours[:, :, index] = buffer

        async def scoped() -> None:
            await within(device.scope, finish())

        return scoped()

    def close(self) -> None:
        for group, _ in self._pairs:
            group.close()
