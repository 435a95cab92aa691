"""The operations of recurrent layers, on this rank's heads.

`cache` is an index into `batch.caches`, whose state is read and written as `Cache` describes.
Inputs may have any strides, and are in fp32 or in the activations' dtype. Arithmetic is in fp32.
"""

from typing import Protocol

from torch import Tensor

from hocket.models.batch import Batch


class Recurrences(Protocol):
    def convolve(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        silu: bool,
        batch: Batch,
        cache: int,
        held: Tensor | None = None,
    ) -> Tensor:
        """A causal convolution of each channel by itself: [rows, channels] -> [rows, channels].

        `weight` is [channels, width], and its last tap meets the row's own input. A block of
        state holds the latest inputs, as [channels, width - 1]. If only some are `held`, the state
        has those, in that order, and the others give zeros.
        """

    def scan(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        log_decay: Tensor,
        beta: Tensor | None,
        batch: Batch,
        cache: int,
    ) -> Tensor:
        """Linear attention with a decay, as in Mamba; with `beta`, the gated delta rule.

        queries, keys: [rows, groups, key_dim], where neighbouring heads share a group
        values, and the result: [rows, heads, value_dim]
        log_decay: [rows, heads] or [rows, heads, key_dim]
        beta: [rows, heads]

        A block of state is [heads, value_dim, key_dim]. For each head and each row in turn:

            state *= exp(log_decay)
            value = beta * (value - state @ key)  # only with `beta`
            state += outer(value, key)
            result = state @ query
        """
