"""transformers' recurrent layers give the same results on Hocket's kernels as on their own."""

import inspect

import pytest
import torch

from hocket.models.batch import Batch, Cache
from hocket.models.hosted import recurrences
from hocket.models.hosted.calls import answered_by
from hocket.models.kernels.cpu.recurrences import CpuRecurrences
from tests.support import reference, tiny_models
from tests.support.engines import prompt


class OneSequence:
    """Answers the hooks for one whole sequence, and notes their kinds."""

    def __init__(self):
        self.kinds = set()

    def convolve(self, x, weight, bias, silu):
        self.kinds.add("convolution")
        batch = self._batch(len(x), weight[:, 1:].numel())
        return CpuRecurrences().convolve(x, weight, bias, silu, batch, 0)

    def scan(self, queries, keys, values, log_decay, beta):
        self.kinds.add("scan")
        batch = self._batch(len(values), values[0].numel() * keys.shape[2])
        return CpuRecurrences().scan(queries, keys, values, log_decay, beta, batch, 0)

    def _batch(self, count, state_values):
        rows = torch.arange(count)
        cache = Cache(torch.empty(1, 1, state_values), torch.zeros(1, 1, dtype=torch.int32))
        return Batch(rows, rows, rows, 0 * rows, rows, rows[:0].view(0, 2), {0: cache})


def installed(model_type, **changes):
    """The checkpoint, and its modelling module."""
    folder = tiny_models.checkpoint(model_type, **changes)
    model = reference.model(folder)
    recurrences.install(model)
    return folder, inspect.getmodule(type(model))


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("qwen3_next", {}),
        ("kimi_linear", {}),
        ("mamba2", {"time_step_limit": (0.3, 0.6), "hidden_act": "gelu"}),
        ("mamba", {}),
    ],
)
def test_each_kind_of_layer_gives_its_own_logits(model_type, changes):
    folder, _ = installed(model_type, **changes)
    ids = prompt(20)
    expected = reference.logits(folder, ids)
    for length in len(ids), 1:
        calls = OneSequence()
        with answered_by(calls):
            actual = reference.logits(folder, ids[:length])
        assert calls.kinds == {"convolution", "scan"}
        torch.testing.assert_close(actual, expected[:length], atol=1e-4, rtol=1e-4)


def test_a_dilated_convolution():
    _, source = installed("mamba")
    x = torch.randn(1, 5, 12)
    weight = torch.randn(5, 3)
    with answered_by(OneSequence()):
        actual = source.causal_conv1d_fn(x, weight, dilation=2)
    padded = torch.nn.functional.pad(x, (4, 0))
    expected = torch.nn.functional.conv1d(padded, weight[:, None], dilation=2, groups=5)
    torch.testing.assert_close(actual, expected)


def test_a_time_step_limit_beyond_fp32_is_no_limit():
    _, source = installed("mamba2")
    x = torch.randn(1, 6, 2, 4)
    inputs = [x, torch.rand(1, 6, 2), -torch.rand(2), x, x]
    with answered_by(OneSequence()):
        actual = source.mamba2_chunk_scan(*inputs, chunk_size=4, dt_limit=(0.0, 1e308))
    torch.testing.assert_close(actual, source.mamba2_chunk_scan(*inputs, chunk_size=4))


def test_an_unknown_argument_is_refused_by_name():
    _, source = installed("mamba")
    x = torch.randn(1, 5, 12)
    with answered_by(OneSequence()), pytest.raises(NotImplementedError, match="`seq_idx`"):
        source.causal_conv1d_fn(x, torch.randn(5, 3), seq_idx=torch.zeros(1, 12))


def test_installing_again_changes_nothing():
    _, source = installed("mamba")
    first = source.mamba_selective_scan
    installed("mamba")
    assert source.mamba_selective_scan is first
