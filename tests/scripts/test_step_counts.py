"""The counter of launches, against work whose counts are plain to see."""

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from hocket.runtime.devices.device import CudaDevice
from scripts.step_counts import counting
from tests.support.paper_gpu import NoSync


def test_views_are_free_and_a_graph_counts_at_each_replay():
    with counting() as counter:
        device = CudaDevice(torch.device("meta"), torch.bfloat16)
        with device.scope(), counter, NoSync():
            x = device.upload(np.zeros((4, 8), np.float32))
            torch.empty_like(x).copy_(x.view(8, 4).t()[:])
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                device.ops.gate(x + x)
            graph.replay()
            graph.replay()
    counts = counter.counts
    assert (counts.uploads, counts.upload_bytes) == (1, 128)
    assert counts.outside == {"copy_": 1}
    assert (counts.replays, counts.inside) == (2, {"add": 2, "triton.gate": 2})
