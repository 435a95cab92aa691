"""A dry run of a model's own code on stand-in weights, which records every call of a hook.

It costs little whatever the model's size, since no large matrix is multiplied.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from transformers import PreTrainedModel

from hocket.models.hosted import attention, linear
from hocket.models.hosted.build import build_module, choose_hooks, unset_buffers
from hocket.models.hosted.calls import AttentionArguments, answered_by
from hocket.models.hosted.dataflow import BEFORE_LAYERS, Kind, Node, connect
from hocket.models.hosted.failures import explained
from hocket.models.hosted.spec import HostedSpec
from hocket.models.hosted.watch import Watch, stand_in

ROWS = 11  # unlike any count of heads or experts, so that an `arange` of the rows shows
UNHOOKED = "its attention or recurrence does not go through transformers' interfaces"

_HOOK_NAMES = {"attention": "an attention", "convolution": "a convolution", "scan": "a recurrence"}


@dataclass
class ModuleCall:
    layer: int
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any = None


@dataclass
class Trace:
    """One dry run. Modules go by their names."""

    nodes: list[Node] = field(default_factory=list)
    calls: dict[str, list[ModuleCall]] = field(default_factory=lambda: defaultdict(list))
    attentions: dict[Node, AttentionArguments] = field(default_factory=dict)
    conv_widths: dict[Node, int] = field(default_factory=dict)
    experts: dict[str, int] = field(default_factory=dict)  # how many a token is sent to
    entering: list[Tensor] = field(default_factory=list)  # each layer's input
    layer_order: list[int] = field(default_factory=list)
    direct: set[int] = field(default_factory=set)  # layers whose input is the last one's output
    weights_read: set[str] = field(default_factory=set)  # matrices that the code reads itself
    results_read: set[str] = field(default_factory=set)  # modules, of the tuple that they return
    counting_rows: set[str] = field(default_factory=set)
    reads_values: bool = False
    computes_on_host: bool = False  # and so must copy to a GPU from pageable memory
    logits: Tensor | None = None


class Survey:
    @torch.inference_mode(False)
    def __init__(self, spec: HostedSpec) -> None:
        self.module = build_module(spec)
        if not _uses_the_interface(_text_model(self.module)):
            raise NotImplementedError(UNHOOKED)
        self.layers_name = _find_layers(self.module)
        self.trunk_names = _find_trunk(self.module, self.layers_name)
        self._recorder = _Recorder(self.module, self.layers_name)
        vocab_size = self.module.config.get_text_config().vocab_size
        ids = torch.arange(3, 3 + ROWS).unsqueeze(0) % vocab_size
        self.inputs = {"input_ids": ids, "position_ids": torch.arange(ROWS).unsqueeze(0)}
        with explained("its code fails in a dry run on a text"):
            self.trace = self.run(self.inputs, attention.MASKED)
            self.unmasked = self.run(self.inputs)  # as it will be served
        connect(self.trace.nodes)
        for name in unset_buffers(self.module):
            if self.trace.calls.get(name.rpartition(".")[0]):
                raise NotImplementedError(
                    f"its `_init_weights` leaves the buffer {name} unset, which transformers 5 "
                    "does not allow"
                )

    @property
    def capturable(self) -> bool:
        return not (self.unmasked.reads_values or self.unmasked.computes_on_host)

    def run(self, inputs: dict[str, Tensor], hook: str = attention.UNMASKED) -> Trace:
        choose_hooks(self.module, hook)
        return self._recorder.run(inputs)

    def agrees(self, inputs: dict[str, Tensor]) -> bool:
        """Whether these inputs bring the same values to the layers as `self.inputs` do."""
        traces = self.unmasked, self.run(inputs)
        ours, theirs = (
            trace.entering + [x for node in trace.attentions for x in node.inputs]
            for trace in traces
        )
        return len(ours) == len(theirs) and all(map(_same, ours, theirs))

    def takes_rows_for_positions(self, names: set[str], positions: int) -> bool:
        """Whether it matters where these modules' `arange` of the rows starts.

        No probe could show that, if it matters only after thousands of tokens.
        """
        self._recorder.first_rows = dict.fromkeys(names, max(positions - ROWS, 1))
        try:
            return not self.agrees(self.inputs)
        except (IndexError, RuntimeError):  # They index the rows with it.
            return False
        finally:
            self._recorder.first_rows = {}


def _text_model(module: Any) -> Any:
    """Without the towers of a multimodal one, which may attend as they like."""
    decoder = module.get_decoder()
    return decoder if isinstance(decoder, PreTrainedModel) else module


def _uses_the_interface(module: Any) -> bool:
    """transformers looks for `get_interface` in the source. Older code indexes the interface."""
    source = sys.modules[type(module).__module__]
    return module._can_set_attn_implementation() or (
        not source.__name__.startswith("transformers.")
        and hasattr(source, "ALL_ATTENTION_FUNCTIONS")
    )


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a, b, equal_nan=True)


def _find_layers(module: Any) -> str:
    """The list of the text model's layers: the largest of the outermost."""
    inside = set(_text_model(module).modules())
    sizes = {
        name: (-name.count("."), sum(parameter.numel() for parameter in each.parameters()))
        for name, each in module.named_modules()
        if isinstance(each, nn.ModuleList) and each in inside
    }
    if not sizes:
        raise NotImplementedError("it has no list of layers")
    return max(sizes, key=sizes.__getitem__)


def _find_trunk(module: Any, layers_name: str) -> list[str]:
    """The modules around the layers, outermost first. One of them gives what the head takes."""
    parts = layers_name.split(".")
    return [".".join(parts[:depth]) for depth in range(1, len(parts))]


def hidden_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """The hidden states among a layer's arguments."""
    return args[0] if args else kwargs["hidden_states"]


def with_hidden(
    hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return ((hidden, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": hidden})


def first_of(result: Any) -> Tensor:
    """The hidden states in what a layer or a model returns."""
    return result if isinstance(result, Tensor) else result[0]


class _Recorder:
    """Answers the hooks with made-up values."""

    def __init__(self, module: Any, layers_name: str) -> None:
        self.positions = torch.arange(ROWS)
        self.first_rows: dict[str, int] = {}  # where a module's `arange` of the rows starts
        self._module = module
        self._watch = Watch(self)
        self._names = {each: name for name, each in module.named_modules()}
        self._matrices: dict[int, list[str]] = defaultdict(list)  # by the id of their weight
        self._makers: dict[int, str] = {}  # by the id of each part of a tuple that one returned
        self._generator = torch.Generator()
        self._trace = Trace()
        self._stack: list[str] = []
        self._layer = BEFORE_LAYERS
        self._last_output: Tensor | None = None
        _give_stand_ins(module)
        layers = list(module.get_submodule(layers_name))
        for each, name in self._names.items():
            if linear.is_matrix(each):
                self._matrices[id(each.weight)].append(name)
                product = self._embed if isinstance(each, nn.Embedding) else self._multiply
                linear.replace_product(each, partial(product, each))
            each.forward = partial(self._call, name, each.forward)
        for index, layer in enumerate(layers):
            layer.forward = partial(self._call_layer, index, layer.forward)

    def run(self, inputs: dict[str, Tensor]) -> Trace:
        self._trace = Trace()
        self._makers.clear()
        self._layer = BEFORE_LAYERS
        self._last_output = None
        # Only the graph's shape matters, so a later change of a saved value is no error.
        unchecked = saved_tensors_hooks(Tensor.detach, lambda saved: saved)
        with torch.inference_mode(False), torch.enable_grad(), unchecked:
            with answered_by(self), self._watch:
                self._trace.logits = self._module(**inputs, use_cache=False).logits
            self._record("other", [self._trace.logits], None)
        return self._trace

    def attend(self, arguments: AttentionArguments) -> Tensor:
        inputs = [arguments.queries, arguments.keys, arguments.values]
        shape = (*arguments.queries.shape[:2], arguments.values.shape[2])
        output = self._hook("attention", inputs, shape)
        self._trace.attentions[self._trace.nodes[-1]] = arguments
        return output

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
        output = self._hook("convolution", [x], x.shape)
        self._trace.conv_widths[self._trace.nodes[-1]] = weight.shape[1]
        return output

    def scan(
        self, queries: Tensor, keys: Tensor, values: Tensor, log_decay: Tensor, beta: Tensor | None
    ) -> Tensor:
        inputs = [queries, keys, values, log_decay]
        return self._hook("scan", inputs if beta is None else [*inputs, beta], values.shape)

    def experts(self, module: nn.Module, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        self._trace.experts[self._names[module]] = chosen.shape[1]
        return self._record("other", [x, shares], x.shape)

    def unwatched(self) -> AbstractContextManager[None]:
        return self._watch.paused()

    def note_operands(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            self._trace.weights_read.update(self._matrices.get(id(tensor), ()))
            if id(tensor) in self._makers:
                self._trace.results_read.add(self._makers[id(tensor)])

    def note_host_read(self) -> None:
        self._trace.reads_values = True

    def note_host_tensor(self) -> None:
        self._trace.computes_on_host = True

    def note_arange(self, values: Tensor) -> Tensor:
        if len(values) != ROWS:
            return values
        name = self._stack[-1]
        self._trace.counting_rows.add(name)
        return values + self.first_rows.get(name, 0)

    def opaque(self, inputs: list[Tensor], like: Tensor | None) -> Any:
        return self._record("other", inputs, None if like is None else like.shape)

    def _multiply(self, module: nn.Module, x: Tensor) -> Tensor:
        outputs, inputs = linear.sides(module)
        with self._watch.paused():
            rows = x.reshape(-1, inputs)
            return self._record("linear", [rows], (len(rows), outputs)).view(*x.shape[:-1], outputs)

    def _embed(self, module: nn.Embedding, ids: Tensor) -> Tensor:
        with self._watch.paused():
            # The zeros make it a source, and the lookup shows a change of ids or positions.
            shape = (*ids.shape, module.embedding_dim)
            return self._record("other", [], shape) * 0 + module.weight[ids]

    def _hook(self, kind: Kind, inputs: list[Tensor], shape: tuple[int, ...]) -> Tensor:
        if any(len(tensor) != ROWS for tensor in inputs):
            raise NotImplementedError(
                f"it has {_HOOK_NAMES[kind]} over something other than its tokens"
            )
        return self._record(kind, inputs, shape)

    def _record(self, kind: Kind, inputs: list[Tensor], shape: tuple[int, ...] | None) -> Any:
        """Outputs are positive, so that no ReLU hides a dependency."""
        with self._watch.paused(), torch.enable_grad():
            name = self._stack[-1] if self._stack else ""
            node = Node(kind, self._layer, name, tuple(each.clone() for each in inputs), None)
            self._trace.nodes.append(node)
            if shape is None:
                return None
            # The same in every run and process, whatever came before: a str's hash would not be.
            seed = hash((*shape, len(self._trace.calls[name]), len(name)))
            self._generator.manual_seed(seed % 2**32)
            node.output = (torch.rand(shape, generator=self._generator) + 0.5).requires_grad_()
            return node.output.clone()

    def _call(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = ModuleCall(self._layer, args, kwargs)
        self._trace.calls[name].append(call)
        self._stack.append(name)
        try:
            call.result = forward(*args, **kwargs)
        finally:
            self._stack.pop()
        for each in call.result if isinstance(call.result, tuple) else ():
            self._makers.setdefault(id(each), name)
        return call.result

    def _call_layer(
        self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        hidden = hidden_of(args, kwargs)
        with self._watch.paused():
            if self._last_output is not None and _same(hidden, self._last_output):
                self._trace.direct.add(index)
        self._record("other", [hidden], None)
        self._trace.entering.append(self._trace.nodes[-1].inputs[0])
        self._layer = index
        self._trace.layer_order.append(index)
        args, kwargs = with_hidden(self._record("other", [], hidden.shape), args, kwargs)
        result = forward(*args, **kwargs)
        with self._watch.paused():
            self._last_output = first_of(result).detach().clone()
        return result


def _give_stand_ins(module: nn.Module) -> None:
    made: dict[int, Any] = {}
    for owner, attribute, tensor in list(stored_tensors(module)):
        if id(tensor) not in made:
            made[id(tensor)] = tensor, nn.Parameter(stand_in(tensor), requires_grad=False)
        setattr(module.get_submodule(owner), attribute, made[id(tensor)][1])


def stored_tensors(module: nn.Module) -> Iterator[tuple[str, str, Tensor]]:
    """Each parameter and stored buffer, with its module's name and its own."""
    for name, tensor in module.state_dict(keep_vars=True).items():
        owner, _, attribute = name.rpartition(".")
        yield owner, attribute, tensor
