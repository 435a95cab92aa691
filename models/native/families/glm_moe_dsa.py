"""GLM-5: DeepSeek-V3.2's design, in which a layer may keep the choice of the indexer before it."""

from collections.abc import Sequence
from typing import ClassVar, Literal

from hocket.models.native.families.deepseek_v32 import DeepseekV32Config
from hocket.models.native.spec import Size

IndexerType = Literal["full", "shared"]
_LETTERS = {"F": "full", "S": "shared"}


class GlmMoeDsaConfig(DeepseekV32Config, kw_only=True):
    interleaves_index: ClassVar[bool] = True

    vocab_size: Size = 154880
    hidden_size: Size = 6144
    intermediate_size: Size = 12288
    num_hidden_layers: Size = 78
    num_attention_heads: Size = 64
    max_position_embeddings: Size = 202752
    rms_norm_eps: float = 1e-5
    q_lora_rank: Size | None = 2048
    qk_nope_head_dim: Size = 192
    v_head_dim: Size = 256
    n_group: Size = 1
    topk_group: Size = 1
    index_n_heads: Size = 32

    # Three ways to say which layers have an indexer. The first that is given counts.
    indexer_types: list[IndexerType] | None = None
    index_topk_pattern: str | list[IndexerType] | None = None
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2

    def indexer_layers(self) -> Sequence[int]:
        types: Sequence[str] | None = self.indexer_types or self.index_topk_pattern
        if isinstance(types, str):
            if set(types) - _LETTERS.keys():
                raise ValueError("index_topk_pattern may have only the letters F and S")
            types = [_LETTERS[letter] for letter in types]
        if types is None:
            period = max(self.index_topk_freq, 1)
            first = self.index_skip_topk_offset - 1
            layers = [i for i in range(self.num_hidden_layers) if max(i - first, 0) % period == 0]
        else:
            layers = self.layers_of_type("indexer_types", types, "full")
        if 0 not in layers:
            raise ValueError("its first layer has no indexer, and none before it to share")
        return layers
