"""Orders the engine's reads of a trainer's tensors after the trainer's writes.

A GPU's current stream belongs to a thread, and the engine's threads read on the default one.
"""

from collections.abc import Iterator
from typing import TypeVar

import torch

T = TypeVar("T")


def wait_for_cards() -> None:
    """For all that has been launched so far, such as an optimizer's step on a stream of its own."""
    for card in _cards_in_use():
        torch.cuda.synchronize(card)


def in_stream_order(items: Iterator[T]) -> Iterator[T]:
    """For a generator on the trainer's thread, which may fill one buffer again for each item."""
    for item in items:
        cards = _cards_in_use()
        for card in cards:
            torch.cuda.default_stream(card).wait_stream(torch.cuda.current_stream(card))
        yield item
        for card in cards:
            torch.cuda.current_stream(card).wait_stream(torch.cuda.default_stream(card))


def _cards_in_use() -> list[int]:
    """The others have no context, and must get none."""
    if not torch.cuda.is_initialized():
        return []
    return [card for card in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(card)]
