"""Times this model over this link before the engine serves, to learn when splits and drafts pay.

Every rank runs the same steps, and goes by the same sums of their times.
"""

from collections import defaultdict
from itertools import cycle, groupby
from statistics import median

import numpy as np

from hocket.models.caches import Paged
from hocket.models.model import ModelInfo
from hocket.runtime.execution.loaded_model import LoadedModel
from hocket.runtime.execution.runner import Runner
from hocket.runtime.messages import Admission, Sampling, Step
from hocket.runtime.scheduling.speculation import DraftPolicy
from hocket.runtime.scheduling.split import ALWAYS, WORTHWHILE, Gains, SplitPolicy
from hocket.runtime.settings import Settings

# Of the steps that are timed.
_DECODE_ROWS = {"cpu": (2, 8, 32), "cuda": (2, 16, 64, 256)}
_PREFILL_ROWS = {"cpu": (96, 384), "cuda": (64, 256, 1024, 4096)}
_CPU_LAYERS = 8  # a CPU times so many layers at once, other ones each time, or the start would drag
_PAIRS = 5  # of timings
_CLEAR_PAIRS = 2  # are enough if each shows a clear gain, or each a clear loss
_CLEAR = 1.15
_CONTEXT = 128
_FREE_ROWS = 128  # however flat the times are, so many rows are taken to cost a step


async def choose_split_layers(runner: Runner, settings: Settings) -> None:
    """Where dense layers come first and experts after them, perhaps only one kind gains."""
    config = settings.config
    model = runner.model
    if config.micro_batching != "auto" or config.micro_batching_layers or not settings.may_split:
        return
    kinds = groupby(model.layers, lambda layer: model.info.layers[layer].has_experts)
    runs = [list(run) for _, run in kinds]
    spans = [range(run[0], run[-1] + 1) for run in runs]
    rows = min(max(_PREFILL_ROWS[settings.device]), _most_rows(settings))
    if len(spans) != 2 or spans[1].start not in model.info.cuts or rows < 2:
        return
    step = _step(settings, rows)
    gains = {span: await _gain(runner, settings, step, span) for span in spans}
    if min(gains.values()) <= WORTHWHILE < max(gains.values()):
        model.split_layers = max(spans, key=gains.__getitem__)


async def choose_split(runner: Runner, settings: Settings) -> SplitPolicy:
    config = settings.config
    model = runner.model
    if not (settings.may_split and model.splits(model.layers)):
        return SplitPolicy()
    position_cost = _position_cost(settings.model)
    if config.micro_batching == "on":
        return SplitPolicy(ALWAYS, ALWAYS, position_cost, bool(model.graphs))

    sequences = min(config.max_num_seqs, settings.max_step_tokens)
    decode_rows = {min(rows, sequences) for rows in _DECODE_ROWS[settings.device]}
    prefill_rows = {min(rows, _most_rows(settings)) for rows in _PREFILL_ROWS[settings.device]}
    decode = await _gains(runner, settings, decode_rows, run=1)
    prefill = await _gains(runner, settings, prefill_rows)
    if settings.device == "cpu":  # Its ranks have no graphs, so both kinds lie on one curve.
        prefill = decode = tuple(sorted(dict(decode + prefill).items()))
    return SplitPolicy(prefill, decode, position_cost, bool(model.graphs))


def _position_cost(info: ModelInfo) -> float:
    """Of attending to one position, where a row's products cost 1."""
    full = [cache for cache in info.caches if type(cache) is Paged and not cache.window]
    attention = sum(2 * cache.query_heads * cache.head_dim for cache in full)
    # Attention's kernels reach about half the rate of a plain product.
    return 2 * attention / sum(layer.active_parameters for layer in info.layers)


async def choose_drafts(runner: Runner, settings: Settings) -> DraftPolicy | None:
    run = min(settings.max_drafts + 1, settings.max_model_len)
    rows = min(max(_DECODE_ROWS[settings.device]), settings.max_decode_rows)
    if run < 2 or rows < 2:
        return None
    step = _step(settings, min(rows, run * settings.config.max_num_seqs), run)
    (fixed, row), *draft_costs = [
        await _costs(runner, settings, model, step) for model in runner.models
    ]
    draft_step, draft_row = draft_costs[0] if draft_costs else (0, 0)
    # One sequence's step takes the time of all the stages, of which only the first drafts.
    unit = row * settings.config.pipeline_parallel_size
    return DraftPolicy(
        settings.max_drafts,
        settings.max_step_drafts,
        fixed / row,
        bool(draft_costs),
        draft_step / unit,
        draft_row / unit,
    )


async def _costs(
    runner: Runner, settings: Settings, model: LoadedModel, step: Step
) -> tuple[float, float]:
    """Seconds for a step apart from its rows, and for each row."""
    steps = _step(settings, rows=1, run=1), step
    seconds = np.zeros((_PAIRS, 2), np.float32)
    for pair, index in np.ndindex(seconds.shape):
        seconds[pair, index] = await runner.time_forward(model, steps[index], model.layers, True)
    one, many = await runner.sum_over_ranks(seconds.min(0))
    row = max((many - one) / (sum(step.counts) - 1), one / _FREE_ROWS)
    return max(one - row, 0), row


async def _gains(runner: Runner, settings: Settings, sizes: set[int], run: int = 0) -> Gains:
    gains = []
    for rows in sorted(sizes - {1}):
        gain = await _gain(runner, settings, _step(settings, rows, run), runner.model.layers)
        gains.append((rows, gain))
    return tuple(gains)


async def _gain(runner: Runner, settings: Settings, step: Step, layers: range) -> float:
    """How many times faster the step runs split than whole."""
    model = runner.model
    if settings.device == "cpu":
        spans = cycle(_timed_spans(model.info, model.splits(layers) or layers))
        pairs = _PAIRS
    else:  # A GPU's first run of a shape is slow, and its runs are cheap.
        spans = cycle([layers])
        pairs = 2 * _PAIRS
    ratios = []
    for pair in range(pairs):
        seconds = np.zeros(2, np.float32)
        for halved in (0, 1) if pair % 2 else (1, 0):
            step.split = sum(step.counts) // 2 if halved else 0
            seconds[halved] = await runner.time_forward(model, step, next(spans))
        whole, split = await runner.sum_over_ranks(seconds)
        ratios.append(whole / split)
        clear = min(ratios) > _CLEAR or max(ratios) < 1 / _CLEAR
        if clear and len(ratios) >= _CLEAR_PAIRS:
            break
    return median(ratios)


def _timed_spans(info: ModelInfo, layers: range) -> list[range]:
    """Runs of a few of `layers` that cost alike and lie between cuts; or else all of them."""
    edges = {layers.start, *info.cuts, layers.stop}
    by_cost = defaultdict(list)
    for first in range(layers.start, layers.stop - _CPU_LAYERS + 1, _CPU_LAYERS):
        span = range(first, first + _CPU_LAYERS)
        if span.start in edges and span.stop in edges:
            by_cost[sum(info.layers[layer].active_parameters for layer in span)].append(span)
    return max(by_cost.values(), key=len, default=[layers])


def _most_rows(settings: Settings) -> int:
    return min(settings.max_step_tokens, settings.config.max_num_seqs * settings.max_model_len)


def _step(settings: Settings, rows: int, run: int = 0) -> Step:
    """Decoding runs of `run` rows, or else prompts. All that they cache falls on padding blocks."""
    longest = settings.max_model_len
    each = run or min(longest, max(1024, -(-rows // settings.config.max_num_seqs)))
    start = min(_CONTEXT, longest - run) if run else 0
    step = Step(-1)
    for slot, first in enumerate(range(0, rows, each)):
        count = min(each, rows - first)
        # Varied tokens, since like ones would all go to the same experts.
        ids = np.random.default_rng(slot).integers(settings.vocab_size, size=start + count)
        step.admissions.append(Admission(slot, ids.tolist(), start, len(ids), Sampling()))
        step.slots.append(slot)
        step.counts.append(count)
    return step
