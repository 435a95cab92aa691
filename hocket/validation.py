"""The one validator. Whatever passes here can run, and can harm no other request."""

import asyncio
import secrets
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from hocket.chat.tools import ChatOptions
from hocket.grammar.checker import Checker
from hocket.grammar.lark import Demand, read_demand, write_grammar
from hocket.jobs import Job
from hocket.params import Messages, SamplingParams, check_params
from hocket.profile import Profile
from hocket.prompts import Prompt, check_ids, check_text, read_embeds, stand_in_ids
from hocket.runtime.errors import InvalidRequestError
from hocket.runtime.messages import Sampling
from hocket.runtime.settings import EngineInfo

MAX_CHARS_PER_TOKEN = 32  # longer text than this allows is refused without being tokenised
_COMPLETION_TOKENS = 16  # OpenAI's default; a chat reply may fill the context
_NO_OPTIONS = ChatOptions()


class Validator:
    def __init__(self, profile: Profile, info: EngineInfo, cannot: dict[str, str]) -> None:
        """`cannot` gives the reason for each thing that this engine will not do."""
        self.tokenizer = profile.tokenizer
        self._profile, self._cannot, self._checker = profile, cannot, Checker()
        self._limit, self._vocab_size = info.max_model_len, info.vocab_size
        self._hidden_size = info.hidden_size
        self._eos = frozenset(token for token in profile.eos if token < info.vocab_size)

    def close(self) -> None:
        self._checker.close()

    async def completion(self, prompt: Prompt, params: SamplingParams | None) -> Job:
        given = check_params(params)
        demand = read_demand(given, _NO_OPTIONS)
        if (embeds := read_embeds(prompt)) is None:
            job = self._job(await self._prompt("prompt", prompt), given, _COMPLETION_TOKENS)
        else:
            job = await self._embedded(embeds, given)
        return await self._constrained(job, demand, given) if demand else job

    async def chat(
        self, messages: Messages, params: SamplingParams | None, options: ChatOptions = _NO_OPTIONS
    ) -> Job:
        given, template = check_params(params), self._profile.template
        if template is None:
            raise InvalidRequestError("messages: the model has no chat template; set chat_template")
        demand = read_demand(given, options)
        bound = bool(demand and demand.binds_all)
        prompt = await template.prompt(
            messages, options, bound, self._limit, self._limit * MAX_CHARS_PER_TOKEN
        )
        ids = await self._prompt("messages", prompt.text, templated=True)
        job = replace(self._job(ids, given, self._limit), form=prompt.form)
        return await self._constrained(job, demand, given) if demand else job

    async def embedding(self, prompt: Prompt, cache_salt: str | None = None) -> Job:
        check_params(SamplingParams(cache_salt=cache_salt))
        pooling = self._profile.pooling
        if "embed" in self._cannot:
            raise InvalidRequestError(f"input: {self._cannot['embed']}")
        if isinstance(pooling, str):
            raise InvalidRequestError(f"input: the checkpoint's {pooling} is not supported")
        ids = await self._prompt("input", prompt)
        return Job(ids, cache_salt=cache_salt, pooled=pooling.indices(len(ids))[:2])

    async def _embedded(self, embeds: np.ndarray, given: dict[str, Any]) -> Job:
        if "embeds" in self._cannot:
            raise InvalidRequestError(f"prompt: embeddings are {self._cannot['embeds']}")
        if not 0 < len(embeds) <= self._limit or embeds.shape[1] != self._hidden_size:
            raise InvalidRequestError(
                f"prompt: embeddings must be [1 to {self._limit}, {self._hidden_size}], "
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
            raise InvalidRequestError(f"{demand.blame}: the model lacks tokenizer.json or an EOS")
        if job.stops and not demand.options.must_call:  # A forced call has no text to search.
            raise InvalidRequestError(f"stop: could cut short what {demand.blame} demands")
        for name in ("ignore_eos", "min_tokens", "stop_token_ids") * ("stops" in self._cannot):
            if given.get(name):
                raise InvalidRequestError(f"{name}: with a grammar, {self._cannot['stops']}")
        await self._checker.check(demand.blame, write_grammar(demand, job.form, lambda _: None))
        least = job.max_tokens if given.get("ignore_eos") else job.sampling.min_tokens
        stop_ids = job.sampling.stop_ids | self._eos
        return replace(
            job,
            stops=[],
            sampling=msgspec.structs.replace(job.sampling, min_tokens=least, stop_ids=stop_ids),
            grammar=write_grammar(demand, job.form, self.tokenizer.added.get),
        )

    async def _prompt(self, field: str, prompt: Any, templated: bool = False) -> list[int]:
        if isinstance(prompt, str):
            if self.tokenizer is None:
                raise InvalidRequestError(f"{field}: the model has no tokenizer.json; send ids")
            if len(prompt) > self._limit * MAX_CHARS_PER_TOKEN:
                raise InvalidRequestError(
                    f"{field}: {len(prompt)} characters cannot fit in {self._limit} tokens"
                )
            prompt = await self.tokenizer.encode(check_text(field, prompt), templated)
        size = len(prompt) if isinstance(prompt, list) else len(check_ids(field, prompt))
        if not 0 < size <= self._limit:
            raise InvalidRequestError(f"{field}: has {size} tokens; 1 to {self._limit} fit")
        return self._token_ids(field, prompt)

    def _token_ids(self, field: str, values: Any) -> list[int]:
        ids = check_ids(field, values)
        if ids and not 0 <= min(ids) <= max(ids) < self._vocab_size:
            raise InvalidRequestError(f"{field}: token ids must be 0 to {self._vocab_size - 1}")
        return ids

    def _job(self, prompt: list[int], given: dict[str, Any], usual: int) -> Job:
        if "generate" in self._cannot:
            raise InvalidRequestError(f"model: {self._cannot['generate']}")
        asked, room = self._profile.defaults | given, self._limit - len(prompt)
        max_tokens = given.get("max_tokens")
        if max_tokens is None:
            if not room:
                raise InvalidRequestError(f"prompt: fills the context of {self._limit} tokens")
            max_tokens = min(max(asked.get("max_tokens", usual), given.get("min_tokens", 0)), room)
        if max_tokens > room:
            raise InvalidRequestError(
                f"max_tokens: {max_tokens} and the prompt's {len(prompt)} tokens exceed the "
                f"context of {self._limit}"
            )
        if given.get("min_tokens", 0) > max_tokens:
            raise InvalidRequestError(f"min_tokens: at most {max_tokens} tokens may be generated")
        stops = asked.get("stop", [])
        if stops and self.tokenizer is None:
            raise InvalidRequestError("stop: the model has no tokenizer.json; use stop_token_ids")
        self._token_ids("logit_bias", asked.get("logit_bias", ()))
        stop_ids = frozenset(self._token_ids("stop_token_ids", asked.get("stop_token_ids", ())))
        stop_ids = stop_ids if asked.get("ignore_eos") else stop_ids | self._eos
        shared = {name: asked[name] for name in Sampling.__struct_fields__ if name in asked}
        return Job(
            prompt=prompt,
            max_tokens=max_tokens,
            sampling=Sampling(**shared, stop_ids=stop_ids),
            seed=asked["seed"] if "seed" in asked else secrets.randbits(64),
            n=asked.get("n", 1),
            stops=[stops] if isinstance(stops, str) else stops,
            prompt_logprobs=asked.get("prompt_logprobs"),
            cache_salt=asked.get("cache_salt"),
        )
