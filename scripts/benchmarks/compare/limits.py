"""How fast this machine's cores read memory and multiply, and so the least time of a workload.

As a program, it prints those rates: the best that numpy's and torch's own kernels reach.
"""

import math
import os
import subprocess
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import msgspec
import numpy as np

from benchmarks.harness.launches import CORES, HAS_BF16, program
from hocket.bench.workloads import Workload
from hocket.models.caches import Paged
from hocket.models.model import ModelInfo

_READ_BYTES = 1 << 29  # far more than any cache holds
_SIDE = 2048


class Limits(msgspec.Struct, frozen=True):
    """In a second."""

    bytes_read: float
    fp32_operations: float
    bf16_operations: float  # 0 where the processor has no such products

    @classmethod
    def measure(cls) -> Self:
        """In another process, so that the caller shares no page of torch with a server."""
        command, variables = program(__name__)
        printed = subprocess.check_output(command, env=os.environ | variables)
        return msgspec.json.decode(printed, type=cls)

    def best(self, other: Self) -> Self:
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)
        return type(self)(*map(max, pairs))

    @property
    def float_operations(self) -> float:
        return max(self.fp32_operations, self.bf16_operations)

    @property
    def int8_operations(self) -> float:
        """Not measured: a register holds four bytes for each fp32, or two for each bf16.

        With AVX2 alone, widening the sums takes further instructions, so about half is in reach.
        """
        return max(4 * self.fp32_operations, 2 * self.bf16_operations)


def layer_parameters(info: ModelInfo) -> int:
    return sum(layer.parameters for layer in info.layers)


def vocabulary_parameters(info: ModelInfo) -> int:
    """Of the embedding and the head."""
    return info.vocab_size * info.hidden_size * (1 if info.tied else 2)


def kv_values(info: ModelInfo) -> int:
    """For each token."""
    return sum(cache.parts * cache.heads * cache.head_dim for cache in _paged(info))


def least_seconds(
    workload: Workload, info: ModelInfo, weight_bytes: float, is_integer: bool, limits: Limits
) -> float:
    """The prompts' least time and the replies', each bound by its products or by its reading.

    Nothing is computed twice, and KV takes 16 bits. Every layer attends to the whole context.
    """
    head = info.vocab_size * info.hidden_size
    layers = [layer.active_parameters for layer in info.layers]
    stored = layer_parameters(info) + vocabulary_parameters(info)
    step_bytes = weight_bytes * (sum(layers) + head) / stored
    matrix_rate = limits.int8_operations if is_integer else limits.float_operations
    attention_width = sum(cache.query_heads * cache.head_dim for cache in _paged(info))

    def multiplying(positions: range, sampled: int) -> float:
        """A row that is not sampled needs next to nothing of the last layer, and no head."""
        products = len(positions) * sum(layers[:-1]) + sampled * (layers[-1] + head)
        attention = 2 * sum(positions) * attention_width
        return 2 * products / matrix_rate + 2 * attention / limits.float_operations

    waves = math.ceil(workload.requests / workload.at_once)
    prefill = multiplying(range(workload.shared), sampled=0)
    decode = 0.0
    computed = workload.shared
    for turn in range(workload.turns):
        prompt = range(computed, workload.prompt_length(turn))
        reply = range(prompt.stop, prompt.stop + workload.tokens_out - 1)
        computed = reply.stop
        prefill += workload.requests * multiplying(prompt, sampled=1)

        steps = waves * len(reply)
        own_tokens = workload.requests * sum(position - workload.shared for position in reply)
        kv_bytes = (own_tokens + steps * workload.shared) * kv_values(info) * 2
        reading = (steps * step_bytes + kv_bytes) / limits.bytes_read
        decode += max(reading, workload.requests * multiplying(reply, sampled=len(reply)))
    return max(prefill, waves * workload.turns * step_bytes / limits.bytes_read) + decode


def _paged(info: ModelInfo) -> list[Paged]:
    return [cache for cache in info.caches if isinstance(cache, Paged)]


def _fastest(work: Callable[[], object], repeats: int) -> float:
    return min(timeit.repeat(work, number=1, repeat=repeats))


def _read_rate() -> float:
    """A core reads fastest from one stream or from several, depending on its prefetcher."""
    memory = np.ones(_READ_BYTES // 4, np.float32)
    parts = np.array_split(memory.view(np.int32), len(CORES))
    with ThreadPoolExecutor(len(CORES)) as pool:
        one_stream = _fastest(lambda: list(pool.map(np.max, parts)), 10)
    rows = memory.reshape(-1, 4096)
    several_streams = _fastest(lambda: rows @ rows[0], 10)
    return _READ_BYTES / min(one_stream, several_streams)


def _fp32_rate() -> float:
    square = np.ones((_SIDE, _SIDE), np.float32)
    return 2 * _SIDE**3 / _fastest(lambda: square @ square, 5)


def _bf16_rate() -> float:
    if not HAS_BF16:
        return 0.0
    import torch

    square = torch.ones(_SIDE, _SIDE, dtype=torch.bfloat16)
    return 2 * _SIDE**3 / _fastest(lambda: square @ square, 10)


if __name__ == "__main__":
    print(msgspec.json.encode(Limits(_read_rate(), _fp32_rate(), _bf16_rate())).decode())
