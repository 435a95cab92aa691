"""The step that a shard runs before it has a pool. All its KV falls on the padding page."""

from hocket.runtime.messages import Admission, Sampling, Scoring, Step
from hocket.runtime.settings import Settings

_CPU_ROWS = 48

_EVERY_STAGE = Sampling(
    temperature=0.5, top_p=0.9, frequency_penalty=1.0, logit_bias={0: 1.0}, logprobs=1
)


def costliest_step(settings: Settings) -> Step:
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
