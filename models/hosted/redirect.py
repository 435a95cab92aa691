"""Changes what an attention module's forward calls, and leaves its class as it is."""

import types
from inspect import unwrap
from typing import Any

import torch
from torch import Tensor, nn

from hocket.models.hosted.calls import running
from hocket.models.hosted.ropes import Rope
from hocket.models.kernels.ops import Ops

_ROPE = "apply_rotary_pos_emb"


def calls_arange(module: nn.Module) -> bool:
    """Whether its forward does so itself, where `redirect` can reach the call."""
    return "arange" in unwrap(type(module).forward).__code__.co_names


class _TorchWithPositions:
    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    @staticmethod
    def arange(*ends: int, dtype: torch.dtype = torch.int64, **_: Any) -> Tensor:
        start = ends[0] if len(ends) > 1 else 0
        return (running().positions + start).to(dtype)


def redirect(module: nn.Module, ops: Ops, counts_rows: bool) -> None:
    """Gives the module a copy of its forward with other globals.

    Its rope becomes a kernel where that computes the same. If it `counts_rows`, as Llama 4's does,
    it takes `arange(rows)` for its positions, and is given the real ones.
    """
    forward = unwrap(type(module).forward)
    names: dict[str, Any] = {"torch": _TorchWithPositions()} if counts_rows else {}
    # transformers' own decorators there only rename arguments. Another's may do more.
    if forward.__module__.startswith("transformers.") and _ROPE in forward.__code__.co_names:
        names[_ROPE] = Rope(ops, forward.__globals__[_ROPE])
    if names:
        changed = types.FunctionType(
            forward.__code__,
            forward.__globals__ | names,
            argdefs=forward.__defaults__,
            closure=forward.__closure__,
        )
        changed.__kwdefaults__ = forward.__kwdefaults__
        module.forward = types.MethodType(changed, module)
