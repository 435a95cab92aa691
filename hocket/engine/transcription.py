"""Transcribes audio with Whisper. Each window is a sequence, and a file's windows run together."""

import math
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any

import msgspec

from hocket.engine.generation import DecoderKeys
from hocket.engine.jobs import Job
from hocket.engine.segments import cut_segments
from hocket.media.decoder import Decoder
from hocket.media.messages import BadFileError, Window
from hocket.outputs import Chunk, Result, Segment, Transcription
from hocket.params import TranscriptionParams, check_fields
from hocket.prompts import MAX_CHARS_PER_TOKEN, check_text
from hocket.runtime.errors import InvalidRequestError
from hocket.runtime.messages import Timestamps
from hocket.text.tokenizer import Tokenizer

Run = Callable[[Sequence[Job]], AsyncGenerator[Chunk, None]]
# Given a decoder's prompt, and checked fields of `SamplingParams`.
MakeJob = Callable[[list[int], dict[str, Any]], Job]

_MULTILINGUAL_EOS = 50257  # The vocabulary for English alone is one token shorter.
_MOST_PASSES = 8  # over a window. Each could gain as little as 20 ms.


class Transcriber:
    def __init__(
        self,
        keys: DecoderKeys,
        tokenizer: Tokenizer,
        media: Decoder,
        make_job: MakeJob,
        positions: int,
        max_len: int,
        vocab_size: int,
    ) -> None:
        """The encoder has `positions`, and the decoder `max_len`."""
        self._keys = keys
        self._tokenizer = tokenizer
        self._media = media
        self._make_job = make_job
        self._positions = positions
        self._max_len = max_len
        added = tokenizer.added
        self._languages = _languages(keys, tokenizer)
        self._codes = {token: code for code, token in self._languages.items()}
        forced = dict(keys.forced_decoder_ids or ()).get(1)
        self._usual_language = keys.language or self._codes.get(forced or -1)
        self._no_timestamps = keys.no_timestamps_token_id or added.get("<|notimestamps|>")
        self._first_time = (self._no_timestamps or vocab_size) + 1
        self._has_times = self._first_time < vocab_size
        self._before_prompt = keys.prev_sot_token_id or added.get("<|startofprev|>")

    async def transcribe(
        self, given: bytes | str, params: TranscriptionParams, run: Run
    ) -> AsyncGenerator[Transcription, None]:
        """The same object each time that it has grown."""
        sampling = check_fields({"temperature": params.temperature, "seed": params.seed})
        code = self._code(params.language or self._usual_language)
        task = self._task(params)
        opening = await self._opening(params.prompt)
        async with self._media.turn():
            try:
                audio = await self._media.audio(given, self._positions)
            except BadFileError as error:
                raise InvalidRequestError(f"file: {error}") from None
        windows = audio.windows
        with self._media.holding(sum(len(window.source.data) for window in windows)):
            # The first window decides for all, and never by chance.
            if not code and (len(windows) > 1 or params.temperature or params.timestamps):
                code = await self._detect(windows[0], opening, run)
            if code:
                language = [self._languages[code]] if self._languages else []
                job = self._job(opening + language + task, [], sampling)
            else:  # In the one sequence, so that the window cannot leave the cache in between.
                forced = [self._any_language, *([token] for token in task)]
                job = self._job(opening, forced, sampling)
            whole = Transcription(language=code, duration=windows[-1].end)
            fill = self._by_phrase if params.timestamps else self._by_window
            async with aclosing(fill(whole, job, windows, run)) as stages:
                async for stage in stages:
                    yield stage

    async def _detect(self, window: Window, opening: list[int], run: Run) -> str:
        job = self._job(opening, [self._any_language], {"max_tokens": 1, "temperature": 0})
        found = await Result.collect(run(_hearing(job, [window])))
        return self._codes[found.token_ids[0]]

    async def _by_window(
        self, whole: Transcription, job: Job, windows: list[Window], run: Run
    ) -> AsyncGenerator[Transcription, None]:
        replies: list[list[int]] = [[] for _ in windows]
        ended = set()
        async with aclosing(run(_hearing(job, windows))) as chunks:
            async for chunk in chunks:
                replies[chunk.index] += chunk.token_ids
                if chunk.finish_reason:
                    ended.add(chunk.index)
                while (index := len(whole.segments)) in ended:
                    whole.language = whole.language or self._codes[replies[index][0]]
                    whole.weights_version = chunk.weights_version
                    tokens = replies[index][len(job.sampling.forced) :]
                    window = windows[index]
                    whole.add(Segment(window.time(0), window.end, self._text(tokens), tokens))
                    yield whole

    async def _by_phrase(
        self, whole: Transcription, job: Job, windows: list[Window], run: Run
    ) -> AsyncGenerator[Transcription, None]:
        """Where the model stops short of a window's end, the rest is heard in another pass."""
        job = self._with_timestamps(job)
        segments: list[Segment] = []
        passes = 0
        while windows:
            passes += 1
            result = await Result.collect(run(_hearing(job, windows)))
            whole.weights_version = result.weights_version
            rests = []
            for window, choice in zip(windows, result.choices, strict=True):
                reply = [token for token in choice.token_ids if token not in job.sampling.stop_ids]
                is_final = passes == _MOST_PASSES
                found, rest = cut_segments(reply, window, self._first_time, self._text, is_final)
                segments += found
                if rest:
                    rests.append(rest)
            windows = rests
        for segment in sorted(segments, key=lambda segment: (segment.start, segment.end)):
            whole.add(segment)
        yield whole

    def _with_timestamps(self, job: Job) -> Job:
        latest_start = self._keys.max_initial_timestamp_index
        rules = Timestamps(
            end_of_text=max(job.sampling.stop_ids, default=0),
            first=self._first_time,
            latest_start=self._positions if latest_start is None else latest_start,
        )
        bias = job.sampling.logit_bias | {self._first_time - 1: -math.inf}
        sampling = msgspec.structs.replace(job.sampling, timestamps=rules, logit_bias=bias)
        return replace(job, sampling=sampling)

    @property
    def _any_language(self) -> list[int]:
        return list(self._codes)

    def _code(self, language: str | None) -> str:
        """From a code, a token or an English name. It is empty if it has to be detected."""
        name = (language or "").lower().strip("<|>").partition("-")[0]
        code = self._tokenizer.resolved.language_codes.get(name, name)
        known = self._languages or ["en"]
        if code and code not in known:
            raise InvalidRequestError(f"language: the model knows {', '.join(sorted(known))}")
        return code if self._languages else "en"

    def _task(self, params: TranscriptionParams) -> list[int]:
        """The tokens after the language's."""
        name = "translate" if params.translate else "transcribe"
        task = (self._keys.task_to_id or {}).get(name) or self._tokenizer.added.get(f"<|{name}|>")
        if params.translate and not (task and self._languages):
            raise InvalidRequestError("model: it cannot translate")
        if params.timestamps and not self._has_times:
            raise InvalidRequestError("timestamps: the model has no tokens for times")
        untimed = None if params.timestamps else self._no_timestamps
        return list(filter(None, [task if self._languages else None, untimed]))

    async def _opening(self, prompt: str | None) -> list[int]:
        """Of a long prompt only the end is kept, as Whisper was trained."""
        if not prompt or not prompt.strip():
            return [self._keys.start]
        if self._before_prompt is None:
            raise InvalidRequestError("prompt: the model has no token to mark one")
        most = max(self._max_len // 2 - 1, 1)
        text = " " + check_text("prompt", prompt[-most * MAX_CHARS_PER_TOKEN :]).strip()
        ids = await self._tokenizer.encode(text, add_special_tokens=False)
        if not set(ids).isdisjoint(self._tokenizer.added.values()):
            raise InvalidRequestError("prompt: may not hold the model's special tokens")
        return [self._before_prompt, *ids[-most:], self._keys.start]

    def _job(self, prompt: list[int], forced: list[list[int]], given: dict[str, Any]) -> Job:
        if len(prompt) + len(forced) >= self._max_len:
            raise InvalidRequestError(f"prompt: fills the context of {self._max_len} tokens")
        job = self._make_job(prompt, given)
        sampling = msgspec.structs.replace(
            job.sampling,
            forced=dict(enumerate(forced)),
            no_repeat_ngram_size=self._keys.no_repeat_ngram_size or 0,
        )
        return replace(job, sampling=sampling)

    def _text(self, tokens: list[int]) -> str:
        """A model may write times though it is told not to."""
        return self._tokenizer.continuation([token for token in tokens if token < self._first_time])


def _hearing(job: Job, windows: list[Window]) -> list[Job]:
    return [job.after_source(window.source, []) for window in windows]


def _languages(keys: DecoderKeys, tokenizer: Tokenizer) -> dict[str, int]:
    """Their tokens by their codes. A model for English alone has them too, but takes none."""
    if keys.is_multilingual is False:
        return {}
    if keys.lang_to_id:
        return {name.strip("<|>"): token for name, token in keys.lang_to_id.items()}
    if not keys.is_multilingual and tokenizer.eos_id != _MULTILINGUAL_EOS:
        return {}
    names = {code: f"<|{code}|>" for code in tokenizer.resolved.language_codes.values()}
    return {code: tokenizer.added[name] for code, name in names.items() if name in tokenizer.added}
