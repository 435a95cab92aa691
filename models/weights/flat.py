"""Several tensors' bytes side by side, in one tensor or one file. Both have the same layout."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from hocket.models.weights.scratch import naming_the_disk

_ALIGN = 64  # bytes, so that each may be viewed as its own dtype


def as_bytes(tensor: Tensor) -> Tensor:
    """A view, if it is contiguous."""
    return tensor.contiguous().view(-1).view(torch.uint8)


def padded_size(size: int) -> int:
    return -(-size // _ALIGN) * _ALIGN


def lay_out(parts: Sequence[Tensor]) -> list[range]:
    """Where the bytes of each lie."""
    spans = []
    start = 0
    for part in parts:
        spans.append(range(start, start + part.nbytes))
        start += padded_size(part.nbytes)
    return spans


def pack(parts: Sequence[Tensor], device: torch.device) -> Tensor:
    spans = lay_out(parts)
    flat = torch.empty(spans[-1].stop, dtype=torch.uint8, device=device)
    for view, part in zip(views_like(flat, parts), parts, strict=True):
        view.copy_(part)
    return flat


def unpack(flat: Tensor, spans: Sequence[range]) -> list[Tensor]:
    return [flat[span.start : span.stop] for span in spans]


def views_like(flat: Tensor, parts: Sequence[Tensor]) -> list[Tensor]:
    """Of the copies of `parts` in `flat`, with their dtypes and shapes."""
    pairs = zip(unpack(flat, lay_out(parts)), parts, strict=True)
    return [data.view(part.dtype).view(part.shape) for data, part in pairs]


def write_file(path: Path, parts: Sequence[Tensor]) -> None:
    """Not through a memory map, where a full disk would kill the process."""
    with naming_the_disk(), path.open("wb") as file:
        for part in parts:
            file.write(bytes(-file.tell() % _ALIGN))
            file.write(as_bytes(part).cpu().numpy().data)


def map_file(path: Path) -> Tensor:
    return torch.from_file(str(path), shared=False, size=path.stat().st_size, dtype=torch.uint8)
