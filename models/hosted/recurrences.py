"""The hook for recurrent layers: transformers' convolutions and scans, on Hocket's state.

Each modelling module has its own copy of a few functions that take a whole sequence. Without a
cache object its layers call only those, however many rows there are. Their names are private to
transformers, and are used in this file alone.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus
from transformers.activations import ACT2FN

from hocket.models.hosted.calls import Calls, current

_L2_EPS = 1e-6
_FP32_MAX = torch.finfo(torch.float32).max
# These choose among ways to compute the same result, or are passed to every layer of a model.
_IGNORED = {
    "chunk_size",
    "use_associative_scan",
    "use_mambapy",
    "use_cache",
    "position_ids",
    "position_embeddings",
}


def install(module: nn.Module) -> None:
    """For the whole process. Outside Hocket's forwards, the functions do what they did."""
    classes = {base for child in module.modules() for base in type(child).__mro__}
    for source in {sys.modules[each.__module__] for each in classes}:
        # Another's function of the same name may take other arguments.
        if not source.__name__.startswith("transformers.models."):
            continue
        for name in _ADAPTERS.keys() & vars(source).keys():
            original = getattr(source, name)
            if not isinstance(original, _Replacement):
                setattr(source, name, _Replacement(name, original))


class _Replacement:
    def __init__(self, name: str, original: Callable[..., Any]) -> None:
        self._name = name
        self._original = original
        self._adapter = _ADAPTERS[name]
        self._known = set(inspect.signature(self._adapter).parameters)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        calls = current()
        if calls is None:
            return self._original(*args, **kwargs)
        for name in kwargs.keys() - self._known:
            value = kwargs.pop(name)
            if value is not None and value is not False and name not in _IGNORED:
                raise NotImplementedError(f"it gives `{name}` to `{self._name}`")
        return self._adapter(calls, *args, **kwargs)


def _rows(tensor: Tensor) -> Tensor:
    """[1, ...] -> [...]"""
    if len(tensor) != 1:
        raise NotImplementedError("it runs a recurrence on several sequences made from one")
    return tensor[0]


def _convolve(
    calls: Calls,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
) -> Tensor:
    """[1, channels, rows] -> [1, channels, rows]"""
    if dilation != 1:
        channels, width = weight.shape
        spread = weight.new_zeros(channels, (width - 1) * dilation + 1)
        weight = spread.slice_scatter(weight, dim=1, step=dilation)
    fused = activation in ("silu", "swish")
    out = calls.convolve(_rows(hidden_states).T, weight, bias, fused)
    if activation is not None and not fused:
        out = ACT2FN[activation](out)
    return out.T[None]


def _delta_rule(
    calls: Calls,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, None]:
    """The gated delta rule, and Kimi's. Shapes are those of `Calls.scan`, behind a batch of 1."""
    queries = _rows(query).float()
    keys = _rows(key).float()
    if use_qk_l2norm_in_kernel:
        queries = _unit(queries)
        keys = _unit(keys)
    queries = queries * queries.shape[-1] ** -0.5
    return calls.scan(queries, keys, _rows(value), _rows(g), _rows(beta))[None], None


def _unit(x: Tensor) -> Tensor:
    return x * ((x * x).sum(-1, keepdim=True) + _L2_EPS).rsqrt()


def _mamba2(
    calls: Calls,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
) -> Tensor:
    """[1, rows, heads, head_dim] -> the same, in fp32.

    dt: [1, rows, heads]; A, D, dt_bias: [heads]; B, C: [1, rows, groups, state]
    """
    x = _rows(hidden_states)
    least, most = dt_limit
    most = min(most, _FP32_MAX)  # Some configs spell infinity as 1e308.
    step = _time_step(_rows(dt), dt_bias, dt_softplus).clamp(least, most)
    out = calls.scan(_rows(C), _rows(B), x * step[..., None], step * A, None)
    if D is not None:
        out = out.addcmul(x, D[:, None])
    return out[None]


def _mamba(
    calls: Calls,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
) -> Tensor:
    """[1, channels, rows] -> the same. Each channel is a head with one value, all in one group.

    dt, z: [1, channels, rows]; A: [channels, state]; B, C: [1, state, rows]; others: [channels]
    """
    x = _rows(hidden_states).T
    step = _time_step(_rows(dt).T, delta_bias, delta_softplus)[..., None]
    queries = _rows(C).T[:, None]
    keys = _rows(B).T[:, None]
    out = calls.scan(queries, keys, x[..., None] * step, step * A, None)[..., 0]
    if D is not None:
        out = out.addcmul(x, D)
    if z is not None:
        out = out * silu(_rows(z).T)
    return out.to(hidden_states.dtype).T[None]


def _time_step(dt: Tensor, bias: Tensor | None, positive: bool) -> Tensor:
    step = dt.float()
    if bias is not None:
        step = step + bias
    return softplus(step) if positive else step


_ADAPTERS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolve,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
    "mamba_selective_scan": _mamba,
}
