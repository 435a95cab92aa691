"""Multimodal models that, given text alone, compute only their text model and a plain head."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Wrapper:
    """What transformers assumes where config.json is silent."""

    text_type: str
    tied: bool = False
    tied_if_text_is: bool = False  # The others ignore their text config's `tie_word_embeddings`.


WRAPPERS = {
    "deepseek_vl": Wrapper("llama", tied=True),
    "got_ocr2": Wrapper("qwen2", tied=True),
    "idefics2": Wrapper("mistral"),
    "idefics3": Wrapper("llama"),
    "internvl": Wrapper("qwen2", tied=True),
    "kimi_k25": Wrapper("deepseek_v3", tied=True),
    "llava": Wrapper("llama", tied_if_text_is=True),
    "llava_next": Wrapper("llama"),
    "llava_next_video": Wrapper("llama", tied_if_text_is=True),
    "llava_onevision": Wrapper("qwen2", tied_if_text_is=True),
    "mistral3": Wrapper("mistral", tied=True),
    "smolvlm": Wrapper("llama"),
    "video_llava": Wrapper("llama"),
    "vipllava": Wrapper("llama"),
}


def text_model(config: dict[str, Any]) -> dict[str, Any]:
    """The config of a known wrapper's text model, as it runs there. Any other is returned whole."""
    wrapper = WRAPPERS.get(config["model_type"])
    if wrapper is None or not isinstance(config.get("text_config"), dict):
        return config
    text = {"model_type": wrapper.text_type} | config["text_config"]
    tied = config.get("tie_word_embeddings", wrapper.tied)
    if wrapper.tied_if_text_is:
        tied = tied or text.get("tie_word_embeddings")
    text["tie_word_embeddings"] = tied
    if dtype := config.get("dtype") or config.get("torch_dtype"):
        text["dtype"] = dtype
    if text["model_type"] == "mistral":  # Only at the top do `layer_types` make it a Ministral.
        text["layer_types"] = None
    return text
