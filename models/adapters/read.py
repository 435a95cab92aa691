"""Reads a PEFT adapter, and refuses all that its config and tensors alone show to be wrong.

Whether it fits the model's layers, the shards say.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, cast

import msgspec
import numpy as np

from hocket.models.adapters.adapter import Adapter, Change, Factor, FloatType, Kind
from hocket.models.adapters.config import LoraSettings
from hocket.models.adapters.saved_base import check_saved_base
from hocket.models.adapters.tensors import Stored, from_files, from_memory
from hocket.models.model import ModelInfo
from hocket.models.weights.checkpoint import Checkpoint, CheckpointError
from hocket.models.weights.digests import digest_bytes
from hocket.models.weights.names import unwrapped

AdapterSource = str | os.PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]]

_CONFIG = "adapter_config.json"
_PREFIX = "base_model.model."
# In a model's own state, the adapter's name follows the factor's.
_FACTOR = re.compile(
    r"(?P<module>.+?)(?P<inner>(\.base_layer)*)\.lora_(?P<embedding>embedding_)?(?P<side>[AB])"
    r"(\.(?!weight$|bias$)[^.]+)?(\.weight)?"
)
_SAVED_BASE = re.compile(r"(.+)\.base_layer\.(weight|bias)")
_LARGEST = {"float16": float(np.finfo(np.float16).max)}


class _Wrapper(NamedTuple):
    """PEFT wraps a module once for each of its parameters that it targets, the first innermost."""

    module: str
    depth: int
    is_embedding: bool


def read_adapter(
    source: AdapterSource,
    info: ModelInfo,
    max_rank: int,
    config: Any = None,
    revision: str | None = None,
    base: Checkpoint | None = None,
) -> Adapter:
    """This blocks. PEFT saves an adapted embedding or head too, which is compared with `base`'s."""
    if isinstance(source, str | os.PathLike):
        files = _locate(os.fspath(source), revision)
        settings = LoraSettings.of(files.settings(_CONFIG) if config is None else config)
        tensors = from_files(files)
    elif config is None:
        raise CheckpointError("an adapter's tensors need its config: a LoraConfig, or a dict")
    else:
        settings = LoraSettings.of(config)
        tensors = from_memory(source)
    wrappers, saved = _sorted_out(tensors)
    changes = [_change(each, wrappers[each], settings) for each in sorted(wrappers)]
    for change in changes:
        _check_rank(change, max_rank)
        _check_values(change, info.dtype)
    check_saved_base(saved, base, info)
    return Adapter(digest_bytes(msgspec.msgpack.encode(changes)), tuple(changes))


def _locate(name: str, revision: str | None) -> Checkpoint:
    if os.path.isfile(name):
        raise CheckpointError(f"{name} is a file: give the folder that holds it and its {_CONFIG}")
    files = Checkpoint.find(name, revision, _CONFIG)
    if _CONFIG not in files.files:
        raise CheckpointError(f"{name} has no {_CONFIG}, so it is not a PEFT adapter")
    return files


def _sorted_out(
    tensors: dict[str, Stored],
) -> tuple[dict[_Wrapper, dict[str, Factor]], dict[str, Stored]]:
    """Each wrapper's factors by their letter, and the base model's own tensors by their names."""
    wrappers: dict[_Wrapper, dict[str, Factor]] = defaultdict(dict)
    saved = {}
    for given, tensor in tensors.items():
        name = unwrapped(unwrapped(given).removeprefix(_PREFIX))
        tensor.check_floats(given)
        found = _FACTOR.fullmatch(name)
        if found is None:
            if ".lora_" in name:
                raise CheckpointError(f"the adapter has {given}, which plain LoRA does not")
            saved[_SAVED_BASE.sub(r"\1.\2", name)] = tensor
            continue
        if len(tensor.shape) != 2 or 0 in tensor.shape:
            raise CheckpointError(f"{given} has shape {tensor.shape}, not that of a matrix")
        wrapper = _Wrapper(found["module"], found["inner"].count("."), bool(found["embedding"]))
        if found["side"] in wrappers[wrapper]:
            raise CheckpointError(f"{given} is there twice: pass the tensors of one adapter")
        dtype = cast(FloatType, tensor.dtype)
        wrappers[wrapper][found["side"]] = Factor(dtype, tensor.shape, tensor.data)
    if not wrappers:
        raise CheckpointError("the adapter has no lora_A or lora_B tensors")
    return wrappers, saved


def _change(wrapper: _Wrapper, factors: dict[str, Factor], settings: LoraSettings) -> Change:
    module = wrapper.module
    for side in "AB":
        if side not in factors:
            raise CheckpointError(f"the adapter lacks lora_{side} of {module}")
    kind: Kind = "embedding" if wrapper.is_embedding else "linear"
    name = key = f"{module}.weight"
    if wrapper.depth or module.endswith(".experts"):
        kind = "experts"
        name = key = _stack_name(wrapper, settings)
    elif settings.targets_parameter(name):
        kind = "parameter"
    else:
        key = module
        if setting := settings.why_left_out(module):
            raise CheckpointError(
                f"the adapter has tensors for {module}, which its {setting} leaves out"
            )
    a = factors["A"]
    b = factors["B"]
    rank = settings.rank_of(key)
    experts = max(a.shape[0] // rank, 1) if kind == "experts" else 1
    if not a.shape[0] == b.shape[1] == experts * rank:
        raise CheckpointError(
            f"lora_A and lora_B of {key} have shapes {a.shape} and {b.shape}, but the adapter's "
            f"config gives it rank {rank}"
        )
    return Change(name=name, kind=kind, rank=rank, scale=settings.scale_of(key), a=a, b=b)


def _stack_name(wrapper: _Wrapper, settings: LoraSettings) -> str:
    def targeted(*parameters: str) -> list[str]:
        names = (f"{wrapper.module}.{each}" for each in parameters)
        return [name for name in names if settings.targets_parameter(name)]

    outermost_first = targeted("down_proj") + targeted("gate_up_proj", "up_proj")[:1]
    if wrapper.depth >= len(outermost_first):
        raise CheckpointError(
            f"the adapter has tensors for a parameter of {wrapper.module}, but its "
            "target_parameters name no such stack of experts"
        )
    return outermost_first[wrapper.depth]


def _check_rank(change: Change, max_rank: int) -> None:
    """PEFT gives experts' fused gate and up twice the rank that its user asks for."""
    is_fused = change.kind == "experts" and change.name.endswith(".gate_up_proj")
    needed = -(-change.rank // 2) if is_fused else change.rank
    if needed > max_rank:
        raise CheckpointError(
            f"the adapter has rank {change.rank} for {change.name}, and needs max_lora_rank "
            f"{needed}, not {max_rank}"
        )


def _check_values(change: Change, dtype: str) -> None:
    """Shards hold `b` times the scale."""
    for side, factor, scale in ("A", change.a, 1), ("B", change.b, change.scale):
        largest = float(np.abs(Stored(factor.dtype, factor.shape, factor.data).floats()).max())
        if not np.isfinite(largest):
            raise CheckpointError(f"lora_{side} of {change.name} holds NaN or infinite values")
        if largest * abs(scale) > _LARGEST.get(dtype, 3e38):
            raise CheckpointError(f"lora_{side} of {change.name} is too large for {dtype}")
