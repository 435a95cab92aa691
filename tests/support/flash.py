"""torch's FlashAttention for a machine without a GPU: what its CUDA code checks and computes."""

from contextlib import contextmanager
from itertools import pairwise
from unittest.mock import patch

import torch


def _forward(queries, keys, values, row_bounds, key_bounds, most_rows, most_keys, *flags, **named):
    dropout, is_causal, _ = flags
    rows, heads, dim = queries.shape
    assert not dropout and dim <= 256 and heads % keys.shape[1] == 0
    assert keys.shape == values.shape == (key_bounds[-1], keys.shape[1], dim)
    for x in queries, keys, values:  # It loads 16 bytes at a time.
        assert x.dtype == queries.dtype and x.itemsize == 2 and x.stride(2) == 1
        assert all(each % 8 == 0 for each in (dim, x.storage_offset(), *x.stride()[:2]))
    for bounds, most in (row_bounds, most_rows), (key_bounds, most_keys):
        assert bounds.dtype == torch.int32 and bounds.is_contiguous()
        assert bounds.diff().max() == most
    left = named["window_size_left"]
    right = 0 if is_causal else named["window_size_right"]
    out = torch.full_like(queries, torch.nan)
    lse = torch.full((heads, rows), torch.nan)
    for own, seen in zip(pairwise(row_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        own = slice(*own)
        key, value = (
            x[slice(*seen)].float().repeat_interleave(heads // x.shape[1], 1)
            for x in (keys, values)
        )
        scores = torch.einsum("qhd,khd->hqk", queries[own].float(), key) * named["scale"]
        ahead = torch.arange(-len(key), 0) - torch.arange(own.start - own.stop, 0).unsqueeze(1)
        scores[:, ((left >= 0) & (ahead < -left)) | ((right >= 0) & (ahead > right))] = -torch.inf
        out[own] = torch.einsum("hqk,khd->qhd", scores.softmax(2), value).to(out.dtype)
        lse[:, own] = scores.logsumexp(2) if len(key) else torch.inf
    return out, lse, *torch.empty(3, 0)


@contextmanager
def flash_attention():
    """Yields a list with each call's count of keys. With a GPU, the calls are real."""
    calls = []
    original = torch.ops.aten._flash_attention_forward

    def counted(queries, keys, *args, **kwargs):
        calls.append(len(keys))
        return original(queries, keys, *args, **kwargs)

    with patch.object(torch.ops.aten, "_flash_attention_forward", counted):
        if torch.cuda.is_available():
            yield calls
            return
        with (
            torch.library._scoped_library("aten", "IMPL") as library,
            patch.object(torch.Tensor, "pin_memory", torch.Tensor.clone),
        ):
            library.impl("_flash_attention_forward", _forward, "CPU")
            yield calls
