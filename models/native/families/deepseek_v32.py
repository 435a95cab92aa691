"""DeepSeek-V3.2: V3, with an indexer in each layer that chooses the latents to attend to."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from hocket.models.native.families.deepseek_v3 import DeepseekV3Config
from hocket.models.native.spec import Index, Size


class DeepseekV32Config(DeepseekV3Config, kw_only=True):
    interleaves_index: ClassVar[bool] = False

    max_position_embeddings: Size = 163840
    index_n_heads: Size = 64
    index_head_dim: Size = 128
    index_topk: Size = 2048
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    num_experts: int | None = None  # an older name of `n_routed_experts`
    indexer_rope_interleave: bool | None = None

    def __post_init__(self) -> None:
        if self.num_experts is not None:
            self.n_routed_experts = self.num_experts

    def differences(self) -> dict[str, Any]:
        if self.q_lora_rank is None:
            raise ValueError("its indexer needs q_lora_rank")
        if self.index_head_dim < self.qk_rope_head_dim:
            raise ValueError("index_head_dim must be at least qk_rope_head_dim")
        # transformers ignores these two, so with other values it would run the model wrongly.
        if not self.rope_interleave:
            raise ValueError(f"{self.model_type} always has rope_interleave")
        if self.indexer_rope_interleave not in (None, self.interleaves_index):
            raise ValueError(f"indexer_rope_interleave must be {self.interleaves_index}")
        index = Index(
            layers=tuple(self.indexer_layers()),
            index_n_heads=self.index_n_heads,
            index_head_dim=self.index_head_dim,
            index_topk=self.index_topk,
            rope_interleave=self.interleaves_index,
        )
        return super().differences() | {"index": index}

    def indexer_layers(self) -> Sequence[int]:
        return range(self.num_hidden_layers)

    def expert_layers(self) -> Sequence[int]:
        if self.mlp_layer_types is None:
            return super().expert_layers()
        return self.layers_of_type("mlp_layer_types", self.mlp_layer_types, "sparse")

    def layers_of_type(self, key: str, types: Sequence[str], wanted: str) -> list[int]:
        """A list may be longer, as it is when `num_hidden_layers` alone is overridden."""
        if len(types) < self.num_hidden_layers:
            raise ValueError(f"{key} must have num_hidden_layers entries")
        return [layer for layer in range(self.num_hidden_layers) if types[layer] == wanted]
