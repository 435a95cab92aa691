"""A file with a line of JSON for each round of kills, so that runs add up."""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec


class Round(msgspec.Struct, kw_only=True):
    """Without a `failure`, its streams were right and nothing was left behind."""

    run: str  # the same for all rounds of one command
    seed: int
    workers: str  # how Ray's workers were started
    model: str = ""
    layout: str = ""
    seconds: float = 0
    counts: dict[str, int] = {}
    moments: dict[str, int] = {}  # of the kills
    victims: dict[str, int] = {}
    longest_pause: float = 0  # of a stream, while a spare replica lived
    longest_pause_without_spare: float = 0
    driver_growth: int = 0  # bytes, since the engine's first round
    failure: str | None = None


def append(path: Path, entry: Round) -> None:
    """In one write, so that several runs may share the file."""
    with path.open("ab", buffering=0) as file:
        file.write(msgspec.json.encode(entry) + b"\n")


def _read(path: Path) -> list[Round]:
    return msgspec.json.Decoder(Round).decode_lines(path.read_bytes())


def has_failures(path: Path) -> bool:
    return any(each.failure for each in _read(path))


def totals(path: Path) -> str:
    """A failed round is listed, and its kills are not counted."""
    entries = _read(path)
    rounds = [each for each in entries if not each.failure]
    failed = [each for each in entries if each.failure]

    def kills_by(field: str) -> str:
        return _sum({getattr(each, field): each.counts.get("kills", 0)} for each in rounds)

    def most(field: str) -> float:
        return max((getattr(each, field) for each in entries), default=0)

    lines = [
        f"{path}: {len({each.run for each in entries})} run(s), {len(failed)} failure(s)",
        f"  in all: {_sum(each.counts for each in rounds)}",
        f"  models: {kills_by('model')}",
        f"  layouts: {kills_by('layout')}",
        f"  workers: {kills_by('workers')}",
        f"  victims: {_sum(each.victims for each in rounds)}",
        f"  moments: {_sum(each.moments for each in rounds)}",
        f"  longest pause: {most('longest_pause'):.2f} s with a spare replica, "
        f"{most('longest_pause_without_spare'):.2f} s without",
        f"  the driver's memory grew by at most {most('driver_growth') / 2**20:.1f} MiB",
    ]
    lines += [f"  failed: {e.model} {e.layout}, seed {e.seed}: {e.failure}" for e in failed]
    return "\n".join(lines)


def _sum(counts: Iterable[Mapping[str, int]]) -> str:
    total = sum(map(Counter, counts), Counter())
    return ", ".join(f"{count:,} {name}" for name, count in total.items())
