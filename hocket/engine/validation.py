"""The one validator. Whatever passes here can run, and can harm no other request."""

import asyncio
import math
import secrets
from dataclasses import replace
from functools import partial
from typing import Any, cast

import msgspec
import numpy as np

from hocket.chat.messages import ImagePart
from hocket.chat.template import ChatPrompt
from hocket.chat.tools import ChatOptions, check_unused
from hocket.engine.context import RequestContext
from hocket.engine.images import place_images, read_images, with_images
from hocket.engine.inputs import Inputs
from hocket.engine.jobs import MAX_TOTAL_LOGPROBS, Job, check_size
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
from hocket.models.weights.checkpoint import CheckpointError
from hocket.params import AnyPrompt, Messages, SamplingParams, check_params, is_conversation
from hocket.prompts import Prompt, read_embeds, stand_in_ids
from hocket.runtime.errors import InvalidRequestError
from hocket.runtime.messages import Sampling
from hocket.runtime.settings import EngineInfo

_COMPLETION_TOKENS = 16  # OpenAI's default; a chat reply may fill the context
_NO_OPTIONS = ChatOptions()


class Validator:
    def __init__(self, resolved: ResolvedConfig, info: EngineInfo, media: Decoder) -> None:
        request_settings = resolved.request_settings
        unsupported = resolved.unsupported
        self._model = resolved.model
        self._max_images = resolved.config.max_images
        self._media = media
        self.tokenizer = request_settings.tokenizer
        self._request_settings = request_settings
        self._unsupported = unsupported
        self._checker = Checker()
        self._max_model_len = info.max_model_len
        self._inputs = Inputs(resolved, info)
        self.vectors = VectorJobs(resolved, self._inputs)
        self._hidden_size = info.hidden_size
        generation = request_settings.generation
        self._eos = frozenset(filter(self._inputs.has_token, generation.eos))
        self._bias = {
            token: bias for token, bias in generation.bias.items() if self._inputs.has_token(token)
        }
        self._suppressed_first = frozenset(
            filter(self._inputs.has_token, generation.suppressed_first)
        )
        suppresses = self._suppressed_first or -math.inf in self._bias.values()
        if suppresses and unsupported.suppressed_tokens:
            raise CheckpointError(
                "the checkpoint's suppress_tokens, begin_suppress_tokens or bad_words_ids are "
                + unsupported.suppressed_tokens
            )

    def close(self) -> None:
        self._checker.close()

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
        given = check_params(params)
        self._check_generates()
        demand = await _demand(given, _NO_OPTIONS)
        if (embeds := read_embeds(prompt)) is None:
            ids = await self._completion_ids(prompt)
            job = self._continuing(ids, given, _COMPLETION_TOKENS, bool(demand))
        else:
            job = await self._embedded(embeds, given)
        return await self._constrained(job, demand, given) if demand else job

    async def chat(
        self, messages: Messages, params: SamplingParams | None, options: ChatOptions = _NO_OPTIONS
    ) -> Job:
        given = check_params(params)
        self._check_generates()
        tokenizer = self._inputs.need_tokenizer("messages")
        template = self._request_settings.template
        if template is None:
            raise InvalidRequestError(
                "messages: the model has no chat template; "
                "send a completion, or start the engine with chat_template"
            )
        if tokenizer.resolved.sanitize_control_tokens:
            raise InvalidRequestError("messages: sanitize_control_tokens is not supported")
        demand = await _demand(given, options)
        bound = bool(demand and demand.binds_all)
        prompt = await template.prompt(
            messages,
            options,
            bound,
            self._max_model_len,
            self._inputs.max_chars,
            self._check_images,
        )
        self._inputs.check_text("messages", prompt.text)
        if prompt.images:
            job = await self._with_images(prompt, given)
        else:
            ids = await self._chat_ids(prompt.text)
            job = self._continuing(ids, given, self._max_model_len, bool(demand))
        # A grammar has counted a first space as a part of the text.
        job = replace(job, form=prompt.form, starts_text=not bound)
        return await self._constrained(job, demand, given) if demand else job

    def transcriber(self, streams: Streams, context: RequestContext) -> Transcriber:
        generation = self._request_settings.generation
        if reason := self._unsupported.transcribe or generation.refusal:
            raise InvalidRequestError(f"model: {reason}")
        assert self._model
        whisper = Whisper(
            generation.decoder,
            self._inputs.need_tokenizer("model"),
            partial(self._job, usual=self._max_model_len),
            self._max_model_len,
            self._model.vocab_size,
        )
        return Transcriber(whisper, self._model.audio_positions, self._media, streams, context)

    def _check_generates(self) -> None:
        if reason := self._unsupported.generate or self._request_settings.generation.refusal:
            raise InvalidRequestError(f"model: {reason}")

    def _continuing(self, ids: list[int], given: dict[str, Any], usual: int, bound: bool) -> Job:
        """`bound` says that a grammar will hold the reply."""
        if not (self._model and self._model.source):
            return self._job(ids, given, usual)
        if "prompt_logprobs" in given:
            raise InvalidRequestError(
                "prompt_logprobs: an encoder's input has none, so neither has logprobs with echo"
            )
        keys = self._request_settings.generation.decoder
        return with_source(self._job(decoder_prompt(keys, bound), given, usual), ids, keys, bound)

    def _check_images(self, images: list[ImagePart]) -> None:
        if reason := self._unsupported.images:
            place = images[0].place
            raise InvalidRequestError(f"messages: images are not supported: {reason} (in {place})")
        if len(images) > self._max_images:
            raise InvalidRequestError(
                f"messages: has {len(images)} images; {self._max_images} are allowed"
            )

    async def _with_images(self, prompt: ChatPrompt, given: dict[str, Any]) -> Job:
        assert self._model and self._model.vision
        salt = given.get("cache_salt")
        images = await read_images(prompt.images, self._media, self._max_model_len, salt)
        ids = await self._chat_ids(with_images(prompt.text, images))
        inputs, layout = place_images(ids, images, self._model.vision)
        job = replace(
            self._job(ids, given, self._max_model_len), layout=layout, encoder_inputs=inputs
        )
        check_size([job])
        return job

    async def _chat_ids(self, text: str) -> list[int]:
        ids = await self._inputs.need_tokenizer("messages").encode(text, add_special_tokens=False)
        return self._inputs.prompt_ids("messages", ids)

    async def _embedded(self, embeds: np.ndarray, given: dict[str, Any]) -> Job:
        if reason := self._unsupported.prompt_embeds:
            raise InvalidRequestError(f"prompt: embeddings are {reason}")
        if not 0 < len(embeds) <= self._max_model_len or embeds.shape[1] != self._hidden_size:
            raise InvalidRequestError(
                f"prompt: embeddings must be [1 to {self._max_model_len}, {self._hidden_size}], "
                f"not {list(embeds.shape)}"
            )
        if "prompt_logprobs" in given:
            raise InvalidRequestError("prompt_logprobs: a prompt of embeddings has no tokens")
        data = embeds.tobytes()  # The caller may change its tensor meanwhile.
        rows = np.frombuffer(data, np.float32).reshape(embeds.shape)
        job = self._job(await asyncio.to_thread(stand_in_ids, rows), given, _COMPLETION_TOKENS)
        return replace(job, embeds=data)

    async def _constrained(self, job: Job, demand: Demand, given: dict[str, Any]) -> Job:
        """A reply that stops is valid, so only the grammar decides where it may stop."""
        if self.tokenizer is None or not self._eos:
            raise InvalidRequestError(f"{demand.blame}: the model lacks a tokenizer or an EOS")
        # A forced call has no text to search.
        if given.get("stop") and not demand.options.must_call:
            raise InvalidRequestError(f"stop: could cut short what {demand.blame} demands")
        if reason := self._unsupported.stops_with_grammar:
            for name in "ignore_eos", "min_tokens", "stop_token_ids":
                if given.get(name):
                    raise InvalidRequestError(f"{name}: with a grammar, {reason}")
        if job.layout and job.layout.source_len:
            job = replace(job, starts_text=self.tokenizer.drops_first_space)
            demand = replace(demand, after_space=job.starts_text)
        trial = await asyncio.to_thread(write_grammar, demand, job.form, lambda _: None)
        await self._checker.check(demand.blame, trial)
        return replace(
            job,
            stops=[],
            sampling=self._ending_by_grammar(job, given),
            grammar=await asyncio.to_thread(
                write_grammar, demand, job.form, self.tokenizer.added.get
            ),
        )

    def _ending_by_grammar(self, job: Job, given: dict[str, Any]) -> Sampling:
        """A grammar may leave no token but a stop, so a ban of every stop only puts it off."""
        sampling = job.sampling
        stop_ids = sampling.stop_ids | self._eos
        least = job.max_tokens if given.get("ignore_eos") else sampling.min_tokens
        bias = sampling.logit_bias
        if all(bias.get(token) == -math.inf for token in stop_ids):
            bias = {token: amount for token, amount in bias.items() if token not in stop_ids}
            least = job.max_tokens
        suppressed_first = sampling.suppressed_first
        if all(token in suppressed_first or bias.get(token) == -math.inf for token in stop_ids):
            suppressed_first -= stop_ids
            least = max(least, min(1, job.max_tokens))
        return msgspec.structs.replace(
            sampling,
            min_tokens=least,
            stop_ids=stop_ids,
            logit_bias=bias,
            suppressed_first=suppressed_first,
        )

    async def _completion_ids(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            self._inputs.check_text("prompt", prompt)
            tokenizer = self._inputs.need_tokenizer("prompt")
            ids = await tokenizer.encode(prompt)
            # A prompt that its caller made with the chat template brings the BOS with it.
            if ids[:2] == [tokenizer.bos_id, tokenizer.bos_id] and tokenizer.adds_bos:
                del ids[0]
            prompt = ids
        return self._inputs.prompt_ids("prompt", prompt)

    def _job(self, prompt: list[int], given: dict[str, Any], usual: int) -> Job:
        generation = self._request_settings.generation
        asked = generation.defaults(len(prompt)) | given
        max_tokens = self._max_tokens(len(prompt), given, asked.get("max_tokens", usual))
        asked["min_tokens"] = min(asked.get("min_tokens", 0), max_tokens)
        stops = asked.get("stop", [])
        stops = [stops] if isinstance(stops, str) else stops
        if stops and self.tokenizer is None:
            raise InvalidRequestError("stop: the model has no tokenizer; use stop_token_ids")
        stop_ids = frozenset(
            self._inputs.token_ids("stop_token_ids", asked.get("stop_token_ids", ()))
        )
        if not asked.get("ignore_eos"):
            stop_ids |= self._eos
        if "stop" not in given:
            stop_ids |= generation.stop_ids
        asked["logit_bias"] = self._biases(given.get("logit_bias", {}))
        shared = {name: asked[name] for name in Sampling.__struct_fields__ if name in asked}
        job = Job(
            prompt=prompt,
            max_tokens=max_tokens,
            sampling=Sampling(**shared, stop_ids=stop_ids, suppressed_first=self._suppressed_first),
            seed=asked["seed"] if "seed" in asked else secrets.randbits(64),
            n=asked.get("n", 1),
            stops=stops,
            # transformers' own minimum holds back only the EOS.
            stops_from=asked["min_tokens"] if "stop" in given else given.get("min_tokens", 0),
            prompt_logprobs=asked.get("prompt_logprobs"),
            cache_salt=asked.get("cache_salt"),
            priority=asked.get("priority", 0),
        )
        check_size([job])
        return job

    def _max_tokens(self, prompt_len: int, given: dict[str, Any], default: int) -> int:
        room = self._max_model_len - prompt_len
        max_tokens = given.get("max_tokens")
        if max_tokens is None:
            if not room:
                raise InvalidRequestError(
                    f"prompt: fills the context of {self._max_model_len} tokens"
                )
            max_tokens = min(max(default, given.get("min_tokens", 0)), room)
            if "logprobs" in given:  # A default must not break their limit.
                per_token = given.get("n", 1) * (given["logprobs"] + 1)
                max_tokens = min(max_tokens, MAX_TOTAL_LOGPROBS // per_token)
        if max_tokens > room and self._model and self._model.source:
            raise InvalidRequestError(f"max_tokens: the decoder has room for {room}")
        if max_tokens > room:
            raise InvalidRequestError(
                f"max_tokens: {max_tokens} and the prompt's {prompt_len} tokens exceed the "
                f"context of {self._max_model_len}{self._inputs.why_no_longer}"
            )
        if given.get("min_tokens", 0) > max_tokens:
            raise InvalidRequestError(f"min_tokens: at most {max_tokens} tokens may be generated")
        return max_tokens

    def _biases(self, asked: dict[int, float]) -> dict[int, float]:
        """The caller's add to the checkpoint's, so a token that it suppresses stays so."""
        self._inputs.token_ids("logit_bias", asked)
        return self._bias | {token: self._bias.get(token, 0) + asked[token] for token in asked}


async def _demand(given: dict[str, Any], options: ChatOptions) -> Demand | None:
    """Mending a large schema would stall other callers' streams."""
    if "json_schema" in given:
        return await asyncio.to_thread(read_demand, given, options)
    return read_demand(given, options)
