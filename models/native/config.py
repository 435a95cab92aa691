"""The keys of config.json that every native family has, and how they become a `ModelSpec`.

transformers' own config classes import torch, which would cost every driver seconds and hundreds
of megabytes. A test holds the defaults here, and those of each family, to theirs.
"""

from collections.abc import Sequence
from typing import Any

import msgspec

from hocket.models.model import weights_dtype
from hocket.models.native.spec import ModelSpec, Rope, Size

_SILU = ("silu", "swish")
_ROPE_NEEDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
}


class DecoderConfig(msgspec.Struct, kw_only=True):
    """A family declares the other keys that its code in transformers reads, and ignores the rest.

    `NotImplementedError` says that only transformers' code can run a config, and `ValueError`
    that the config is broken.
    """

    model_type: str
    vocab_size: Size = 32000
    hidden_size: Size = 4096
    intermediate_size: Size = 11008
    num_hidden_layers: Size = 32
    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    max_position_embeddings: Size = 2048
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool | None = False
    per_layer_config: dict[str, Any] | None = None
    num_mtp_layers: int | None = None
    num_nextn_predict_layers: int | None = None  # another name for it
    dtype: Any = None
    torch_dtype: Any = None
    rope_parameters: dict[str, Any] | None = None
    # The older spelling of `rope_parameters`.
    rope_scaling: dict[str, Any] | None = None
    rope_theta: float | None = 10000.0
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: Size | None = None

    def differences(self) -> dict[str, Any]:
        """The fields of `ModelSpec` in which the family departs from a plain decoder."""
        return {}

    def spec(self) -> ModelSpec:
        if self.hidden_act not in _SILU:
            raise NotImplementedError(f"the activation {self.hidden_act!r}")
        if self.per_layer_config:
            raise NotImplementedError("per_layer_config")
        rope = self._rope()
        draft_layers = self.num_nextn_predict_layers
        if draft_layers is None:
            draft_layers = self.num_mtp_layers or 0
        plain: dict[str, Any] = {
            "model_type": self.model_type,
            "vocab_size": self.vocab_size,
            "hidden_size": self.hidden_size,
            "intermediate_size": self.intermediate_size,
            "num_hidden_layers": self.num_hidden_layers,
            "num_attention_heads": self.num_attention_heads,
            "num_key_value_heads": self.num_key_value_heads or self.num_attention_heads,
            "head_dim": self.head_dim or self.hidden_size // self.num_attention_heads,
            "max_position_embeddings": self._max_positions(rope),
            "rms_norm_eps": self.rms_norm_eps,
            "tie_word_embeddings": bool(self.tie_word_embeddings),
            "num_nextn_predict_layers": draft_layers,
            "rope": rope,
            "dtype": weights_dtype(self.dtype or self.torch_dtype),
        }
        return ModelSpec(**plain | self.differences())

    def windows(self, layer_types: list[str], window: int | None) -> dict[int, int]:
        """For a family whose `layer_types` says which layers slide."""
        if len(layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")
        if unknown := set(layer_types) - {"full_attention", "sliding_attention"}:
            raise NotImplementedError(f"the layer type {min(unknown)!r}")
        sliding = [layer for layer, kind in enumerate(layer_types) if kind == "sliding_attention"]
        return _windows(sliding, window)

    def windows_from(self, first_layer: int, window: int | None) -> dict[int, int]:
        return _windows(range(max(first_layer, 0), self.num_hidden_layers), window)

    def _rope(self) -> Rope:
        given = self.rope_scaling or self.rope_parameters or {}
        if any(isinstance(value, dict) for value in given.values()):
            raise NotImplementedError("rope settings that differ by layer type")
        rope = {
            "rope_type": given.get("type", "default"),
            "rope_theta": self.rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor,
        }
        rope |= {key: value for key, value in given.items() if value is not None}
        rope_type = rope["rope_type"]
        if rope_type not in _ROPE_NEEDS:
            raise NotImplementedError(f"the rope type {rope_type!r}")
        if rope["partial_rotary_factor"] not in (None, 1):
            raise NotImplementedError("partial_rotary_factor")
        if rope_type == "yarn" and "factor" in given and given["factor"] is None:
            raise NotImplementedError("YaRN with no factor")
        for key in _ROPE_NEEDS[rope_type]:
            if key not in rope:
                raise ValueError(f"the rope type {rope_type!r} needs {key}")
        if rope_type in ("llama3", "yarn"):
            rope["original_max_position_embeddings"] = (
                self.original_max_position_embeddings
                or rope.get("original_max_position_embeddings")
                or self.max_position_embeddings
            )
        return msgspec.convert(rope, Rope, strict=False)

    def _max_positions(self, rope: Rope) -> int:
        if rope.rope_type != "yarn":
            return self.max_position_embeddings
        # Users add YaRN to a config, and leave the old length there.
        stretched = int(rope.factor * rope.original_max_position_embeddings)
        return max(stretched, self.max_position_embeddings)


def _windows(layers: Sequence[int], window: int | None) -> dict[int, int]:
    if window is None or not layers:
        return {}
    if window <= 0:
        raise ValueError(f"sliding_window is {window}, so a token would attend to nothing")
    return dict.fromkeys(layers, window)
