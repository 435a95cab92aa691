"""Builds transformers' module for an encoder, an encoder-decoder or a tower, with no weights."""

import json
import re
from typing import Any

import torch
import transformers
from torch import nn

from hocket.models.encoders import attention
from hocket.models.encoders.families import ENCODERS, architecture
from hocket.models.hosted.build import choose_hooks, without_weights
from hocket.models.hosted.config import read_config
from hocket.models.hosted.spec import HostedSpec

_EMBEDS = re.compile(r"^$|Model$|ForMaskedLM$|ForPreTraining$")
_GENERATES = re.compile(r"^$|(ForConditionalGeneration|WithLMHeadModel)$")
_PRETRAINING_HEADS = r"^(cls|lm_head)\."


def build_encoder(spec: HostedSpec, tied: bool = True) -> Any:
    """With `tied` False, a head is a parameter of its own whatever the config says."""
    config = read_config(spec)
    name = architecture(json.loads(spec.config))
    if config.model_type in ENCODERS:
        module = _encoder(config, name)
    elif _GENERATES.search(name):
        module = _encoder_decoder(config, tied)
    else:
        raise NotImplementedError(f"the architecture {name} does not generate text")
    choose_hooks(module, attention.NAME)
    return module


def build_with_tower(config: str) -> Any:
    read = read_config(HostedSpec(config=config))
    module = without_weights(transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(read)], read)
    choose_hooks(module, attention.NAME)
    return module


def _encoder(config: Any, name: str) -> Any:
    if name.endswith("ForSequenceClassification"):
        if config.num_labels != 1:
            raise NotImplementedError(f"it has {config.num_labels} labels, and a reranker has one")
        classes = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        return without_weights(classes[type(config)], config)
    if not _EMBEDS.search(name):
        raise NotImplementedError(f"the architecture {name} neither embeds nor reranks")
    module = without_weights(transformers.MODEL_MAPPING[type(config)], config)
    module._keys_to_ignore_on_load_unexpected = [_PRETRAINING_HEADS]
    return module


def _encoder_decoder(config: Any, tied: bool) -> Any:
    is_speech = config.model_type == "whisper"
    mapping = "SPEECH_SEQ_2_SEQ" if is_speech else "SEQ_TO_SEQ_CAUSAL_LM"
    classes = getattr(transformers, f"MODEL_FOR_{mapping}_MAPPING")
    module = without_weights(classes[type(config)], config)
    # transformers would untie the encoder's and the decoder's embeddings along with the head.
    shared = module.get_input_embeddings().weight
    module.get_decoder().embed_tokens.weight = shared
    if not is_speech:
        module.get_encoder().embed_tokens.weight = shared
    own = nn.Parameter(torch.empty_like(shared), requires_grad=False)
    module.get_output_embeddings().weight = shared if tied and config.tie_word_embeddings else own
    return module
