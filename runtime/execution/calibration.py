"""Times whole and split steps of this model over this link, before the engine serves.

Every rank runs the same steps, and goes by the same sums of their times.
"""

from statistics import median

import numpy as np

from hocket.runtime.execution.runner import Runner
from hocket.runtime.messages import Admission, Sampling, Step
from hocket.runtime.scheduling.split import ALWAYS, Gains, SplitPolicy
from hocket.runtime.settings import Settings

# The rows of the decode steps, and of the prefill steps, that are timed.
_SIZES = {"cpu": ((2, 8, 32), (96, 384)), "cuda": ((2, 16, 64, 256), (64, 256, 1024, 4096))}
_CPU_LAYERS = 8  # a CPU times so many layers at once, other ones each time, or the start would drag
_PAIRS, _CLEAR_PAIRS, _CLEAR = 5, 2, 1.15
_CONTEXT = 128


async def choose_policy(runner: Runner, settings: Settings) -> SplitPolicy:
    spec, config = settings.spec, settings.config
    attention = 2 * spec.num_attention_heads * spec.head_dim
    products = attention + 2 * spec.num_key_value_heads * spec.head_dim + 3 * spec.intermediate_size
    # Attention's kernels reach about half the rate of a plain product.
    position_cost = 2 * attention / (products * spec.hidden_size)
    if not settings.may_split:
        return SplitPolicy()
    if config.micro_batching == "on":
        return SplitPolicy(ALWAYS, ALWAYS, position_cost, runner.has_graphs)

    decode_sizes, prefill_sizes = _SIZES[settings.device]
    sequences = min(config.max_num_seqs, settings.max_step_tokens)
    most = min(settings.max_step_tokens, sequences * settings.max_model_len)
    decode = await _gains(runner, settings, {min(rows, sequences) for rows in decode_sizes}, True)
    prefill = await _gains(runner, settings, {min(rows, most) for rows in prefill_sizes}, False)
    if settings.device == "cpu":  # With no graphs, steps of both kinds lie on one curve.
        prefill = decode = tuple(sorted(dict(decode + prefill).items()))
    return SplitPolicy(prefill, decode, position_cost, runner.has_graphs)


async def _gains(runner: Runner, settings: Settings, sizes: set[int], decoding: bool) -> Gains:
    count = settings.spec.num_hidden_layers
    span = min(count, _CPU_LAYERS) if settings.device == "cpu" else count
    gains, turn = [], 0
    for rows in sorted(sizes - {1}):
        step, ratios = _step(settings, rows, decoding), []
        # A GPU's first run of a shape is slow, and its runs are cheap.
        for pair in range(_PAIRS if settings.device == "cpu" else 2 * _PAIRS):
            seconds = np.zeros(2, np.float32)
            for split in (0, 1) if pair % 2 else (1, 0):
                step.split, first = split * (rows // 2), turn % (count // span) * span
                seconds[split] = await runner.time_forward(step, slice(first, first + span))
                turn += 1
            whole, halved = await runner.sum_over_ranks(seconds)
            ratios.append(whole / halved)
            clear = min(ratios) > _CLEAR or max(ratios) < 1 / _CLEAR
            if clear and len(ratios) >= _CLEAR_PAIRS:
                break
        gains.append((rows, median(ratios)))
    return tuple(gains)


def _step(settings: Settings, rows: int, decoding: bool) -> Step:
    """No slot has pages yet, so all KV falls on the padding page."""
    longest = settings.max_model_len
    each = 1 if decoding else min(longest, max(1024, -(-rows // settings.config.max_num_seqs)))
    start = min(_CONTEXT, longest - 1) if decoding else 0
    counts = [min(each, rows - first) for first in range(0, rows, each)]
    admissions = [
        Admission(slot, [0] * (start + count), start, start + count, Sampling())
        for slot, count in enumerate(counts)
    ]
    return Step(-1, admissions, [], list(range(len(counts))), counts)
