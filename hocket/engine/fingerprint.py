"""One name for all that decides an engine's results: its weights, and the settings that count."""

import json
from collections.abc import Iterable

from hocket.actors.supervision.history import History, Version
from hocket.engine.jobs import LoadedAdapter
from hocket.engine.resolve import ResolvedConfig
from hocket.models.channels import Channels
from hocket.models.weights.digests import digest_bytes, names_weights
from hocket.runtime.config import REPLY_SETTINGS
from hocket.runtime.settings import EngineInfo

# The others change only rounding.
_SETTINGS = (
    "engine",
    "hf_overrides",
    "kv_cache_dtype",
    "load_format",
    "logprobs_mode",
    "mm_processor_kwargs",
)
# With `batch_invariant`, rounding counts too.
_BITS = ("data_parallel_size", "model_impl", "tensor_parallel_size")


class Fingerprint:
    def __init__(
        self,
        history: History,
        resolved: ResolvedConfig,
        channels: Channels | None,
        info: EngineInfo,
    ) -> None:
        self._history = history
        files = history.current.digests
        config = resolved.config
        sparsity = config.sparsity
        # Not the length that the KV pool allows, which free memory decides.
        lengths = [settings.length for settings in resolved.settings.values()]
        self._settings: list[object] = [
            *(getattr(config, name) for name in _SETTINGS),
            min(lengths, default=config.max_model_len),
            sparsity and (sparsity.channels, sparsity.tokens, channels),
            resolved.request_settings.given_template,
            # An update leaves the tokenizer, the templates and the defaults as they were.
            {name: digest for name, digest in files.items() if not names_weights(name)},
            info.dtype,
            info.quantization,
        ]
        # Only where one is set, so that the fingerprints in stored batch results still match.
        if changed := config.changed(REPLY_SETTINGS):
            self._settings.append(changed)
        if config.batch_invariant:
            self._settings.append([info.device, *(getattr(config, name) for name in _BITS)])
        self._version: Version | None = None
        self._digest = ""

    @property
    def current(self) -> str:
        if self._version is not self._history.current:
            self._version = self._history.current
            parts = json.dumps([self._version.fingerprint, *self._settings], sort_keys=True)
            self._digest = digest_bytes(parts.encode())
        return self._digest

    def under(self, adapters: Iterable[LoadedAdapter | None]) -> str:
        """For a request whose jobs have these adapters. Their content counts, not their names."""
        digests = sorted({loaded.adapter.digest for loaded in adapters if loaded})
        if not digests:
            return self.current
        return digest_bytes(json.dumps([self.current, *digests]).encode())
