"""The memory that the CPU's kernels write their results in."""

import torch

from hocket.models.kernels.cpu.arena import Spares


def test_a_large_array_is_lent_again_only_when_its_last_view_is_gone():
    spares = Spares()
    view = torch.from_numpy(spares.floats(3 << 20).reshape(3, -1)[0])[:5]
    address = view.data_ptr()
    other = spares.floats(3 << 20)
    assert other.ctypes.data != address
    del view
    assert spares.floats(4 << 20).ctypes.data == address
