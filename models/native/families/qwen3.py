"""Qwen3: a Qwen2 that norms each head's query and key."""

from typing import Any

from hocket.models.native.families.qwen2 import Qwen2Config
from hocket.models.native.spec import Size


class Qwen3Config(Qwen2Config, kw_only=True):
    head_dim: Size | None = 128
    attention_bias: bool | None = False

    def differences(self) -> dict[str, Any]:
        return super().differences() | {
            "qk_norm": True,
            "qkv_bias": bool(self.attention_bias),
            "output_bias": bool(self.attention_bias),
        }
