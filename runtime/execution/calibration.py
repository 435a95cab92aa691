"""Times this model over this link before the engine serves, to learn when splits and drafts pay.

Every rank runs the same steps, and goes by the same sums of their times.
"""

from itertools import groupby
from statistics import median

import numpy as np

from hocket.models.caches import Paged
from hocket.models.model import ModelInfo
from hocket.runtime.execution.forward import Forward
from hocket.runtime.execution.runner import Runner
from hocket.runtime.messages import Admission, Sampling, Step
from hocket.runtime.scheduling.speculation import DraftPolicy
from hocket.runtime.scheduling.split import ALWAYS, WORTHWHILE, Gains, SplitPolicy
from hocket.runtime.settings import Settings

# The rows of the decode steps, and of the prefill steps, that are timed.
_SIZES = {"cpu": ((2, 8, 32), (96, 384)), "cuda": ((2, 16, 64, 256), (64, 256, 1024, 4096))}
_CPU_LAYERS = 8  # a CPU times so many layers at once, other ones each time, or the start would drag
_PAIRS, _CLEAR_PAIRS, _CLEAR = 5, 2, 1.15
_CONTEXT = 128
_FREE_ROWS = 128  # however flat the times are, so many rows are taken to cost a step


async def choose_split_layers(runner: Runner, settings: Settings) -> None:
    """Where dense layers come first and experts after them, perhaps only one kind gains."""
    config, model = settings.config, runner.model
    kinds = [
        list(run) for _, run in groupby(model.layers, lambda i: model.info.layers[i].has_experts)
    ]
    free = config.micro_batching == "auto" and not config.micro_batching_layers
    rows = min(_SIZES[settings.device][1][-1], _most_rows(settings))
    if free and settings.may_split and len(kinds) == 2 and rows > 1:
        step, spans = _step(settings, rows), [range(run[0], run[-1] + 1) for run in kinds]
        gains = {span: await _gain(runner, settings, step, span) for span in spans}
        if min(gains.values()) <= WORTHWHILE < max(gains.values()):
            model.split_layers = max(spans, key=gains.__getitem__)


async def choose_split(runner: Runner, settings: Settings) -> SplitPolicy:
    config = settings.config
    if not (settings.may_split and runner.model.splits(runner.model.layers)):
        return SplitPolicy()
    position_cost = _position_cost(settings.model)
    if config.micro_batching == "on":
        return SplitPolicy(ALWAYS, ALWAYS, position_cost, bool(runner.model.graphs))

    decode_sizes, prefill_sizes = _SIZES[settings.device]
    sequences = min(config.max_num_seqs, settings.max_step_tokens)
    most = _most_rows(settings)
    decode = await _gains(runner, settings, {min(rows, sequences) for rows in decode_sizes}, 1)
    prefill = await _gains(runner, settings, {min(rows, most) for rows in prefill_sizes})
    if settings.device == "cpu":  # With no graphs, steps of both kinds lie on one curve.
        prefill = decode = tuple(sorted(dict(decode + prefill).items()))
    return SplitPolicy(prefill, decode, position_cost, bool(runner.model.graphs))


def _position_cost(info: ModelInfo) -> float:
    """Of attending to one position, where a row's products cost 1."""
    full = [cache for cache in info.caches if isinstance(cache, Paged) and not cache.window]
    attention = sum(2 * cache.query_heads * cache.head_dim for cache in full)
    # Attention's kernels reach about half the rate of a plain product.
    return 2 * attention / sum(layer.active_parameters for layer in info.layers)


async def choose_drafts(runner: Runner, settings: Settings) -> DraftPolicy | None:
    run = min(settings.max_drafts + 1, settings.max_model_len)
    rows = min(_SIZES[settings.device][0][-1], settings.max_decode_rows)
    if run < 2 or rows < 2:
        return None
    step = _step(settings, min(rows, run * settings.config.max_num_seqs), run)
    (fixed, row), *small = [await _costs(runner, settings, m, step) for m in runner.models]
    draft_step, draft_row = small[0] if small else (0, 0)
    # One sequence's step takes the time of all the stages, of which only the first drafts.
    unit = row * settings.config.pipeline_parallel_size
    limits = settings.max_drafts, settings.max_step_drafts
    return DraftPolicy(*limits, fixed / row, bool(small), draft_step / unit, draft_row / unit)


async def _costs(
    runner: Runner, settings: Settings, model: Forward, step: Step
) -> tuple[float, float]:
    """Seconds for a step apart from its rows, and for each row."""
    steps, seconds = (_step(settings, 1, 1), step), np.zeros((_PAIRS, 2), np.float32)
    for pair, index in np.ndindex(seconds.shape):
        seconds[pair, index] = await runner.time_forward(model, steps[index], model.layers, True)
    one, many = await runner.sum_over_ranks(seconds.min(0))
    row = max((many - one) / (sum(step.counts) - 1), one / _FREE_ROWS)
    return max(one - row, 0), row


async def _gains(runner: Runner, settings: Settings, sizes: set[int], run: int = 0) -> Gains:
    steps = {rows: _step(settings, rows, run) for rows in sorted(sizes - {1})}
    layers = runner.model.layers
    return tuple([(n, await _gain(runner, settings, step, layers)) for n, step in steps.items()])


async def _gain(runner: Runner, settings: Settings, step: Step, layers: range) -> float:
    on_cpu = settings.device == "cpu"
    layers = (runner.model.splits(layers) or layers) if on_cpu else layers
    span, ratios, turn = min(len(layers), _CPU_LAYERS) if on_cpu else len(layers), [], 0
    # A GPU's first run of a shape is slow, and its runs are cheap.
    for pair in range(_PAIRS if on_cpu else 2 * _PAIRS):
        seconds = np.zeros(2, np.float32)
        for split in (0, 1) if pair % 2 else (1, 0):
            step.split, first = split * (sum(step.counts) // 2), turn % (len(layers) // span) * span
            seconds[split] = await runner.time_forward(runner.model, step, layers[first:][:span])
            turn += 1
        whole, halved = await runner.sum_over_ranks(seconds)
        ratios.append(whole / halved)
        clear = min(ratios) > _CLEAR or max(ratios) < 1 / _CLEAR
        if clear and len(ratios) >= _CLEAR_PAIRS:
            break
    return median(ratios)


def _most_rows(settings: Settings) -> int:
    return min(settings.max_step_tokens, settings.config.max_num_seqs * settings.max_model_len)


def _step(settings: Settings, rows: int, run: int = 0) -> Step:
    """Decoding runs of `run` rows, or else prompts. All their KV falls on the padding page."""
    longest = settings.max_model_len
    each = run or min(longest, max(1024, -(-rows // settings.config.max_num_seqs)))
    start = min(_CONTEXT, longest - run) if run else 0
    counts = [min(each, rows - first) for first in range(0, rows, each)]
    # Varied tokens, since like ones would all go to the same experts.
    texts = [
        np.random.default_rng(i).integers(settings.vocab_size, size=start + count)
        for i, count in enumerate(counts)
    ]
    admissions = [
        Admission(i, ids.tolist(), start, len(ids), Sampling()) for i, ids in enumerate(texts)
    ]
    return Step(-1, admissions, [], list(range(len(counts))), counts)
