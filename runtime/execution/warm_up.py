"""The steps that a shard runs before it has a pool. All their KV falls on the padding page."""

from hocket.models.caches import pages_for
from hocket.runtime.cache.pages import PADDING_PAGE
from hocket.runtime.messages import Admission, Drafting, Sampling, Scoring, Step
from hocket.runtime.settings import Settings

_CPU_ROWS = 48

_EVERY_STAGE = Sampling(
    temperature=0.5, top_p=0.9, frequency_penalty=1.0, logit_bias={0: 1.0}, logprobs=1
)


def costliest_steps(settings: Settings) -> list[Step]:
    steps = [_mixed(settings), _drafting(settings)]
    if settings.device == "cpu" and settings.config.pipeline_parallel_size > 1:
        # Few rows have a product of their own. Only the last stage's logits would compile it.
        steps.append(_one_row())
    last_page = pages_for(settings.max_model_len) - 1
    for step in steps:  # Penalties and n-gram drafts read a sequence as far as it has pages.
        step.pages = [(0, slot, last_page, PADDING_PAGE) for slot in step.slots]
    return [step for step in steps if step.slots]


def _one_row() -> Step:
    step = Step(-1, longest=1)
    step.admissions.append(Admission(0, [0], 0, 1, _EVERY_STAGE))
    step.slots.append(0)
    step.counts.append(1)
    step.sampled.append(0)
    return step


def _drafting(settings: Settings) -> Step:
    """The most rows of logits, and a draft model that has the most rows to catch up with."""
    step, longest = Step(-1, longest=settings.max_model_len), settings.max_model_len
    each = min(settings.max_drafts, longest - 3)
    rows, spare = settings.max_decode_rows, settings.max_step_drafts
    lag = settings.max_step_tokens
    if settings.device == "cpu":
        rows, lag = min(rows, each + 1), min(lag, _CPU_ROWS)
    while each > 0 and rows and (slot := len(step.slots)) < settings.config.max_num_seqs:
        drafts, behind = min(each, spare, rows - 1), max(1, min(lag, longest - each - 2))
        step.admissions.append(Admission(slot, [0] * (behind + 1), behind, 1, _EVERY_STAGE))
        step.slots.append(slot)
        step.counts.append(drafts + 1)
        step.sampled.append(slot)
        if drafts:
            step.drafts.append(Drafting(slot, drafts, behind, behind + 1))
        rows, spare, lag = rows - drafts - 1, spare - drafts, lag - behind
    return step


def _mixed(settings: Settings) -> Step:
    """As many rows and sequences as a step can have, with every kernel and sampling stage in use.

    A CPU's pool is not sized from what is left over, so there it is small and only compiles.
    """
    rows, sequences = settings.max_step_tokens, settings.config.max_num_seqs
    if settings.device == "cpu":
        rows, sequences = min(rows, _CPU_ROWS), min(sequences, 2)
    step = Step(-1, longest=settings.max_model_len)
    for slot in range(min(sequences, rows)):
        # Long prompts come first, and leave one row for each sequence after them.
        later = min(sequences, rows) - slot - 1
        count = max(1, min(rows - sum(step.counts) - later, settings.max_model_len - 1))
        step.admissions.append(Admission(slot, [0] * count, 0, count, _EVERY_STAGE))
        step.slots.append(slot)
        step.counts.append(count)
        step.sampled.append(slot)
    if step.counts[0] > 1:
        step.scorings.append(Scoring(0, step.counts[0] - 1, 0, 1, 1))
    return step
