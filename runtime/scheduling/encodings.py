"""Fits a prompt's images and uncut spans into steps, and knows which images the shards still have.

Steps run in order, so an image may be dropped as soon as its last planned use is. One that is
dropped between two chunks of its prompt is simply encoded again.
"""

from collections import OrderedDict
from itertools import count

from hocket.runtime.messages import EncoderInput
from hocket.runtime.scheduling.planned_step import PlannedStep
from hocket.runtime.scheduling.sequence import Sequence

_Key = tuple[str | None, bytes]  # the request's salt, which names the weights too, and the digest


class Encodings:
    def __init__(self, capacity: int) -> None:
        """The shards keep `capacity` rows of images, or one image if that has more."""
        self._capacity = capacity
        self._rows = 0
        self._numbers = count()
        self._kept: OrderedDict[_Key, tuple[int, int]] = OrderedDict()  # number and rows

    def end_of_run(self, sequence: Sequence, start: int, planned: PlannedStep) -> int:
        """How far the step's budget takes a run from `start`, with the encoder's work counted.

        What cannot be cut may be larger than any budget. So a step that has no prompt yet takes
        one such thing, whatever it costs.
        """
        if planned.room <= 0:
            return start
        end = start + planned.room
        may_overrun = planned.decoding
        for span in sequence.spans:
            if span.stop <= start:
                continue
            if span.start >= end:
                break
            begin = max(span.start, start)
            image = span.image
            work = image.work if image and _key(sequence, image) not in self._kept else 0
            least = max(span.stop, sequence.decoder_start + 1) if span.both_ways else begin + 1
            if least + work > end:
                return max(least, min(span.stop, end)) if may_overrun else begin
            end -= work
            may_overrun = False
        return end

    def add(self, sequence: Sequence, end: int, planned: PlannedStep) -> None:
        """What the run up to `end` needs of an encoder. It is added to the step next."""
        if sequence.computed < sequence.decoder_start:
            planned.add_source(sequence)
        start = sequence.computed
        for span in sequence.spans:
            first = max(span.start, start)
            stop = min(span.stop, end)
            if first >= stop:
                continue
            row = planned.rows + first - start
            if span.both_ways:
                planned.uncut.append(range(row, row + stop - first))
            if span.image:
                number = self._number(_key(sequence, span.image), span.image, planned)
                planned.step.image_rows.append((row, number, first - span.start, stop - first))

    def _number(self, key: _Key, image: EncoderInput, planned: PlannedStep) -> int:
        if key not in self._kept:
            while self._kept and self._rows + image.rows > self._capacity:
                _, (number, rows) = self._kept.popitem(last=False)
                self._rows -= rows
                planned.step.evicted.append(number)
            self._kept[key] = next(self._numbers), image.rows
            self._rows += image.rows
            planned.add_image(self._kept[key][0], image)
        self._kept.move_to_end(key)
        return self._kept[key][0]


def _key(sequence: Sequence, image: EncoderInput) -> _Key:
    return sequence.request.cache_salt, image.digest
