"""The names and layouts under which a native model's tensors may be stored."""

import re
from functools import partial

from torch import Tensor

from hocket.models.native.spec import ModelSpec
from hocket.models.weights.checkpoint import CheckpointError
from hocket.models.weights.names import is_spare, layer_of, text_name
from hocket.models.weights.places import Place

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"
_MIXTRAL = {
    ".block_sparse_moe.": ".mlp.",
    ".w1.": ".gate_proj.",
    ".w3.": ".up_proj.",
    ".w2.": ".down_proj.",
}
_STACK = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")
# Transformers skips these by their numbers, whatever the config says.
_DRAFT_LAYER = {"deepseek_v3": 61, "deepseek_v32": 61, "glm_moe_dsa": 78}


class NativeNaming:
    """Layers bind each expert's matrices, which transformers' `state_dict` has in two stacks."""

    head = _HEAD

    def __init__(self, spec: ModelSpec) -> None:
        self.ties = {_HEAD: _EMBEDDING} if spec.tie_word_embeddings else {}
        self.buffers: dict[str, Tensor] = {}
        self._spec = spec

    def places(self, name: str) -> list[Place]:
        if is_spare(name) or self._drafts(layer_of(name)):
            return []
        # transformers saves Kimi-K2.5's layers under the name of its vision tower's.
        target = text_name(name).replace("model.blocks.", "model.layers.")
        if ".block_sparse_moe." in target:
            for theirs, ours in _MIXTRAL.items():
                target = target.replace(theirs, ours)
        stack = _STACK.fullmatch(target)
        if stack is None or self._spec.mixture is None:
            return [Place(name, target)]
        matrices = ["gate_proj", "up_proj"] if stack[2] == "gate_up_proj" else ["down_proj"]
        return [
            Place(
                name,
                f"{stack[1]}.{expert}.{matrix}.weight",
                partial(self._unstack, name, expert, matrix),
            )
            for expert in range(self._spec.mixture.num_experts)
            for matrix in matrices
        ]

    def may_be_unused(self, target: str) -> bool:
        return False

    def _drafts(self, layer: int | None) -> bool:
        """Whether this layer is stored after the last, to draft tokens."""
        spec = self._spec
        if layer is None or layer < spec.num_hidden_layers:
            return False
        if layer == _DRAFT_LAYER.get(spec.model_type):
            return True
        return layer < spec.num_hidden_layers + spec.num_nextn_predict_layers

    def _unstack(self, name: str, expert: int, matrix: str, stack: Tensor) -> Tensor:
        """[experts, outputs, inputs] -> one matrix."""
        mixture = self._spec.mixture
        assert mixture is not None
        hidden = self._spec.hidden_size
        width = mixture.moe_intermediate_size
        sides = (hidden, width) if matrix == "down_proj" else (2 * width, hidden)
        shape = (mixture.num_experts, *sides)
        if stack.shape != shape:
            raise CheckpointError(f"{name} has shape {tuple(stack.shape)}, not {shape}")
        if matrix == "down_proj":
            return stack[expert]
        gate, up = stack[expert].split([width, width])
        return gate if matrix == "gate_proj" else up
