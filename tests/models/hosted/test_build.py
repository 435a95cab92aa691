"""Building a module leaves the process as it was."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
import transformers

from hocket.models.hosted.build import without_weights


@pytest.mark.parametrize("default", [torch.float32, torch.float16])
def test_two_builds_at_once_keep_the_default_dtype(default):
    both_building = threading.Barrier(2, timeout=0.3)
    seen = []

    class Meeting(transformers.BertModel):
        def __init__(self, config):
            with suppress(threading.BrokenBarrierError):
                both_building.wait()
            seen.append(torch.get_default_dtype())
            super().__init__(config)

    def build(_):
        return without_weights(
            Meeting, transformers.BertConfig(num_hidden_layers=1, dtype="bfloat16")
        )

    torch.set_default_dtype(default)
    try:
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(build, range(2)))
        assert torch.get_default_dtype() == default
    finally:
        torch.set_default_dtype(torch.float32)
    assert seen == [torch.float32] * 2
