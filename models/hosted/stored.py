"""The names and layouts under which a hosted model's tensors may be stored.

Transformers lists how each architecture's files differ from its modules. It would apply that list
to whole tensors. Here the list becomes places and views, so that a shard reads only its slices.
These names of transformers are private, and 5.17 is the first version that this was tried with.
"""

import re
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from hocket.models.weights.checkpoint import CheckpointError
from hocket.models.weights.formats.packed import Packed
from hocket.models.weights.names import is_spare, layer_of, text_name, unwrapped
from hocket.models.weights.places import Place, Slot

# Masks that GPT-2 and its kin once saved, and that not all of their classes still list.
_OLD_MASKS = re.compile(r"\.(attn|attention)\.(bias|masked_bias|causal_mask)$")
_SCALE = re.compile(r"weight_\w*(scale|amax)")  # of a quantised tensor


class HostedNaming:
    """Made before the module's parameters are replaced by a shard's own."""

    def __init__(self, module: Any) -> None:
        self._config = module.config
        self._prefix = module.base_model_prefix
        self._tensors: dict[str, Tensor] = module.state_dict(keep_vars=True)
        transforms = get_model_conversion_mapping(module)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._ignored = list(module._keys_to_ignore_on_load_unexpected or [])

        buffers = dict(module.named_buffers(remove_duplicate=False))
        self.buffers = {name: buffers[name] for name in buffers if name in self._tensors}
        self._computed = buffers.keys() - self._tensors.keys()

        first_names: dict[int, str] = {}
        self.ties: dict[str, str] = {}
        for name, tensor in self._tensors.items():
            if (first := first_names.setdefault(id(tensor), name)) != name:
                self.ties[name] = first
        names = {each: name for name, each in module.named_modules()}
        head = module.get_output_embeddings()
        self.head = f"{names[head]}.weight" if head in names else ""
        self._decoder = names[module.get_input_embeddings()].rpartition(".")[0]

    def places(self, name: str) -> list[Place]:
        key = unwrapped(name)
        if places := self._find(name, key) or self._find(name, self._in_text_model(key)):
            return places
        target, _ = self._rename(key)
        return [] if self._is_spare(target) or self._is_spare(key) else [Place(name, target)]

    def may_be_unused(self, target: str) -> bool:
        """The module's towers are not bound, nor is its head where it only embeds."""
        return target in self._tensors

    def get_parameter(self, name: str) -> Tensor:
        """Transformers' conversions ask their model for this."""
        return self._tensors[name]

    def _rename(self, key: str) -> tuple[str, str | None]:
        """The module's name for it, and the pattern of the converter that it goes through."""
        return rename_source_key(
            key, self._renamings, self._converters, self._prefix, self._tensors
        )

    def _find(self, name: str, key: str) -> list[Place]:
        """Empty if `key` is no name for any of the module's tensors."""
        target, pattern = self._rename(key)
        if target not in self._tensors:  # It may have the module's name already.
            own, _ = rename_source_key(key, [], [], self._prefix, self._tensors)
            return [Place(name, own)] if own in self._tensors else []
        if pattern is None:
            return [Place(name, target)]
        converter = next(each for each in self._converters if pattern in each.source_patterns)
        return self._converted(Place(name, target), converter, pattern)

    def _in_text_model(self, key: str) -> str:
        """A text model is often saved alone under a multimodal config, or the other way round."""
        key = text_name(key)
        if key == "lm_head.weight":
            return self.head
        if key.startswith("model."):
            return self._decoder + key.removeprefix("model")
        return key

    def _is_spare(self, name: str) -> bool:
        if name in self._computed or f"{self._prefix}.{name}" in self._computed:
            return True
        if is_spare(name) or _OLD_MASKS.search(name):
            return True
        if any(re.search(pattern, name) for pattern in self._ignored):
            return True
        layer = layer_of(name)
        text = self._config.get_text_config()
        drafting = getattr(text, "num_nextn_predict_layers", None) or 0
        return layer is not None and 0 <= layer - text.num_hidden_layers < drafting

    def _converted(self, place: Place, converter: Any, pattern: str) -> list[Place]:
        """`place` has the first of the converter's targets."""
        operations = converter.operations
        among_sources = Slot(
            converter.source_patterns.index(pattern), len(converter.source_patterns)
        )
        targets = [
            _replace_last(place.target, converter.target_patterns[0], each)
            for each in converter.target_patterns
        ]
        match [type(operation).__name__ for operation in operations]:
            case ["MergeModulelist"] | ["MergeModulelist", "Concatenate"] if not operations[0].dim:
                expert = Slot(_last_number(place.name), len(self._tensors[place.target]))
                if expert.number >= expert.total:
                    return [Place(place.name, place.name)]
                dim = operations[-1].dim - 1  # The join is of the stacks, which have one more.
                return [replace(place, expert=expert, joined=among_sources, dim=dim)]
            case ["Concatenate"]:
                if setting := getattr(operations[0], "num_shards_attribute", None):
                    total = getattr(self._config.get_text_config(), setting)
                    among_sources = Slot(_last_number(place.name), total)
                return [replace(place, joined=among_sources, dim=operations[0].dim)]
            case ["Chunk" | "Split"] if len(targets) > 1:
                dim = operations[0].dim
                sizes = [self._tensors[target].shape[dim] for target in targets]
                return [
                    Place(place.name, target, partial(_split, place.name, sizes, dim, number))
                    for number, target in enumerate(targets)
                ]
            case ["Transpose"]:
                shape = self._tensors[place.target].shape
                return [replace(place, view=partial(_transpose, operations[0], shape))]
        patterns = [each for each in converter.source_patterns if not _SCALE.search(each)]
        if pattern not in patterns:
            return [Place(place.name, place.name)]
        joined = Slot(patterns.index(pattern), len(patterns))
        convert = partial(self._convert, place, converter, patterns)
        return [
            Place(place.name, target, partial(convert, number), joined=joined)
            for number, target in enumerate(targets)
        ]

    def _convert(
        self, place: Place, converter: Any, patterns: list[str], number: int, *stored: Tensor
    ) -> Tensor:
        """What is no view of the stored tensors is left to transformers, which reads them whole."""
        if any(isinstance(tensor, Packed) for tensor in stored):
            raise CheckpointError(f"{place.name} is quantised, so it cannot become {place.target}")
        tensors = {pattern: [tensor] for pattern, tensor in zip(patterns, stored, strict=True)}
        try:
            for operation in converter.operations:
                tensors = operation.convert(
                    tensors,
                    source_patterns=converter.source_patterns,
                    target_patterns=converter.target_patterns,
                    full_layer_name=place.target,
                    model=self,
                    config=self._config,
                )
            converted = list(tensors.values())[number]
        except (LookupError, RuntimeError, TypeError, ValueError) as error:
            raise CheckpointError(f"{place.name} cannot become {place.target}: {error}") from error
        return converted[0] if isinstance(converted, list) else converted


def _split(name: str, sizes: list[int], dim: int, number: int, stored: Tensor) -> Tensor:
    if stored.ndim <= dim or stored.shape[dim] != sum(sizes):
        raise CheckpointError(f"{name} has shape {tuple(stored.shape)}, not parts of {sizes}")
    return stored.split(sizes, dim)[number]


def _transpose(operation: Any, shape: tuple[int, ...], stored: Tensor) -> Tensor:
    if stored.ndim != len(shape) or (operation.check_dims and stored.shape == shape):
        return stored
    return stored.transpose(operation.dim0, operation.dim1)


def _last_number(name: str) -> int:
    """Of an expert, as in `experts.7.w1.weight`, or of a piece, as in `shard_7.weight`."""
    return int(re.findall(r"[._](\d+)(?=\.)", name)[-1])


def _replace_last(text: str, old: str, new: str) -> str:
    return new.join(text.rsplit(old, 1))
