"""The measured chance that a draft is accepted, given that the one before it was."""

from dataclasses import dataclass


@dataclass(slots=True)
class Acceptance:
    hits: float = 0.0
    tries: float = 0.0

    def observe(self, drafts: int, accepted: int) -> None:
        """Drafts after the first wrong one were never tried."""
        self.hits += accepted
        self.tries += min(accepted + 1, drafts)

    def decay(self, kept: float) -> None:
        self.hits *= kept
        self.tries *= kept

    def chance(self, prior: float, weight: float) -> float:
        """`prior` counts as `weight` tries."""
        return (self.hits + prior * weight) / (self.tries + weight)
