"""Named tensors on their way to a server, as the bytes of a safetensors file. All of this blocks.

torch is imported only here, by a program that has tensors or a server that is sent some.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from hocket.runtime.errors import InvalidRequestError
from hocket.wire import MAX_UPLOAD_BYTES


def pack(named: object) -> bytes:
    import torch
    from safetensors.torch import save

    tensors = {}
    size = 0
    for name, value in _pairs(named):
        try:
            tensor = torch.as_tensor(value).detach()
        except (TypeError, ValueError, RuntimeError):
            raise InvalidRequestError(f"source: {name} is not a tensor") from None
        size += tensor.nbytes
        if size > MAX_UPLOAD_BYTES:
            raise InvalidRequestError(
                f"source: a server takes at most {MAX_UPLOAD_BYTES} bytes of tensors at once; "
                "save them, and give a path that it can read"
            )
        if name in tensors:
            raise InvalidRequestError(f"source: {name} is given twice")
        # A copy, since safetensors refuses tensors that share memory, as tied weights do.
        tensors[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
    return save(tensors)


def unpack(content: bytes) -> dict[str, Any]:
    """In the order of their names, which is the same on every replica."""
    from safetensors import SafetensorError
    from safetensors.torch import load

    try:
        return dict(sorted(load(content).items()))
    except SafetensorError as error:
        raise InvalidRequestError(f"source: is not a safetensors file: {error}") from None


def _pairs(named: object) -> Iterable[tuple[str, Any]]:
    refusal = InvalidRequestError("source: expected a path, or pairs of a name and a tensor")
    if not isinstance(named, Iterable):
        raise refusal
    for pair in named.items() if isinstance(named, Mapping) else named:
        match pair:
            case (str(name), value):
                yield name, value
            case _:
                raise refusal
