"""All that the native decoder is built from. A family's config resolves to it."""

import math
from typing import Annotated

import msgspec

from hocket.models.caches import Labels, Paged
from hocket.models.model import LayerInfo, ModelInfo, Spec

Size = Annotated[int, msgspec.Meta(gt=0)]


class Rope(msgspec.Struct, frozen=True):
    rope_type: str
    rope_theta: float
    original_max_position_embeddings: int = 0
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 1.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float = 0.0
    mscale: float = 0.0
    mscale_all_dim: float = 0.0

    def magnitude(self, weight: float) -> float:
        """How much YaRN sharpens attention to make up for a stretched context."""
        return 1 + 0.1 * weight * math.log(max(self.factor, 1))


class Mixture(msgspec.Struct, frozen=True):
    """The layers that have experts in place of an MLP, and how tokens are routed to them."""

    layers: frozenset[int]
    num_experts: Size
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    norm_topk_prob: bool
    grouped: bool = False  # DeepSeek's routing, which the rest is for
    n_group: Size = 1
    topk_group: Size = 1
    routed_scaling_factor: float = 1.0
    n_shared_experts: int = 0

    def __post_init__(self) -> None:
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError("num_experts_per_tok is more than the number of experts")


class Latent(msgspec.Struct, frozen=True):
    """Attention over one compressed vector a token. `head_dim` is the width of its rotated part."""

    q_lora_rank: Size | None
    kv_lora_rank: Size
    qk_nope_head_dim: Size
    v_head_dim: Size
    rope_interleave: bool


class Index(msgspec.Struct, frozen=True):
    """A learned choice of the latents that a token attends to."""

    layers: tuple[int, ...]  # that have an indexer; each of the others keeps the last one's choice
    index_n_heads: Size
    index_head_dim: Size
    index_topk: Size
    rope_interleave: bool


class ModelSpec(Spec, frozen=True, kw_only=True):
    """Fields keep config.json's names where it has one."""

    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size
    max_position_embeddings: Size
    rms_norm_eps: float
    tie_word_embeddings: bool
    rope: Rope
    dtype: str
    headless: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    windows: dict[int, Size] = msgspec.field(default_factory=dict)  # of the layers that slide
    mixture: Mixture | None = None
    latent: Latent | None = None
    index: Index | None = None
    num_nextn_predict_layers: int = 0  # stored after the last layer, to draft tokens

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_key_value_heads must divide num_attention_heads")
        if self.head_dim % 2 or not self.head_dim:
            raise ValueError(f"head_dim is {self.head_dim}, but rope needs pairs of channels")

    def has_experts(self, layer: int) -> bool:
        return self.mixture is not None and layer in self.mixture.layers

    def cache(self, layer: int) -> Paged:
        return Paged(
            layer=layer,
            heads=self.num_key_value_heads,
            head_dim=self.head_dim + (self.latent.kv_lora_rank if self.latent else 0),
            query_heads=self.num_attention_heads,
            parts=1 if self.latent else 2,
            window=self.windows.get(layer, 0),
            chosen=self.index.index_topk if self.index else 0,
        )

    def labels(self) -> dict[int, Labels]:
        """The indexers' caches, by their index in `ModelInfo.caches`."""
        if self.index is None:
            return {}
        dim = self.index.index_head_dim
        return {
            index: Labels(layer=layer, heads=1, head_dim=dim, query_heads=self.num_attention_heads)
            for index, layer in enumerate(self.index.layers, self.num_hidden_layers)
        }

    def layer_info(self, layer: int) -> LayerInfo:
        attention = 2 * (self.num_attention_heads + self.num_key_value_heads) * self.head_dim
        width = self.intermediate_size
        active = width
        routed = 0
        if self.mixture and self.has_experts(layer):
            each = self.mixture.moe_intermediate_size
            routed = each * self.mixture.num_experts
            width = routed + each * self.mixture.n_shared_experts
            active = each * (self.mixture.num_experts_per_tok + self.mixture.n_shared_experts)
        return LayerInfo(
            parameters=(attention + 3 * width) * self.hidden_size,
            active_parameters=(attention + 3 * active) * self.hidden_size,
            expert_parameters=3 * routed * self.hidden_size,
        )

    def info(self) -> ModelInfo:
        layers = range(self.num_hidden_layers)
        return ModelInfo(
            spec=self,
            model_type=self.model_type,
            dtype=self.dtype,
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            max_positions=self.max_position_embeddings,
            headless=self.headless,
            tied=self.tie_word_embeddings,
            layers=tuple(map(self.layer_info, layers)),
            caches=(*map(self.cache, layers), *self.labels().values()),
            cuts=tuple((self.index.layers if self.index else layers)[1:]),
        )
