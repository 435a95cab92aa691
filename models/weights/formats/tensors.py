"""Stored tensors, with a quantised layer's several as one, under the name of its plain weight."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from hocket.models.quantisation import Quantisation
from hocket.models.weights.checkpoint import CheckpointError
from hocket.models.weights.formats import awq, compressed, gptq, mxfp4, scaled
from hocket.models.weights.formats.layer import Layer
from hocket.models.weights.formats.packed import Packed, StoredMatrix
from hocket.models.weights.formats.parts import quantised_layers, scales_activations

_Read = Callable[[Layer], StoredMatrix]

# By the role of the codes, and by the declared method where several have that role.
_FORMATS: dict[tuple[str, str | None], _Read] = {
    ("qweight", "awq"): awq.read,
    ("qweight", "gptq"): partial(gptq.read, version=1),
    ("qweight", "gptq_v2"): partial(gptq.read, version=2),
    ("blocks", "mxfp4"): mxfp4.read,
    ("weight_packed", "compressed-tensors"): compressed.read,
    ("weight", None): scaled.read,
}


class LogicalTensors:
    """Unless `quantisation` is a checkpoint's, they are just the stored ones."""

    def __init__(self, stored: Mapping[str, Tensor], quantisation: Quantisation | None) -> None:
        self._stored = stored
        self._quantisation = quantisation
        self._names = set(stored)
        self.layers: dict[str, dict[str, str]] = {}
        if quantisation and not quantisation.on_load:
            self.layers = quantised_layers(stored)
            self._names -= {name for parts in self.layers.values() for name in parts.values()}
            self._names -= {name for name in stored if scales_activations(name)}
            self._names |= self.layers.keys()

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def get(self, name: str, transposed: bool = False) -> Tensor | Packed:
        """`transposed` says that the model has this matrix as [inputs, outputs]."""
        if name not in self.layers:
            return self._stored[name]
        assert self._quantisation is not None
        names = self.layers[name]
        layer = _StoredLayer(name, names, self._stored, self._quantisation, transposed)
        packed = Packed.of(names[layer.role], layer.read, layer.shape())
        return packed.transpose(-1, -2) if transposed else packed


class _StoredLayer:
    """One matrix, or one for each expert."""

    def __init__(
        self,
        name: str,
        names: dict[str, str],
        stored: Mapping[str, Tensor],
        quantisation: Quantisation,
        transposed: bool,
    ) -> None:
        self._names = names
        self._tensors = {role: stored[each] for role, each in names.items()}
        self._schemes = quantisation.schemes_to_try(name.removesuffix(".weight"))
        self._matrices: dict[tuple[int, bool], StoredMatrix] = {}
        self.role, self._read = _format(names, quantisation.name)
        self._codes = self._tensors[self.role]
        self._is_stack = self._codes.ndim == (4 if self.role == "blocks" else 3)
        # Under the plain weight's own name, codes lie as its values would.
        self._is_turned = transposed and self.role == "weight"

    def shape(self) -> tuple[int, ...]:
        if not self._is_stack:
            return self.read(0, False).shape
        return len(self._codes), *self.read(0, False).shape

    def read(self, expert: int, turned: bool) -> StoredMatrix:
        if (expert, turned) not in self._matrices:
            tensors = {role: self._of_expert(role, expert) for role in self._tensors}
            if turned and self._codes.dtype not in (torch.int8, torch.float8_e4m3fn):
                raise CheckpointError(f"{self._names[self.role]} is packed along its outputs")
            if turned != self._is_turned:
                tensors = {
                    role: each.T if each.ndim == 2 else each for role, each in tensors.items()
                }
            self._matrices[expert, turned] = self._under_any_scheme(tensors)
        return self._matrices[expert, turned]

    def _of_expert(self, role: str, expert: int) -> Tensor:
        tensor = self._tensors[role]
        if not self._is_stack or tensor.numel() == 1:
            return tensor
        if len(tensor) != len(self._codes):
            raise CheckpointError(
                f"{self._names[role]} has shape {tuple(tensor.shape)}, "
                f"which is not of {len(self._codes)} experts"
            )
        return tensor[expert]

    def _under_any_scheme(self, tensors: dict[str, Tensor]) -> StoredMatrix:
        """A config may name its layers as a library had them, and not as they are stored."""
        errors = []
        for scheme in self._schemes:
            try:
                return self._read(Layer(self._names, tensors, scheme))
            except CheckpointError as error:
                errors.append(error)
        raise errors[0]


def _format(names: dict[str, str], method: str) -> tuple[str, _Read]:
    for (role, wanted), read in _FORMATS.items():
        if role in names and wanted in (None, method):
            return role, read
    raise CheckpointError(f"{min(names.values())} is no part of the declared format, {method}")
