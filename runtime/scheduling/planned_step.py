"""One step, from its planning to its commit, and the sequences that its parts belong to."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import islice

from hocket.runtime.cache.manager import StateCopy
from hocket.runtime.messages import (
    REJECTED,
    Admission,
    Drafting,
    EncoderInput,
    Output,
    Refusal,
    Scoring,
    Step,
    StepResult,
)
from hocket.runtime.scheduling.sequence import Sequence, Status


class PlannedStep:
    def __init__(self, number: int, budget: int, max_loras: int = 0) -> None:
        self.step = Step(number)
        self.rows = 0
        self.room = budget  # less its rows and its encoders' work
        self.adapters: set[int] = set()  # that have rows here, or a place kept for them
        self._max_loras = max_loras
        self.uncut: list[range] = []  # rows that must be in one micro-batch
        self.draft_model_rows = 0
        self.sequences: list[Sequence] = []  # one for each of the step's runs
        self.starts: list[int] = []  # of the runs, if all earlier drafts are accepted
        self.drafted: list[tuple[Sequence, slice]] = []  # with its drafts' places in the result
        self.state_copies: list[StateCopy] = []
        self.admitted: list[int] = []  # by request
        self._sampled: list[Sequence] = []  # one for each token of the result
        self._scored: list[Sequence] = []
        self._tokenless: list[Sequence] = []

    @property
    def decoding(self) -> bool:
        """Whether each run is one token and its drafts."""
        step = self.step
        drafts = sum(drafting.count for drafting in step.drafts)
        return self.rows == len(step.counts) + drafts and not self.embeds

    @property
    def embeds(self) -> bool:
        """Whether any rows enter as embeddings, or as an encoder's output."""
        return bool(self.step.embeds or self.step.image_rows or self.step.sources)

    def has_place_for(self, adapter: int) -> bool:
        return not adapter or adapter in self.adapters or len(self.adapters) < self._max_loras

    def admit(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        admission = Admission(
            slot=sequence.slot,
            tokens=sequence.tokens.copy(),
            computed=sequence.computed,
            prompt_len=sequence.prompt_len,
            sampling=sequence.request.sampling,
            grammar=sequence.grammar,
            layout=sequence.request.layout,
            adapter=sequence.adapter,
        )
        if sequence.adapter:
            self.adapters.add(sequence.adapter)
        self.step.admissions.append(admission)
        self.admitted.append(sequence.request.id)
        self.step.pages += sequence.lease.entries(sequence.slot)
        sequence.tokens_sent = len(sequence.tokens)
        sequence.draft_lag = sequence.computed

    def add_source(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self.step.sources.append((sequence.slot, sequence.request.encoder_inputs[0]))
        self.room -= sequence.decoder_start
        sequence.computed = sequence.decoder_start

    def add_image(self, number: int, image: EncoderInput) -> None:
        self.step.images.append((number, image))
        self.room -= image.work

    def cut_near(self, row: int) -> int:
        """The nearest place for a split that is inside no uncut span, or else 0."""
        for span in self.uncut:
            if span.start < row < span.stop:
                edges = [edge for edge in (span.start, span.stop) if 0 < edge < self.rows]
                return min(edges, key=lambda edge: abs(edge - row), default=0)
        return row

    def add_restore(self, copy: StateCopy) -> None:
        self.step.restores.append((copy.group, copy.snapshot, copy.ring_block))
        self.state_copies.append(copy)

    def add_snapshot(self, copy: StateCopy) -> None:
        self.step.snapshots.append((copy.group, copy.ring_block, copy.snapshot))
        self.state_copies.append(copy)

    def send_new_tokens(self, sequence: Sequence) -> None:
        """Pass on the tokens that so far only the last stage of a pipeline knows."""
        assert sequence.slot is not None
        for position in range(sequence.tokens_sent, len(sequence.tokens)):
            self.step.tokens.append((sequence.slot, position, sequence.tokens[position]))
        sequence.tokens_sent = len(sequence.tokens)

    def add_run(self, sequence: Sequence, end: int) -> None:
        """Compute the sequence up to `end`, and sample if that is all that is known of it."""
        step = self.step
        start = sequence.computed
        slot = sequence.slot
        assert slot is not None
        if sequence.unscored and sequence.unscored.start < end:
            self._add_scoring(sequence, slot, end)
        if start < sequence.prompt_len and (embeds := sequence.request.embeds):
            row_bytes = len(embeds) // sequence.prompt_len
            step.embeds.append((self.rows, embeds[start * row_bytes : end * row_bytes]))
        if end == sequence.max_len:
            self._tokenless.append(sequence)
        elif end == sequence.known:
            sequence.known += 1
            step.sampled.append(len(step.slots))
            if end > step.longest:
                step.longest = end
            self._sampled.append(sequence)
        if sequence.adapter:
            self.adapters.add(sequence.adapter)
        count = end - start
        step.slots.append(slot)
        step.counts.append(count)
        self.starts.append(start)
        self.sequences.append(sequence)
        self.rows += count
        self.room -= count
        sequence.draft_lag += count
        sequence.computed = end
        sequence.last_step = step.number

    def add_drafts(self, sequence: Sequence, count: int, draft_model_rows: int) -> None:
        """After the one row that was just added. With no `count`, a draft model only catches up."""
        step = self.step
        run = len(step.slots) - 1
        step.drafts.append(Drafting(run, count, sequence.draft_lag - 1, draft_model_rows))
        self.draft_model_rows += draft_model_rows
        if not count:
            sequence.draft_lag -= draft_model_rows
            return
        sequence.draft_lag = 1  # If every draft is accepted, it has yet to read the last of them.
        first = len(self._sampled)
        self.drafted.append((sequence, slice(first, first + count)))
        self._sampled += [sequence] * count
        step.counts[run] += count
        self.rows += count
        self.room -= count
        sequence.known += count
        sequence.computed += count
        step.longest = max(step.longest, sequence.computed)

    def not_finite(self, result: StepResult) -> list[tuple[Sequence, int]]:
        """The sequences with such rows, and the position from which their KV may be bad.

        That is the start of their run, since rows that attend together can spoil each other.
        A rejected draft's row does not count.
        """
        rejected = {
            sequence: result.tokens[places].count(REJECTED) for sequence, places in self.drafted
        }
        found = []
        first = 0
        runs = zip(self.sequences, self.starts, self.step.counts, strict=True)
        for sequence, start, count in runs:
            end = first + count - rejected.get(sequence, 0)
            if bisect_left(result.not_finite, first) < bisect_left(result.not_finite, end):
                # `start` counts drafts that have been rejected since it was planned.
                found.append((sequence, min(start, len(sequence.tokens) - 1)))
            first += count
        return found

    def commit(
        self, result: StepResult, finish: Callable[[Sequence, Refusal | None], None]
    ) -> list[Output]:
        """Give each sequence its results. `finish` is called for each that ends or fails here."""
        self._commit_scorings(result)
        finished = Status.FINISHED
        outputs = []
        for sequence in self._tokenless:
            if sequence.status is not finished:
                outputs.append(sequence.commit(None))
                finish(sequence, None)
        for row, (sequence, token) in enumerate(zip(self._sampled, result.tokens, strict=True)):
            if token == REJECTED:
                sequence.known -= 1
                sequence.computed -= 1
            elif sequence.status is finished:
                continue
            elif row in result.failures:
                finish(sequence, Refusal(sequence.request.id, result.failures[row], invalid=True))
            else:
                output = sequence.commit(token, result.logprobs.get(row))
                outputs.append(output)
                if output.finish_reason:
                    finish(sequence, None)
        return outputs

    def _commit_scorings(self, result: StepResult) -> None:
        logprobs = iter(result.scored)
        sums = iter(result.sums)
        for sequence, scoring in zip(self._scored, self.step.scorings, strict=True):
            assert sequence.prefilled is not None
            if scoring.top is None:
                sequence.prefilled.sums.append(next(sums))
            else:
                sequence.prefilled.logprobs += islice(logprobs, scoring.count)

    def _add_scoring(self, sequence: Sequence, slot: int, end: int) -> None:
        first = sequence.unscored.start
        count = min(end, sequence.unscored.stop) - first
        row = self.rows + first - sequence.computed
        top = sequence.request.prompt_logprobs
        self.step.scorings.append(Scoring(row, count, slot, first + 1, top))
        self._scored.append(sequence)
        sequence.unscored = sequence.unscored[count:]
