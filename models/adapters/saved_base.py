"""PEFT saves an embedding or a head beside its adapter, in case the trainer has changed it.

No adapter replaces a weight, so such a tensor must be the model's own.
"""

import numpy as np

from hocket.models.adapters.tensors import Stored
from hocket.models.model import ModelInfo
from hocket.models.weights.checkpoint import Checkpoint, CheckpointError
from hocket.models.weights.names import text_name

_ROWS_AT_ONCE = 4096
# The trainer may have held the model in 16 bits.
_RELATIVE = 2**-7
_ABSOLUTE = 2**-23


def check_saved_base(saved: dict[str, Stored], base: Checkpoint | None, info: ModelInfo) -> None:
    if not saved:
        return
    files = base.tensor_files() if base else {}
    for name, tensor in saved.items():
        candidates = [each for each in files if _is_same_name(each, name)]
        if not candidates and info.tied and tensor.shape == (info.vocab_size, info.hidden_size):
            candidates = [each for each in files if _is_embedding(each)]
        if not (base and any(_equals(tensor, base, files[each], each) for each in candidates)):
            raise CheckpointError(
                f"the adapter has {name}, which is no lora_A or lora_B, and not the model's own "
                "tensor: an adapter cannot replace a weight"
            )


def _is_same_name(stored: str, name: str) -> bool:
    """A bare decoder's checkpoint has no prefix."""
    return text_name(stored) == text_name(name) or name.endswith(f".{stored}")


def _is_embedding(name: str) -> bool:
    return any(word in name for word in ("embed", "wte", "shared.weight", "lm_head"))


def _equals(tensor: Stored, base: Checkpoint, file: str, name: str) -> bool:
    with base.naming_the_file(file), base.open_file(file, "pt") as opened:
        theirs = opened.get_slice(name)
        if not tensor.shape or tuple(theirs.get_shape()) != tensor.shape:
            return False
        ours = tensor.floats()
        blocks = (slice(row, row + _ROWS_AT_ONCE) for row in range(0, len(ours), _ROWS_AT_ONCE))
        return all(
            np.allclose(ours[block], theirs[block].float().numpy(), _RELATIVE, _ABSOLUTE)
            for block in blocks
        )
