"""Builds transformers' module for a config, with no storage for its weights."""

import threading
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import nn

from hocket.models.hosted import attention, experts, recurrences
from hocket.models.hosted.config import own_class, read_config
from hocket.models.hosted.failures import explained
from hocket.models.hosted.positions import fix_angles
from hocket.models.hosted.spec import HostedSpec

# A checkpoint with towers for pictures or sound keeps its wrapper, whose head is the exact one.
_WRAPPERS = ("MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING", "MODEL_FOR_MULTIMODAL_LM_MAPPING")
# transformers changes the process's default dtype while it builds, and then puts back what it
# found. Shards load on threads, where two builds at once could leave each other's behind.
_BUILDING = threading.Lock()


def build_module(spec: HostedSpec, tied: bool = True) -> Any:
    """Its parameters and stored buffers are on the meta device. Other buffers have their values.

    With `tied` False, the head is a parameter of its own whatever the config says.
    """
    config = read_config(spec)
    model_class = _model_class(spec, config)
    if model_class.config_class is type(config.get_text_config()):
        config = config.get_text_config()
    if not tied:
        for each in config, config.get_text_config():
            each.tie_word_embeddings = False
    module = without_weights(model_class, config)
    fix_angles(module)
    experts.hook_llama4(module)
    recurrences.install(module)
    choose_hooks(module, attention.UNMASKED)
    return module


def without_weights(model_class: Any, config: Any) -> Any:
    """In fp32 whatever the checkpoint stores, so that no buffer is rounded."""
    for each in config, config.get_text_config():
        each.dtype = torch.float32
    with _BUILDING, explained("its code cannot build a model from its config.json"):
        with torch.device("meta"):
            module = model_class._from_config(config, attn_implementation="eager")
        _compute_buffers(module)
    return module.eval().requires_grad_(False)


def choose_hooks(module: nn.Module, attention_hook: str) -> None:
    for config in _configs(module):
        config._attn_implementation = attention_hook
        config._experts_implementation = experts.NAME


def _configs(module: nn.Module) -> Iterator[Any]:
    found = (getattr(each, "config", None) for each in module.modules())
    unique = {id(each): each for each in found if isinstance(each, transformers.PreTrainedConfig)}
    yield from unique.values()


def _model_class(spec: HostedSpec, config: Any) -> Any:
    if own := own_class(spec, getattr(config, "auto_map", None), "AutoModelForCausalLM"):
        return own
    if config.is_encoder_decoder:
        raise NotImplementedError("it is an encoder-decoder, and not a T5, BART or Whisper")
    names = ["MODEL_FOR_CAUSAL_LM_MAPPING"]
    says_causal = any(name.endswith("ForCausalLM") for name in config.architectures or [])
    if config.get_text_config() is not config:
        names = [*names, *_WRAPPERS] if says_causal else [*_WRAPPERS, *names]
    for name in names:
        mapping = getattr(transformers, name, {})
        if type(config) in mapping:
            return mapping[type(config)]
    raise NotImplementedError(f"transformers has no causal language model for {config.model_type}")


def _compute_buffers(module: Any) -> None:
    """Those that no checkpoint stores, such as rope's frequencies: as `from_pretrained` does."""
    for name, buffer in list(module.named_non_persistent_buffers(remove_duplicate=False)):
        owner, _, attribute = name.rpartition(".")
        unset = torch.nan if buffer.is_floating_point() else 0
        setattr(
            module.get_submodule(owner), attribute, torch.full_like(buffer, unset, device="cpu")
        )
    for each in module.modules():
        each._is_hf_initialized = False
    module.initialize_weights()


def unset_buffers(module: Any) -> list[str]:
    """Code from before transformers 5 computes them only in a constructor, which ran on no data."""
    buffers = module.named_non_persistent_buffers()
    return [name for name, buffer in buffers if buffer.isnan().any()]
