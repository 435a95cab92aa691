"""A vision tower and its projector. Every rank has all of it, and encodes other images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hocket.models.batch import Collectives
from hocket.models.encoders import attention
from hocket.models.encoders.families import TOWER
from hocket.models.encoders.placement import Placement
from hocket.models.hosted.forward import hosted
from hocket.models.hosted.stored import HostedNaming
from hocket.models.model import Vision
from hocket.models.partition import Partition
from hocket.models.weights.bindings import Weights
from hocket.models.weights.places import Naming, Place

_CHANNELS = 3
_MOST_PATCH_ROWS = 16384  # that Qwen's processors give one image


@dataclass(frozen=True)
class Pixels:
    """One tile, [3, height, width], or one image's patches, [patches, values]. Both normalised."""

    values: Tensor
    grid: tuple[int, int]  # of the rows that the patches become


class TowerNaming:
    """A text model's names, and its tower's beside them."""

    def __init__(self, text: Naming, module: Any) -> None:
        self._text = text
        self._whole = HostedNaming(module)
        self.head = text.head
        self.ties = text.ties
        self.buffers = self._whole.buffers | text.buffers

    def places(self, name: str) -> list[Place]:
        if TOWER.search(name):
            places = self._whole.places(name)
            if places and TOWER.match(places[0].target):
                return places
        return self._text.places(name)

    def may_be_unused(self, target: str) -> bool:
        return self._text.may_be_unused(target)


class Tower:
    def __init__(self, module: Any, vision: Vision, weights: Weights, part: Partition) -> None:
        """`module` is from `build_with_tower`, and is changed."""
        self._ops = weights.ops
        self._model = module.model
        self._config = module.config.vision_config
        self._vision = vision
        self._hidden_size = module.config.get_text_config().hidden_size
        self._in_batches = module.config.model_type != "gemma3"  # of tiles, one for each prompt
        # Qwen3-VL also adds what some of the tower's layers give to the first text layers' results.
        self.depth = len(getattr(self._config, "deepstack_visual_indexes", None) or ())
        self.is_held = part.layers.start < max(self.depth, 1)
        held = weights.only_if(self.is_held)
        quantisation = held.quantisation
        if quantisation and quantisation.on_load:  # It is small, and bound by its arithmetic.
            held.quantisation = None
        with held.adaptable_if(False):  # An image is encoded once, for all who send it.
            Placement(held, module, part, None).place(TOWER)
        held.quantisation = quantisation
        for each in attention.attention_modules(module):
            attention.answer(each, self._ops.attend_whole)
        # A tower's code takes its dtype from the model's first parameter, which may be the text's.
        for name, _ in list(self._model.named_children()):
            if not TOWER.match(f"{name}."):
                delattr(self._model, name)

    async def encode(self, images: Sequence[Pixels], collectives: Collectives) -> Tensor:
        """[1 + depth, rows, hidden]: their embeddings, and what is added to each early layer."""

        def work() -> Tensor:
            result = self._model.get_image_features(**self._inputs(images), return_dict=True)
            levels = [result.pooler_output, *(getattr(result, "deepstack_features", None) or ())]
            return torch.stack([self._joined(level) for level in levels])

        return await hosted(self._ops, None, collectives, work)

    def costliest(self, work: int, rows: int) -> list[Pixels]:
        """Blank input for a step with a budget of `work`, where a prompt may have `rows`."""
        config = self._config
        device = self._ops.device
        if self._vision.unit == "tile":
            tile = torch.ones(_CHANNELS, config.image_size, config.image_size, device=device)
            return [Pixels(tile, (0, 0))] * (
                work // (config.image_size // config.patch_size) ** 2 + 1
            )
        merged = config.spatial_merge_size**2
        side = int((min(rows, _MOST_PATCH_ROWS) + work / merged) ** 0.5) + 1
        values = _CHANNELS * config.temporal_patch_size * config.patch_size**2
        return [Pixels(torch.ones(side * side * merged, values, device=device), (side, side))]

    def _inputs(self, images: Sequence[Pixels]) -> dict[str, Tensor]:
        values = [image.values.to(self._ops.dtype) for image in images]
        if self._vision.unit == "tile":
            tiles = torch.stack(values)
            return {"pixel_values": tiles.unsqueeze(0) if self._in_batches else tiles}
        merge = self._config.spatial_merge_size
        grids = [(1, merge * image.grid[0], merge * image.grid[1]) for image in images]
        return {
            "pixel_values": torch.cat(values),
            "image_grid_thw": torch.tensor(grids, device=self._ops.device),
        }

    def _joined(self, features: Tensor | Sequence[Tensor]) -> Tensor:
        parts = [features] if isinstance(features, Tensor) else features
        return torch.cat([part.reshape(-1, self._hidden_size) for part in parts])
