"""Makes a job of a prompt's ids and checked params, with the checkpoint's defaults and bans."""

import math
from typing import Any

import msgspec

from hocket.engine.bans import Bans, also_allowing
from hocket.engine.inputs import Inputs
from hocket.engine.jobs import MAX_TOTAL_LOGPROBS, Job, check_size
from hocket.engine.resolve import ResolvedConfig
from hocket.models.weights.checkpoint import CheckpointError
from hocket.runtime.errors import ContextLengthError, InvalidRequestError
from hocket.runtime.messages import Sampling

_SAME_SAMPLING = (
    *("temperature", "top_k", "top_p", "min_p", "min_tokens", "logit_bias", "logprobs"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)


class JobMaker:
    def __init__(self, resolved: ResolvedConfig, inputs: Inputs) -> None:
        generation = resolved.request_settings.generation
        self._generation = generation
        self._has_tokenizer = resolved.request_settings.tokenizer is not None
        self._has_source = bool(resolved.model and resolved.model.source)
        self._inputs = inputs
        self._max_model_len = inputs.max_tokens
        self._bans = Bans(resolved, inputs)
        self.eos = frozenset(filter(self._inputs.has_token, generation.eos))
        self._bias = {
            token: bias for token, bias in generation.bias.items() if self._inputs.has_token(token)
        }
        self._suppressed_first = frozenset(
            filter(self._inputs.has_token, generation.suppressed_first)
        )
        self._bad_words_ids = [
            word for word in generation.bad_words_ids if all(map(self._inputs.has_token, word))
        ]
        suppresses = self._suppressed_first or -math.inf in self._bias.values()
        if (suppresses or self._bad_words_ids) and resolved.unsupported.suppressed_tokens:
            raise CheckpointError(
                "the checkpoint's suppress_tokens, begin_suppress_tokens or bad_words_ids are "
                + resolved.unsupported.suppressed_tokens
            )

    def make(
        self,
        field: str,
        prompt: list[int],
        given: dict[str, Any],
        usual: int,
        ends: frozenset[int] = frozenset(),
    ) -> Job:
        """`usual` is the last default for `max_tokens`. `ends` count as an EOS in this reply."""
        generation = self._generation
        asked = generation.defaults(len(prompt)) | given
        max_tokens = self._max_tokens(field, len(prompt), given, asked.get("max_tokens", usual))
        asked["min_tokens"] = min(asked.get("min_tokens", 0), max_tokens)
        stops = asked.get("stop", [])
        stops = [stops] if isinstance(stops, str) else stops
        if stops and not self._has_tokenizer:
            raise InvalidRequestError("stop: the model has no tokenizer; use stop_token_ids")
        listed = frozenset(
            self._inputs.token_ids("stop_token_ids", asked.get("stop_token_ids", ()))
        )
        eos = self.eos.union(filter(self._inputs.has_token, ends))
        if asked.get("ignore_eos"):
            eos = frozenset()
        stop_ids = listed | eos
        if "stop" not in given:
            stop_ids |= generation.stop_ids
        asked["logit_bias"] = self._biases(given.get("logit_bias", {}))
        sampling = Sampling(
            **{name: asked[name] for name in _SAME_SAMPLING if name in asked},
            stop_ids=stop_ids,
            suppressed_first=self._suppressed_first,
            bad_words_ids=self._bad_words_ids,
        )
        job = Job(
            prompt=prompt,
            max_tokens=max_tokens,
            fills_context=len(prompt) + max_tokens == self._max_model_len,
            sampling=self._bans.added(sampling, given),
            seed=given["seed"],
            stop_token_ids=listed - eos,
            shows_stop=given.get("include_stop_str_in_output", False),
            skip_special_tokens=given.get("skip_special_tokens", True),
            n=asked.get("n", 1),
            stops=stops,
            # transformers' own minimum holds back only the EOS.
            stops_from=asked["min_tokens"] if "stop" in given else given.get("min_tokens", 0),
            prompt_logprobs=asked.get("prompt_logprobs"),
            cache_salt=asked.get("cache_salt"),
            priority=asked.get("priority", 0),
            lora=given.get("lora"),
        )
        check_size([job])
        return job

    def _max_tokens(self, field: str, prompt_len: int, given: dict[str, Any], default: int) -> int:
        room = self._max_model_len - prompt_len
        max_tokens = given.get("max_tokens")
        if max_tokens is None:
            if not room:
                raise self._no_room(field, prompt_len, 1)
            max_tokens = min(max(default, given.get("min_tokens", 0)), room)
            if "logprobs" in given:  # A default must not break their limit.
                per_token = given.get("n", 1) * (given["logprobs"] + 1)
                max_tokens = min(max_tokens, MAX_TOTAL_LOGPROBS // per_token)
        elif room and (given.get("clamps") or given.get("truncate_prompt_tokens") == -1):
            max_tokens = min(max_tokens, room)
        max_tokens = min(max_tokens, self._generation.most_tokens)
        if max_tokens > room:
            raise self._no_room("max_tokens", prompt_len, max_tokens)
        if given.get("min_tokens", 0) > max_tokens:
            raise InvalidRequestError(f"min_tokens: at most {max_tokens} tokens may be generated")
        return max_tokens

    def _no_room(self, field: str, prompt_len: int, reply: int) -> ContextLengthError:
        note = self._inputs.why_no_longer
        if self._has_source:
            note = f"the decoder has room for {self._max_model_len - prompt_len}"
        return ContextLengthError.of_reply(field, self._max_model_len, prompt_len, reply, note)

    def _biases(self, asked: dict[int, float]) -> dict[int, float]:
        """The caller's add to the checkpoint's, so a token that it suppresses stays so."""
        self._inputs.token_ids("logit_bias", asked)
        return self._bias | {token: self._bias.get(token, 0) + asked[token] for token in asked}

    def ending_by_grammar(self, job: Job, given: dict[str, Any]) -> Sampling:
        """A grammar may leave no token but a stop, so a ban of every stop only puts it off."""
        sampling = job.sampling
        stop_ids = sampling.stop_ids | self.eos
        least = job.max_tokens if given.get("ignore_eos") else sampling.min_tokens
        bias = sampling.logit_bias
        allowed = sampling.allowed
        open_stops = {
            token for token in stop_ids if bias.get(token) != -math.inf and sampling.allows(token)
        }
        if not open_stops:
            bias = {token: amount for token, amount in bias.items() if token not in stop_ids}
            allowed = also_allowing(allowed, stop_ids)
            open_stops = set(stop_ids)
            least = job.max_tokens
        suppressed_first = sampling.suppressed_first
        if open_stops <= suppressed_first:
            suppressed_first -= stop_ids
            least = max(least, min(1, job.max_tokens))
        return msgspec.structs.replace(
            sampling,
            min_tokens=least,
            stop_ids=stop_ids,
            logit_bias=bias,
            suppressed_first=suppressed_first,
            allowed=allowed,
        )
