"""Tensors and comparisons for the tests of each device's operations."""

import torch

TOLERANCE = {torch.float32: 2e-5, torch.float16: 6e-3, torch.bfloat16: 5e-2}
EPS = 1e-5


def randn(ops, *shape):
    return torch.randn(shape).to(ops.device, ops.dtype)


def plain(tensor):
    return tensor.to("cpu", torch.float32, copy=True)


def assert_close(ops, actual, expected):
    tolerance = TOLERANCE[ops.dtype]
    torch.testing.assert_close(plain(actual), expected, atol=tolerance, rtol=tolerance)


def rms_norm(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight


def is_interpreted(ops):
    return not ops.host_reads_are_free and not torch.cuda.is_available()
