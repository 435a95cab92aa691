"""The published formats by name: which matrices each quantises how, and how it says so."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import torch

from tests.support.quantised_schemes import (
    CHANNEL,
    TENSOR,
    Awq,
    CompressedInt,
    Fp8,
    GptOssExperts,
    Gptq,
    Mxfp4,
    Nvfp4,
    Stacked,
)

ALL = ".*"
CONFIG = "config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
BLOCK = (32, 32)
STACKS = r".*experts\.(gate_up|down)_proj$"


@dataclass(frozen=True)
class Published:
    # By a pattern of modules' names. The first that matches holds.
    schemes: dict
    # (quantised modules with their patterns, linear modules left out) -> declarations by file
    declare: Callable
    dtype: str = "bfloat16"  # of all that is not quantised

    def pattern_of(self, module):
        return next((pattern for pattern in self.schemes if re.match(pattern, module)), None)


def _fp8(scheme, **fields):
    def declare(quantised, left_out):
        config = {"quant_method": "fp8", "activation_scheme": "dynamic"}
        if scheme.tile == TENSOR:
            config["ignored_layers"] = left_out
        else:
            config["fmt"] = "e4m3"
            config["weight_block_size"] = scheme.tile
            config["modules_to_not_convert"] = left_out
        return {CONFIG: config | fields}

    return Published({ALL: scheme}, declare)


def _compressed_group(scheme, format, inputs=None):
    """One of compressed-tensors' `config_groups`, less its targets."""
    tile = getattr(scheme, "tile", (1, scheme.group))
    weights = {
        "num_bits": getattr(scheme, "bits", 8 if isinstance(scheme, Fp8) else 4),
        "type": "int" if isinstance(scheme, CompressedInt) else "float",
        "symmetric": getattr(scheme, "symmetric", True),
        "dynamic": False,
        "actorder": "group" if getattr(scheme, "actorder", False) else None,
        "group_size": None,
        "block_structure": None,
        "observer": "minmax",
        "observer_kwargs": {},
    }
    if tile in (TENSOR, CHANNEL):
        weights["strategy"] = "tensor" if tile == TENSOR else "channel"
    elif tile[0] == 1:
        weights["strategy"] = "tensor_group" if isinstance(scheme, Nvfp4) else "group"
        weights["group_size"] = tile[1]
    else:
        weights["strategy"] = "block"
        weights["block_structure"] = tile
    if format.startswith("mx"):
        weights["scale_dtype"] = "torch.uint8"
    if inputs:
        inputs = {key: weights[key] for key in ("num_bits", "type")} | {"symmetric": True} | inputs
    return scheme, {"format": format, "weights": weights, "input_activations": inputs}


def _compressed(groups):
    """`groups` are `_compressed_group`s, by pattern."""

    def declare(quantised, left_out):
        declared = {}
        for pattern, (_, group) in groups.items():
            targets = ["Linear" if pattern == ALL else f"re:{pattern}"]
            declared[f"group_{len(declared)}"] = group | {"targets": targets}
        formats = {group["format"] for group in declared.values()}
        config = {
            "quant_method": "compressed-tensors",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": declared,
            "ignore": left_out,
            "kv_cache_scheme": None,
            "quantization_status": "compressed",
        }
        return {CONFIG: config}

    return Published({pattern: scheme for pattern, (scheme, _) in groups.items()}, declare)


_DYNAMIC = {"strategy": "token", "dynamic": True}
_STATIC = {"strategy": "tensor", "dynamic": False}
_LOCAL = {"strategy": "tensor_group", "group_size": 16, "dynamic": "local"}


def _packed(*scheme, **options):
    return _compressed_group(CompressedInt(*scheme, **options), "pack-quantized")


def _int8(tile, **options):
    scheme = CompressedInt(8, tile, is_packed=False, **options)
    return _compressed_group(scheme, "int-quantized", _DYNAMIC)


def _float8(tile, inputs=_DYNAMIC, **options):
    scheme = Fp8(tile, scale_type=torch.bfloat16, **options)
    return _compressed_group(scheme, "float-quantized", inputs)


_COMPRESSED_GROUPS = {
    "int8_tensor": _int8(TENSOR),
    "int8_channel": _int8(CHANNEL),
    "int8_asymmetric": _int8(CHANNEL, symmetric=False),
    "int8_packed": _packed(8, (1, 32)),
    "int8_packed_asymmetric": _packed(8, CHANNEL, symmetric=False),
    "int4": _packed(4, (1, 32)),
    "int4_channel": _packed(4, CHANNEL),
    "int4_asymmetric": _packed(4, (1, 32), symmetric=False),
    "int4_actorder": _packed(4, (1, 32), actorder=True),
    "fp8_tensor": _float8(TENSOR, _STATIC, scale_dims=1, input_scale_name="input_scale"),
    "fp8_channel": _float8(CHANNEL),
    "fp8_block": _float8(BLOCK),
    "mxfp8": _compressed_group(Fp8((1, 32), scale_type=torch.uint8), "mxfp8-quantized"),
    "mxfp4": _compressed_group(Mxfp4(), "mxfp4-pack-quantized"),
    "nvfp4": _compressed_group(Nvfp4(is_modelopt=False), "nvfp4-pack-quantized", _LOCAL),
}
# Projections that engines fuse differ in format.
_COMPRESSED_MIX = {
    ".*(q_proj|q_a_proj|gate_proj)$": _COMPRESSED_GROUPS["int4_asymmetric"],
    ".*(k_proj|down_proj)$": _COMPRESSED_GROUPS["nvfp4"],
    ALL: _COMPRESSED_GROUPS["fp8_channel"],
}


def _awq(scheme):
    def declare(quantised, left_out):
        config = {
            "quant_method": "awq",
            "version": "gemm",
            "bits": 4,
            "group_size": scheme.group or -1,
            "zero_point": True,
            "modules_to_not_convert": [name for name in left_out if name != "lm_head"] or None,
        }
        return {CONFIG: config}

    return Published({ALL: scheme}, declare, "float16")


def _gptq(scheme, exceptions=()):
    """`exceptions` are schemes by pattern, which GPTQModel calls `dynamic`."""

    def fields(scheme):
        return {
            "bits": scheme.bits,
            "group_size": scheme.group or -1,
            "sym": scheme.symmetric,
            "desc_act": scheme.desc_act,
        }

    def declare(quantised, left_out):
        dynamic = {f"-:{re.escape(name)}$": {} for name in left_out if name != "lm_head"}
        dynamic |= {f"+:{pattern}": fields(other) for pattern, other in dict(exceptions).items()}
        config = fields(scheme) | {
            "quant_method": "gptq",
            "checkpoint_format": "gptq" if scheme.version == 1 else "gptq_v2",
            "lm_head": "lm_head" in quantised,
        }
        return {CONFIG: config | ({"dynamic": dynamic} if dynamic else {})}

    return Published(dict(exceptions) | {ALL: scheme}, declare, "float16")


_MODELOPT_SCHEMES = {
    "FP8": Fp8(TENSOR, scale_dims=0, input_scale_name="input_scale"),
    "FP8_PER_CHANNEL_PER_TOKEN": Fp8(CHANNEL, scale_dims=1),
    "FP8_PB_WO": Fp8((128, 128), scale_dims=4),
    "MXFP8": Fp8((1, 32), scale_type=torch.uint8),
    "NVFP4": Nvfp4(is_modelopt=True),
    "W4A16_NVFP4": Nvfp4(is_modelopt=True, has_input_scale=False),
}


def _modelopt(algorithms, files=(CONFIG, MODELOPT_CONFIG)):
    """`algorithms` are by pattern."""

    def fields(algorithm):
        return {"quant_algo": algorithm} | ({"group_size": 16} if "NVFP4" in algorithm else {})

    def declare(quantised, left_out):
        if len(algorithms) == 1:
            common = fields(algorithms[ALL])
        else:
            layers = {name: fields(algorithms[pattern]) for name, pattern in quantised.items()}
            common = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
        producer = {"producer": {"name": "modelopt", "version": "0.49.0"}}
        own = common | {"kv_cache_quant_algo": None, "exclude_modules": left_out}
        declared = {
            CONFIG: common | producer | {"quant_method": "modelopt", "ignore": left_out},
            MODELOPT_CONFIG: producer | {"quantization": own},
        }
        return {file: declared[file] for file in files}

    schemes = {pattern: _MODELOPT_SCHEMES[name] for pattern, name in algorithms.items()}
    return Published(schemes, declare)


def _with_stacks(published):
    """For types that store all of a layer's experts in one tensor, as gpt-oss and Llama 4 do."""
    stacks = {STACKS: Stacked(published.schemes[ALL])}
    return Published(stacks | published.schemes, published.declare)


def _declare_mxfp4(quantised, left_out):
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
    return {CONFIG: {"quant_method": "mxfp4", "modules_to_not_convert": [*kept, "lm_head"]}}


_INVERSE = "weight_scale_inv"  # Despite its name, it multiplies.
FORMATS = {
    "fp8_tensor": _fp8(
        Fp8(TENSOR, scale_dims=0, input_scale_name="input_scale"), activation_scheme="static"
    ),
    # As Ministral 3 and Devstral 2 are.
    "fp8_tensor_inverse": _fp8(
        Fp8(TENSOR, _INVERSE, torch.bfloat16, scale_dims=0, input_scale_name="activation_scale"),
        activation_scheme="static",
        weight_block_size=None,
    ),
    "fp8_block": _fp8(Fp8(BLOCK, _INVERSE)),
    "fp8_block_128": _fp8(Fp8((128, 128), _INVERSE, torch.bfloat16)),
    "fp8_block_oblong": _fp8(Fp8((16, 64), _INVERSE)),
    "fp8_ue8m0": _fp8(Fp8(BLOCK, _INVERSE, powers_of_two=True), scale_fmt="ue8m0"),
    "fp8_ue8m0_bytes": _fp8(Fp8(BLOCK, _INVERSE, torch.float8_e8m0fnu), scale_fmt="ue8m0"),
    **{f"compressed_{name}": _compressed({ALL: one}) for name, one in _COMPRESSED_GROUPS.items()},
    "compressed_mixed": _compressed(_COMPRESSED_MIX),
    "awq": _awq(Awq()),
    "awq_channel": _awq(Awq(group=None)),
    "gptq": _gptq(Gptq()),
    "gptq_asymmetric": _gptq(Gptq(symmetric=False)),
    "gptq_v2": _gptq(Gptq(symmetric=False, version=2)),
    "gptq_desc_act": _gptq(Gptq(symmetric=False, desc_act=True)),
    "gptq_channel": _gptq(Gptq(group=None)),
    "gptq_short_group": _gptq(Gptq(group=64, desc_act=True)),
    "gptq_int8": _gptq(Gptq(bits=8)),
    "gptq_int8_asymmetric": _gptq(Gptq(bits=8, symmetric=False, desc_act=True)),
    "gptq_dynamic": _gptq(Gptq(), {".*(k_proj|down_proj)$": Gptq(bits=8, group=16)}),
    "modelopt_fp8": _modelopt({ALL: "FP8"}),
    "modelopt_fp8_own_file": _modelopt({ALL: "FP8"}, [MODELOPT_CONFIG]),
    "modelopt_fp8_channel": _modelopt({ALL: "FP8_PER_CHANNEL_PER_TOKEN"}),
    "modelopt_fp8_block": _modelopt({ALL: "FP8_PB_WO"}),
    "modelopt_mxfp8": _modelopt({ALL: "MXFP8"}),
    "modelopt_nvfp4": _modelopt({ALL: "NVFP4"}),
    "modelopt_nvfp4_own_file": _modelopt({ALL: "NVFP4"}, [MODELOPT_CONFIG]),
    "modelopt_mixed": _modelopt({".*(attn|in_proj|out_proj)": "FP8", ALL: "W4A16_NVFP4"}),
}
GENERAL_FORMATS = list(FORMATS)  # They suit any model.
FORMATS |= {
    "mxfp4": Published({STACKS: GptOssExperts()}, _declare_mxfp4),
    "fp8_block_stacks": _with_stacks(FORMATS["fp8_block"]),
    "modelopt_fp8_stacks": _with_stacks(FORMATS["modelopt_fp8"]),
    "modelopt_nvfp4_stacks": _with_stacks(FORMATS["modelopt_nvfp4"]),
}
