"""Random adapters that PEFT makes for a tiny checkpoint, and the models that they merge into."""

import functools
import re
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.tiny_models import scratch


class Made(NamedTuple):
    folder: str  # the adapter's
    merged: str  # a checkpoint, for tests.support.reference


def wrapped(base, seed=0, size=0.05, **settings):
    """A `PeftModel` whose factors are all random."""
    config = transformers.AutoConfig.from_pretrained(base)
    loader = getattr(transformers, config.architectures[0])
    model = loader.from_pretrained(base, dtype=torch.float32, attn_implementation="eager")
    settings = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | settings
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if ".lora_" in name:
            weight.data.normal_(0, size, generator=generator)
    return model.eval()


def make(base, seed=0, **settings):
    """`settings` are `LoraConfig`'s; by default rank 4 on all linear layers. Folders are shared."""
    folder = _folder(base, seed, repr(settings))
    made = Made(str(folder / "adapter"), str(folder / "merged"))
    if not Path(made.merged).exists():
        model = wrapped(base, seed, **settings)
        with warnings.catch_warnings(action="ignore"):
            model.save_pretrained(made.folder)
            model.merge_and_unload().save_pretrained(made.merged)
        for file in [*Path(base).glob("tokenizer*"), *Path(base).glob("generation*")]:
            shutil.copy(file, made.merged)
    return made


@functools.cache
def by_hand(base, names, rank=4):
    """Under the stored names, as older versions did: (tensors, config, merged checkpoint)."""
    merged = _folder(base, repr(names), rank)
    shutil.copytree(base, merged, dirs_exist_ok=True)
    weights = load_file(merged / "model.safetensors")
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name in filter(re.compile(names).search, weights):
        outputs, inputs = weights[name].shape
        a = 0.1 * torch.randn(rank, inputs, generator=generator)
        b = 0.1 * torch.randn(outputs, rank, generator=generator)
        weights[name] = weights[name] + 2 * b @ a
        module = "base_model.model." + name.removesuffix(".weight")
        tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    save_file(weights, merged / "model.safetensors", {"format": "pt"})
    return tensors, {"r": rank, "lora_alpha": 2 * rank}, str(merged)


@functools.cache
def _folder(*_):
    return Path(tempfile.mkdtemp(dir=scratch()))
