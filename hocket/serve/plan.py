"""What all of a model's Serve replicas are to have beside its weights: adapters, and a sleep."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Lora:
    digest: str
    root: str | None  # where it was read, unless it came as tensors


@dataclass(frozen=True)
class Plan:
    number: int = 0  # It only grows, so that a restarted fleet can tell the newest.
    loras: dict[str, Lora] = field(default_factory=dict)
    level: int = 0  # of the sleep, until the wake
    dropped: bool = False  # from a sleep of level 2 until all weights have been given again
    mode: Any = "wait"  # of the sleep

    @property
    def digests(self) -> set[str]:
        return {lora.digest for lora in self.loras.values()}

    @property
    def roots(self) -> dict[str, str | None]:
        return {name: lora.root for name, lora in self.loras.items()}
