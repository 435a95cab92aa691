"""Runs only some of a model's layers, though its own forward loops over them all."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor

from hocket.models.hosted.calls import running
from hocket.models.hosted.structure import Structure
from hocket.models.hosted.survey import first_of, hidden_of, with_hidden


class Finished(BaseException):
    """Ends transformers' forward once the wanted hidden states exist."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


def gate(module: Any, structure: Structure, mlps: Iterable[str], ranks: int) -> None:
    """A lone rank's layer may have no collective, and then ends in one, so that other tasks run."""
    survey = structure.survey
    trunk = module.get_submodule(structure.trunk_name)
    trunk.forward = partial(_run_trunk, trunk.forward)
    if not structure.layered:
        return
    blocks = [*mlps, *structure.trace.experts]
    reducing = {layer for name in blocks for layer in structure.layers_of(name)}
    for index, layer in enumerate(module.get_submodule(survey.layers_name)):
        result = survey.trace.calls[f"{survey.layers_name}.{index}"][0].result
        others = None if isinstance(result, Tensor) else (None,) * (len(result) - 1)
        last = index == structure.num_layers - 1
        if ranks == 1 and index not in reducing:
            layer.forward = partial(_then_pass_turn, layer.forward)
        layer.forward = partial(_run_layer, layer.forward, index, last, others)


def _run_trunk(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (given := running().trunk_result) is not None:
        return given
    raise Finished(forward(*args, **kwargs).last_hidden_state)


def _then_pass_turn(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = forward(*args, **kwargs)
    running().pass_turn(first_of(result))
    return result


def _run_layer(
    forward: Callable[..., Any],
    index: int,
    last: bool,
    others: tuple[None, ...] | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`others` stands for what the layer returns beside its hidden states."""
    batch = running().batch
    if index < batch.layers.start:
        hidden = hidden_of(args, kwargs)
        return hidden if others is None else (hidden, *others)
    if index and index == batch.layers.start:
        args, kwargs = with_hidden(batch.hidden.unsqueeze(0), args, kwargs)
    result = forward(*args, **kwargs)
    if batch.added is not None and index < len(batch.added):
        first_of(result).add_(batch.added[index])
    if index == batch.layers.stop - 1 and not last:
        raise Finished(first_of(result))
    return result
