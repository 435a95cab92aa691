"""What a benchmark prints: tables in Markdown, medians with their ranges, notes and failures."""

import statistics
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

FAILURES: list[str] = []  # Each is told as it happens, and all again at the end.


def note(text: str) -> None:
    sys.stderr.write(f"{text}\n")


@contextmanager
def survived(what: str, log_tail: Callable[[], str] | None = None) -> Iterator[None]:
    """One part that fails is named, and the others go on."""
    try:
        yield
    except Exception as error:
        reason = str(error).partition("\n")[0][:300]
        FAILURES.append(f"FAILED: {what}: {type(error).__name__}: {reason}")
        note(f"FAILED: {what}:\n{traceback.format_exc(limit=-5)}")
        if log_tail:
            note(f"Its log ends:\n{log_tail()[-3000:]}")


def print_header(labels: Sequence[str], figures: Sequence[str]) -> None:
    print()
    print_row(*labels, *figures)
    print_row(*["---"] * len(labels), *["--:"] * len(figures))


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def median_of(runs: Iterable[object], field: str) -> float:
    return statistics.median(getattr(run, field) for run in runs)


def ratio(numerators: Iterable[float], denominators: Iterable[float]) -> str:
    """The median of the turns' ratios, with their range."""
    ratios = [above / below for above, below in zip(numerators, denominators, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def speed_ratio(our_seconds: Iterable[float], their_seconds: Iterable[float]) -> str:
    """Above 1, ours is the faster."""
    return ratio(their_seconds, our_seconds)
