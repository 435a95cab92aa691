"""How many tokens each sequence drafts: as many as raise the step's tokens a second."""

from dataclasses import dataclass

from hocket.runtime.scheduling.acceptance import Acceptance
from hocket.runtime.scheduling.sequence import Sequence

_TRIAL_DRAFTS = 128  # are made whatever they cost, to learn the first acceptance
_PRIOR_ACCEPTANCE = 0.8
_PRIOR_WEIGHT = 2
# Old evidence decays at each step, so that drafts which stopped paying are tried again later.
_ENGINE_DECAY = 0.98
_SEQUENCE_DECAY = 0.8
_HORIZON = 64  # steps over which a draft model's catching up must pay


@dataclass(frozen=True)
class DraftPolicy:
    """Costs are measured, and count in rows: one more row makes a step take 1 longer."""

    most: int  # for one sequence
    most_in_all: int
    step: float  # of a step apart from its rows
    has_model: bool = False
    draft_step: float = 0.0
    draft_row: float = 0.0


class Speculator:
    def __init__(self, policy: DraftPolicy) -> None:
        self._policy = policy
        self._overall = Acceptance()
        self._observed = 0

    def observe(self, sequence: Sequence, drafts: int, accepted: int) -> None:
        sequence.acceptance.observe(drafts, accepted)
        self._overall.observe(drafts, accepted)
        self._observed += drafts

    def choose(self, sequences: list[Sequence], room: int) -> dict[Sequence, int]:
        """Drafts for decoding sequences, at most `room` in all. First drafts are dealt first."""
        policy = self._policy
        room = max(0, min(room, policy.most_in_all))
        chances = self._chances(sequences)
        tokens = float(len(sequences))  # that the step is expected to give
        cost = policy.step + len(sequences)
        drafts: dict[Sequence, int] = {}
        for depth in range(1, policy.most + 1):
            rate = tokens / cost if self._observed >= _TRIAL_DRAFTS else 0
            gains = {sequence: chances[sequence] ** depth for sequence in sequences}
            prices = {sequence: self._price(sequence, depth) for sequence in sequences}
            paying = [each for each in sequences if gains[each] > rate * prices[each]]
            sequences = paying[:room]
            gain = sum(gains[sequence] for sequence in sequences)
            price = sum(prices[sequence] for sequence in sequences) + policy.draft_step
            if gain <= rate * price:
                break
            drafts |= dict.fromkeys(sequences, depth)
            tokens += gain
            cost += price
            room -= len(sequences)
        return drafts

    def _chances(self, sequences: list[Sequence]) -> dict[Sequence, float]:
        self._overall.decay(_ENGINE_DECAY)
        prior = self._overall.chance(_PRIOR_ACCEPTANCE, _PRIOR_WEIGHT)
        chances = {}
        for sequence in sequences:
            sequence.acceptance.decay(_SEQUENCE_DECAY)
            chances[sequence] = sequence.acceptance.chance(prior, _PRIOR_WEIGHT)
        return chances

    def _price(self, sequence: Sequence, depth: int) -> float:
        rows = 1.0
        if depth == 1:
            steps_left = max(sequence.max_computed - sequence.computed, 1)
            rows += sequence.draft_lag / min(steps_left, _HORIZON)
        return 1 + self._policy.draft_row * rows
