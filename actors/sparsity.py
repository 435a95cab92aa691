"""Finds double sparsity's channels on loaded shards, and gives every replica the same."""

import random
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from hocket.actors.hosts.host import Actor
from hocket.actors.tasks import together
from hocket.models.channels import Channels, Moments
from hocket.runtime.settings import Settings

_START_TOKENS = 512


async def measure_channels(
    shards: Sequence[Actor], texts: Sequence[list[int]], on_text: Callable[[], None] = lambda: None
) -> Channels:
    totals: dict[int, np.ndarray] = {}
    for text in texts:
        for moments in await together(*(shard.call("measure_channels", text) for shard in shards)):
            # A head that several shards hold is counted as often.
            for index, part in moments.items():
                totals[index] = totals.get(index, 0) + part
        on_text()
    return _rank_channels(totals)


class SharedChannels:
    """The first to be known stand. Replicas round differently, and labels move between them."""

    def __init__(self, channels: Channels | None = None) -> None:
        self._channels = channels

    async def give_to(self, shards: Sequence[Actor], settings: Settings) -> None:
        if self._channels is None:
            found = await measure_channels(shards, [_start_text(settings)])
            self._channels = self._channels or found  # Another replica may have been quicker.
        await together(*(shard.call("use_channels", self._channels) for shard in shards))


def _start_text(settings: Settings) -> list[int]:
    """Random tokens, twice over: the heads that copy from far back then have work to do."""
    half = min(_START_TOKENS, settings.max_model_len) // 2
    return 2 * random.Random(0).choices(range(settings.vocab_size), k=half)


def _rank_channels(totals: Mapping[int, np.ndarray]) -> Channels:
    """By how much each makes a score vary."""
    channels = {}
    for index, moments in sorted(totals.items()):
        _, _, query_squares = moments[Moments.QUERIES] / moments[Moments.QUERIES, 0]
        _, key_means, key_squares = moments[Moments.KEYS] / moments[Moments.KEYS, 0]
        # What all keys have in common moves every score alike, and so tells none apart.
        spread = query_squares * (key_squares - key_means**2)
        channels[index] = np.argsort(-spread, kind="stable").tolist()
    return channels
