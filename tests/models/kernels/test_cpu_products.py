"""The CPU's matrix product, on this processor and on others."""

import os
import subprocess
import sys

import pytest
import torch

from hocket.models.kernels.cpu import matmul
from hocket.models.kernels.cpu.ops import CpuOps

pytestmark = pytest.mark.skipif(os.uname().machine != "x86_64", reason="names x86 features")

_ASSEMBLY = """
import numba, torch
torch.cpu._init_amx = lambda: True
from hocket.models.kernels.cpu import matmul, quantised_matmul
count = numba.int64
floats = numba.float32[:, ::1]
pairs = numba.uint32[:, ::1]
strips = numba.uint32[:, :, :, ::1]
octets = numba.uint8[:, ::1]
place = count, floats, count, numba.float32[::1], strips
scaling = numba.types.Tuple([octets, count, floats, octets, numba.float64, numba.float64])
assert matmul.HAS_BF16
for kernel, types in [
    (matmul._times_pair, (pairs, *place)),
    (matmul._amx_matmul, (pairs, count[::1], strips, floats)),
    (quantised_matmul._times_pair_in_integers, (floats, *place, count, count, count, scaling)),
]:
    kernel.compile(types)
    print(kernel.inspect_asm(types))
"""


def product_of(weight):
    matrix = CpuOps(weight.dtype).matrix(*weight.shape)
    matrix.write(3, weight[3:])
    matrix.write(0, weight[:3])
    return matrix


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("outputs", "inputs"), [(100, 64), (32, 70), (5, 9), (40, 8256)])
def test_products_use_stored_weights_and_sum_in_fp32(dtype, outputs, inputs):
    torch.manual_seed(0)
    weight = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
    bias = torch.randn(outputs)
    matrix = product_of(weight)
    assert torch.equal(matrix.rows(torch.arange(outputs)), weight.float())
    rounds = matmul.HAS_BF16 and dtype == torch.bfloat16 and inputs % 2 == 0
    for rows in [0, 1, 2, 3, 7, 13, 17, 33, 97, 200]:
        x = torch.randn(rows, inputs)
        seen = x.bfloat16() if rounds else x
        expected = (seen.double() @ weight.double().T + bias).float()
        torch.testing.assert_close(matrix.multiply(x, bias), expected, atol=5e-5, rtol=0)


def test_inputs_round_to_bf16_as_in_torch():
    ties = torch.arange(0x3F800000, 0x3F860000, 0x8000, dtype=torch.int32).view(torch.float32)
    all_ones = torch.tensor([-1, 0x7FFFFFFF], dtype=torch.int32).view(torch.float32)
    odd = torch.tensor([torch.inf, -torch.inf, torch.nan, 3.4e38, 0.0, -0.0])
    x = torch.cat([ties, all_ones, odd, torch.randn(100)]).repeat(50, 1)
    rounded = torch.empty_like(x, dtype=torch.bfloat16)
    matmul._round(x.numpy(), torch.tensor([0, len(x)]).numpy(), rounded.view(torch.uint16).numpy())
    torch.testing.assert_close(rounded, x.bfloat16(), atol=0, rtol=0, equal_nan=True)


def run(*arguments, **environment):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.exhaustive
def test_products_and_attention_are_right_with_avx2_alone():
    chosen = "test_products_use or test_a_cpu_ or (numba and test_attention)"
    older = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    run("-m", "pytest", "-q", os.path.dirname(__file__), "-k", chosen, **older)


@pytest.mark.exhaustive
@pytest.mark.parametrize("unit", ["vector", "amx"])
def test_products_are_right_with_simulated_instructions(unit):
    chosen = "test_products_use and dtype2"
    if unit == "vector":
        chosen = f"({chosen}) or test_a_cpu_"
    else:
        chosen = f"({chosen}) or (test_a_cpu_matrix_gives and None-dtype1)"
    plugin = ["-p", "tests.support.paper_cpu"]
    run("-m", "pytest", "-q", *plugin, os.path.dirname(__file__), "-k", chosen, PAPER_CPU=unit)


@pytest.mark.exhaustive
def test_products_compile_to_their_instructions_and_keep_their_sums_in_registers(tmp_path):
    features = "+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512vl,+avx512vnni,+avx512bf16"
    features += ",+amx-tile,+amx-bf16"
    newer = {"NUMBA_CPU_NAME": "sapphirerapids", "NUMBA_CPU_FEATURES": features}
    assembly = run("-c", _ASSEMBLY, NUMBA_CACHE_DIR=str(tmp_path), **newer)
    assert "tdpbf16ps" in assembly
    for instruction in "vdpbf16ps", "vpdpbusd":
        loops = [block for block in assembly.split("\n.LBB") if instruction in block]
        assert max(loop.count(instruction) for loop in loops) >= 16
        lines = [line for loop in loops for line in loop.partition("\tj")[0].split("\n")]
        assert not [line for line in lines if "rsp), %zmm" in line]
