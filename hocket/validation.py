"""The one validator. Whatever passes here can run, and can harm no other request."""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from hocket.params import Messages, Prompt, SamplingParams, check_ids, check_params, check_text
from hocket.runtime.errors import InvalidRequestError
from hocket.runtime.messages import Request, Sampling
from hocket.runtime.settings import EngineInfo
from hocket.text.profile import Profile

MAX_CHARS_PER_TOKEN = 32  # longer text than this allows is refused without being tokenised
MAX_PROMPT_TOKENS = 1 << 23  # over all the choices of one request
MAX_PROMPT_LOGPROBS = 1 << 22  # the same, alternatives included
_COMPLETION_TOKENS = 16  # OpenAI's default; a chat reply may fill the context


@dataclass(frozen=True)
class Job:
    """A valid request, with every default filled in."""

    prompt: list[int]
    max_tokens: int = 0
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    n: int = 1
    stops: list[str] = field(default_factory=list)
    prompt_logprobs: int | None = None
    cache_salt: str | None = None
    pooled: tuple[int, int] | None = None

    def request(self, request_id: int, index: int, weights_version: int = 0) -> Request:
        digest = hashlib.blake2b(b"%x %x" % (self.seed, index), digest_size=8).digest()
        key = int.from_bytes(digest[:4]), int.from_bytes(digest[4:])
        sampling = msgspec.structs.replace(self.sampling, key=key)
        # KV from other weights must never hit.
        salt = f"{weights_version}" + ("" if self.cache_salt is None else f" {self.cache_salt}")
        return Request(
            request_id,
            self.prompt,
            self.max_tokens,
            sampling,
            self.prompt_logprobs,
            salt,
            self.pooled,
        )


def check_size(jobs: Sequence[Job]) -> None:
    """Each choice has its own copy of its prompt, and of the prompt's logprobs."""
    sizes = [(job.n * len(job.prompt), job.prompt_logprobs) for job in jobs]
    if sum(tokens for tokens, _ in sizes) > MAX_PROMPT_TOKENS:
        raise InvalidRequestError(f"n: all choices' prompts may have {MAX_PROMPT_TOKENS} tokens")
    if sum(tokens * (top + 1) for tokens, top in sizes if top is not None) > MAX_PROMPT_LOGPROBS:
        raise InvalidRequestError(
            f"prompt_logprobs: a request may have {MAX_PROMPT_LOGPROBS} in all"
        )


class Validator:
    def __init__(self, profile: Profile, info: EngineInfo, cannot: dict[str, str]) -> None:
        """`cannot` says why this engine will not "generate" or "embed", if it will not."""
        self.tokenizer = profile.tokenizer
        self._profile, self._cannot = profile, cannot
        self._limit, self._vocab_size = info.max_model_len, info.vocab_size
        self._eos = frozenset(token for token in profile.eos if token < info.vocab_size)

    async def completion(self, prompt: Prompt, params: SamplingParams | None) -> Job:
        given = check_params(params)
        return self._job(await self._prompt("prompt", prompt), given, _COMPLETION_TOKENS)

    async def chat(self, messages: Messages, params: SamplingParams | None) -> Job:
        given, template = check_params(params), self._profile.template
        if template is None:
            raise InvalidRequestError("messages: the model has no chat template; set chat_template")
        text = await template.render(messages, self._limit, self._limit * MAX_CHARS_PER_TOKEN)
        return self._job(await self._prompt("messages", text, templated=True), given, self._limit)

    async def embedding(self, prompt: Prompt, cache_salt: str | None = None) -> Job:
        check_params(SamplingParams(cache_salt=cache_salt))
        pooling = self._profile.pooling
        if "embed" in self._cannot:
            raise InvalidRequestError(f"input: {self._cannot['embed']}")
        if isinstance(pooling, str):
            raise InvalidRequestError(f"input: the checkpoint's {pooling} is not supported")
        ids = await self._prompt("input", prompt)
        return Job(ids, cache_salt=cache_salt, pooled=pooling.indices(len(ids))[:2])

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
