"""Tiny vision-language checkpoints, pictures for them, and what transformers makes of both."""

import base64
import functools
import io
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.image_utils import load_image

from hocket import SamplingParams
from tests.support import reference, tiny_models
from tests.support.checkpoints import BOS, EOS, byte_level
from tests.support.tiny_configs import tiny_config

TYPES = ["gemma3", "idefics3", "qwen2_5_vl", "qwen2_vl", "qwen3_5", "qwen3_vl", "smolvlm"]
EXPERT_TYPES = ["qwen3_5_moe", "qwen3_vl_moe"]
_VOCAB = 272
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}\n"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
_SIGLIP = {"image_size": 32, "patch_size": 4, "num_hidden_layers": 2}
_QWEN = {"depth": 3, "patch_size": 4, "num_heads": 4, "intermediate_size": 80}
_QWEN_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]


def _gemma(config):
    config.mm_tokens_per_image = 16
    config.vision_config.update(_SIGLIP | {"vision_use_head": False})
    config.image_token_id = 258
    names = {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
    images = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    return names, "<boi>", images, {"image_seq_length": 16}


def _idefics(config):
    config.scale_factor = 2
    config.vision_config.update(_SIGLIP)
    config.image_token_id = 258
    tokens = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
    family = "SmolVLM" if config.model_type == "smolvlm" else "Idefics3"
    images = getattr(transformers, f"{family}ImageProcessorPil")(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    )
    return tokens, "<image>", images, {"image_seq_len": 16}


def _qwen(config):
    vision = config.vision_config
    vision.update(_QWEN)
    if config.model_type == "qwen2_5_vl":
        vision.update({"window_size": 16, "fullatt_block_indexes": [1]})
    if "qwen3" in config.model_type:
        vision.num_position_embeddings = 16
    if "qwen3_vl" in config.model_type:
        vision.deepstack_visual_indexes = [0, 1, 2]
    text = config.text_config
    pairs = getattr(text, "head_dim", 16) // 2
    text.rope_parameters["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    if "qwen3_5" in config.model_type:
        text.rope_parameters |= {"partial_rotary_factor": 0.5, "mrope_section": [2, 2, 2]}
    text.rope_parameters["rope_theta"] = 100.0  # So that every section turns.
    config.update({"image_token_id": 258, "video_token_id": 259, "vision_start_token_id": 260})
    size = {"shortest_edge": 64, "longest_edge": 48 * 48}
    images = transformers.Qwen2VLImageProcessorPil(patch_size=4, size=size)
    return _QWEN_TOKENS, "<|vision_start|><|image_pad|><|vision_end|>", images, {}


@functools.cache
def checkpoint(model_type, seed=0):
    folder = Path(tempfile.mkdtemp(dir=tiny_models.scratch()))
    config = tiny_config(model_type, vocab_size=_VOCAB)
    prepare = {"gemma3": _gemma, "idefics3": _idefics, "smolvlm": _idefics}.get(model_type, _qwen)
    tokens, placeholder, images, options = prepare(config)
    torch.manual_seed(seed)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    tiny_models.scramble(model)
    model.generation_config = transformers.GenerationConfig(bos_token_id=BOS, eos_token_id=EOS)
    model.save_pretrained(folder)

    backend = byte_level()
    backend.add_special_tokens(list(tokens.values()) if isinstance(tokens, dict) else tokens)
    backend.add_tokens([f"<spare{i}>" for i in range(_VOCAB - backend.get_vocab_size())])
    backend.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "TokenizersBackend"}
    if isinstance(tokens, dict):
        settings["extra_special_tokens"] = tokens
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    template = {"chat_template": _TEMPLATE.replace("IMAGE", placeholder)}
    (folder / "chat_template.json").write_text(json.dumps(template))
    images.save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(options))
    return str(folder)


def picture(width=50, height=30, seed=0):
    noise = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    return Image.fromarray(noise)


def file_of(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(given):
    data = given if isinstance(given, bytes) else file_of(given)
    return "data:image/png;base64," + base64.b64encode(data).decode()


def asking(*parts):
    """A chat of one message. A part is a text, a picture, a file's bytes, or a URL in a list."""

    def part(given):
        if isinstance(given, str):
            return {"type": "text", "text": given}
        url = given[0] if isinstance(given, list) else data_url(given)
        return {"type": "image_url", "image_url": {"url": url}}

    return [{"role": "user", "content": [part(given) for given in parts]}]


@functools.cache
def _processor(folder):
    """Qwen's would need torchvision for its videos."""
    whole = transformers.PROCESSOR_MAPPING[type(transformers.AutoConfig.from_pretrained(folder))]
    if whole.__name__ == "SmolVLMProcessor":  # It cannot be made without its part for videos.
        whole = transformers.Idefics3Processor
    parts = classmethod(lambda _: ["image_processor", "tokenizer"])
    return type(whole.__name__, (whole,), {"get_attributes": parts}).from_pretrained(folder)


def inputs_of(folder, messages):
    """Through transformers' loader, template and processor."""
    processor = _processor(folder)
    images = []
    shown = []
    for message in messages:
        content = message["content"]
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        images += [load_image(part["image_url"]["url"]) for part in parts if "image_url" in part]
        parts = [{"type": "image"} if "image_url" in part else part for part in parts]
        shown.append(message | {"content": parts})
    text = processor.apply_chat_template(shown, add_generation_prompt=True)
    options = {"add_special_tokens": False, "return_tensors": "pt"}
    return dict(processor(images=[images] if images else None, text=[text], **options))


@torch.no_grad()
def assert_exact(folder, messages, result, tolerance=1e-3):
    """A reply has transformers' prompt, and its logprobs."""
    inputs = inputs_of(folder, messages)
    prompt = inputs["input_ids"][0].tolist()
    assert result.prompt_token_ids == prompt
    del inputs["attention_mask"]
    ids = prompt + result.token_ids[:-1]
    inputs["input_ids"] = torch.tensor([ids])
    for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(ids) - len(prompt)))
    expected = reference.model(folder)(**inputs, use_cache=False).logits[0].log_softmax(1)
    entries = dict(enumerate(result.logprobs, len(prompt) - 1))
    entries |= dict(enumerate((result.prompt_logprobs or [])[1:]))
    for row, entry in entries.items():
        for token, logprob in (entry.top | {entry.token_id: entry.logprob}).items():
            assert abs(logprob - expected[row, token]) < tolerance, (row, len(prompt))


def scored(max_tokens, **params):
    """An image's token in a reply would have transformers look for one more image."""
    bans = dict.fromkeys(range(258, _VOCAB), -100)
    given = {"temperature": 0, "ignore_eos": True, "logprobs": 3, "logit_bias": bans}
    return SamplingParams(max_tokens=max_tokens, **given | params)
