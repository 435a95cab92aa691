"""How the tables of vLLM's flags are written.

A row gives each flag as its spellings, the kind of its value, and after `=` the values at which a
refused flag does nothing. A flag with no kind is a switch, and `...` takes several values.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

Verdict = Literal["honoured", "noted", "refused"]


@dataclass(frozen=True)
class VllmFlag:
    spellings: tuple[str, ...]  # the first is its name
    kind: str  # N, X, TEXT or JSON, with ... or ? after it; empty for a switch
    verdict: Verdict
    says: str  # how it is honoured, why it has no effect, or what to write instead
    to_vllm: bool  # With engine="vllm" it goes into `vllm_args`, whatever the verdict.
    idle_values: tuple[str, ...]
    says_if_idle: str

    @property
    def name(self) -> str:
        return self.spellings[0]

    @property
    def nargs(self) -> int | str | None:
        """As argparse says it."""
        if not self.kind:
            return 0
        return {".": "+", "?": "?"}.get(self.kind[-1])


def _row(
    verdict: Verdict,
    says: str,
    flags: str,
    to_vllm: bool = False,
    idle: str = "that is how Hocket works already",
) -> Iterator[VllmFlag]:
    for flag in flags.split(","):
        usage, _, values = flag.strip().partition("=")
        words = usage.split()
        kind = "" if words[-1].startswith("-") else words.pop()
        idle_values = tuple(values.split("|")) if values else ()
        yield VllmFlag(tuple(words), kind, verdict, says, to_vllm, idle_values, idle)


honoured = partial(_row, "honoured")
noted = partial(_row, "noted")
refused = partial(_row, "refused")
