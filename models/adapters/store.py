"""A shard's adapters. All lie in host memory, and those of recent steps in places on its device."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hocket.models.adapters.adapter import EMPTY, Adapter
from hocket.models.adapters.deltas import check_idle, deltas_of
from hocket.models.weights.bindings import Weights
from hocket.models.weights.checkpoint import CheckpointError


class AdapterStore:
    """Places follow from the steps alone, so attention ranks agree on them for their experts."""

    def __init__(self, weights: Weights) -> None:
        assert weights.adapter_room is not None
        self._weights = weights
        self._sites = weights.sites
        self._names = {name for site in self._sites for name in site.names}
        self._size = weights.adapter_room.places
        self._packed: dict[int, list[Any]] = {EMPTY: [None] * len(self._sites)}
        self._places: dict[int, int] = {}  # by the adapter's number, the least recently used first

    def load(self, number: int, adapter: Adapter, accepted: bool = False) -> None:
        """Checks the layers that this shard holds. This blocks, and may run beside the steps.

        One that the engine has `accepted` is not held to fp8's bounds, which an update may change.
        """
        weights = self._weights
        known = weights.shapes.keys() | weights.naming.ties.keys()
        held = weights.bindings.keys() | weights.ties_to_check().keys()
        deltas = deltas_of(adapter, weights.naming, known)
        for target, ours in deltas.items():
            if target not in known and not weights.naming.may_be_unused(target):
                name = ours[0].change.name
                raise CheckpointError(f"the adapter changes {name}, which the model does not have")
            is_elsewhere = target in known and target not in held
            if target not in self._names and not is_elsewhere:
                check_idle(ours)
        self._packed[number] = [site.pack(deltas, accepted) for site in self._sites]

    def unload(self, number: int) -> None:
        self._packed.pop(number, None)

    def bring(self, numbers: Sequence[int]) -> None:
        """Gives a step's adapters their places. This needs the device's scope."""
        places = self._places
        assert len(numbers) <= self._size
        for number in numbers:
            if number in places:
                places[number] = places.pop(number)
        for number in numbers:
            if number not in places:
                place = len(places) if len(places) < self._size else places.pop(next(iter(places)))
                for site, packed in zip(self._sites, self._packed[number], strict=True):
                    site.write(place, packed)
                places[number] = place

    def places_of(self, numbers: np.ndarray) -> np.ndarray:
        """For rows whose adapters have been brought. A row with none gets -1."""
        places = np.full(len(numbers), -1, np.int64)
        for number, place in self._places.items():
            places[numbers == number] = place
        return places

    def forget(self) -> None:
        """The places have lost what they held."""
        self._places.clear()
