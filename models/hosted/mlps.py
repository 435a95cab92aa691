"""Finds the modules that compute just what a native `Mlp` does, and so can give way to one."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from hocket.models.hosted.calls import running
from hocket.models.hosted.linear import in_dtype
from hocket.models.hosted.survey import Survey
from hocket.models.kernels.ops import GELU_TANH, SILU, Activation, Ops
from hocket.models.layers import USUAL_MLP, Mlp, MlpForm

_FORMS = {form.up: form for form in (USUAL_MLP, MlpForm("w1", "w3", "w2"))}


def gated_mlps(survey: Survey) -> dict[str, MlpForm]:
    """By the module's name."""
    found = {}
    for called in survey.trace.calls:
        name, _, child = called.rpartition(".")
        form = _FORMS.get(child)
        if form is None or not _is_wired(survey, name, form):
            continue
        if activation := _activation(survey, name, form):
            found[name] = replace(form, activation=activation)
    return found


def _is_wired(survey: Survey, name: str, form: MlpForm) -> bool:
    """Three plain layers, each called once: two on the module's input, and one for its result."""
    names = [name, *(f"{name}.{part}" for part in (form.gate, form.up, form.down))]
    calls = [survey.trace.calls.get(each, []) for each in names]
    if any(len(each) != 1 or len(each[0].args) != 1 or each[0].kwargs for each in calls):
        return False
    module, *parts = map(survey.module.get_submodule, names)
    if any(type(part) is not nn.Linear for part in parts):
        return False
    biases = sum(part.bias is not None for part in parts)
    if biases not in (0, 3) or len(module.state_dict()) != 3 + biases:
        return False
    if survey.trace.weights_read.intersection(names):
        return False
    (whole,), (gate,), (up,), (down,) = calls
    wired = whole.args[0] is gate.args[0] is up.args[0] and whole.result is down.result
    return wired and whole.result.shape == whole.args[0].shape


def _activation(survey: Survey, name: str, form: MlpForm) -> Activation | None:
    """Runs the module's own forward, with values wide enough to meet any clamp."""
    module = survey.module.get_submodule(name)
    shape = survey.trace.calls[name][0].args[0].shape
    width = getattr(module, form.gate).out_features
    gate = torch.linspace(-300, 300, shape[:-1].numel() * width).view(*shape[:-1], width)
    gate[..., ::2] /= 100
    up = gate.flip(-1)
    trial = copy(module)
    trial.__dict__[form.gate] = lambda _: gate.clone()
    trial.__dict__[form.up] = lambda _: up.clone()
    trial.__dict__[form.down] = lambda x: x
    for attribute, child in module.named_children():  # Its activation, without the survey's record.
        trial.__dict__.setdefault(attribute, partial(type(child).forward, child))
    result = type(module).forward(trial, torch.zeros(shape))
    tolerance = 1e-6 * up.abs() + 1e-5 * result.abs()  # The exact GELU lies outside it.
    for activation in SILU, GELU_TANH:
        if ((activation(gate) * up - result).abs() <= tolerance).all():
            return activation
    return None


def as_module(mlp: Mlp, ops: Ops) -> Callable[[Tensor], Tensor]:
    """A forward of any leading shape, for a native `Mlp`."""

    def forward(x: Tensor) -> Tensor:
        calls = running()
        with calls.unfused(x):
            rows = in_dtype(x, ops.dtype).flatten(0, -2)
            return calls.all_reduce(mlp(rows, calls.adapters)).view_as(x)

    return forward
