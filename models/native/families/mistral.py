"""Mistral: a Llama with a sliding window, and no biases."""

from typing import Any

from hocket.models.native.config import DecoderConfig
from hocket.models.native.spec import Size


class MistralConfig(DecoderConfig, kw_only=True):
    intermediate_size: Size = 14336
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
    sliding_window: int | None = 4096
    layer_types: list[str] | None = None  # With these, transformers loads it as a Ministral.

    def differences(self) -> dict[str, Any]:
        if self.layer_types:
            return {"windows": self.windows(self.layer_types, self.sliding_window)}
        return {"windows": self.windows_from(0, self.sliding_window)}
