"""Which of a hosted model's layers can take adapters, and the hook for routers, which need one."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from hocket.models.adapters.sites import Site, whole_site
from hocket.models.hosted.calls import running
from hocket.models.hosted.linear import in_dtype, is_matrix
from hocket.models.hosted.survey import ROWS, Survey, Trace
from hocket.models.weights.bindings import Weights

_ONE_OF_MANY = re.compile(r"\.\d+\..*[._]\d+(\.|$)")  # a numbered module within a layer

# Given the input, the weight and the result of a product, it returns what the model is to get.
_Hook = Callable[[Tensor, Tensor, Tensor], Tensor]


def takes_the_tokens(trace: Trace, name: str) -> bool:
    """Whether its input's first rows are the step's, in their order.

    A model that loops over its experts may happen to give one all the tokens of the survey.
    """
    if trace.reads_values and _ONE_OF_MANY.search(name):
        return False
    return all(call.args and _has_the_rows(call.args[0]) for call in trace.calls.get(name, []))


def hook_router(weights: Weights, survey: Survey, name: str, module: Any) -> None:
    """If the module's own code uses its `weight` in one product with the tokens."""
    if weights.adapter_room and _multiplies_once(survey, name):
        site = whole_site(weights, f"{name}.weight", tuple(module.weight.shape))
        module.forward = partial(_run_adapted, module.forward, site, weights.ops.dtype)


class _AfterLinear(TorchFunctionMode):
    def __init__(self, hook: _Hook) -> None:
        super().__init__()
        self._hook = hook

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        return self._hook(args[0], args[1], result) if function is linear else result


def _has_the_rows(x: Any) -> bool:
    sizes = [size for size in x.shape if size != 1] if isinstance(x, Tensor) else []
    return sizes[:1] == [ROWS]


def _multiplies_once(survey: Survey, name: str) -> bool:
    module = survey.module.get_submodule(name)
    calls = survey.trace.calls.get(name)
    # A matrix that has not been hooked is one whose weight other code reads too.
    if not calls or any(map(is_matrix, module.modules())):
        return False
    products = []

    def note(x: Tensor, weight: Tensor, result: Tensor) -> Tensor:
        products.append(_has_the_rows(x) and torch.equal(weight.float(), module.weight))
        return result

    with torch.no_grad(), _AfterLinear(note):
        type(module).forward(module, *calls[0].args, **calls[0].kwargs)
    return products == [True]


def _run_adapted(
    forward: Callable[..., Any], site: Site, dtype: torch.dtype, /, *args: Any, **kwargs: Any
) -> Any:
    adapters = running().adapters
    if adapters is None:
        return forward(*args, **kwargs)
    adding = _AfterLinear(lambda x, _, result: site.add(result, in_dtype(x, dtype), adapters))
    with running().unfused(*args, *kwargs.values()), adding:
        return forward(*args, **kwargs)
