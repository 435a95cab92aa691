"""Llama, and the many models that are saved as one."""

from typing import Any

from hocket.models.native.config import DecoderConfig


class LlamaConfig(DecoderConfig, kw_only=True):
    attention_bias: bool | None = False
    mlp_bias: bool | None = False

    def differences(self) -> dict[str, Any]:
        return {
            "qkv_bias": bool(self.attention_bias),
            "output_bias": bool(self.attention_bias),
            "mlp_bias": bool(self.mlp_bias),
        }
