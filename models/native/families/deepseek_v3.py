"""DeepSeek-V3 and Kimi-K2: latent attention, and experts that are chosen group by group."""

from collections.abc import Sequence
from typing import Any, Literal

from hocket.models.native.config import DecoderConfig
from hocket.models.native.spec import Latent, Mixture, Size


class DeepseekV3Config(DecoderConfig, kw_only=True):
    vocab_size: Size = 129280
    hidden_size: Size = 7168
    intermediate_size: Size = 18432
    num_hidden_layers: Size = 61
    num_attention_heads: Size = 128
    max_position_embeddings: Size = 4096
    attention_bias: bool | None = False
    num_mtp_layers: int | None = 1

    q_lora_rank: Size | None = 1536
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    rope_interleave: bool | None = True

    first_k_dense_replace: int = 3
    n_routed_experts: int | None = 256
    n_shared_experts: int = 1
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 2048
    n_group: Size = 8
    topk_group: Size = 4
    norm_topk_prob: bool | None = True
    routed_scaling_factor: float = 2.5
    # transformers ignores these two, so with other values it would run the model wrongly as well.
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"

    def differences(self) -> dict[str, Any]:
        latent = Latent(
            q_lora_rank=self.q_lora_rank,
            kv_lora_rank=self.kv_lora_rank,
            qk_nope_head_dim=self.qk_nope_head_dim,
            v_head_dim=self.v_head_dim,
            rope_interleave=bool(self.rope_interleave),
        )
        return {
            "latent": latent,
            "num_key_value_heads": 1,
            "head_dim": self.qk_rope_head_dim,
            "qkv_bias": bool(self.attention_bias),
            "output_bias": bool(self.attention_bias),
            "mixture": self._mixture(),
        }

    def expert_layers(self) -> Sequence[int]:
        return range(self.first_k_dense_replace, self.num_hidden_layers)

    def _mixture(self) -> Mixture | None:
        layers = self.expert_layers()
        if not self.n_routed_experts or not layers:
            return None
        if self.n_routed_experts < 2 * self.n_group:
            raise ValueError("n_group must leave two experts or more in a group")
        return Mixture(
            layers=frozenset(layers),
            num_experts=self.n_routed_experts,
            num_experts_per_tok=self.num_experts_per_tok,
            moe_intermediate_size=self.moe_intermediate_size,
            norm_topk_prob=bool(self.norm_topk_prob),
            grouped=True,
            n_group=self.n_group,
            topk_group=self.topk_group,
            routed_scaling_factor=self.routed_scaling_factor,
            n_shared_experts=self.n_shared_experts,
        )
