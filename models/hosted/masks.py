"""The mask hook, by which a survey learns each layer's window. A served step makes no masks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hocket.models.caches import Paged

OWN_MASK = "it makes an attention mask or bias of its own"

_SAMPLED_POSITIONS = 4096
_FAR = 1 << 30  # This row shows a window of any size, though the mask was not told of it.


@dataclass(frozen=True)
class Mask:
    """Stands in for a mask. A model that computes with its mask is refused."""

    function: Callable[..., Tensor]  # of batch, head, query and key
    size: int  # of its window, if it has one

    def __getitem__(self, index: Any) -> "Mask":
        return self  # Gemma 4 keeps only the rows whose logits are wanted, which is all of them.

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise NotImplementedError(OWN_MASK)

    def __radd__(self, scores: Tensor) -> NoReturn:
        raise NotImplementedError(OWN_MASK)

    def fit(self, cache: Paged) -> Paged:
        """The cache with the window that this mask has, judged by some of its rows."""
        size = self.size
        length = max(3 * size, _SAMPLED_POSITIONS)
        rows = [0, 1, max(size - 1, 0), size, size + 1, 2 * size + size // 2, length - 1, _FAR]
        keys = torch.arange(length)
        queries = torch.tensor(rows).unsqueeze(1)
        zero = torch.zeros((), dtype=torch.int64)
        with _LastTokenRepeats():
            seen = self.function(zero, zero, queries, keys)
        for window, chunked in (0, False), (size, False), (size, True):
            fitted = replace(cache, window=window, chunked=chunked)
            firsts = torch.tensor([fitted.first_visible(row) for row in rows]).unsqueeze(1)
            if (seen == ((firsts <= keys) & (keys <= queries))).all():
                return fitted
        if (seen & (keys > queries)).any():
            raise NotImplementedError("its attention is not causal")
        raise NotImplementedError("its attention mask is neither causal, sliding nor chunked")


def make_mask(
    mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any
) -> Mask:
    return Mask(mask_function, local_size or 0)


class _LastTokenRepeats(TorchFunctionMode):
    """A multimodal mask looks up which tokens are text, and the survey's text is short."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.__getitem__ and args[0].dim() == 2:
            table, (batch, token) = args
            return table[batch, token.clamp(max=table.shape[1] - 1)]
        return function(*args, **kwargs or {})
