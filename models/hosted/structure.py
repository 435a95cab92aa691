"""What a survey shows of a model: its caches, where it can be cut, and what each layer uses."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hocket.models.caches import CacheSpec, Paged, State, scaled
from hocket.models.hosted.dataflow import BEFORE_LAYERS, Node, Wanted, mixes_rows, needed
from hocket.models.hosted.redirect import calls_arange
from hocket.models.hosted.survey import ROWS, UNHOOKED, Survey, hidden_of


@dataclass(frozen=True)
class HookCall:
    """A call of a hook that keeps something of a sequence."""

    node: Node
    layer: int
    index: int  # of its cache
    stores: bool = True  # if not, it reads the cache of an earlier call
    channels: Tensor | None = None  # [heads, channels a head], of a convolution


class Structure:
    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        self.trace = survey.trace
        trace = survey.trace
        count = len(survey.module.get_submodule(survey.layers_name))
        # A model that loops over its layers, or skips some, counts as a single one.
        self.layered = trace.layer_order == list(range(count))
        self.num_layers = count if self.layered else 1
        self.trunk_name = self._find_trunk()
        self.trunk_result = trace.calls[self.trunk_name][0].result
        self.hidden_size = self.trunk_result.last_hidden_state.shape[-1]
        assert trace.logits is not None
        if trace.logits.shape[:-1] != (1, ROWS):
            raise NotImplementedError("it does not give one row of logits for each token")
        self.vocab_size = trace.logits.shape[-1]
        self.caches: list[CacheSpec] = []
        self.hook_calls: list[HookCall] = []
        for node in trace.nodes:
            self._add_hook_call(node)
        if not self.caches:
            raise NotImplementedError(UNHOOKED)
        if not survey.unmasked.reads_values and mixes_rows(trace.nodes, ROWS):
            raise NotImplementedError("it mixes tokens outside its attention and recurrences")
        # As Gemma 4's layers do, each of which has an embedding of the token for itself.
        self.layers_read_embeddings = any(
            source.layer == BEFORE_LAYERS and node.layer != BEFORE_LAYERS
            for node in trace.nodes
            for source in node.sources
        )
        self.cuts = self._cuts() if self.layered else ()
        # Attention modules that take `arange(rows)` for positions, and can be given the real ones.
        self.given_positions = {
            node.name
            for node in trace.attentions
            if node.name in survey.unmasked.counting_rows
            and calls_arange(survey.module.get_submodule(node.name))
        }

    def layers_of(self, name: str) -> set[int]:
        """In which a module runs, or else the nearest one around it that does.

        What follows the last layer counts as part of it.
        """
        while name and not self.trace.calls.get(name):
            name = name.rpartition(".")[0]
        return {self._layer(call.layer) for call in self.trace.calls[name]}

    def is_tower(self, name: str) -> bool:
        """Whether it is part of a multimodal model that text never passes through."""
        config = self.survey.module.config
        if config.get_text_config() is config or self.trace.calls.get(name):
            return False
        while not self.trace.calls.get(name):
            name = name.rpartition(".")[0]
        return name in ["", *self.survey.trunk_names[:-1]]

    def is_head(self, name: str) -> bool:
        return not f"{name}.".startswith(f"{self.trunk_name}.")

    def _find_trunk(self) -> str:
        for name in self.survey.trunk_names:
            calls = self.trace.calls.get(name)
            if calls and getattr(calls[0].result, "last_hidden_state", None) is not None:
                return name
        raise NotImplementedError("its head is not apart from the rest of it")

    def _layer(self, layer: int) -> int:
        return layer if self.layered else min(layer, 0)

    def _add_hook_call(self, node: Node) -> None:
        layer = max(self._layer(node.layer), 0)
        index = len(self.caches)
        match node.kind:
            case "attention":
                if earlier := self._same_keys(node):
                    self.hook_calls.append(HookCall(node, layer, earlier.index, stores=False))
                    return
                self.caches.append(self._paged(node, layer))
                self.hook_calls.append(HookCall(node, layer, index))
            case "convolution":
                channels = _channels_by_group(node)
                values = channels.shape[1] * (self.trace.conv_widths[node] - 1)
                self.caches.append(State(layer=layer, heads=len(channels), values=values))
                self.hook_calls.append(HookCall(node, layer, index, channels=channels))
            case "scan":
                _, groups, key_dim = node.inputs[1].shape
                values = node.inputs[2][0].numel() // groups * key_dim
                self.caches.append(State(layer=layer, heads=groups, values=values))
                self.hook_calls.append(HookCall(node, layer, index))

    def _paged(self, node: Node, layer: int) -> Paged:
        arguments = self.trace.attentions[node]
        if arguments.mask is None:
            raise NotImplementedError("its attention is given no causal mask")
        _, heads, dim = arguments.keys.shape
        cache = Paged(
            layer=layer,
            heads=heads,
            head_dim=max(dim, arguments.values.shape[2]),
            query_heads=arguments.queries.shape[1],
        )
        return arguments.mask.fit(cache)

    def _same_keys(self, node: Node) -> HookCall | None:
        """An earlier call that stored this one's keys and values, as Gemma 4's last layers find."""
        ours = self.trace.attentions[node]
        for call in self.hook_calls:
            theirs = self.trace.attentions.get(call.node)
            if (
                theirs is not None
                and ours.keys.is_set_to(theirs.keys)
                and ours.values.is_set_to(theirs.values)
                and ours.mask is theirs.mask
                and ours.queries.shape == theirs.queries.shape
            ):
                return call
        return None

    def _cuts(self) -> tuple[int, ...]:
        cuts = set(self.trace.direct)
        for node in self.trace.nodes:
            for source in node.sources:
                if source.layer != BEFORE_LAYERS:
                    cuts -= set(range(source.layer + 1, node.layer + 1))
        shape = (1, ROWS, self.hidden_size)
        for layer in list(cuts):
            call = self.trace.calls[f"{self.survey.layers_name}.{layer}"][0]
            if hidden_of(call.args, call.kwargs).shape != shape:
                cuts.remove(layer)
        return tuple(sorted(cuts))


def _channels_by_group(convolution: Node) -> Tensor:
    """[heads, channels a head]. A head is a group of the recurrence that follows, if that fits."""
    count = convolution.inputs[0].shape[1]
    scans = [node for node in convolution.users if node.kind == "scan"]
    if len(scans) == 1:
        groups = scans[0].inputs[1].shape[1]
        wanted = (heads_of_scan(scans[0], range(group, group + 1)) for group in range(groups))
        masks = torch.stack([needed(each, [convolution])[convolution] for each in wanted])
        if (masks.sum(0) == 1).all() and (masks.sum(1) * groups == count).all():
            return masks.nonzero()[:, 1].view(groups, -1)
    return torch.arange(count).unsqueeze(0)


def heads_of_scan(scan: Node, groups: range) -> list[Wanted]:
    """What these groups take of each of a recurrence's inputs."""
    count = scan.inputs[1].shape[1]
    return [(x, 1, scaled(groups, x.shape[1] // count)) for x in scan.inputs]
