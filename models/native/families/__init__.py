"""The families that Hocket's own decoder runs, a file each."""

from typing import Any

import msgspec

from hocket.models.native.config import DecoderConfig
from hocket.models.native.families.deepseek_v3 import DeepseekV3Config
from hocket.models.native.families.deepseek_v32 import DeepseekV32Config
from hocket.models.native.families.glm_moe_dsa import GlmMoeDsaConfig
from hocket.models.native.families.llama import LlamaConfig
from hocket.models.native.families.mistral import MistralConfig
from hocket.models.native.families.mixtral import MixtralConfig
from hocket.models.native.families.multimodal import WRAPPERS, text_model
from hocket.models.native.families.qwen2 import Qwen2Config
from hocket.models.native.families.qwen3 import Qwen3Config
from hocket.models.native.families.qwen3_moe import Qwen3MoeConfig
from hocket.models.native.spec import ModelSpec

FAMILIES: dict[str, type[DecoderConfig]] = {
    "deepseek_v3": DeepseekV3Config,
    "deepseek_v32": DeepseekV32Config,
    "glm_moe_dsa": GlmMoeDsaConfig,
    "kimi_k2": DeepseekV3Config,
    "llama": LlamaConfig,
    "mistral": MistralConfig,
    "mixtral": MixtralConfig,
    "qwen2": Qwen2Config,
    "qwen3": Qwen3Config,
    "qwen3_moe": Qwen3MoeConfig,
}


def is_family_class(name: str) -> bool:
    """Whether a class of this name, such as `LlamaForCausalLM`, is a native family's."""
    family = name.partition("For")[0].lower()
    return family in {model_type.replace("_", "") for model_type in [*FAMILIES, *WRAPPERS]}


def read_spec(config: dict[str, Any]) -> ModelSpec:
    """`NotImplementedError` names what the native decoder lacks for this config.json."""
    config = text_model(config)
    family = FAMILIES.get(config["model_type"])
    if family is None:
        raise NotImplementedError(f"the model type {config['model_type']!r}")
    return msgspec.convert(config, family, strict=False).spec()
