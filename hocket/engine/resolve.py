"""Joins an `EngineConfig` with its checkpoint, and refuses what cannot run."""

import logging
from dataclasses import dataclass
from pathlib import Path

import msgspec

from hocket.actors.supervision.history import Version
from hocket.actors.vllm import check_settings
from hocket.engine.request_settings import RequestSettings
from hocket.models.describe import describe
from hocket.models.model import ModelInfo
from hocket.models.weights.checkpoint import Checkpoint
from hocket.runtime.config import EngineConfig, Role
from hocket.runtime.settings import DraftModel, Settings
from hocket.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ResolvedConfig:
    checkpoint: Checkpoint
    request_settings: RequestSettings
    model: ModelInfo | None  # None where vLLM reads the model
    cannot: dict[str, str]
    settings: dict[Role, Settings]


def resolve_config(config: EngineConfig) -> ResolvedConfig:
    """Refuses all that can be refused before an actor starts. This blocks."""
    logger.info("Reading %s", config.model)
    checkpoint = Checkpoint.open(config.model, config.revision).pin_settings()
    if config.engine == "vllm":
        check_settings(config)
        cannot = dict.fromkeys(
            ["embed", "embeds", "stops", "suppress", "update"], 'not supported with engine="vllm"'
        )
        return ResolvedConfig(
            checkpoint, RequestSettings(checkpoint, config.chat_template), None, cannot, {}
        )
    if config.trace:
        Path(config.trace).open("ab").close()  # A bad path must show now, not after the run.
    model = describe_model(config, checkpoint)
    request_settings = RequestSettings(checkpoint, config.chat_template)
    tokenizer, draft = request_settings.tokenizer, _read_draft(config, model, request_settings)
    vocab, source = (tokenizer.size, tokenizer.source) if tokenizer else (None, None)
    eos = frozenset(token for token in request_settings.eos if token < (vocab or 0))
    settings = {
        role: msgspec.structs.replace(
            Settings.resolve(config, checkpoint, model, vocab, role),
            draft=draft,
            tokenizer=source,
            eos=eos,
        )
        for role in config.roles
    }
    cannot = {"generate": "it has no output head, and can only embed"} if model.headless else {}
    return ResolvedConfig(checkpoint, request_settings, model, cannot, settings)


def describe_model(config: EngineConfig, checkpoint: Checkpoint) -> ModelInfo:
    """This blocks."""
    return describe(
        checkpoint,
        model_impl=config.model_impl,
        hf_overrides=config.hf_overrides,
        trust_remote_code=config.trust_remote_code,
        dtype=config.dtype,
        may_import_torch=config.executor == "local",
    )


def read_version(config: EngineConfig, checkpoint: Checkpoint | None = None) -> Version:
    """The weights that an engine would start with. This reads all of a folder's, and blocks."""
    checkpoint = checkpoint or Checkpoint.open(config.model, config.revision).pin_settings()
    if config.load_format == "dummy":
        checkpoint.verify_settings()
        return Version(0, checkpoint, dummy=True)
    return Version(0, checkpoint.pin_weights(any_format=config.engine == "vllm"))


def _read_draft(
    config: EngineConfig, target: ModelInfo, request_settings: RequestSettings
) -> DraftModel | None:
    name = config.speculative_model
    if name is None or name == "ngram":
        return None
    checkpoint = Checkpoint.open(name)
    model, ours, theirs = (
        describe_model(msgspec.structs.replace(config, hf_overrides=None), checkpoint),
        request_settings.tokenizer,
        Tokenizer.load(checkpoint),
    )
    if model.vocab_size != target.vocab_size or (
        ours and theirs and ours.vocab() != theirs.vocab()
    ):
        raise ValueError(f"speculative_model {name} has another vocabulary than {config.model}")
    if model.headless:
        raise ValueError(f"speculative_model {name} has no output head")
    if model.max_ranks and model.max_ranks < config.tensor_parallel_size:
        raise ValueError(f"speculative_model {name} has fewer heads than tensor_parallel_size")
    model = msgspec.structs.replace(model, dtype=target.dtype)
    if config.load_format == "dummy":
        return DraftModel(model, None)
    checkpoint.weight_files()  # They are not pinned: whatever is drafted, the tokens are the same.
    return DraftModel(model, checkpoint)
