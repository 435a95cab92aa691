"""Mixtral: a Mistral with experts in every layer."""

from typing import Any

from hocket.models.native.config import DecoderConfig
from hocket.models.native.spec import Mixture, Size


class MixtralConfig(DecoderConfig, kw_only=True):
    intermediate_size: Size = 14336
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
    rms_norm_eps: float = 1e-5
    rope_theta: float | None = 1e6
    sliding_window: int | None = None
    num_local_experts: Size = 8
    num_experts: Size | None = None  # another name for it
    num_experts_per_tok: Size = 2

    def differences(self) -> dict[str, Any]:
        mixture = Mixture(
            layers=frozenset(range(self.num_hidden_layers)),
            num_experts=self.num_experts or self.num_local_experts,
            num_experts_per_tok=self.num_experts_per_tok,
            moe_intermediate_size=self.intermediate_size,
            norm_topk_prob=True,
        )
        return {"mixture": mixture, "windows": self.windows_from(0, self.sliding_window)}
