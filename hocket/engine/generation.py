"""A checkpoint's generation settings. Each of transformers' keys is honoured, idle or refused."""

import logging
import math
import sys
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from hocket.models.weights.checkpoint import Checkpoint, CheckpointError
from hocket.params import check_fields
from hocket.runtime.config import EngineConfig
from hocket.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

AS_PARAMS = {
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")},
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
}
_PENALTIES = ("presence_penalty", "frequency_penalty")  # vLLM's keys, read from an override alone
# Each with the value at which it does nothing, as None does too.
REFUSED: dict[str, Any] = {
    "assistant_ensemble_weight": None,
    "constraints": None,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_time": None,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "token_healing": False,
    "watermarking_config": None,
}
# Of those, the ones that an encoder-decoder takes.
_FOR_AUDIO = ("no_repeat_ngram_size", "num_beams")
_FOR_TEXT = (*_FOR_AUDIO, "forced_bos_token_id", "forced_eos_token_id")
REFUSED_IF_SAMPLING = {"epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None, "typical_p": 1}
REFUSED_IF_GREEDY = {"penalty_alpha": 0}

_Token = Annotated[int, Meta(ge=0)]
_Tokens = Annotated[list[_Token], Meta(min_length=1)]


class HonouredKeys(Struct):
    """The keys that are not simply a default for one of `SamplingParams`."""

    do_sample: bool | None = None
    eos_token_id: int | list[int | None] | None = None
    max_length: int | None = None
    min_length: int | None = None
    stop_strings: str | list[str] | None = None
    suppress_tokens: list[int] | None = None
    begin_suppress_tokens: list[int] | None = None
    bad_words_ids: list[_Tokens] | None = None
    sequence_bias: list[tuple[_Tokens, float]] | None = None


class DecoderKeys(Struct):
    """Those that are honoured for an encoder-decoder alone."""

    decoder_start_token_id: _Token | None = None
    bos_token_id: _Token | None = None
    forced_bos_token_id: _Token | None = None
    forced_eos_token_id: _Token | _Tokens | None = None
    no_repeat_ngram_size: _Token | None = None
    num_beams: int | None = None
    # Whisper's
    language: str | None = None
    forced_decoder_ids: list[tuple[int, int | None]] | None = None  # position 1 has the language
    is_multilingual: bool | None = None
    lang_to_id: dict[str, int] | None = None
    task_to_id: dict[str, int] | None = None
    no_timestamps_token_id: int | None = None
    max_initial_timestamp_index: _Token | None = None
    prev_sot_token_id: int | None = None

    @property
    def start(self) -> int:
        given = self.decoder_start_token_id, self.bos_token_id
        return next((token for token in given if token is not None), 0)


class GenerationSettings:
    def __init__(
        self,
        checkpoint: Checkpoint,
        model_config: dict[str, Any],
        hf_overrides: dict[str, Any],
        tokenizer: Tokenizer | None,
        source: str | None = None,
        config: EngineConfig | None = None,
    ) -> None:
        """As in transformers, config.json's keys count only where there is no other file."""
        stored = text_settings(model_config)
        file = "config.json"
        if "generation_config.json" in checkpoint.files:
            file = "generation_config.json"
            tokens = {name: stored.get(name) for name in ("eos_token_id", "decoder_start_token_id")}
            stored = tokens | checkpoint.settings(file)
        if config and config.generation_config == "vllm":
            needed = _needed_keys(source)
            stored = {name: value for name, value in stored.items() if name in needed}
        # Checkpoints copy these keys into the other file, where an override must reach them too.
        stored |= text_settings(hf_overrides) | hf_overrides
        overrides = _known_overrides(config.override_generation_config or {}) if config else {}
        if overrides:
            stored |= overrides
            file = f"override_generation_config or {file}"
        try:
            honoured = msgspec.convert(stored, HonouredKeys, strict=False)
            self.decoder = msgspec.convert(stored if source else {}, DecoderKeys, strict=False)
            given = {ours: stored.get(theirs) for theirs, ours in AS_PARAMS.items()}
            given |= {name: overrides.get(name) for name in _PENALTIES}
            given["stop"] = honoured.stop_strings or None
            self._defaults: dict[str, Any] = {"temperature": 1.0} | check_fields(
                given, strict=False
            )
        except ValueError as error:
            raise CheckpointError(f"{file} of {checkpoint.name}: {error}") from None
        self._stored = honoured
        # As in vLLM, this one override also binds the requests that ask for more.
        is_capped = overrides.get("max_new_tokens") is not None
        self.most_tokens: int = self._defaults["max_tokens"] if is_capped else sys.maxsize
        if source == "audio" and honoured.max_length:  # Whisper's leaves its prompt out.
            self._defaults.setdefault("max_tokens", honoured.max_length)
        # A translation or a summary is greedy unless it is told otherwise, as in transformers.
        is_greedy = honoured.do_sample is False or (source and not honoured.do_sample)
        if is_greedy and (overrides.get("temperature") is None or "do_sample" in overrides):
            self._defaults["temperature"] = 0.0

        listed = honoured.eos_token_id
        eos = {*listed} if isinstance(listed, list) else {listed}
        # A ban of an EOS alone is one that transformers drops.
        banned = [words for words in honoured.bad_words_ids or [] if not _is_one_of(words, eos)]
        eos.add(tokenizer.eos_id if tokenizer else None)
        self.eos = frozenset(token for token in eos if token is not None and token >= 0)

        stops = self._defaults.get("stop", [])
        stops = [stops] if isinstance(stops, str) else stops
        self.stop_ids = _hidden_stops(tokenizer, stops) if tokenizer else frozenset()

        self.bias = {words[0]: bias for words, bias in honoured.sequence_bias or []}
        self.bias |= {words[0]: -math.inf for words in banned if len(words) == 1}
        self.bad_words_ids = [tuple(words) for words in banned if len(words) > 1]
        self.bias |= dict.fromkeys(honoured.suppress_tokens or [], -math.inf)
        self.suppressed_first = frozenset(honoured.begin_suppress_tokens or [])

        if source:
            stored = stored | dict.fromkeys(_FOR_TEXT if source == "text" else _FOR_AUDIO)
        if (beams := self.decoder.num_beams or 1) > 1:
            logger.warning(
                "%s of %s sets num_beams to %d, but Hocket has no beam search: "
                "its replies are those of num_beams=1",
                file,
                checkpoint.name,
                beams,
            )
        refused = ", ".join(_refused(stored, honoured))
        self.refusal = refused and (
            f"{file} of {checkpoint.name} sets {refused}, which Hocket does not implement; "
            "to generate without, set it to null in override_generation_config"
        )

    def defaults(self, prompt_len: int) -> dict[str, Any]:
        """For the fields of `SamplingParams`. `max_length` and `min_length` count the prompt."""
        lengths = {"max_tokens": self._stored.max_length, "min_tokens": self._stored.min_length}
        left = {name: total - prompt_len for name, total in lengths.items() if total}
        return {name: count for name, count in left.items() if count > 0} | self._defaults


def text_settings(model_config: dict[str, Any]) -> dict[str, Any]:
    """A multimodal checkpoint keeps in `text_config` what it does not set at the top."""
    inner = model_config.get("text_config")
    outer = {name: value for name, value in model_config.items() if value is not None}
    return inner | outer if isinstance(inner, dict) else outer


def _needed_keys(source: str | None) -> set[str]:
    """Those that say what a model's tokens mean, and not how to choose among them."""
    decoder = {*DecoderKeys.__struct_fields__} - {*_FOR_AUDIO} if source else set()
    return {"eos_token_id", *decoder}


def _known_overrides(overrides: dict[str, Any]) -> dict[str, Any]:
    known = {*AS_PARAMS, *_PENALTIES, *HonouredKeys.__struct_fields__}
    known |= {*DecoderKeys.__struct_fields__, *REFUSED, *REFUSED_IF_SAMPLING, *REFUSED_IF_GREEDY}
    if idle := sorted(overrides.keys() - known):
        logger.warning(
            "override_generation_config sets %s, which changes nothing", ", ".join(map(repr, idle))
        )
    return {name: value for name, value in overrides.items() if name in known}


def _hidden_stops(tokenizer: Tokenizer, stops: list[str]) -> frozenset[int]:
    """A reply's text leaves special tokens out, so a stop string in one is known by its id."""
    holding = (token for text, token in tokenizer.added.items() if any(s in text for s in stops))
    return tokenizer.hidden.intersection(holding)


def _is_one_of(words: list[int], tokens: set[int | None]) -> bool:
    return len(words) == 1 and words[0] in tokens


def _is_idle(value: object, idle: object) -> bool:
    if isinstance(value, str):  # A number in quotes is that number.
        with suppress(msgspec.DecodeError):
            value = msgspec.json.decode(value)
    return value in (None, idle)


def _refused(stored: dict[str, Any], honoured: HonouredKeys) -> list[str]:
    idle_at = REFUSED | (REFUSED_IF_SAMPLING if honoured.do_sample else REFUSED_IF_GREEDY)
    names = [name for name, idle in idle_at.items() if not _is_idle(stored.get(name), idle)]
    if any(len(words) > 1 for words, _ in honoured.sequence_bias or []):
        names.append("sequence_bias of several tokens")
    return names
