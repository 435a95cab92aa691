"""Transcribes audio with Whisper. Each window is a sequence, and a file's windows run together."""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any

import msgspec

from hocket.engine.generation import DecoderKeys
from hocket.engine.jobs import Job
from hocket.media.decoder import Decoder
from hocket.media.messages import Audio, BadFileError
from hocket.outputs import Chunk, Result, Segment, Transcription
from hocket.params import TranscriptionParams, check_fields
from hocket.prompts import MAX_CHARS_PER_TOKEN, check_text
from hocket.runtime.errors import InvalidRequestError
from hocket.text.tokenizer import Tokenizer

Run = Callable[[Sequence[Job]], AsyncGenerator[Chunk, None]]
# Given a decoder's prompt, and checked fields of `SamplingParams`.
MakeJob = Callable[[list[int], dict[str, Any]], Job]

_MULTILINGUAL_EOS = 50257  # The vocabulary for English alone is one token shorter.


class Transcriber:
    def __init__(
        self,
        keys: DecoderKeys,
        tokenizer: Tokenizer,
        media: Decoder,
        make_job: MakeJob,
        positions: int,
        max_len: int,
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
        self._before_prompt = keys.prev_sot_token_id or added.get("<|startofprev|>")

    async def transcribe(
        self, given: bytes | str, params: TranscriptionParams, run: Run
    ) -> AsyncGenerator[Transcription, None]:
        """The same object each time that it has gained a segment."""
        sampling = check_fields({"temperature": params.temperature, "seed": params.seed})
        code = self._code(params.language or self._usual_language)
        task = self._task(params)
        opening = await self._opening(params.prompt)
        async with self._media.turn():
            try:
                audio = await self._media.audio(given, self._positions)
            except BadFileError as error:
                raise InvalidRequestError(f"file: {error}") from None
        with self._media.holding(sum(len(window.data) for window in audio.windows)):
            stages = self._stages(audio, code, task, opening, sampling, run)
            async with aclosing(stages):
                async for stage in stages:
                    yield stage

    async def _stages(
        self,
        audio: Audio,
        code: str,
        task: list[int],
        opening: list[int],
        sampling: dict[str, Any],
        run: Run,
    ) -> AsyncGenerator[Transcription, None]:
        # The first window decides for all, and never by chance.
        if not code and (len(audio.windows) > 1 or sampling.get("temperature")):
            detecting = self._job(
                opening, [self._any_language], {"max_tokens": 1, "temperature": 0}
            )
            found = await Result.collect(run([detecting.after_source(audio.windows[0], [])]))
            code = self._codes[found.token_ids[0]]
        if code:
            language = [self._languages[code]] if self._languages else []
            job = self._job(opening + language + task, [], sampling)
        else:  # In the one sequence, so that the window cannot leave the cache in between.
            job = self._job(opening, [self._any_language, *([token] for token in task)], sampling)

        whole = Transcription(language=code, duration=audio.edges[-1])
        replies: list[list[int]] = [[] for _ in audio.windows]
        ended = set()
        async with aclosing(run([job.after_source(each, []) for each in audio.windows])) as chunks:
            async for chunk in chunks:
                replies[chunk.index] += chunk.token_ids
                if chunk.finish_reason:
                    ended.add(chunk.index)
                while (index := len(whole.segments)) in ended:
                    whole.language = code or self._codes[replies[index][0]]
                    whole.weights_version = chunk.weights_version
                    tokens = replies[index][len(job.sampling.forced) :]
                    start, end = audio.edges[index : index + 2]
                    whole.add(Segment(start, end, self._text(tokens), tokens))
                    yield whole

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
        return list(filter(None, [task if self._languages else None, self._no_timestamps]))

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
        """All tokens after that one are times, which a model may write though it is told not to."""
        first_time = self._no_timestamps or self._tokenizer.size
        return self._tokenizer.continuation([token for token in tokens if token < first_time])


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
