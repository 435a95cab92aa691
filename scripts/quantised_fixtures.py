"""Has each format's own library quantise a tiny Llama, and keeps what it wrote for the tests.

    python -m scripts.quantised_fixtures [FORMAT ...]

A file holds the quantised tensors, their declarations, and a digest of each matrix as that library
dequantises it in fp32. Besides Hocket's own requirements this needs compressed-tensors 0.17 (later
ones cannot write `weight_g_idx`), nvidia-modelopt 0.49, autoawq 0.2.9 and gptqmodel 7.7.
"""

import copy
import functools
import json
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import library_files
from tests.support.quantised import parts_of
from tests.support.quantised_formats import CONFIG, FORMATS, MODELOPT_CONFIG
from tests.support.rewrites import FILE

Matrices = dict[str, torch.Tensor]  # by module


def linear_layers(model: Any) -> dict[str, Any]:
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and name != "lm_head"
    }


def save(model: Any, folder: str, config: dict[str, Any]) -> None:
    model.config.quantization_config = config
    model.save_pretrained(folder)


# Each writer saves `model` in `folder`, and returns the dequantised matrices.


def compressed_tensors(model: Any, folder: str, format: str) -> Matrices:
    """With the groups that the tests declare for this format."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import (
        QuantizationConfig,
        apply_quantization_config,
        dequantize,
    )

    groups = FORMATS[format].declare({}, [])[CONFIG]["config_groups"]
    for group in groups.values():
        if group["format"].startswith("nvfp4"):
            group["weights"]["scale_dtype"] = "torch.float8_e4m3fn"
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    layers = linear_layers(model)
    for layer in layers.values():
        observe(layer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)

    stored = load_file(Path(folder, FILE))
    dequantised = {}
    for name, layer in layers.items():
        scheme = layer.quantization_scheme
        parts = parts_of(f"{name}.weight", stored)
        if parts["weight_scale"].is_floating_point():
            parts["weight_scale"] = parts["weight_scale"].float()
        if "weight_global_scale" in parts:  # Its compressor would round to bf16.
            shape = (layer.out_features, layer.in_features)
            dequantised[name] = dequantize(
                unpack_fp4_from_uint8(parts["weight_packed"], *shape, torch.float32),
                parts["weight_scale"],
                global_scale=parts["weight_global_scale"],
            )
        else:
            reader = BaseCompressor.get_value_from_registry(scheme.format)
            dequantised[name] = reader.decompress(parts, scheme)["weight"]
    return dequantised


def observe(layer: Any) -> None:
    """Scales from each tile's range, which llm-compressor's observers would give."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args = layer.quantization_scheme.weights
    weight = layer.weight.float()
    outputs, inputs = weight.shape
    if hasattr(layer, "weight_g_idx"):
        layer.weight_g_idx.copy_(torch.randperm(inputs) // args.group_size)
        weight = weight[:, layer.weight_g_idx.argsort()]
    global_scale = None
    if hasattr(layer, "weight_global_scale"):
        global_scale = generate_gparam(weight.min(), weight.max())
        layer.weight_global_scale.copy_(global_scale)
    rows = outputs if args.strategy == "tensor" else 1
    tile = args.block_structure or (rows, args.group_size or inputs)
    highest = torch.nn.functional.max_pool2d(weight[None], tile, ceil_mode=True)[0]
    lowest = -torch.nn.functional.max_pool2d(-weight[None], tile, ceil_mode=True)[0]
    scales, zero_points = calculate_qparams(lowest, highest, args, global_scale)
    layer.weight_scale.copy_(scales.reshape(layer.weight_scale.shape))
    layer.weight_zero_point.copy_(zero_points.reshape(layer.weight_scale.shape))
    for name in "input_scale", "input_global_scale":
        if hasattr(layer, name):
            getattr(layer, name).fill_(1)


def autoawq(model: Any, folder: str, format: str) -> Matrices:
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    (scheme,) = FORMATS[format].schemes.values()
    settings = SimpleNamespace(w_bit=4, group_size=scheme.group, zero_point=True)
    dequantised = {}
    for name, layer in linear_layers(model).items():
        rounded, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(settings, layer.weight)
        layer.weight.copy_(rounded)
        packed = WQLinear_GEMM.from_linear(
            layer, 4, scheme.group, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
        )
        model.set_submodule(name, packed)
        scales = packed.scales.float()
        dequantised[name] = dequantize_gemm(
            packed.qweight, packed.qzeros, scales, 4, scheme.group
        ).T
    save(model, folder, AwqConfig(q_group_size=scheme.group).to_transformers_dict())
    return dequantised


def gptqmodel(model: Any, folder: str, format: str) -> Matrices:
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig
    from gptqmodel.quantization.gptq import GPTQ
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    (scheme,) = FORMATS[format].schemes.values()
    settings = {
        "bits": scheme.bits,
        "group_size": scheme.group or -1,
        "sym": scheme.symmetric,
        "desc_act": scheme.desc_act,
    }
    stored_as = "gptq" if scheme.version == 1 else "gptq_v2"
    config = QuantizeConfig(
        **settings, format=stored_as, act_group_aware=False, offload_to_disk=False
    )
    dequantised = {}
    for name, layer in linear_layers(model).items():
        outputs, inputs = layer.weight.shape
        layer.weight[1].abs_()  # for zero points at both ends of their range
        layer.weight[2].abs_().neg_()
        solver = GPTQ(layer, config)
        solver.quantizer.configure(perchannel=True)
        solver.add_batch(torch.randn(1, 4 * inputs, inputs), None)
        rounded, scales, zeros, g_idx, *_ = solver.quantize()
        layer.weight.copy_(rounded)
        packed = TorchLinear(**settings, in_features=inputs, out_features=outputs)
        packed.pack_original(layer, scales, zeros, g_idx)
        in_fp32 = copy.deepcopy(packed).float()
        dequantised[name] = super(TorchLinear, in_fp32).dequantize_weight().T
        if scheme.version == 1:
            convert_gptq_v2_to_v1_format_module(packed, config)
        model.set_submodule(name, packed)
    save(model, folder, config.to_dict())
    return dequantised


def modelopt(model: Any, folder: str, format: str, recipe: str) -> Matrices:
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor

    shapes = {name: layer.weight.shape for name, layer in linear_layers(model).items()}
    tokens = torch.randint(model.config.vocab_size, (1, 32))
    mtq.quantize(model, getattr(mtq, recipe), lambda model: model(tokens))
    export_hf_checkpoint(model, export_dir=folder)

    stored = load_file(Path(folder, FILE))
    dequantised = {}
    for name, shape in shapes.items():
        parts = parts_of(f"{name}.weight", stored)
        options = {"scale": parts["weight_scale"]}
        reader = FP8QTensor
        if "NVFP4" in recipe:
            reader = NVFP4QTensor
            options |= {"double_scale": parts["weight_scale_2"], "block_sizes": {-1: 16}}
        elif "MXFP8" in recipe:
            reader = MXFP8QTensor
        else:
            options["scale"] = options["scale"].reshape(-1, 1)
        dequantised[name] = reader(shape, torch.float32, parts["weight"]).dequantize(**options)
    return dequantised


def transformers_fp8(model: Any, folder: str, format: str) -> Matrices:
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    (scheme,) = FORMATS[format].schemes.values()
    config = transformers.FineGrainedFP8Config(
        weight_block_size=scheme.tile,
        scale_fmt="ue8m0" if "ue8m0" in format else "float",
        modules_to_not_convert=["lm_head"],
    )
    owner = SimpleNamespace(quantization_config=config)
    dequantised = {}
    for name, layer in linear_layers(model).items():
        weight, scales = Fp8Quantize(owner).convert({"layer.weight": layer.weight}).values()
        layer.weight = torch.nn.Parameter(weight, requires_grad=False)
        layer.register_buffer("weight_scale_inv", scales)
        dequantised[name] = Fp8Dequantize(owner)._dequantize_one(weight, scales, torch.float32)
    save(model, folder, config.to_dict())
    return dequantised


WRITERS = {
    **{name: compressed_tensors for name in FORMATS if name.startswith("compressed")},
    "awq": autoawq,
    "fp8_block": transformers_fp8,
    "fp8_ue8m0_bytes": transformers_fp8,
    "gptq": gptqmodel,
    "gptq_asymmetric": gptqmodel,
    "gptq_channel": gptqmodel,
    "gptq_desc_act": gptqmodel,
    "gptq_int8_asymmetric": gptqmodel,
    "gptq_v2": gptqmodel,
    "modelopt_fp8": functools.partial(modelopt, recipe="FP8_DEFAULT_CFG"),
    "modelopt_fp8_channel": functools.partial(modelopt, recipe="FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    "modelopt_mxfp8": functools.partial(modelopt, recipe="MXFP8_DEFAULT_CFG"),
    "modelopt_nvfp4": functools.partial(modelopt, recipe="NVFP4_DEFAULT_CFG"),
}


@torch.no_grad()
def write(source: str, folder: str, format: str) -> Matrices:
    torch.manual_seed(0)
    dtype = FORMATS[format].dtype
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    return WRITERS[format](model, folder, format)


def keep(format: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        dequantised = write(library_files.source(), folder, format)
        stored = load_file(Path(folder, FILE))
        declarations = {CONFIG: json.loads(Path(folder, CONFIG).read_text())["quantization_config"]}
        if Path(folder, MODELOPT_CONFIG).exists():
            declarations[MODELOPT_CONFIG] = json.loads(Path(folder, MODELOPT_CONFIG).read_text())
    prefixes = tuple(f"{name}." for name in dequantised)
    tensors = {name: tensor for name, tensor in stored.items() if name.startswith(prefixes)}
    digests = {f"{name}.weight": library_files.digest(one) for name, one in dequantised.items()}
    metadata = {"declarations": json.dumps(declarations), "digests": json.dumps(digests)}
    save_file(tensors, library_files.path(format), metadata)


if __name__ == "__main__":
    for format in sys.argv[1:] or WRITERS:
        keep(format)
