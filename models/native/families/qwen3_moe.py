"""Qwen3 with experts. Its sliding window, if it has one, is in every layer."""

from typing import Any

from hocket.models.native.families.qwen3 import Qwen3Config
from hocket.models.native.spec import Mixture, Size


class Qwen3MoeConfig(Qwen3Config, kw_only=True):
    hidden_size: Size = 2048
    intermediate_size: Size = 6144
    num_hidden_layers: Size = 24
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = None
    num_experts: int = 128
    num_local_experts: int | None = None  # another name for it
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    def differences(self) -> dict[str, Any]:
        return super().differences() | {"mixture": self._mixture()}

    def _windows(self) -> dict[int, int]:
        return self.windows_from(0, self.sliding_window) if self.use_sliding_window else {}

    def _mixture(self) -> Mixture | None:
        experts = self.num_experts if self.num_local_experts is None else self.num_local_experts
        step = self.decoder_sparse_step
        layers = frozenset(range(step - 1, self.num_hidden_layers, step))
        layers -= set(self.mlp_only_layers or [])
        if experts <= 0 or not layers:
            return None
        return Mixture(
            layers=layers,
            num_experts=experts,
            num_experts_per_tok=self.num_experts_per_tok,
            moe_intermediate_size=self.moe_intermediate_size,
            norm_topk_prob=self.norm_topk_prob,
        )
