"""The steps that a shard runs before it has its pools. They cache only in padding blocks."""

from msgspec.structs import replace

from hocket.models.adapters.adapter import EMPTY
from hocket.models.kernels.long_runs import LEAST_ROWS
from hocket.runtime.messages import (
    Admission,
    Drafting,
    EncoderInput,
    Layout,
    Sampling,
    Scoring,
    Step,
)
from hocket.runtime.settings import Settings

_CPU_ROWS = 48

_EVERY_STAGE = Sampling(
    temperature=0.5, top_p=0.9, frequency_penalty=1.0, logit_bias={0: 1.0}, logprobs=1
)


def costliest_steps(settings: Settings) -> list[Step]:
    steps = [_adapted(settings, step) for step in _steps(settings)]
    if settings.config.enable_lora and settings.device == "cuda":
        steps += _steps(settings)[:1]  # Without adapters, experts run other kernels.
    return steps


def costliest_in_graphs(settings: Settings, rows: int) -> Step:
    """The most that graphs of up to so many rows compute. Logprobs stay outside them."""
    step = _mixed(settings, rows)
    step.scorings.clear()
    for admission in step.admissions:
        admission.sampling = replace(admission.sampling, logprobs=None)
    return _adapted(settings, step)


def _adapted(settings: Settings, step: Step) -> Step:
    if settings.config.enable_lora:
        for admission in step.admissions:
            admission.adapter = EMPTY
    return step


def _steps(settings: Settings) -> list[Step]:
    if settings.model.encoder_only:
        return [_encoding(_mixed(settings)), _encoding(_one_row())]
    steps = [_mixed(settings), _drafting(settings)]
    if settings.model.source and settings.device == "cuda":
        steps.append(_sources(settings))
    # The others' rows count as replies, which are never fused, and if sparse never in tiles.
    if settings.sparse_replies or settings.device == "cuda":
        steps.append(_prompts(_mixed(settings, first_rows=LEAST_ROWS)))
    if settings.device == "cuda" and "prompt_embeds" not in settings.model.limits:
        # A hosted model's first generated kernel differs when rows enter as embeddings.
        steps[-1].embeds.append((0, bytes(4 * settings.model.hidden_size)))
    if settings.device == "cpu" and settings.config.pipeline_parallel_size > 1:
        # Few rows have a product of their own. Only the last stage's logits would compile it.
        steps.append(_one_row())
    return [step for step in steps if step.slots]


def _prompts(step: Step) -> Step:
    for admission in step.admissions:
        admission.prompt_len = len(admission.tokens)
    return step


def _encoding(step: Step) -> Step:
    """As an encoder's step, in which nothing is sampled."""
    step.sampled.clear()
    step.scorings = [Scoring(0, step.counts[0], 0, 1, None)]
    return step


def _sources(settings: Settings) -> Step:
    """A full step of the longest sources, and one more."""
    model = settings.model
    length = model.audio_positions or settings.length
    layout = Layout(source_len=length)
    silence = bytes(4) if model.source == "audio" else b""
    step = Step(-1, longest=settings.max_model_len)
    for _ in range(min(settings.max_step_tokens // length + 1, settings.config.max_num_seqs)):
        slot = _add_run(step, computed=0, known=layout.decoder_start + 1, count=1)
        step.admissions[slot].prompt_len = layout.decoder_start + 1
        step.admissions[slot].layout = layout
        step.sources.append((slot, EncoderInput(0, length, b"", silence)))
    return step


def _one_row() -> Step:
    step = Step(-1, longest=1)
    _add_run(step, computed=0, known=1, count=1)
    return step


def _drafting(settings: Settings) -> Step:
    """The most rows of logits, and a draft model that has the most rows to catch up with."""
    longest = settings.max_model_len
    each = min(settings.max_drafts, longest - 3)
    rows_left = settings.max_decode_rows
    drafts_left = settings.max_step_drafts
    lag_left = settings.max_step_tokens
    if settings.device == "cpu":
        rows_left = min(rows_left, each + 1)
        lag_left = min(lag_left, _CPU_ROWS)
    step = Step(-1, longest=longest)
    while each > 0 and rows_left and len(step.slots) < settings.config.max_num_seqs:
        drafts = min(each, drafts_left, rows_left - 1)
        behind = max(1, min(lag_left, longest - each - 2))
        slot = _add_run(step, computed=behind, known=behind + 1, count=drafts + 1)
        if drafts:
            step.drafts.append(Drafting(slot, drafts, behind, behind + 1))
        rows_left -= drafts + 1
        drafts_left -= drafts
        lag_left -= behind
    return step


def _mixed(settings: Settings, most_rows: int | None = None, first_rows: int = 1) -> Step:
    """As many rows and sequences as a step can have, with every kernel and sampling stage in use.

    The first run has at least `first_rows`, if any can.
    A CPU's pool is not sized from what is left over, so there it is small and only compiles.
    """
    rows = settings.max_step_tokens + settings.longest_span
    rows = min(rows, most_rows or rows)
    sequences = min(settings.config.max_num_seqs, max(rows - first_rows, 0) + 1)
    if settings.device == "cpu":
        rows = min(rows, _CPU_ROWS)
        sequences = min(sequences, 2)
    step = Step(-1, longest=settings.max_model_len)
    for later in reversed(range(sequences)):
        # Long prompts come first, and leave one row for each sequence after them.
        count = max(1, min(rows - sum(step.counts) - later, settings.max_model_len - 1))
        _add_run(step, computed=0, known=count, count=count)
    if step.counts[0] > 1:
        step.scorings.append(Scoring(0, step.counts[0] - 1, 0, 1, 1))
    return step


def _add_run(step: Step, computed: int, known: int, count: int) -> int:
    """A new sequence that is sampled. Returns its slot."""
    slot = len(step.slots)
    step.admissions.append(Admission(slot, [0] * known, computed, 1, _EVERY_STAGE))
    step.slots.append(slot)
    step.counts.append(count)
    step.sampled.append(slot)
    return slot
