"""What a mixture of experts launches on CUDA, counted on tensors without values."""

import pytest
import torch

pytest.importorskip("triton")

from hocket.models.kernels.experts import SWIGLU, Routing
from hocket.runtime.devices.device import CudaDevice
from scripts.step_counts import counting
from tests.support.paper_gpu import NoSync

FEW = {"triton.route_rows": 1, "triton.grouped_product": 2}
MANY = {
    "_to_copy": 1,
    "mm": 1,
    "triton.choose_experts": 1,
    "triton.sort_pairs": 1,
    "triton.grouped_product": 2,
    "triton.combine_pairs": 1,
}


@pytest.mark.parametrize(("rows", "expected"), [(1, FEW), (4, FEW), (64, MANY), (8192, MANY)])
def test_nothing_is_zeroed_and_the_host_reads_no_routing(rows, expected):
    with counting() as counter:
        device = CudaDevice(torch.device("meta"), torch.bfloat16)
        ops = device.ops.experts
        router = torch.empty(128, 2048, device="meta")
        up = device.ops.stack(128, 2 * 768, 2048)
        down = device.ops.stack(128, 2048, 768)
        x = torch.empty(rows, 2048, device="meta", dtype=torch.bfloat16)

        def mix():
            chosen, shares = ops.route(x, router, Routing(8))
            pairs = ops.dispatch(chosen, range(128), 128, None)
            inner = ops.multiply(up, x, pairs, activation=SWIGLU)
            return ops.multiply(down, inner, pairs, shares=shares)

        with device.scope():
            mix()  # the warm-up
            counter.counts.outside.clear()
            with counter, NoSync():
                assert mix().shape == x.shape
    assert counter.counts.outside == expected
