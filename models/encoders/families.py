"""Which checkpoints have an encoder that Hocket runs. Nothing here needs torch."""

import json
import re
from contextlib import suppress
from typing import Any, Literal

from hocket.models.model import Vision
from hocket.models.weights.checkpoint import Checkpoint, CheckpointError

ENCODERS = ("bert", "roberta", "xlm-roberta")
ENCODER_DECODERS = ("bart", "t5", "whisper")

_TOWERS: dict[str, Literal["tile", "patches"]] = {
    "gemma3": "tile",
    "idefics3": "tile",
    "smolvlm": "tile",
    "qwen2_vl": "patches",
    "qwen2_5_vl": "patches",
    "qwen3_vl": "patches",
    "qwen3_vl_moe": "patches",
    "qwen3_5": "patches",
    "qwen3_5_moe": "patches",
}
_GEMMA3_TILE_ROWS = 256
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_DECODER_CLASS = re.compile(r"CausalLM|LMHeadModel")
# In a tensor's name, whether as it is stored or as the module has it.
TOWER = re.compile(
    r"(model\.)?(vision_model|vision_tower|visual|connector|multi_modal_projector)\."
)


def architecture(config: dict[str, Any]) -> str:
    declared = config.get("architectures") or [""]
    return declared if isinstance(declared, str) else declared[0]


def has_encoder(config: dict[str, Any]) -> bool:
    """These families can also be saved as a decoder alone, which is an ordinary causal model."""
    if _DECODER_CLASS.search(architecture(config)):
        return False
    if config.get("model_type") in ENCODERS:
        return not config.get("is_decoder")
    return config.get("model_type") in ENCODER_DECODERS


def find_vision(checkpoint: Checkpoint, config: dict[str, Any]) -> Vision | str:
    """Or else why the checkpoint takes no images."""
    model_type = config["model_type"]
    if model_type not in _TOWERS:
        return f"the model is a {model_type}, and images work only with {', '.join(_TOWERS)}"
    if checkpoint.files.isdisjoint(PROCESSOR_FILES):
        return f"the checkpoint has no {' or '.join(PROCESSOR_FILES)}"
    with suppress(CheckpointError):  # Dummy weights need no files, and loading names a fault.
        if not any(map(TOWER.search, checkpoint.tensor_names())):
            return "the checkpoint has no weights of a vision tower"
    span = config.get("mm_tokens_per_image", _GEMMA3_TILE_ROWS) if model_type == "gemma3" else 0
    return Vision(config=json.dumps(config), unit=_TOWERS[model_type], span=span)
