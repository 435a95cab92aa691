"""One step, from its planning to its commit, and the sequences that its parts belong to."""

from bisect import bisect_left
from itertools import islice

from hocket.runtime.messages import (
    REJECTED,
    Admission,
    Drafting,
    Output,
    Refusal,
    Scoring,
    Step,
    StepResult,
)
from hocket.runtime.scheduling.sequence import Sequence


class Flight:
    def __init__(self, number: int) -> None:
        self.step = Step(number)
        self.rows = self.draft_rows = 0  # of the model, and of a draft model
        self.starts: list[int] = []
        self.drafted: list[tuple[Sequence, slice]] = []  # with its drafts' places in the result
        self._sequences: list[Sequence] = []  # one for each of the step's runs
        self._sampled: list[Sequence] = []  # one for each token of the result
        self._scored: list[Sequence] = []
        self._tokenless: list[Sequence] = []

    def admit(self, sequence: Sequence) -> None:
        slot, pages = sequence.slot, sequence.lease.pages
        assert slot is not None
        known = sequence.tokens[:], sequence.computed, sequence.prompt_len
        asked = sequence.request.sampling, sequence.grammar
        self.step.admissions.append(Admission(slot, *known, *asked))
        self.step.pages += [(0, slot, index, page) for index, page in enumerate(pages)]
        sequence.told, sequence.behind = len(sequence.tokens), sequence.computed

    def tell(self, sequence: Sequence) -> None:
        """Pass on the tokens that so far only the last stage of a pipeline knows."""
        slot, news = sequence.slot, enumerate(sequence.tokens[sequence.told :], sequence.told)
        assert slot is not None
        self.step.tokens += [(slot, position, token) for position, token in news]
        sequence.told = len(sequence.tokens)

    def add(self, sequence: Sequence, end: int) -> None:
        """Compute the sequence up to `end`, and sample if that is all that is known of it."""
        step, start, slot = self.step, sequence.computed, sequence.slot
        assert slot is not None
        if sequence.unscored and sequence.unscored.start < end:
            self._score(sequence, slot, end)
        if start < sequence.prompt_len and (embeds := sequence.request.embeds):
            size = len(embeds) // sequence.prompt_len
            step.embeds.append((self.rows, embeds[start * size : end * size]))
        if end == sequence.limit:
            self._tokenless.append(sequence)
        elif end == sequence.known:
            sequence.known += 1
            step.sampled.append(len(step.slots))
            step.longest = max(step.longest, end)
            self._sampled.append(sequence)
        step.slots.append(slot)
        step.counts.append(end - start)
        self.starts.append(start)
        self._sequences.append(sequence)
        self.rows += end - start
        sequence.behind += end - start
        sequence.computed, sequence.last_step = end, step.number

    def add_drafts(self, sequence: Sequence, count: int, draft_rows: int) -> None:
        """After the one row that was just added. With no `count`, a draft model only catches up."""
        step, first = self.step, len(self._sampled)
        step.drafts.append(Drafting(len(step.slots) - 1, count, sequence.behind - 1, draft_rows))
        self.draft_rows += draft_rows
        # If every draft stands, a draft model has yet to read the last of them.
        sequence.behind = 1 if count else sequence.behind - draft_rows
        if count:
            self.drafted.append((sequence, slice(first, first + count)))
            self._sampled += [sequence] * count
            step.counts[-1] += count
            self.rows += count
            sequence.known += count
            sequence.computed += count
            step.longest = max(step.longest, sequence.computed)

    def not_finite(self, result: StepResult) -> list[tuple[Sequence, int]]:
        """The sequences with such rows, and the position from which their KV may be bad.

        That is the start of their run, since rows that attend together can spoil each other.
        A rejected draft's row does not count.
        """
        rejected = {s: result.tokens[places].count(REJECTED) for s, places in self.drafted}
        found = []
        first = 0
        for sequence, start, count in zip(
            self._sequences, self.starts, self.step.counts, strict=True
        ):
            end = first + count - rejected.get(sequence, 0)
            if bisect_left(result.not_finite, first) < bisect_left(result.not_finite, end):
                # `start` counts drafts that have been rejected since it was planned.
                found.append((sequence, min(start, len(sequence.tokens) - 1)))
            first += count
        return found

    def land(self, result: StepResult) -> tuple[list[Output], list[Refusal]]:
        scored, sums = iter(result.scored), iter(result.sums)
        for sequence, scoring in zip(self._scored, self.step.scorings, strict=True):
            assert sequence.prefilled is not None
            if scoring.top is None:
                sequence.prefilled.sums.append(next(sums))
            else:
                sequence.prefilled.logprobs += islice(scored, scoring.count)
        outputs = [sequence.commit(None) for sequence in self._tokenless if not sequence.ended]
        refusals = []
        for row, (sequence, token) in enumerate(zip(self._sampled, result.tokens, strict=True)):
            if token == REJECTED:
                sequence.known -= 1
                sequence.computed -= 1
            elif sequence.ended:
                continue
            elif row in result.failures:
                sequence.ended = True
                refusals.append(Refusal(sequence.request.id, result.failures[row], True))
            else:
                outputs.append(sequence.commit(token, result.logprobs.get(row)))
        return outputs, refusals

    def _score(self, sequence: Sequence, slot: int, end: int) -> None:
        first, top = sequence.unscored.start, sequence.request.prompt_logprobs
        rows = min(end, sequence.unscored.stop) - first
        row = self.rows + first - sequence.computed
        self.step.scorings.append(Scoring(row, rows, slot, first + 1, top))
        self._scored.append(sequence)
        sequence.unscored = sequence.unscored[rows:]
