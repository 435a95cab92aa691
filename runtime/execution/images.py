"""A shard's encoded images. The scheduler says which to encode, where they go and which to drop."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from hocket.runtime.comms.groups import Groups
from hocket.runtime.devices.device import Device
from hocket.runtime.execution.coordinator import Coordinator
from hocket.runtime.execution.loaded_model import LoadedModel
from hocket.runtime.messages import EncoderInput, Step
from hocket.runtime.settings import Settings

if TYPE_CHECKING:
    from hocket.models.encoders.tower import Pixels, Tower


class Images:
    """Every method needs the device's scope."""

    def __init__(
        self, settings: Settings, device: Device, model: LoadedModel, tower: "Tower"
    ) -> None:
        self._settings = settings
        self._device = device
        self._model = model
        self._tower = tower
        self._group = model.groups.tensor
        self._alone = Coordinator(Groups())
        self._features: dict[int, Tensor] = {}  # [1 + depth, rows, hidden] by number

    @property
    def most_bytes(self) -> int:
        """That the features take between two steps."""
        values = self._settings.image_rows * (1 + self._tower.depth) * self._model.info.hidden_size
        return values * self._device.ops.dtype.itemsize

    async def warm_up(self) -> None:
        """Reaches the peak of memory that a step's images can need."""
        settings = self._settings
        await self._run(self._tower.costliest(settings.max_step_tokens, settings.max_model_len))

    async def encode(self, step: Step) -> None:
        """The ranks take the images in turn, and then all have all."""
        group = self._group
        sizes = [image.rows for _, image in step.images]
        shape = 1 + self._tower.depth, sum(sizes), self._model.info.hidden_size
        features = self._model.weights.zeros(*shape)
        places = features.split(sizes, 1)
        ours = slice(group.rank, None, group.size)
        if images := step.images[ours]:
            encoded = await self._run([self._pixels(image) for _, image in images])
            for place, rows in zip(places[ours], encoded.split(sizes[ours], 1), strict=True):
                place.copy_(rows)
        await group.all_reduce(features)
        for (number, _), place in zip(step.images, places, strict=True):
            self._features[number] = place.clone()  # So that each can be dropped by itself.

    def place(self, step: Step, rows: int, embeddings: Tensor | None) -> Tensor | None:
        """Writes the images' rows among a first stage's `embeddings`. Returns `Batch.added`."""
        depth = self._tower.depth
        hidden_size = self._model.info.hidden_size
        added = self._model.weights.zeros(depth, rows, hidden_size) if depth else None
        for row, number, first, count in step.image_rows:
            features = self._features[number][:, first : first + count]
            if embeddings is not None:
                embeddings[row : row + count] = features[0]
            if added is not None:
                added[:, row : row + count] = features[1:]
        for number in step.evicted:
            del self._features[number]
        return added

    async def _run(self, images: "list[Pixels]") -> Tensor:
        self._alone.on_progress = self._model.coordinator.on_progress
        device = self._device
        # A convolution's library chooses its order of sums by the count of images.
        batches = [[image] for image in images] if device.ops.batch_invariant else [images]
        encoded = []
        for batch in batches:
            encoded += await self._alone.run(self._tower.encode, [batch], device.patience)
        return torch.cat(encoded, 1) if len(encoded) > 1 else encoded[0]

    def _pixels(self, image: EncoderInput) -> "Pixels":
        from hocket.models.encoders.tower import Pixels

        upload = self._device.upload
        levels = upload(np.array(image.levels, np.float32))
        stored = upload(np.frombuffer(bytearray(image.data), np.uint8))
        patches = image.shape[0] if len(image.shape) == 2 else 1
        by_channel = stored.view(patches, len(levels), -1)
        values = torch.addcmul(levels[:, 1:], by_channel, levels[:, :1])
        return Pixels(values.view(image.shape), image.grid)
