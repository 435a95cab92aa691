"""How many tokens each sequence drafts: as many as raise the step's tokens a second."""

from dataclasses import dataclass

from hocket.runtime.scheduling.acceptance import Acceptance
from hocket.runtime.scheduling.sequence import Sequence

_TRIAL = 128  # drafts that are made whatever they cost, to learn the first acceptance
# Old evidence fades at each step, so that drafts which stopped paying are tried again later.
_HOPE, _ENGINE_KEEPS, _SEQUENCE_KEEPS = 0.8, 0.98, 0.8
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
        self.policy, self._overall, self._observed = policy, Acceptance(), 0

    def observe(self, sequence: Sequence, drafts: int, accepted: int) -> None:
        sequence.acceptance.observe(drafts, accepted)
        self._overall.observe(drafts, accepted)
        self._observed += drafts

    def choose(self, sequences: list[Sequence], room: int) -> dict[Sequence, int]:
        """Drafts for decoding sequences, at most `room` in all. First drafts are dealt first."""
        policy, room = self.policy, max(0, min(room, self.policy.most_in_all))
        self._overall.fade(_ENGINE_KEEPS)
        prior, chances = self._overall.chance(_HOPE, 2), {}
        for sequence in sequences:
            sequence.acceptance.fade(_SEQUENCE_KEEPS)
            chances[sequence] = sequence.acceptance.chance(prior, 2)
        tokens, cost = float(len(sequences)), policy.step + len(sequences)
        wishes: dict[Sequence, int] = {}
        for depth in range(1, policy.most + 1):
            rate = tokens / cost if self._observed >= _TRIAL else 0
            offers = {s: (chances[s] ** depth, self._price(s, depth)) for s in sequences}
            sequences = [s for s, (gain, price) in offers.items() if gain > rate * price][:room]
            gain = sum(offers[s][0] for s in sequences)
            price = sum(offers[s][1] for s in sequences) + policy.draft_step
            if gain <= rate * price:
                break
            wishes |= dict.fromkeys(sequences, depth)
            tokens, cost, room = tokens + gain, cost + price, room - len(sequences)
        return wishes

    def _price(self, sequence: Sequence, depth: int) -> float:
        rows = 1.0
        if depth == 1:
            rows += sequence.behind / min(max(sequence.goal - sequence.computed, 1), _HORIZON)
        return 1 + self.policy.draft_row * rows
