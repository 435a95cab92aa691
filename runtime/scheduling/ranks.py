"""Plans one step for all attention ranks at once, so that their shards never negotiate.

A rank with nothing to compute gets a step too, since the others' tokens need its experts.
"""

from collections.abc import Sequence

import msgspec

from hocket.runtime.messages import Counters, RankRows, Step
from hocket.runtime.scheduling.planned_step import PlannedStep
from hocket.runtime.scheduling.scheduler import Scheduler
from hocket.runtime.scheduling.split import SplitPolicy


def plan_steps(schedulers: Sequence[Scheduler], policy: SplitPolicy) -> list[Step]:
    """One for each rank, or none before another request or commit."""
    if not all(scheduler.can_plan for scheduler in schedulers):
        return []
    plans = [scheduler.fill() for scheduler in schedulers]
    most_rows = max(planned.rows for planned in plans)
    if not most_rows:
        return []
    decoding = all(planned.decoding for planned in plans)
    if policy.pays(most_rows, decoding):  # The busiest rank's link decides an exchange's time.
        for planned in plans:
            even = policy.cut(planned.starts, planned.step.counts, decoding)
            planned.step.split = planned.cut_near(even)  # No model with experts has such spans.
    if len(plans) > 1:
        by_micro_batch = zip(*map(_micro_batch_rows, plans), strict=True)
        ranks = RankRows(
            [list(counts) for counts in by_micro_batch],
            decoding,
            _adapters(plans),
            longest=max(each.computed for planned in plans for each in planned.sequences),
            embeds=any(planned.embeds for planned in plans),
        )
        for planned in plans:
            planned.step.ranks = ranks
    return [each.launch(planned) for each, planned in zip(schedulers, plans, strict=True)]


def _adapters(plans: list[PlannedStep]) -> list[int]:
    """Those that have rows on any rank."""
    sequences = (each for planned in plans if planned.adapters for each in planned.sequences)
    return sorted({sequence.adapter for sequence in sequences} - {0})


def _micro_batch_rows(planned: PlannedStep) -> list[int]:
    """One that would be empty has a padding row."""
    split = planned.step.split
    rest = max(planned.rows - split, 1)
    return [split, rest] if split else [rest]


def total_counters(schedulers: Sequence[Scheduler]) -> Counters:
    """A step counts once, though every rank runs it."""
    first, *others = (scheduler.counters() for scheduler in schedulers)
    total = sum(others, first)
    return msgspec.structs.replace(total, steps=first.steps, split_steps=first.split_steps)


def settling(schedulers: Sequence[Scheduler]) -> bool:
    """Nothing is left to do, but steps or transfers in flight still hold blocks."""
    in_flight = any(each.stepping or each.transferring for each in schedulers)
    return in_flight and not any(each.has_requests for each in schedulers)
