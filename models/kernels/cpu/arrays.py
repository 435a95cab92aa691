"""Between torch's tensors and the NumPy arrays that kernels take.

`Tensor.numpy` costs more than a norm of one row does, so a tensor keeps its array. Its values may
change in place, but not its shape or its storage.
"""

import torch
from numpy import ndarray
from torch import Tensor

_KEPT = "hocket_array"
# Numba has no floats under 32 bits. Kernels tell them apart by these types.
_BITS = {
    torch.bfloat16: torch.uint16,
    torch.float16: torch.int16,
    torch.float8_e4m3fn: torch.uint8,
    torch.float8_e5m2: torch.int8,
}


def as_array(tensor: Tensor) -> ndarray:
    """A contiguous array: the tensor's own memory if that is contiguous, or else a copy."""
    array: ndarray | None = tensor.__dict__.get(_KEPT)
    if array is not None:
        return array
    if not tensor.is_contiguous():
        return as_array(tensor.contiguous())  # torch's copy is recorded, and NumPy's would not be.
    bits = _BITS.get(tensor.dtype)
    array = tensor.numpy() if bits is None else tensor.view(bits).numpy()
    tensor.__dict__[_KEPT] = array
    return array


def as_tensor(array: ndarray) -> Tensor:
    """Of a contiguous array's memory."""
    tensor = torch.from_numpy(array)
    tensor.__dict__[_KEPT] = array
    return tensor
