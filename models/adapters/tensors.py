"""An adapter's tensors as bytes, from its files or from memory. Safetensors need no torch."""

import pickle
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from hocket.models.weights.checkpoint import Checkpoint, CheckpointError

_SAFETENSORS = "adapter_model.safetensors"
_PICKLED = "adapter_model.bin"
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class Stored(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    data: bytes

    def check_floats(self, name: str) -> None:
        if self.dtype not in _DTYPES.values():
            raise CheckpointError(f"{name} is {self.dtype}, not float32, float16 or bfloat16")

    def floats(self) -> np.ndarray:
        if self.dtype != "bfloat16":
            return np.frombuffer(self.data, self.dtype).reshape(self.shape)
        high_halves = np.frombuffer(self.data, np.uint16).astype(np.uint32)
        return (high_halves << 16).view(np.float32).reshape(self.shape)


def from_files(files: Checkpoint) -> dict[str, Stored]:
    """A file is read, not mapped: a trainer may rewrite it at any time."""
    if _SAFETENSORS in files.files:
        try:
            found = safetensors.deserialize(files.path(_SAFETENSORS).read_bytes())
        except safetensors.SafetensorError as error:
            raise CheckpointError(
                f"{_SAFETENSORS} of {files.name} is cut short or damaged: {error}"
            ) from error
        return {name: _from_safetensors(**each) for name, each in found}
    if _PICKLED in files.files:
        return from_memory(_unpickled(files.path(_PICKLED)))
    raise CheckpointError(f"{files.name} has no {_SAFETENSORS} or {_PICKLED}")


def from_memory(tensors: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> dict[str, Stored]:
    """Of torch's tensors on any device, or NumPy's arrays. They are copied."""
    if not isinstance(tensors, Iterable):
        kind = type(tensors).__name__
        raise CheckpointError(f"an adapter is a folder, a hub name or named tensors, not {kind}")
    found = {}
    for pair in tensors.items() if isinstance(tensors, Mapping) else tensors:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise CheckpointError("an adapter's tensors must be pairs of a name and a tensor")
        name, tensor = pair
        if name in found:
            raise CheckpointError(f"{name} is there twice")
        found[name] = _copied(name, tensor)
    return found


def _from_safetensors(dtype: str, shape: list[int], data: bytearray) -> Stored:
    return Stored(_DTYPES.get(dtype, dtype), tuple(shape), bytes(data))


def _copied(name: str, tensor: Any) -> Stored:
    if isinstance(tensor, np.ndarray):
        return Stored(str(tensor.dtype), tensor.shape, tensor.tobytes())

    import torch

    if not isinstance(tensor, torch.Tensor) or tensor.is_meta:
        raise CheckpointError(f"{name} is not a tensor with values")
    if hasattr(tensor, "full_tensor"):
        raise CheckpointError(f"{name} is one rank's shard: pass its full_tensor()")
    data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    return Stored(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), data)


def _unpickled(path: Path) -> Mapping[str, Any]:
    import torch

    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, EOFError, LookupError, OSError, RuntimeError) as error:
        raise CheckpointError(f"{path} is damaged, or holds more than tensors") from error
    if not isinstance(tensors, Mapping):
        raise CheckpointError(f"{path} does not hold named tensors")
    return tensors
