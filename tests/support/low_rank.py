"""`LowRank.add`, written out plainly."""

import torch


def added(out, x, pairs, a, b, widths):
    """In fp64. `a` is [count, parts, rank, inputs], and `b` [count, outputs, rank]."""
    x = x.double().repeat_interleave(len(out) // len(x), 0)
    inner = torch.einsum("npri,ni->npr", a.double()[pairs], x)
    parts = b.double()[pairs].split(list(widths), 1)
    products = [torch.einsum("nor,nr->no", each, inner[:, i]) for i, each in enumerate(parts)]
    return out.double() + torch.cat(products, 1) * (pairs >= 0).unsqueeze(1)
