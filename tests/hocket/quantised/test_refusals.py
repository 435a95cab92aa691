"""What cannot be read rightly is refused at the start, with its name."""

import json
from pathlib import Path

import pytest
import torch

from hocket import CheckpointError
from tests.support.checkpoints import edited
from tests.support.engines import running
from tests.support.loading import load
from tests.support.quantised import quantised
from tests.support.rewrites import with_tensors

DOWN = "model.layers.1.mlp.down_proj"


def redeclared(format, folder, **changes):
    source = quantised("llama", format).folder
    declared = json.loads(Path(source, "config.json").read_text())["quantization_config"]
    return edited(source, folder, quantization_config=declared | changes)


@pytest.mark.parametrize(
    ("format", "changes", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ("awq", {"version": "gemv"}, "gemv"),
        ("gptq", {"bits": 3}, "3 bits"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("fp8_block", {"fmt": "e5m2"}, "e5m2"),
        ("compressed_int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ("compressed_int4", {"transform_config": {"config_groups": {"R1": {}}}}, "transform"),
        ("modelopt_nvfp4", {"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
    ],
)
async def test_a_format_that_is_not_read_is_named(tmp_path, format, changes, message):
    with pytest.raises(CheckpointError, match=message):
        async with running(redeclared(format, tmp_path, **changes)):
            pass


@pytest.mark.parametrize(
    ("format", "changes"),
    [
        ("awq", {"group_size": 16}),
        ("awq", {"quant_method": "gptq"}),
        ("gptq", {"bits": 8}),
        ("gptq", {"quant_method": "awq"}),
        ("fp8_block", {"weight_block_size": [64, 64]}),
        ("fp8_block", {"weight_block_size": None}),
        ("modelopt_nvfp4", {"quant_algo": "FP8"}),
    ],
)
def test_tensors_that_contradict_their_config_are_named(tmp_path, format, changes):
    with pytest.raises(CheckpointError, match=r"model\.layers\.\d"):
        load(redeclared(format, tmp_path, **changes))


@pytest.mark.parametrize("format", ["awq", "fp8_tensor", "compressed_int8_channel"])
def test_quantised_tensors_are_never_read_as_plain_ones(tmp_path, format):
    undeclared = edited(quantised("llama", format).folder, tmp_path, drop=["quantization_config"])
    with pytest.raises(CheckpointError, match=r"model\.layers\.\d"):
        load(undeclared)


def without_a_row(tensor):
    return tensor[:-1].clone()


def with_nan(tensor):
    values = tensor.float()
    values.view(-1)[-1] = torch.nan
    return values.to(tensor.dtype)


@pytest.mark.parametrize(
    ("format", "part", "damage"),
    [
        ("fp8_block", "weight_scale_inv", None),
        ("fp8_block", "weight_scale_inv", without_a_row),
        ("fp8_block", "weight_scale_inv", with_nan),
        ("fp8_block", "weight", with_nan),
        ("fp8_block", "weight", torch.Tensor.bfloat16),
        ("compressed_int8_asymmetric", "weight_zero_point", None),
        ("compressed_int4_asymmetric", "weight_zero_point", None),
        ("compressed_int4_actorder", "weight_g_idx", None),
        ("compressed_nvfp4", "weight_global_scale", torch.zeros_like),
        ("compressed_nvfp4", "weight_scale", lambda scales: scales.view(torch.uint8)),
        ("modelopt_nvfp4", "weight_scale_2", None),
        ("modelopt_nvfp4", "weight_scale", with_nan),
        ("awq", "qzeros", None),
        ("awq", "qweight", without_a_row),
        ("gptq_desc_act", "g_idx", None),
        ("gptq_desc_act", "g_idx", torch.zeros_like),
    ],
)
def test_a_lost_or_damaged_part_is_named(tmp_path, format, part, damage):
    def change(tensors):
        whole = tensors.pop(f"{DOWN}.{part}")
        if damage:
            tensors[f"{DOWN}.{part}"] = damage(whole)

    folder = with_tensors(edited(quantised("llama", format).folder, tmp_path), change)
    with pytest.raises(CheckpointError, match=DOWN):
        load(folder)


async def test_a_quantised_checkpoint_is_not_quantised_again():
    with pytest.raises(CheckpointError, match=r"int8.*awq"):
        async with running(quantised("llama", "awq").folder, quantization="int8"):
            pass
