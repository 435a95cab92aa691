"""Cuts Whisper's reply for a window at its timestamps."""

from collections.abc import Callable
from itertools import pairwise

from hocket.media.messages import SAMPLE_RATE, SAMPLES_A_POSITION, Window
from hocket.outputs import Segment

_LEAST_SAMPLES = SAMPLE_RATE // 2  # In a shorter scrap Whisper invents words.


def cut_segments(
    reply: list[int],
    window: Window,
    first_time: int,
    text: Callable[[list[int]], str],
    has_ended: bool,
    is_last_pass: bool,
) -> tuple[list[Segment], Window | None]:
    """Also returns the rest of the window, if the model stopped short of it.

    A segment is an opening time, a text and a closing time. The model opens one and leaves it
    unfinished to say that there is more to hear. `reply` is without the token that ends it, and
    unless it `has_ended`, it was cut at its limit.
    """

    def sample(token: int) -> int:
        return min((token - first_time) * SAMPLES_A_POSITION, window.samples)

    def add(tokens: list[int], stop: int) -> None:
        start = sample(tokens[0])
        if start == stop:  # Its times lie past the sound's end, and no player would show it.
            tokens = (segments.pop().token_ids if segments else [first_time]) + tokens
            start = sample(tokens[0])
        segments.append(Segment(window.time(start), window.time(stop), text(tokens), tokens))

    segments: list[Segment] = []
    times = [place for place, token in enumerate(reply) if token >= first_time]
    heard = 0
    for opening, closing in pairwise(times):
        if closing > opening + 1:
            heard = sample(reply[closing])
            add(reply[opening : closing + 1], heard)
    unfinished = reply[times[-1] :]
    is_whole = has_ended and len(unfinished) == 1 and len(reply) - 2 not in times
    if heard and not (is_whole or is_last_pass) and window.samples - heard >= _LEAST_SAMPLES:
        return segments, window.after(heard)
    if len(unfinished) > 1:
        add(unfinished, window.samples)
    return segments, None
