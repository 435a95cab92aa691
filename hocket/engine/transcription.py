"""Transcribes a file. Each window of it is a sequence, and they all run together."""

import asyncio
from collections.abc import AsyncGenerator, Callable

from hocket.actors.tasks import cancel, together
from hocket.engine.context import RequestContext
from hocket.engine.jobs import Job
from hocket.engine.segments import cut_segments
from hocket.engine.streams import Streams
from hocket.engine.whisper import Asked, Whisper
from hocket.media.decoder import Decoder
from hocket.media.messages import Audio, BadFileError, Window
from hocket.outputs import Result, Segment, Transcription
from hocket.params import TranscriptionParams
from hocket.runtime.errors import InvalidRequestError

_MOST_PASSES = 8  # over a window. Each could gain as little as 20 ms.


class Transcriber:
    """For one file."""

    def __init__(
        self,
        whisper: Whisper,
        positions: int,
        media: Decoder,
        streams: Streams,
        context: RequestContext,
    ) -> None:
        """The encoder has `positions`."""
        self._whisper = whisper
        self._positions = positions
        self._media = media
        self._streams = streams
        self._context = context
        self._whole = Transcription(language="", duration=0)

    async def transcribe(
        self, given: bytes | str, params: TranscriptionParams, check_room: Callable[[], None] | None
    ) -> AsyncGenerator[Transcription, None]:
        """The same object as it grows, and at last when it is whole."""
        asked = await self._whisper.check(params)
        changed = asyncio.Event()
        # In a task, so that a reader that stalls holds back no update and nobody's media.
        work = asyncio.create_task(self._fill(given, asked, check_room, changed.set))
        work.add_done_callback(lambda _: changed.set())
        try:
            while await changed.wait() and not work.done():
                changed.clear()
                yield self._whole
            await work
            yield self._whole
        finally:
            await cancel(work)

    async def _fill(
        self,
        given: bytes | str,
        asked: Asked,
        check_room: Callable[[], None] | None,
        on_growth: Callable[[], None],
    ) -> None:
        if check_room:
            check_room()  # Nothing else runs before the file counts as queued, in `_decode`.
        audio = await self._decode(given)
        self._whole.duration = audio.duration
        self._whole.language = asked.language
        with self._media.holding(sum(len(window.source.data) for window in audio.windows)):
            async with self._streams.pinned() as version:
                self._whole.weights_version = version
                if audio.windows:
                    job = await self._job(asked, audio.windows)
                    await self._hear_in_order(job, audio.windows, on_growth)

    async def _decode(self, given: bytes | str) -> Audio:
        async with self._media.turn():
            try:
                return await self._media.audio(given, self._positions)
            except BadFileError as error:
                raise InvalidRequestError(f"file: {error}") from None

    async def _job(self, asked: Asked, windows: list[Window]) -> Job:
        """The first window's language is that of all, and is never sampled.

        Where it can be, it is detected in the same sequence as the text, so that the window cannot
        leave the cache in between.
        """
        is_plain = len(windows) == 1 and not (asked.sampling.get("temperature") or asked.timestamps)
        if not (asked.language or is_plain):
            found = await self._run(self._whisper.detecting(asked), windows[0])
            self._whole.language = self._whisper.codes[found[0]]
        return self._whisper.transcribing(asked, self._whole.language)

    async def _hear_in_order(
        self, job: Job, windows: list[Window], on_growth: Callable[[], None]
    ) -> None:
        segments_of = self._phrases if job.sampling.timestamps else self._one_segment
        added = [asyncio.Event() for _ in windows]

        async def hear(index: int) -> None:
            segments = await segments_of(job, windows[index])
            if index:
                await added[index - 1].wait()
            for segment in segments:
                self._whole.add(segment)
            added[index].set()
            on_growth()

        await together(*map(hear, range(len(windows))))

    async def _one_segment(self, job: Job, window: Window) -> list[Segment]:
        reply = await self._run(job, window)
        self._whole.language = self._whole.language or self._whisper.codes[reply[0]]
        tokens = reply[len(job.sampling.forced) :]
        return [Segment(window.time(0), window.end, self._whisper.text(tokens), tokens)]

    async def _phrases(self, job: Job, window: Window) -> list[Segment]:
        """Where the model stops short of the window's end, the rest is heard in another pass."""
        whisper = self._whisper
        segments = []
        for passes_left in reversed(range(_MOST_PASSES)):
            reply = await self._run(job, window)
            has_ended = reply[-1] in job.sampling.stop_ids
            tokens = reply[:-1] if has_ended else reply
            found, rest = cut_segments(
                tokens, window, whisper.first_time, whisper.text, has_ended, not passes_left
            )
            segments += found
            if rest is None:
                break
            window = rest
        return segments

    async def _run(self, job: Job, window: Window) -> list[int]:
        stream = self._streams.run(
            [job.after_source(window.source, [])], self._context, pinned=True
        )
        return (await Result.collect(stream)).token_ids
