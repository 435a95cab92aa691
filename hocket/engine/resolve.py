"""Joins an `EngineConfig` with its checkpoint, and refuses what cannot run."""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec

from hocket.actors.supervision.history import Version
from hocket.actors.vllm import check_settings
from hocket.engine.request_settings import RequestSettings
from hocket.engine.unsupported import Unsupported
from hocket.models.describe import describe, without_images
from hocket.models.model import ModelInfo
from hocket.models.overrides import added_keys
from hocket.models.weights.checkpoint import Checkpoint, CheckpointError
from hocket.models.weights.names import kv_scale_kind
from hocket.runtime.config import EngineConfig, Role
from hocket.runtime.settings import DraftModel, Settings, check_supported
from hocket.text.files import NoTokenizerError, TokenizerFiles
from hocket.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

# vLLM names some checkpoints' methods by its kernels for them.
_METHODS = {
    "awq_marlin": "awq",
    "fbgemm_fp8": "fp8",
    "gptq_marlin": "gptq",
    "modelopt_fp4": "modelopt",
}


@dataclass(frozen=True, kw_only=True)
class ResolvedConfig:
    config: EngineConfig  # as it applies to this model
    checkpoint: Checkpoint
    other_tokenizer: Checkpoint | None  # the files of `config.tokenizer`
    request_settings: RequestSettings
    model: ModelInfo | None  # None where vLLM reads the model
    unsupported: Unsupported
    settings: dict[Role, Settings]

    @cached_property
    def running_seqs(self) -> dict[Role, int]:
        return {role: self.config.for_role(role).running_seqs for role in self.config.roles}


def resolve_config(config: EngineConfig) -> ResolvedConfig:
    """Refuses all that can be refused before an actor starts. This blocks."""
    logger.info("Reading %s", config.model)
    checkpoint = _open(config)
    other_tokenizer = open_tokenizer(config)
    if added := added_keys(checkpoint.settings("config.json"), config.hf_overrides or {}):
        logger.warning("hf_overrides sets %s, which config.json lacks", ", ".join(map(repr, added)))
    if config.engine == "vllm":
        check_settings(config)
        model = None
    else:
        if config.trace:
            Path(config.trace).open("ab").close()  # A bad path must show now, not after the run.
        model = describe_model(config, checkpoint)
        if not model.has_experts:
            if config.data_parallel_size > 1:
                logger.warning(
                    "%s has no experts that shards can share, so each attention rank is a replica",
                    config.model,
                )
            config = config.without_attention_ranks()
        if config.batch_invariant:
            _check_same_bits(config)
    request_settings = RequestSettings(config, checkpoint, other_tokenizer, model)
    if other_tokenizer:
        other_tokenizer.verify_settings()  # What was read is what was pinned.
    return ResolvedConfig(
        config=config,
        checkpoint=checkpoint,
        other_tokenizer=other_tokenizer,
        request_settings=request_settings,
        model=model,
        unsupported=Unsupported.by_model(config, model) if model else Unsupported.by_vllm(),
        settings=_shard_settings(config, checkpoint, model, request_settings) if model else {},
    )


def _check_same_bits(config: EngineConfig) -> None:
    if config.double_sparsity:
        raise ValueError(
            "batch_invariant cannot hold with double_sparsity: a reply attends to chosen tokens, "
            "and the same text as a prompt to all"
        )
    prefill = config.for_role("prefill")
    for name in "tensor_parallel_size", "data_parallel_size":
        if getattr(prefill, name) != getattr(config, name):
            raise ValueError(
                f"batch_invariant needs prefill_{name} to equal {name}: "
                "another layout sums in another order"
            )


def open_tokenizer(config: EngineConfig) -> Checkpoint | None:
    """Its files, pinned; or None if they are the model's own. This blocks."""
    if config.tokenizer is None and config.tokenizer_revision is None:
        return None
    name = config.tokenizer or config.model
    revision = config.tokenizer_revision
    if revision is None and name == config.model:
        revision = config.revision
    try:
        files = Checkpoint.open_tokenizer(name, revision)
    except CheckpointError as error:
        at = f" at revision {revision!r}" if revision else ""
        raise CheckpointError(f"cannot open the tokenizer{at}: {error}") from error
    return files.pin_settings(code=config.trust_remote_code)


def read_version(config: EngineConfig, resolved: ResolvedConfig | None = None) -> Version:
    """The weights that an engine would start with. This reads all of a folder's, and blocks."""
    if resolved:
        checkpoint = resolved.checkpoint
        tokenizer = resolved.other_tokenizer
    else:
        checkpoint = _open(config)
        tokenizer = open_tokenizer(config)
    if config.load_format == "dummy":
        checkpoint.verify_settings()
        return Version(0, checkpoint, dummy=True, tokenizer=tokenizer)
    checkpoint = checkpoint.pin_weights(any_format=config.engine == "vllm")
    return Version(0, checkpoint, tokenizer=tokenizer)


def describe_model(config: EngineConfig, checkpoint: Checkpoint) -> ModelInfo:
    """This blocks."""
    model = describe(
        checkpoint,
        model_impl=config.model_impl,
        hf_overrides=config.hf_overrides,
        trust_remote_code=config.trust_remote_code,
        dtype=config.dtype,
        quantization=_METHODS.get(config.quantization or "", config.quantization),
        may_import_torch=config.executor == "local",
    )
    if model.vision and not config.max_images:
        model = without_images(model, "the server's limit_mm_per_prompt allows none")
    if config.kv_cache_dtype != "auto" and "kv_cache_dtype" in model.limits:
        return _with_stored_kv_scales(config, checkpoint, model)
    return model


def _with_stored_kv_scales(
    config: EngineConfig, checkpoint: Checkpoint, model: ModelInfo
) -> ModelInfo:
    """They allow an fp8 KV cache. The shards check that no layer lacks its own."""
    if config.load_format == "dummy" or not any(map(kv_scale_kind, checkpoint.tensor_names())):
        return model
    limits = {name: why for name, why in model.limits.items() if name != "kv_cache_dtype"}
    return msgspec.structs.replace(model, limits=limits)


def _shard_settings(
    config: EngineConfig, checkpoint: Checkpoint, model: ModelInfo, requests: RequestSettings
) -> dict[Role, Settings]:
    tokenizer = requests.tokenizer
    draft = _read_draft(config, model, tokenizer)
    vocab_size = tokenizer.size if tokenizer else None
    if config.tokenizer and vocab_size and vocab_size > model.vocab_size:
        logger.warning(
            "The tokenizer %s has %d tokens, and the model only %d",
            config.tokenizer,
            vocab_size,
            model.vocab_size,
        )
    eos = frozenset(token for token in requests.generation.eos if token < (vocab_size or 0))
    if model.source == "audio":  # Many of Whisper's tokenizers lack the tokens for times.
        vocab_size = model.vocab_size
    return {
        role: msgspec.structs.replace(
            Settings.resolve(config, checkpoint, model, vocab_size, role),
            draft=draft,
            tokenizer=tokenizer.source if tokenizer else None,
            eos=eos,
        )
        for role in config.roles
    }


def _read_draft(
    config: EngineConfig, target: ModelInfo, tokenizer: Tokenizer | None
) -> DraftModel | None:
    name = config.speculative_model
    if name is None or name == "ngram":
        return None
    checkpoint = Checkpoint.open(name)
    as_stored = msgspec.structs.replace(config, hf_overrides=None, quantization=None)
    model = describe_model(as_stored, checkpoint)
    if model.vocab_size != target.vocab_size or _has_other_tokens(config, checkpoint, tokenizer):
        raise ValueError(f"speculative_model {name} has another vocabulary than {config.model}")
    if model.headless:
        raise ValueError(f"speculative_model {name} has no output head")
    if model.source:
        raise ValueError(f"speculative_model {name} is an encoder-decoder")
    check_supported(config, model, f"speculative_model {name}")
    model = msgspec.structs.replace(model, dtype=target.dtype, vision=None)
    if config.load_format == "dummy":
        return DraftModel(model, None)
    checkpoint.weight_files()  # They are not pinned: whatever is drafted, the tokens are the same.
    return DraftModel(model, checkpoint)


def _has_other_tokens(config: EngineConfig, draft: Checkpoint, tokenizer: Tokenizer | None) -> bool:
    """The `tokenizer` setting stands in for the draft model's own files too."""
    if tokenizer is None or config.tokenizer:
        return False
    try:
        resolved = TokenizerFiles(draft, config.trust_remote_code).resolve()
    except NoTokenizerError:
        return False
    return Tokenizer(resolved).vocab() != tokenizer.vocab()


def _open(config: EngineConfig) -> Checkpoint:
    checkpoint = Checkpoint.open(config.model, config.revision)
    return checkpoint.pin_settings(code=config.trust_remote_code)
