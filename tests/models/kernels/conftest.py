"""Without a GPU, Triton runs in its interpreter."""

import pytest
import torch

from hocket.models.kernels.cpu.ops import CpuOps


@pytest.fixture(
    params=[
        "numba",
        pytest.param("float32", marks=[pytest.mark.cuda, pytest.mark.exhaustive]),
        pytest.param("float16", marks=pytest.mark.cuda),
        pytest.param("bfloat16", marks=pytest.mark.cuda),
    ]
)
def ops(request, monkeypatch):
    torch.manual_seed(0)
    if request.param == "numba":
        return CpuOps(torch.float32)
    pytest.importorskip("triton")
    from hocket.models.kernels.cuda.ops import CudaOps

    on_gpu = torch.cuda.is_available()
    if request.param == "bfloat16" and not on_gpu:
        pytest.skip("Triton's interpreter has no bf16")
    if not on_gpu:  # The interpreter takes long for each program.
        monkeypatch.setattr("hocket.models.kernels.cuda.shares._PROGRAMS", 2)
        monkeypatch.setattr("hocket.models.kernels.cuda.shares._LEAST_SPAN", 16)
    return CudaOps(torch.device("cuda" if on_gpu else "cpu"), getattr(torch, request.param))
