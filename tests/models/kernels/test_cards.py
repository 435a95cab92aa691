"""Every Triton kernel fits every card that is not refused. This needs no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hocket.models.weights.checkpoint import UnsupportedError

triton = pytest.importorskip("triton")

SHARED_BYTES = {80: 166_912, 89: 101_376, 90: 232_448}
INT4 = {"code": "uint4", "group": 64, "scale_type": "bfloat16", "has_zero_points": True}
FP8 = {"code": "e4m3", "group": 4096, "scale_type": "float32"}
MXFP4 = {"code": "e2m1", "group": 32, "scale_type": "float8_e8m0fnu"}
NVFP4 = {"code": "e2m1", "group": 16, "scale_type": "float8_e4m3fn", "has_row_scales": True}
CLAMPED = {"linear": 1.702, "limit": 7.0, "offset": 1.0, "interleaved": True}
GROUPS = {"top_k": 8, "sigmoid": True, "groups": 8, "top_groups": 4}
QWEN3_MOE = [128, 2048, 768, {"top_k": 8}, {}]
GPT_OSS = [32, 2880, 2880, {"top_k": 4}, CLAMPED, MXFP4, True]
QUANTISED = [
    ["bfloat16", INT4, 4096, 14336],
    ["bfloat16", FP8, 6144, 4096],
    ["bfloat16", MXFP4, 5760, 2880],
    ["float16", NVFP4, 1000, 1040],
    ["float32", INT4, 576, 576],
]


def ops_on(monkeypatch, name, capability):
    from hocket.models.kernels.cuda.ops import CudaOps

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    return CudaOps(torch.device("cuda:0"), torch.bfloat16)


def test_a_card_before_ampere_is_refused_by_name(monkeypatch):
    with pytest.raises(UnsupportedError, match=r"Tesla T4 is sm_75.*sm_80"):
        ops_on(monkeypatch, "Tesla T4", (7, 5))


def test_a_card_without_e4m3_is_told_what_it_has(monkeypatch):
    with pytest.raises(ValueError, match="fp8_e5m2"):
        ops_on(monkeypatch, "A100", (8, 0)).kv_pool((1,) * 4, 8, torch.float8_e4m3fn)


def test_a_head_too_wide_for_any_card_is_refused_by_name(monkeypatch):
    with pytest.raises(UnsupportedError, match=r"head size is 520.*at most 512"):
        ops_on(monkeypatch, "H100", (9, 0)).kv_pool((1, 2, 1, 1), 520, torch.bfloat16)


def compile_cases(cases):
    command = [sys.executable, "-m", "tests.support.cards", json.dumps(cases)]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def assert_fit(cases):
    kernels = compile_cases(cases)
    assert all(any(kernel["case"] == case for kernel in kernels) for case in cases)
    assert [k for k in kernels if k["spilled"] or k["shared"] > SHARED_BYTES[k["case"][0]]] == []
    return kernels


def test_the_widest_heads_fit_the_smallest_card():
    assert_fit([[89, "bfloat16", "hosted", 512, 8, "window soft_cap sinks"]])


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", SHARED_BYTES)
def test_every_kernel_fits(arch):
    """Tiles change with the lanes and the bytes of a value, so these are the edges of each kind."""
    fp8 = "float8_e5m2" if arch == 80 else "float8_e4m3fn"
    cases = [
        ["float16", "attention", 100, 1],
        ["bfloat16", "attention", 250, 64],
        ["bfloat16", "attention", 128, 8],
        ["bfloat16", "attention", 128, 16, fp8],
        ["bfloat16", "attention", 256, 8],
        ["float16", "attention", 256, 8, "float8_e5m2"],
        ["float32", "attention", 256, 8],
        ["bfloat16", "hosted", 64, 8, "sinks"],  # gpt-oss
        ["bfloat16", "hosted", 64, 8, "window sinks"],
        ["bfloat16", "hosted", 128, 4, "window"],  # Mistral
        ["bfloat16", "hosted", 128, 5, "window chunked", fp8],  # Llama 4
        ["bfloat16", "hosted", 128, 2, "soft_cap"],  # Gemma 2
        ["bfloat16", "hosted", 256, 2, "window soft_cap"],
        ["bfloat16", "hosted", 512, 8, ""],  # Gemma 4
        ["bfloat16", "hosted", 512, 8, "window soft_cap sinks", fp8],
        ["float16", "hosted", 511, 1, "window sinks"],
        ["float16", "hosted", 96, 1, "window"],  # Phi-3
        ["float32", "hosted", 512, 8, "window soft_cap sinks"],
        ["bfloat16", "hosted", 256, 2, "window stops"],  # Gemma 3 with images
        ["bfloat16", "hosted", 128, 2, "stops"],
        ["bfloat16", "hosted", 64, 1, "stops distance_bias"],  # T5
        ["bfloat16", "hosted", 128, 1, "firsts distance_bias"],
        ["float32", "hosted", 64, 1, "stops distance_bias"],
        ["float16", "hosted", 64, 1, "firsts"],  # Whisper
        ["float32", "hosted", 32, 1, "stops"],  # MiniLM
        ["bfloat16", "latent", 512],
        ["bfloat16", "latent", 512, fp8],
        ["float32", "latent", 512],
        ["bfloat16", "gathered", 2, 128],
        ["float16", "gathered", 2, 80, fp8],
        ["bfloat16", "gathered", 1, 576, fp8],
        ["bfloat16", "recurrent", 1, 4, 8192, [16, 32, 128, 128, 1, True]],  # Qwen3-Next
        ["bfloat16", "recurrent", 4, 4, 12288, [32, 32, 128, 128, 128, True]],  # Kimi Linear
        ["bfloat16", "recurrent", 9, 4, 12288, [8, 128, 128, 80, 1, False]],  # Nemotron-H
        ["float32", "recurrent", 1, 4, 8192, [1, 8192, 16, 1, 16, False]],  # Jamba
        ["float16", "recurrent", 5, 3, 2048],  # LFM2
        ["bfloat16", "sampling", 151_665, 151_936],  # Qwen3
        ["bfloat16", "sampling", 262_144, 262_144],  # Gemma 3
        ["bfloat16", "sampling", 50_257, 50_257],
        ["bfloat16", "others", 16384],
        ["float32", "others", 16384],
    ]
    assert_fit([[arch, *case] for case in cases])


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", SHARED_BYTES)
def test_every_kernel_fits_with_a_fixed_order(arch):
    """These need the most registers."""
    cases = [
        ["bfloat16", "attention", 128, 4],
        ["bfloat16", "hosted", 128, 1, "firsts distance_bias"],
        ["bfloat16", "hosted", 512, 8, "window soft_cap sinks"],
        ["bfloat16", "recurrent", 1, 4, 8192, [16, 32, 128, 128, 1, True]],
        ["bfloat16", "sums", 128, 50_257],
    ]
    assert_fit([[arch, dtype, f"fixed {name}", *sizes] for dtype, name, *sizes in cases])


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", SHARED_BYTES)
def test_all_tiles_of_a_fixed_product_fit_and_add_by_the_same_instructions(arch):
    cases = [
        ["bfloat16", "dense", 4096, 14336],
        ["bfloat16", "by_head", 128, 512],  # DeepSeek's absorbed keys
        ["float32", "dense", 256, 7168],  # a router
        ["bfloat16", "quantised", INT4, 4096, 14336],
        ["bfloat16", "experts", *QWEN3_MOE],
        ["bfloat16", "experts", *GPT_OSS],
    ]
    cases = [[arch, dtype, f"fixed {name}", *sizes] for dtype, name, *sizes in cases]
    products = [k for k in assert_fit(cases) if k["kernel"].endswith("_product")]
    for case in cases:
        (instructions,) = {tuple(k["instructions"]) for k in products if k["case"] == case}
        assert bool(instructions) == (case[1] != "float32")


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", SHARED_BYTES)
def test_adapters_fit(arch):
    cases = [
        ["bfloat16", [4096, 1024, 1024], 4096, 16],
        ["float16", [100, 0, 7], 14001, 255],
        ["float32", [576, 192, 192], 8192, 64],
    ]
    assert_fit([[arch, dtype, "adapters", *sizes] for dtype, *sizes in cases])


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", SHARED_BYTES)
def test_sparse_attention_fits(arch):
    fp8 = "float8_e5m2" if arch == 80 else "float8_e4m3fn"
    cases = [
        ["bfloat16", "sparse", 128, 4, 16],
        ["bfloat16", "sparse", 256, 8, 32, fp8],
        ["float16", "sparse", 64, 71, 63],
        ["float32", "sparse", 128, 8, 128],
        ["bfloat16", "indexed", 64],  # DeepSeek-V3.2
        ["bfloat16", "indexed", 32, fp8],  # GLM-5
        ["float32", "indexed", 64],
    ]
    assert_fit([[arch, *case] for case in cases])


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", SHARED_BYTES)
def test_quantised_products_fit_and_unpack_in_registers(arch):
    """A small change to `unpack` can make Triton pass every weight through shared memory."""
    kernels = assert_fit([[arch, dtype, "quantised", *sizes] for dtype, *sizes in QUANTISED])
    products = [
        k for k in kernels if k["kernel"] == "packed_product" and "float32" not in k["case"]
    ]
    assert {kernel["waits_in_loop"] for kernel in products} == {0}


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", SHARED_BYTES)
def test_experts_fit_and_load_their_weights_ahead(arch):
    cases = [
        ["bfloat16", *QWEN3_MOE],
        ["bfloat16", *GPT_OSS],
        ["float32", 256, 2688, 1856, GROUPS, {"gated": False}],
    ]
    kernels = assert_fit([[arch, dtype, "experts", *sizes] for dtype, *sizes in cases])
    products = [k for k in kernels if k["kernel"] == "grouped_product"]
    assert {k["waits_in_loop"] for k in products if "float32" not in k["case"]} == {0}


@pytest.mark.parametrize("cut", ["__grp__k.json", "k.json", "k.cubin"])
def test_a_cut_file_in_the_cache_is_a_miss(tmp_path, monkeypatch, cut):
    from triton.runtime.cache import get_cache_manager

    from hocket.models.kernels.cuda.cache import guard_cache

    guard_cache()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    cache = get_cache_manager("ab")
    files = {name: cache.put("{}", name) for name in ["k.json", "k.cubin"]}
    cache.put_group("k.json", files)
    assert cache.get_group("k.json") == files
    Path(cache.get_file(cut)).write_bytes(b"")
    assert cache.get_group("k.json") is None


def test_with_no_home_the_cache_is_temporary_and_the_environment_is_untouched(monkeypatch):
    from hocket.models.kernels.cuda.cache import guard_cache

    monkeypatch.setenv("TRITON_CACHE_DIR", "/dev/null/cache")
    environment = dict(os.environ)
    with triton.knobs.cache.scope():
        folder = guard_cache.__wrapped__()
        assert triton.knobs.cache.dir == str(folder.path)
        assert dict(os.environ) == environment


@pytest.mark.exhaustive
def test_generated_kernels_fit_every_card():
    sizes = [(2880, 64), (5376, 256), (16384, 512)]
    assert_fit([[arch, "bfloat16", "fused", *each] for arch in SHARED_BYTES for each in sizes])
