"""What a checkpoint's configs say of its quantisation. Nothing here needs torch.

`NotImplementedError` names what is not read, and `ValueError` says that a config is broken.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from msgspec.structs import replace

from hocket.models.formats import GROUP_ALIGN, Code, ScaleType
from hocket.models.overrides import Config
from hocket.models.quantisation import Quantisation, Rule, Scheme
from hocket.models.weights.checkpoint import Checkpoint
from hocket.models.weights.names import text_name

_KEYS = ("quantization_config", "compression_config")
# Where a library writes what config.json may lack, and the method that such a file implies.
_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}

_FP8 = Scheme(code="e4m3", scale_type="float32")
_MXFP8 = Scheme(code="e4m3", scale_type="float8_e8m0fnu", group=32)
_MXFP4 = Scheme(code="e2m1", scale_type="float8_e8m0fnu", group=32)
_NVFP4 = Scheme(code="e2m1", scale_type="float8_e4m3fn", group=16, has_row_scales=True)
_MODELOPT = {
    "FP8": _FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": _FP8,
    "FP8_PB_WO": replace(_FP8, group=128, block_rows=128),
    "FP8_BLOCK_SCALES": replace(_FP8, group=128, block_rows=128),
    "MXFP8": _MXFP8,
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
}
_COMPRESSED_FORMATS = {
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
}


def declared_quantisation(
    checkpoint: Checkpoint, config: Config, dtype: ScaleType
) -> Quantisation | None:
    """`dtype` is the one that the config gives its other weights."""
    declared = _declaration(checkpoint, config)
    if not declared:
        return None
    method = str(declared.get("quant_method") or "").lower()
    if not method and "quant_algo" in declared:
        method = "modelopt"
    if method.startswith("modelopt"):
        method = "modelopt"
    try:
        if method not in _METHODS:
            raise NotImplementedError
        quantisation = _METHODS[method](declared, dtype)
        for scheme in quantisation.schemes:
            _check_sizes(scheme)
    except NotImplementedError as error:
        what = " with ".join([method or ", ".join(declared), *error.args])
        raise NotImplementedError(f"quantisation ({what}) is not supported") from None
    except KeyError as error:
        raise ValueError(f"its quantisation config ({method}) lacks {error}") from None
    except (ValueError, TypeError, AttributeError, re.error) as error:
        raise ValueError(f"its quantisation config ({method}) is broken: {error}") from None
    return quantisation if quantisation.schemes else None  # It may be of the KV cache alone.


def without_declaration(config: Config) -> Config:
    plain = {key: value for key, value in config.items() if key not in _KEYS}
    if isinstance(plain.get("text_config"), dict):
        plain["text_config"] = without_declaration(plain["text_config"])
    return plain


def _declaration(checkpoint: Checkpoint, config: Config) -> Config:
    found = [each.get(key) for each in (config, config.get("text_config") or {}) for key in _KEYS]
    for file, method in _FILES.items():
        if not any(found) and (settings := checkpoint.settings(file)):
            found.append({"quant_method": method} | settings)
    declared: object = next(filter(None, found), {})
    if not isinstance(declared, dict):
        raise ValueError(f"its quantisation config is {declared!r}, not a dict")
    return declared | (declared.get("quantization") or {})  # as ModelOpt nests it


def _fp8(declared: Config, dtype: ScaleType) -> Quantisation:
    _require(declared, "fmt", "e4m3", "float8_e4m3fn")
    scheme = _FP8
    if block := declared.get("weight_block_size"):
        rows, inputs = block
        scheme = replace(_FP8, group=inputs, block_rows=rows)
    return Quantisation("fp8", rules=(_left_out(declared), *_by_layer(declared)), default=scheme)


def _mxfp8(declared: Config, dtype: ScaleType) -> Quantisation:
    return Quantisation("mxfp8", rules=(_left_out(declared),), default=_MXFP8)


def _mxfp4(declared: Config, dtype: ScaleType) -> Quantisation:
    return Quantisation(
        "mxfp4", rules=(_left_out(declared), Rule(_MXFP4, pattern=r".*\.experts\."))
    )


def _modelopt(declared: Config, dtype: ScaleType) -> Quantisation:
    _require(declared, "pre_quant_scale", False)
    default = None
    if declared["quant_algo"] not in (None, "MIXED_PRECISION"):
        default = _modelopt_scheme(declared)
    rules = (_left_out(declared), *_by_layer(declared))
    return Quantisation("modelopt", rules=rules, default=default)


def _by_layer(declared: Config) -> list[Rule]:
    """ModelOpt's mixed precision."""
    layers = defaultdict(list)
    for layer, settings in (declared.get("quantized_layers") or {}).items():
        layers[_modelopt_scheme(settings)].append(layer)
    return [_wildcards(scheme, names) for scheme, names in layers.items()]


def _modelopt_scheme(settings: Config) -> Scheme:
    scheme = _MODELOPT.get(settings["quant_algo"].upper())
    if scheme is None:
        raise NotImplementedError(f"quant_algo={settings['quant_algo']}")
    if scheme is _NVFP4:
        return replace(scheme, group=settings.get("group_size") or scheme.group)
    return scheme


def _awq(declared: Config, dtype: ScaleType) -> Quantisation:
    for key in "version", "format":
        _require(declared, key, "gemm", "GEMM", "AWQLinearVersion.GEMM")
    if declared.get("backend") == "llm-awq":  # It packs in a way of its own.
        raise NotImplementedError("backend=llm-awq")
    for key in "bits", "w_bit":
        _require(declared, key, 4)
    scheme = Scheme(
        code="uint4",
        scale_type="float16",
        group=_group(declared.get("group_size", declared.get("q_group_size", 128))),
        has_zero_points=declared.get("zero_point", True),
    )
    return Quantisation("awq", rules=(_left_out(declared),), default=scheme)


def _gptq(declared: Config, dtype: ScaleType) -> Quantisation:
    for key in "checkpoint_format", "format":
        _require(declared, key, "gptq", "gptq_v2")
    _require(declared, "pack_dtype", "int32")
    for key in "is_marlin_format", "rotation", "adapter":
        _require(declared, key, False)
    rules = [_left_out(declared)]
    for pattern, changes in (declared.get("dynamic") or {}).items():
        scheme = None if pattern.startswith("-:") else _gptq_scheme(declared | changes)
        rules.append(Rule(scheme, pattern=_valid(re.sub(r"^[+-]:", "", pattern))))
    if declared.get("lm_head"):
        rules.append(_wildcards(_gptq_scheme(declared), ["lm_head"]))
    name = declared.get("checkpoint_format") or declared.get("format") or "gptq"
    return Quantisation(name, rules=tuple(rules), default=_gptq_scheme(declared))


def _gptq_scheme(settings: Config) -> Scheme:
    group = _group(settings.get("group_size", 128))
    return Scheme(
        code=_integer_code(settings["bits"]),
        scale_type="float16",
        group=group,
        has_zero_points=not settings.get("sym", True),
        act_order=bool(group and settings.get("desc_act") and not settings.get("static_groups")),
    )


def _compressed_tensors(declared: Config, dtype: ScaleType) -> Quantisation:
    if declared.get("transform_config"):
        raise NotImplementedError("transform_config")
    # Weights that are stored whole may hold any zeros.
    if (declared.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise NotImplementedError(f"sparsity, {declared['sparsity_config']['format']}")
    rules = [_targets(None, declared.get("ignore") or [])]
    default = None
    for name, group in (declared.get("config_groups") or {}).items():
        if not isinstance(group, dict):
            raise NotImplementedError(f"the preset {name}")
        if not group.get("weights"):
            continue
        for settings in declared, group:
            _require(settings, "format", *_COMPRESSED_FORMATS)
        scheme = _compressed_scheme(group["weights"], dtype)
        targets = group.get("targets") or ["Linear"]
        rules.append(_targets(scheme, targets))
        if "Linear" in targets:
            default = scheme
    return Quantisation("compressed-tensors", rules=tuple(rules), default=default)


def _compressed_scheme(weights: Config, dtype: ScaleType) -> Scheme:
    _require(weights, "strategy", "tensor", "channel", "group", "tensor_group", "block")
    bits = weights.get("num_bits", 8)
    group = _group(weights.get("group_size"))
    block_rows = 1
    if weights.get("strategy") == "block":
        block = weights["block_structure"]
        block_rows, group = map(int, block.split("x")) if isinstance(block, str) else block
    if weights.get("type", "int") == "int":
        return Scheme(
            code=_integer_code(bits),
            scale_type=dtype,
            group=group,
            block_rows=block_rows,
            has_zero_points=not weights.get("symmetric", True),
            act_order=bool(group) and weights.get("actorder") in (True, "group", "dynamic"),
        )
    _require(weights, "symmetric", True)
    _require(weights, "num_bits", 4, 8)
    if bits == 4:
        return _MXFP4 if group == _MXFP4.group else replace(_NVFP4, group=group)
    if weights.get("scale_dtype") == "torch.uint8":
        return _MXFP8
    return Scheme(code="e4m3", scale_type=dtype, group=group, block_rows=block_rows)


def _targets(scheme: Scheme | None, targets: list[str]) -> Rule:
    """compressed-tensors gives names, classes, and patterns that begin with `re:`."""
    patterns = [_valid(each.removeprefix("re:")) for each in targets if each.startswith("re:")]
    if "Embedding" in targets:
        patterns.append(r"(.*\.)?embed_tokens$")
    return Rule(scheme, frozenset(map(text_name, targets)), "|".join(patterns))


def _left_out(declared: Config) -> Rule:
    keys = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
    return _wildcards(None, [name for key in keys for name in declared.get(key) or []])


def _wildcards(scheme: Scheme | None, layers: Iterable[str]) -> Rule:
    names = frozenset(map(text_name, layers))
    patterns = [re.escape(name).replace(r"\*", ".*") for name in sorted(names) if "*" in name]
    return Rule(scheme, names, "|".join(rf"{pattern}(\.|$)" for pattern in patterns))


def _valid(pattern: str) -> str:
    return re.compile(pattern).pattern


def _require(settings: Config, key: str, *allowed: Any) -> None:
    if settings.get(key) not in (None, *allowed):
        raise NotImplementedError(f"{key}={settings[key]}")


def _integer_code(bits: int) -> Code:
    if bits not in (4, 8):
        raise NotImplementedError(f"{bits!r} bits")
    return "uint4" if bits == 4 else "uint8"


def _group(size: int | None) -> int | None:
    return None if size == -1 else size


def _check_sizes(scheme: Scheme) -> None:
    group = GROUP_ALIGN if scheme.group is None else scheme.group
    for size in group, scheme.block_rows:
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{size!r} is no size of a group or a block")
    if group % GROUP_ALIGN:
        raise NotImplementedError(f"groups of {group}, which is no multiple of {GROUP_ALIGN}")


_METHODS: dict[str, Callable[[Config, ScaleType], Quantisation]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "compressed_tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
    "mxfp8": _mxfp8,
}
