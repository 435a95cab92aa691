"""The one validator. Whatever passes here can run, and can harm no other request."""

import asyncio
import hashlib
import logging
import operator
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from hocket.models.checkpoint import Checkpoint, CheckpointError
from hocket.params import SamplingParams
from hocket.runtime.errors import InvalidRequestError
from hocket.runtime.messages import Request, Sampling
from hocket.text.template import ChatTemplate, find_template
from hocket.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

Prompt = str | Sequence[int]

MAX_CHARS_PER_TOKEN = 32  # longer text than this allows is refused without being tokenised
_COMPLETION_TOKENS = 16  # OpenAI's default; a chat reply may fill the context

_FIELDS = {field.name: field.type for field in msgspec.structs.fields(SamplingParams)}
_FROM_GENERATION_CONFIG = {
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")},
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
}


@dataclass(frozen=True)
class Job:
    """A valid request, with every default filled in."""

    prompt: list[int]
    max_tokens: int
    sampling: Sampling
    seed: int
    n: int
    stops: list[str]
    prompt_logprobs: int | None
    cache_salt: str | None

    def request(self, request_id: int, index: int) -> Request:
        digest = hashlib.blake2b(b"%x %x" % (self.seed, index), digest_size=8).digest()
        key = int.from_bytes(digest[:4]), int.from_bytes(digest[4:])
        sampling = msgspec.structs.replace(self.sampling, key=key)
        return Request(
            request_id,
            self.prompt,
            self.max_tokens,
            sampling,
            self.prompt_logprobs,
            self.cache_salt,
        )


class Validator:
    def __init__(self, checkpoint: Checkpoint, vocab_size: int, chat_template: str | None) -> None:
        """Reads the checkpoint's tokenizer and defaults. This blocks."""
        self.tokenizer = tokenizer = Tokenizer.load(checkpoint)
        self._vocab_size = vocab_size
        self._template = None
        source = find_template(checkpoint, chat_template)
        if tokenizer is None:
            logger.warning("%s has no tokenizer.json: only token ids work", checkpoint.name)
        elif source:
            self._template = ChatTemplate(source, tokenizer.special_tokens)

        stored = checkpoint.settings("generation_config.json")
        defaults = {ours: stored.get(theirs) for theirs, ours in _FROM_GENERATION_CONFIG.items()}
        if stored.get("do_sample") is False:
            defaults["temperature"] = 0
        eos = stored.get("eos_token_id", checkpoint.settings("config.json").get("eos_token_id"))
        try:
            self._defaults = {"temperature": 1.0} | _checked(defaults)
            listed = msgspec.convert(eos if isinstance(eos, list) else [eos], list[int | None])
        except ValueError as error:
            raise CheckpointError(f"generation_config.json of {checkpoint.name}: {error}") from None
        listed.append(tokenizer.eos_id if tokenizer else None)
        self._eos = frozenset(id_ for id_ in listed if id_ is not None and 0 <= id_ < vocab_size)

    async def completion(self, prompt: Prompt, params: SamplingParams | None, limit: int) -> Job:
        """`limit` is the most tokens that a prompt and its reply may have."""
        given = check_params(params)
        if isinstance(prompt, str):
            prompt = await self._encode("prompt", prompt, limit)
        return self._job(
            self._prompt_ids("prompt", prompt, limit), given, limit, _COMPLETION_TOKENS
        )

    async def chat(self, messages: Any, params: SamplingParams | None, limit: int) -> Job:
        given = check_params(params)
        if self._template is None:
            raise InvalidRequestError("messages: the model has no chat template; set chat_template")
        text = await asyncio.to_thread(self._template.render, messages)
        prompt = await self._encode("messages", text, limit, templated=True)
        return self._job(self._prompt_ids("messages", prompt, limit), given, limit, limit)

    async def _encode(
        self, field: str, text: str, limit: int, templated: bool = False
    ) -> list[int]:
        if self.tokenizer is None:
            raise InvalidRequestError(f"{field}: the model has no tokenizer.json; send token ids")
        if len(text) > limit * MAX_CHARS_PER_TOKEN:
            raise InvalidRequestError(
                f"{field}: {len(text)} characters cannot fit the context of {limit} tokens"
            )
        _check_unicode(field, text)
        return await self.tokenizer.encode(text, templated)

    def _prompt_ids(self, field: str, prompt: Any, limit: int) -> list[int]:
        if not isinstance(prompt, list | tuple | range | np.ndarray):
            raise InvalidRequestError(f"{field}: expected text or a list of token ids")
        if not 0 < len(prompt) <= limit:
            raise InvalidRequestError(f"{field}: has {len(prompt)} tokens; 1 to {limit} fit")
        return self._token_ids(field, prompt)

    def _token_ids(self, field: str, values: Iterable[Any]) -> list[int]:
        try:
            ids = list(map(operator.index, values))
        except TypeError:
            raise InvalidRequestError(f"{field}: token ids must be integers") from None
        if ids and not 0 <= min(ids) <= max(ids) < self._vocab_size:
            raise InvalidRequestError(f"{field}: token ids must be 0 to {self._vocab_size - 1}")
        return ids

    def _job(self, prompt: list[int], given: dict[str, Any], limit: int, usual: int) -> Job:
        asked: dict[str, Any] = self._defaults | given
        room = limit - len(prompt)
        max_tokens = given.get("max_tokens")
        if max_tokens is None:
            if not room:
                raise InvalidRequestError(f"prompt: fills the whole context of {limit} tokens")
            max_tokens = min(max(asked.get("max_tokens", usual), given.get("min_tokens", 0)), room)
        if max_tokens > room:
            raise InvalidRequestError(
                f"max_tokens: {max_tokens} and the prompt's {len(prompt)} tokens exceed the "
                f"context of {limit}"
            )
        if given.get("min_tokens", 0) > max_tokens:
            raise InvalidRequestError(f"min_tokens: at most {max_tokens} tokens may be generated")
        stops = asked.get("stop", [])
        if stops and self.tokenizer is None:
            raise InvalidRequestError("stop: the model has no tokenizer.json; use stop_token_ids")
        _check_unicode("cache_salt", asked.get("cache_salt", ""))
        self._token_ids("logit_bias", asked.get("logit_bias", ()))
        stop_ids = frozenset(self._token_ids("stop_token_ids", asked.get("stop_token_ids", ())))
        shared = {name: asked[name] for name in Sampling.__struct_fields__ if name in asked}
        return Job(
            prompt=prompt,
            max_tokens=max_tokens,
            sampling=Sampling(
                **shared,
                stop_ids=stop_ids if asked.get("ignore_eos") else stop_ids | self._eos,
            ),
            seed=asked["seed"] if "seed" in asked else secrets.randbits(64),
            n=asked.get("n", 1),
            stops=[stops] if isinstance(stops, str) else stops,
            prompt_logprobs=asked.get("prompt_logprobs"),
            cache_salt=asked.get("cache_salt"),
        )


def check_params(params: SamplingParams | None) -> dict[str, Any]:
    if not isinstance(params, SamplingParams | None):
        raise InvalidRequestError(f"params: expected SamplingParams, not {type(params).__name__}")
    given = _checked(msgspec.structs.asdict(params)) if params else {}
    for name in given.keys() & {"json_schema", "regex"}:
        raise InvalidRequestError(f"{name}: structured output is not supported")
    return given


def _checked(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values that are set, each of its declared type and within its range."""
    checked = {}
    for name, value in values.items():
        if value is not None:
            try:
                plain = value.item() if isinstance(value, np.generic) else value
                checked[name] = msgspec.convert(plain, _FIELDS[name], str_keys=True)
            except (msgspec.ValidationError, UnicodeError) as error:
                raise InvalidRequestError(f"{name}: {error}") from None
    return checked


def _check_unicode(field: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeError as error:
        raise InvalidRequestError(f"{field}: not valid Unicode: {error}") from None
