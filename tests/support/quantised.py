"""Tiny checkpoints in each published format, each with a dequantised twin for transformers."""

import functools
import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from tests.support import tiny_models
from tests.support.quantised_formats import CONFIG, FORMATS, STACKS
from tests.support.rewrites import FILE

# Groups of 32 divide these widths, and two or three ranks cut them inside a group.
_DENSE = {"num_hidden_layers": 2, "intermediate_size": 160}
_HEADS = {"head_dim": 24}
_EXPERTS = {"moe_intermediate_size": 32}
_DELTA_RULE = {"linear_value_head_dim": 24, "shared_expert_intermediate_size": 96}
_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "v_head_dim": 24}
NATIVE = {
    "llama": _DENSE | _HEADS,
    "qwen2": _DENSE | {"tie_word_embeddings": True},
    "mixtral": _DENSE | _HEADS | {"intermediate_size": 32, "num_local_experts": 4},
    "qwen3_moe": _DENSE | _EXPERTS | {"num_experts": 5, "mlp_only_layers": [0]},
    "deepseek_v3": _DENSE | _EXPERTS | _LATENT,
}
_HOSTED = {
    "gemma3_text": _DENSE,
    "glm4_moe": _DENSE | _EXPERTS,
    "gpt_oss": {"num_hidden_layers": 2, "intermediate_size": 96, "num_local_experts": 4},
    "nemotron_h": _EXPERTS | {"intermediate_size": 160, "moe_shared_expert_intermediate_size": 96},
    "phi3": _DENSE,
    "qwen3_5_moe": _EXPERTS | _DELTA_RULE,
    "qwen3_next": _EXPERTS | _DELTA_RULE | {"intermediate_size": 160},
}
_SIZES = NATIVE | _HOSTED
_PARTS = [
    *["qweight", "qzeros", "scales", "g_idx", "blocks"],
    *["weight", "weight_packed", "weight_shape", "weight_zero_point", "weight_g_idx"],
    *["weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale"],
]
_NOT_LINEAR = r"embed"
USUALLY_LEFT_OUT = r"lm_head|\.gate$|router|shared_expert_gate|visual|vision"


class Pair(NamedTuple):
    folder: str
    twin: str  # the same model, dequantised and in fp32


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="quantised-")


def new_folder():
    """It lasts as long as this process."""
    return Path(tempfile.mkdtemp(dir=_scratch().name))


@functools.cache
def original(model_type, **options):
    """A model in fp32 whose widths suit every format. `options` are `tiny_models.build`'s."""
    return tiny_models.build(model_type, new_folder(), **_SIZES.get(model_type, {}) | options)


@functools.cache
def quantised(model_type, format, left_out=USUALLY_LEFT_OUT, seed=0, **changes):
    return convert(original(model_type, seed=seed, **changes), format, left_out, seed)


def convert(source, format, left_out=USUALLY_LEFT_OUT, seed=0):
    """Any checkpoint in one file, less the modules in whose names the pattern `left_out` is found.

    A matrix whose shape does not suit the format is left out too.
    """
    published = FORMATS[format]
    torch.manual_seed(seed)
    stored = {}
    patterns = {}
    skipped = []
    for name, weight in load_file(Path(source, FILE)).items():
        module = name.removesuffix(".weight")
        is_linear = weight.dim() == 2 and module != name and not re.search(_NOT_LINEAR, name)
        pattern = published.pattern_of(module)
        if pattern is None or not (is_linear or pattern == STACKS):
            continue
        scheme = published.schemes[pattern]
        if re.search(left_out, module) or not scheme.fits(*weight.shape[-2:]):
            skipped.append(module)
            continue
        patterns[module] = pattern
        for part, tensor in scheme.write(weight.float()).items():
            stored[_stored_name(name, part)] = tensor.contiguous()
    return assemble(source, format, stored, published.declare(patterns, skipped))


def assemble(source, format, quantised_tensors, declarations):
    """The checkpoint `source`, with these tensors for the matrices that they stand for."""
    published = FORMATS[format]
    stored = dict(quantised_tensors)
    dequantised = {}
    for name, weight in load_file(Path(source, FILE)).items():
        if parts := parts_of(name, quantised_tensors):
            scheme = published.schemes[published.pattern_of(name.removesuffix(".weight"))]
            dequantised[name] = scheme.read(parts).contiguous()
        else:
            stored[name] = weight.to(getattr(torch, published.dtype))
            dequantised[name] = stored[name].float()

    config = json.loads(Path(source, CONFIG).read_text())
    twin = _save(source, dequantised, {CONFIG: _with_dtype(config, "float32")})
    config = _with_dtype(config, published.dtype)
    if CONFIG in declarations:
        config["quantization_config"] = declarations[CONFIG]
    return Pair(_save(source, stored, declarations | {CONFIG: config}), twin)


def parts_of(name, tensors):
    """Those of the quantised `tensors` that stand for the matrix `name`, by their last parts."""
    names = {part: _stored_name(name, part) for part in _PARTS}
    return {part: tensors[stored] for part, stored in names.items() if stored in tensors}


def _stored_name(name, part):
    """A stack is a parameter and no module, so its parts cannot be its children."""
    if name.endswith(".weight"):
        return name.removesuffix("weight") + part
    return {"weight": name, "weight_scale_inv": f"{name}_scale_inv"}.get(part, f"{name}_{part}")


def _with_dtype(config, dtype):
    changed = config | {"dtype": dtype}
    if "text_config" in config:
        changed["text_config"] = _with_dtype(config["text_config"], dtype)
    return changed


def _save(source, tensors, files):
    folder = new_folder()
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns(FILE), dirs_exist_ok=True)
    save_file(tensors, folder / FILE, {"format": "pt"})
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return str(folder)
