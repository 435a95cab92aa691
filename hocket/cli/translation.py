"""Turns a command's flags into Hocket's own, with a note or a refusal for each that is left."""

import os
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, get_args

from hocket.cli.vllm_flags import VLLM_FLAGS
from hocket.cli.vllm_rows import VllmFlag
from hocket.cli.words import Given, read_object
from hocket.engine.generation import AS_PARAMS
from hocket.runtime.config import KvCacheDtype, LoadFormat, Quantization
from hocket.runtime.spellings import read_count, respell

_NONE = ("", "None")  # as vLLM reads an optional value
_SPECULATION = {
    "--spec-method": "method",
    "--spec-model": "model",
    "--spec-tokens": "num_speculative_tokens",
}
_DRAFT_HEAD = re.compile(r"eagle|medusa|speculator|dflash|dspark|[-_]mtp", re.IGNORECASE)
_MOST_DRAFTS = 32
_SAMPLING_KEYS = (*AS_PARAMS, "presence_penalty", "frequency_penalty")
_SAME_WEIGHTS = (
    *("safetensors", "fastsafetensors", "instanttensor", "hf", "mistral", "pt", "npcache"),
    "runai_streamer",
)
_KERNELS = ("moe_wna16", "marlin", "gptq_marlin_24", "gptq_bitblas", "bitblas", "ipex")
# vLLM has more values for these flags.
_OWN_VALUES = {
    "--kv-cache-dtype": get_args(KvCacheDtype),
    "--load-format": get_args(LoadFormat),
    "--quantization": (*get_args(Quantization), "None"),
}


class Translation:
    def __init__(self, flags: Sequence[Given], own: Collection[str]) -> None:
        """`own` has the names of the flags that the command itself takes."""
        self.flags: list[Given] = []  # all of them its own
        self.additions: dict[str, dict[str, Any]] = {}  # keys for settings that are JSON
        self.environment: dict[str, str] = {}
        self.notes: list[str] = []
        self.refusals: list[str] = []
        self._own = own
        self._last = {flag.name: flag for flag in flags}
        self._runs_vllm = self._text("--engine") == "vllm"
        for flag in flags:
            # The last of a flag counts, but for some of Hocket's own, which may be repeated.
            if flag is self._last[flag.name] or flag.name not in VLLM_FLAGS:
                self._take(flag)
        self._speculation()

    def _take(self, flag: Given) -> None:
        known = VLLM_FLAGS.get(flag.name)
        if known is None:
            self.flags.append(flag)
        elif flag.name == "--speculative-config" or flag.name in _SPECULATION:
            pass  # They are read together.
        elif _has_own_value(flag):
            self.flags.append(flag)
        elif self._runs_vllm and (known.to_vllm or flag.name in _OWN_VALUES):
            self._add("vllm_args", {_setting(flag): _value(known, flag)})
        elif special := _SPECIAL.get(flag.name):
            special(self, flag)
        elif flag.name in self._own:
            self.flags.append(flag)
        elif known.verdict == "honoured":
            self._refuse(flag.name, "it is a flag of `hocket serve`")
        elif known.verdict == "noted":
            _value(known, flag)  # A word of the wrong kind is likely a MODEL that it swallowed.
            self._note(flag.name if flag.on else f"--no-{flag.name[2:]}", known.says)
        else:
            self._refuse_unless_idle(flag)

    def _refuse_unless_idle(self, flag: Given) -> None:
        known = VLLM_FLAGS[flag.name]
        idle = (*known.idle_values, *_NONE, "{}")
        if not flag.on:
            self._note(f"--no-{flag.name[2:]}", known.says_if_idle)
        elif flag.values and all(value.strip() in idle for value in flag.values):
            self._note(f"{flag.name} {flag.values[0]}".strip(), known.says_if_idle)
        else:
            self._refuse(flag.name, known.says)

    def _note(self, what: str, why: str) -> None:
        self.notes.append(f"{what} has no effect: {why}")

    def _refuse(self, what: str, instead: str) -> None:
        self.refusals.append(f"{what} is not supported: {instead}")

    def _set(self, name: str, *values: object) -> None:
        self.flags.append(Given(name, [str(value) for value in values]))

    def _add(self, setting: str, keys: dict[str, Any]) -> None:
        self.additions[setting] = self.additions.get(setting, {}) | keys

    def _text(self, name: str) -> str | None:
        return self._last[name].values[0] if name in self._last else None

    def _served_names(self, flag: Given) -> None:
        name, *aliases = flag.values
        self._set(flag.name, name)
        if aliases:
            named = self._last.get("--served-model-aliases")
            self._set("--served-model-aliases", *aliases, *(named.values if named else ()))

    def _async_scheduling(self, flag: Given) -> None:
        self.flags.append(Given("--overlap-scheduling", on=flag.on))

    def _rope(self, flag: Given) -> None:
        value = _value(VLLM_FLAGS[flag.name], flag)
        self._add("hf_overrides", {_setting(flag): value})

    def _language_model_only(self, flag: Given) -> None:
        if flag.on:
            self._add("limit_mm_per_prompt", {"image": 0})

    def _lora_modules(self, flag: Given) -> None:
        """One word may hold them all, as a file's does. vLLM skips an empty one."""
        words = [word for word in flag.values if word not in _NONE]
        try:
            paths = respell("lora_modules", words[0] if len(words) == 1 else words)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{flag.name}: {error}") from None
        if paths:
            self._add("lora_modules", paths)

    def _download_dir(self, flag: Given) -> None:
        if flag.values[0] not in _NONE:
            self.environment["HF_HUB_CACHE"] = os.path.abspath(os.path.expanduser(flag.values[0]))

    def _hf_token(self, flag: Given) -> None:
        if not flag.values or flag.values[0].lower() in ("", "true"):
            self._note(flag.name, "a saved login or $HF_TOKEN is always used")
        else:
            self.environment["HF_TOKEN"] = flag.values[0]

    def _load_format(self, flag: Given) -> None:
        (value,) = flag.values
        if value in _SAME_WEIGHTS:
            self._note(f"{flag.name} {value}", "the weights are read as with auto")
        else:
            self._refuse(f"{flag.name} {value}", "write auto for safetensors, or dummy")

    def _quantization(self, flag: Given) -> None:
        (value,) = flag.values
        if value in _KERNELS:
            self._note(f"{flag.name} {value}", "a quantised checkpoint runs in its own format")
        else:
            self._refuse(
                f"{flag.name} {value}",
                "write int8, int4 or fp8 to quantise 16-bit weights, leave it out for a quantised "
                "checkpoint, or write --engine vllm",
            )

    def _kv_cache_dtype(self, flag: Given) -> None:
        """vLLM may name the model's own dtype here."""
        (value,) = flag.values
        dtype = respell("dtype", self._text("--dtype") or "auto")
        if value not in ("bfloat16", "float16"):
            self._refuse(f"{flag.name} {value}", "write auto, fp8 or fp8_e5m2, or --engine vllm")
        elif dtype in ("auto", value):
            self._note(f"{flag.name} {value}", "the cache has the model's dtype; see --dtype")
        else:
            self._refuse(f"{flag.name} {value}", "write auto, since the cache follows --dtype")

    def _generation_config(self, flag: Given) -> None:
        """A folder's sampling defaults take the place of the checkpoint's."""
        (value,) = flag.values
        if value in ("auto", "vllm"):
            self.flags.append(flag)
            return
        file = Path(value, "generation_config.json").expanduser()
        try:
            stored = read_object(str(file), file.read_text("utf-8-sig"))
        except (OSError, UnicodeError) as error:
            raise ValueError(f"{flag.name} is auto, vllm or a folder: {error}") from None
        defaults = {name: value for name, value in stored.items() if name in _SAMPLING_KEYS}
        overrides = "--override-generation-config"
        self._set(flag.name, "vllm")
        self._add(
            "override_generation_config",
            defaults | read_object(overrides, self._text(overrides) or "{}"),
        )

    def _structured_outputs(self, flag: Given) -> None:
        for key, value in read_object(flag.name, flag.values[0]).items():
            what = f"{flag.name}.{key}"
            if key == "reasoning_parser" and value:
                self._set("--reasoning-parser", value)
            elif key in ("backend", "disable_fallback"):
                self._note(what, VLLM_FLAGS["--guided-decoding-backend"].says)
            elif not value:
                self._note(what, VLLM_FLAGS[flag.name].says_if_idle)
            else:
                self._refuse(what, "leave it out, or say so in the request's schema or grammar")

    def _media_io(self, flag: Given) -> None:
        if read_object(flag.name, flag.values[0]).keys() <= {"video"}:
            self._note(flag.name, "video is not supported")
        else:
            self._refuse_unless_idle(flag)

    def _speculative_model(self, flag: Given) -> None:
        self._set(flag.name, "ngram" if flag.values[0] == "[ngram]" else flag.values[0])

    def _speculation(self) -> None:
        """Drafts change no result, so a server can do without those that Hocket lacks."""
        name = "--speculative-config"
        text = self._text(name) or ""
        config = {} if text in _NONE else read_object(name, text)
        for short, key in _SPECULATION.items():
            if short in self._last:
                config[key] = _value(VLLM_FLAGS[short], self._last[short])
        if not config:
            return
        if self._runs_vllm:
            self._add("vllm_args", {"speculative_config": config})
            return
        model = config.pop("model", None)
        method = config.pop("method", None)
        count = config.pop("num_speculative_tokens", None)
        if not (model or method) or (method == "draft_model" and not model):
            raise ValueError(f"{name} needs a model, or the method ngram")
        if method in ("ngram", "ngram_gpu") or model in ("ngram", "[ngram]"):
            model = "ngram"
        elif method != "draft_model" and (method or _DRAFT_HEAD.search(str(model))):
            self._note(
                name,
                f"Hocket has no {method or 'such'} drafts, and gives the same tokens without; "
                "its own are --speculative-model ngram, or a smaller model",
            )
            return
        drafts = {"--speculative-model": model}
        if count is not None:  # It is only a ceiling here.
            is_past = isinstance(count, int) and count > _MOST_DRAFTS
            drafts["--num-speculative-tokens"] = _MOST_DRAFTS if is_past else count
        for own, value in drafts.items():
            if own not in self._last:
                self._set(own, value)
        if config:
            self._note(f"{name}'s {', '.join(config)}", "Hocket chooses how to draft")


_SPECIAL: dict[str, Callable[[Translation, Given], None]] = {
    "--async-scheduling": Translation._async_scheduling,
    "--download-dir": Translation._download_dir,
    "--generation-config": Translation._generation_config,
    "--hf-token": Translation._hf_token,
    "--kv-cache-dtype": Translation._kv_cache_dtype,
    "--language-model-only": Translation._language_model_only,
    "--load-format": Translation._load_format,
    "--lora-modules": Translation._lora_modules,
    "--media-io-kwargs": Translation._media_io,
    "--quantization": Translation._quantization,
    "--rope-scaling": Translation._rope,
    "--rope-theta": Translation._rope,
    "--served-model-name": Translation._served_names,
    "--speculative-model": Translation._speculative_model,
    "--structured-outputs-config": Translation._structured_outputs,
}


def _setting(flag: Given) -> str:
    return flag.name.removeprefix("--").replace("-", "_")


def _has_own_value(flag: Given) -> bool:
    values = _OWN_VALUES.get(flag.name)
    return values is not None and respell(_setting(flag), flag.values[0]) in values


def _value(known: VllmFlag, flag: Given) -> Any:
    """As vLLM's engine takes it."""
    if not known.kind:
        return flag.on
    values = [_word(known, word) for word in flag.values]
    return values if known.kind.endswith("...") else values[0]


def _word(known: VllmFlag, word: str) -> Any:
    kind = known.kind.rstrip(".?")
    if word in _NONE:
        return None
    if kind == "JSON":  # An older vLLM took the level of compilation alone.
        return int(word) if word.isdecimal() else read_object(known.name, word)
    try:
        return read_count(word) if kind == "N" else float(word) if kind == "X" else word
    except ValueError:
        raise ValueError(f"{known.name} takes a number, not {word!r}") from None
