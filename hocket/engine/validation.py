"""The one validator. Whatever passes here can run, and can harm no other request."""

import asyncio
import copy
import random
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, Self, cast

import numpy as np

from hocket.chat.tools import ChatOptions, check_unused
from hocket.engine.context import RequestContext
from hocket.engine.inputs import Inputs
from hocket.engine.job_maker import JobMaker
from hocket.engine.jobs import Job, LoadedAdapter, check_size
from hocket.engine.prompt_ids import PromptIds, Tokenising
from hocket.engine.resolve import ResolvedConfig
from hocket.engine.sources import decoder_prompt, with_source
from hocket.engine.streams import Streams
from hocket.engine.transcription import Transcriber
from hocket.engine.vectors import VectorJobs
from hocket.engine.whisper import Whisper
from hocket.grammar.checker import Checker
from hocket.grammar.demand import Demand, read_demand
from hocket.grammar.lark import write_grammar
from hocket.media.decoder import Decoder
from hocket.params import (
    AnyPrompt,
    Messages,
    SamplingParams,
    check_lora_name,
    check_params,
    is_conversation,
)
from hocket.prompts import Prompt, read_embeds, stand_in_ids
from hocket.runtime.errors import InvalidRequestError
from hocket.runtime.settings import EngineInfo

_COMPLETION_TOKENS = 16  # OpenAI's default; a chat reply may fill the context
_NO_OPTIONS = ChatOptions()
_DECIDE_STOPS = ("ignore_eos", "min_tokens", "stop_token_ids", "bad_words", "allowed_token_ids")


class Validator:
    def __init__(
        self,
        resolved: ResolvedConfig,
        info: EngineInfo,
        media: Decoder,
        find_adapter: Callable[[str], LoadedAdapter],
    ) -> None:
        request_settings = resolved.request_settings
        unsupported = resolved.unsupported
        self._model = resolved.model
        self._media = media
        self._find_adapter = find_adapter
        self.tokenizer = request_settings.tokenizer
        self._request_settings = request_settings
        self._unsupported = unsupported
        self._checker = Checker()
        self._max_model_len = info.max_model_len
        self._inputs = Inputs(resolved, info)
        self._prompt_ids = PromptIds(resolved, self._inputs, media)
        self._job_maker = JobMaker(resolved, self._inputs)
        self._engine_seed = resolved.config.seed
        self.branch_seeds(0)
        self.vectors = VectorJobs(resolved, self._inputs)
        self._hidden_size = info.hidden_size

    def close(self) -> None:
        self._checker.close()

    def branch_seeds(self, number: int) -> None:
        """Engines that have one `seed` give their requests other seeds if their numbers differ."""
        seed = self._engine_seed
        self._seeds = random.Random(None if seed is None else f"{seed} {number}")

    def for_one_call(self) -> Self:
        """One for which an adapter's name keeps the meaning that it first had."""
        validator = copy.copy(self)
        validator._find_adapter = cache(self._find_adapter)
        return validator

    def adapter(self, name: str | None) -> LoadedAdapter | None:
        """For a job's `lora`."""
        if name is None:
            return None
        check_lora_name("lora", name)
        return self._find_adapter(name)

    async def prompt(
        self, prompt: AnyPrompt, params: SamplingParams | None, options: ChatOptions
    ) -> Job:
        """A chat if it is a conversation, and otherwise a completion."""
        if is_conversation(prompt):
            return await self.chat(prompt, params, options)
        check_unused(options)
        return await self.completion(cast(Prompt, prompt), params)

    def resumed(self, job: Job, generated: list[list[int] | None]) -> Job:
        """Goes on from the tokens that another engine gave."""
        if reason := self._unsupported.resuming:
            raise InvalidRequestError(f"generated: resuming a stream is {reason}")
        if len(generated) != job.n:
            raise InvalidRequestError(f"generated: must have an item for each of {job.n} choices")
        for tokens in filter(None, generated):
            if len(tokens) >= job.max_tokens:
                raise InvalidRequestError("generated: must be shorter than max_tokens")
            self._inputs.token_ids("generated", tokens)
        return replace(job, generated=generated)

    async def completion(self, prompt: Prompt, params: SamplingParams | None) -> Job:
        given = self._given(params)
        how = self._prompt_ids.tokenising(given)
        demand = await _demand(given, _NO_OPTIONS)
        if (embeds := read_embeds(prompt)) is None:
            ids = await self._prompt_ids.of_prompt(prompt, how)
            job = self._continuing("prompt", ids, given, _COMPLETION_TOKENS, bool(demand))
        else:
            job = await self._embedded(how.truncated(embeds), given)
        return await self._constrained(job, demand, given) if demand else job

    async def chat(
        self,
        messages: Messages,
        params: SamplingParams | None,
        options: ChatOptions = _NO_OPTIONS,
        clamps: bool = False,
    ) -> Job:
        """If it `clamps`, a `max_tokens` past the context means what fits."""
        given = self._given(params)
        given["clamps"] = clamps
        how = self._prompt_ids.tokenising(given)
        demand = await _demand(given, options)
        bound = bool(demand and demand.binds_all)
        chat = await self._prompt_ids.of_chat(messages, options, bound, how)
        job = self._continuing(
            "messages", chat.ids, given, self._max_model_len, bool(demand), chat.form.stop_ids
        )
        if chat.encoder_inputs:
            job = replace(job, layout=chat.layout, encoder_inputs=chat.encoder_inputs)
            check_size([job])
        # A grammar has counted a first space as a part of the text.
        job = replace(job, form=chat.form, starts_text=not bound)
        return await self._constrained(job, demand, given) if demand else job

    async def tokenize(
        self,
        prompt: str | Messages,
        options: ChatOptions = _NO_OPTIONS,
        add_special_tokens: bool | None = None,
        has_grammar: bool = False,
    ) -> list[int]:
        """The ids that a generation would begin with, even if they would not fit the context."""
        how = Tokenising(add_special_tokens=add_special_tokens, must_fit=False)
        if isinstance(prompt, str):
            check_unused(options)
            return cast(list[int], await self._prompt_ids.of_prompt(prompt, how))
        bound = has_grammar or options.must_call
        return (await self._prompt_ids.of_chat(prompt, options, bound, how)).ids

    def transcriber(
        self, streams: Streams, context: RequestContext, lora: str | None
    ) -> Transcriber:
        generation = self._request_settings.generation
        if reason := self._unsupported.transcribe or generation.refusal:
            raise InvalidRequestError(f"model: {reason}")
        assert self._model
        adapter = self.adapter(lora)

        def make_job(prompt: list[int], given: dict[str, Any]) -> Job:
            given = given | {"seed": self._seed(given), "lora": adapter}
            return self._job_maker.make("prompt", prompt, given, self._max_model_len)

        whisper = Whisper(
            generation.decoder,
            self._inputs.need_tokenizer("model"),
            make_job,
            self._max_model_len,
            self._model.vocab_size,
        )
        return Transcriber(whisper, self._model.audio_positions, self._media, streams, context)

    def _given(self, params: SamplingParams | None) -> dict[str, Any]:
        """The seed is drawn before any await, so that requests get theirs in order of arrival."""
        given = check_params(params)
        if reason := self._unsupported.generate or self._request_settings.generation.refusal:
            raise InvalidRequestError(f"model: {reason}")
        return given | {"seed": self._seed(given), "lora": self.adapter(given.get("lora"))}

    def _seed(self, given: dict[str, Any]) -> int:
        return given["seed"] if "seed" in given else self._seeds.getrandbits(64)

    def _continuing(
        self,
        field: str,
        unchecked: Any,
        given: dict[str, Any],
        usual: int,
        bound: bool,
        ends: frozenset[int] = frozenset(),
    ) -> Job:
        """`bound` says that a grammar will hold the reply."""
        ids = self._inputs.prompt_ids(field, unchecked)
        if not (self._model and self._model.source):
            return self._job_maker.make(field, ids, given, usual, ends)
        if "prompt_logprobs" in given:
            raise InvalidRequestError(
                "prompt_logprobs: an encoder's input has none, so neither has logprobs with echo"
            )
        keys = self._request_settings.generation.decoder
        bound = bound or "allowed_token_ids" in given
        job = self._job_maker.make(field, decoder_prompt(keys, bound), given, usual, ends)
        return with_source(job, ids, keys, bound)

    async def _embedded(self, embeds: np.ndarray, given: dict[str, Any]) -> Job:
        if reason := self._unsupported.prompt_embeds:
            raise InvalidRequestError(f"prompt: embeddings are {reason}")
        if not len(embeds) or embeds.shape[1] != self._hidden_size:
            raise InvalidRequestError(
                f"prompt: embeddings must be [1 to {self._max_model_len}, {self._hidden_size}], "
                f"not {list(embeds.shape)}"
            )
        if len(embeds) > self._max_model_len:
            raise self._inputs.too_long("prompt", len(embeds))
        if "prompt_logprobs" in given:
            raise InvalidRequestError("prompt_logprobs: a prompt of embeddings has no tokens")
        data = embeds.tobytes()  # The caller may change its tensor meanwhile.
        rows = np.frombuffer(data, np.float32).reshape(embeds.shape)
        ids = await asyncio.to_thread(stand_in_ids, rows)
        return replace(self._job_maker.make("prompt", ids, given, _COMPLETION_TOKENS), embeds=data)

    async def _constrained(self, job: Job, demand: Demand, given: dict[str, Any]) -> Job:
        """A reply that stops is valid, so only the grammar decides where it may stop."""
        if self.tokenizer is None or not self._job_maker.eos:
            raise InvalidRequestError(f"{demand.blame}: the model lacks a tokenizer or an EOS")
        if reason := self._unsupported.stops_with_grammar:
            for name in _DECIDE_STOPS:
                if given.get(name):
                    raise InvalidRequestError(f"{name}: with a grammar, {reason}")
        if job.layout and job.layout.source_len:
            job = replace(job, starts_text=self.tokenizer.drops_first_space)
            demand = replace(demand, after_space=job.starts_text)
        trial = await asyncio.to_thread(write_grammar, demand, job.form, lambda _: None)
        await self._checker.check(demand.blame, trial)
        return replace(
            job,
            stops=[] if demand.binds_all else job.stops,
            sampling=self._job_maker.ending_by_grammar(job, given),
            grammar=await asyncio.to_thread(
                write_grammar, demand, job.form, self.tokenizer.added.get
            ),
        )


async def _demand(given: dict[str, Any], options: ChatOptions) -> Demand | None:
    """Mending a large schema would stall other callers' streams."""
    if "json_schema" in given or "structured_outputs" in given:
        return await asyncio.to_thread(read_demand, given, options)
    return read_demand(given, options)
