"""Qwen2 and Qwen2.5: biased queries, keys and values, and a sliding window in some layers."""

from typing import Any

from hocket.models.native.config import DecoderConfig
from hocket.models.native.spec import Size


class Qwen2Config(DecoderConfig, kw_only=True):
    vocab_size: Size = 151936
    intermediate_size: Size = 22016
    num_key_value_heads: Size | None = 32
    max_position_embeddings: Size = 32768
    use_sliding_window: bool | None = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28  # the first layer that slides, where there are no `layer_types`
    layer_types: list[str] | None = None

    def differences(self) -> dict[str, Any]:
        return {"qkv_bias": True, "windows": self._windows()}

    def _windows(self) -> dict[int, int]:
        if not self.use_sliding_window:
            return {}
        if self.layer_types:
            return self.windows(self.layer_types, self.sliding_window)
        return self.windows_from(self.max_window_layers, self.sliding_window)
