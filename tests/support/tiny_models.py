"""A tiny random checkpoint of any causal `model_type`, on which a wrong implementation shows."""

import functools
import tempfile
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.support.checkpoints import BOS, EOS, save_tokenizer
from tests.support.tiny_configs import tiny_config

CAUSAL_TYPES = list(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
# Between them they have every kind of cache, of expert layer and of fused projection.
MAIN_TYPES = [
    "gemma3_text",
    "gemma4_text",
    "glm4_moe",
    "gpt_oss",
    "granitemoe",
    "ministral3",
    "nemotron_h",
    "phi3",
    "qwen3_5_moe_text",
    "qwen3_5_text",
    "qwen3_next",
]
MULTIMODAL_TYPES = [
    "gemma3",
    "gemma4",
    "idefics3",
    "llama4",
    "llava",
    "mistral3",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_vl",
]
_MAX_PARAMETERS = 30_000_000


def auto_class(config):
    """A multimodal type is built whole, as its checkpoints are published."""
    if config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="tiny-models-")


def scratch():
    """A folder that lasts as long as this process."""
    return _scratch().name


@functools.cache
def checkpoint(model_type, **options):
    """The folder of `build`'s checkpoint, which lasts as long as this process."""
    return build(model_type, tempfile.mkdtemp(dir=scratch()), **options)


def build(model_type, folder, seed=0, noise=0, **changes):
    """With `noise` it is a near copy, whose drafts are sometimes right."""
    config = tiny_config(model_type, **changes)
    with torch.device("meta"):
        size = auto_class(config).from_config(config).num_parameters()
    if size > _MAX_PARAMETERS:
        raise ValueError(f"a shrunken {model_type} still has {size:,} parameters")

    torch.manual_seed(seed)
    model = auto_class(config).from_config(config, dtype=torch.float32)
    scramble(model)
    if noise:
        for weight in model.parameters():
            weight.data += noise * torch.randn_like(weight)
    model.generation_config = transformers.GenerationConfig(bos_token_id=BOS, eos_token_id=EOS)
    model.save_pretrained(folder)
    save_tokenizer(Path(folder))
    return str(folder)


def scramble(model):
    for name, weight in model.state_dict().items():
        if weight.is_floating_point():
            weight.copy_(_scrambled(name, weight))


def _scrambled(name, weight):
    """As transformers initialises them, most weights could be lost or swapped unnoticed."""
    random = torch.randn_like(weight)
    if name.endswith(("_decay", "slope_rate")):  # MiniMax's tables, which must agree.
        return weight
    if name.endswith("A_log"):  # A recurrence must remember for tens of tokens.
        return 0.5 * random - 3
    if name.endswith(("dt_bias", "dt_proj.bias")):
        return 0.5 * random - 0.5
    if name.endswith(("sinks", "sink_bias")):  # A sink must draw as much as several keys.
        return random + 2
    if weight.dim() <= 1:  # norms, biases and scales
        return weight + 0.2 * random
    if weight.dim() == 3 and weight.shape[1] == 1:  # a depthwise convolution
        return 0.5 * random
    return 0.15 * random
