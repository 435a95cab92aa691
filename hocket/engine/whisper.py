"""Whisper's prompts: the jobs that tell it a language, a task and earlier text."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from hocket.engine.generation import DecoderKeys
from hocket.engine.jobs import Job
from hocket.params import TranscriptionParams, check_fields
from hocket.prompts import MAX_CHARS_PER_TOKEN, check_text
from hocket.runtime.errors import InvalidRequestError
from hocket.runtime.messages import Timestamps
from hocket.text.tokenizer import Tokenizer

# Given a decoder's prompt, and checked fields of `SamplingParams`.
MakeJob = Callable[[list[int], dict[str, Any]], Job]

_MULTILINGUAL_EOS = 50257  # The vocabulary for English alone is one token shorter.


@dataclass(frozen=True)
class Asked:
    """Checked `TranscriptionParams`."""

    opening: list[int]  # the tokens before the language's
    language: str  # its code, or empty if it has to be detected
    task: list[int]  # the tokens after the language's
    sampling: dict[str, Any]
    timestamps: bool


class Whisper:
    def __init__(
        self,
        keys: DecoderKeys,
        tokenizer: Tokenizer,
        make_job: MakeJob,
        max_len: int,
        vocab_size: int,
    ) -> None:
        self._keys = keys
        self._tokenizer = tokenizer
        self._make_job = make_job
        self._max_len = max_len
        self._vocab_size = vocab_size
        added = tokenizer.added
        self._languages = _languages(keys, tokenizer)
        self.codes = {token: code for code, token in self._languages.items()}
        forced = dict(keys.forced_decoder_ids or ()).get(1)
        self._usual_language = keys.language or self.codes.get(forced or -1)
        self._no_timestamps = keys.no_timestamps_token_id or added.get("<|notimestamps|>")
        self.first_time = (self._no_timestamps or vocab_size) + 1
        self._before_prompt = keys.prev_sot_token_id or added.get("<|startofprev|>")

    async def check(self, params: TranscriptionParams) -> Asked:
        return Asked(
            sampling=check_fields({"temperature": params.temperature, "seed": params.seed}),
            language=self._code(params.language or self._usual_language),
            task=self._task(params),
            opening=await self._opening(params.prompt),
            timestamps=params.timestamps,
        )

    def detecting(self, asked: Asked) -> Job:
        """Its reply is a language's token."""
        return self._job(asked.opening, [list(self.codes)], {"max_tokens": 1, "temperature": 0})

    def transcribing(self, asked: Asked, language: str) -> Job:
        """With no `language`, the reply begins with the tokens of one and of the task."""
        if not language:
            forced = [list(self.codes), *([token] for token in asked.task)]
            return self._job(asked.opening, forced, asked.sampling)
        named = [self._languages[language]] if self._languages else []
        job = self._job(asked.opening + named + asked.task, [], asked.sampling)
        return self._with_timestamps(job) if asked.timestamps else job

    def text(self, tokens: list[int]) -> str:
        """A model may write times though it is told not to."""
        hidden = self._tokenizer.hidden
        shown = [token for token in tokens if token < self.first_time and token not in hidden]
        return self._tokenizer.continuation(shown)

    def _code(self, language: str | None) -> str:
        """From a code, a token or an English name."""
        name = (language or "").lower().strip("<|>").partition("-")[0]
        code = self._tokenizer.resolved.language_codes.get(name, name)
        known = self._languages or ["en"]
        if code and code not in known:
            raise InvalidRequestError(f"language: the model knows {', '.join(sorted(known))}")
        return code if self._languages else "en"

    def _task(self, params: TranscriptionParams) -> list[int]:
        name = "translate" if params.translate else "transcribe"
        task = (self._keys.task_to_id or {}).get(name) or self._tokenizer.added.get(f"<|{name}|>")
        if params.translate and not (task and self._languages):
            raise InvalidRequestError("model: it cannot translate")
        if params.timestamps and self.first_time >= self._vocab_size:
            raise InvalidRequestError(
                "timestamps: the model has no tokens for times; set it to false"
            )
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

    def _with_timestamps(self, job: Job) -> Job:
        latest_start = self._keys.max_initial_timestamp_index
        rules = Timestamps(
            end_of_text=max(job.sampling.stop_ids, default=0),
            first=self.first_time,
            latest_start=self._vocab_size if latest_start is None else latest_start,
        )
        bias = job.sampling.logit_bias | {self.first_time - 1: -math.inf}
        sampling = msgspec.structs.replace(job.sampling, timestamps=rules, logit_bias=bias)
        return replace(job, sampling=sampling)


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
