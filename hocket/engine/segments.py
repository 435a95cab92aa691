"""Cuts Whisper's reply for a window at its timestamps."""

from collections.abc import Callable
from itertools import pairwise

from hocket.media.messages import SAMPLE_RATE, SAMPLES_A_POSITION, Window
from hocket.outputs import Segment

_LEAST_SAMPLES = SAMPLE_RATE // 10  # Less holds no word, and Whisper would invent one.


def cut_segments(
    reply: list[int],
    window: Window,
    first_time: int,
    text: Callable[[list[int]], str],
    is_final: bool,
) -> tuple[list[Segment], Window | None]:
    """Also returns the rest of the window, if the model stopped short of it.

    A segment is an opening time, a text and a closing time. The model opens one and leaves it
    unfinished to say that there is more to hear. `reply` is without the token that ends it.
    """

    def sample(token: int) -> int:
        return min((token - first_time) * SAMPLES_A_POSITION, window.samples)

    def segment(tokens: list[int], stop: int) -> Segment:
        return Segment(window.time(sample(tokens[0])), window.time(stop), text(tokens), tokens)

    times = [place for place, token in enumerate(reply) if token >= first_time]
    closed = [reply[start : end + 1] for start, end in pairwise(times) if end > start + 1]
    segments = [segment(tokens, sample(tokens[-1])) for tokens in closed]
    unfinished = reply[times[-1] :]
    if len(unfinished) == 1 and len(reply) - 2 not in times:
        return segments, None
    if closed and not is_final:
        heard = sample(closed[-1][-1])
        if window.samples - heard >= _LEAST_SAMPLES:
            return segments, window.after(heard)
    if len(unfinished) > 1:
        segments.append(segment(unfinished, window.samples))
    return segments, None
