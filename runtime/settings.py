"""An `EngineConfig` joined with its model, with every choice made. Actors are given this."""

from typing import Self

import msgspec

from hocket.models.caches import Labels
from hocket.models.channels import has_keys, labelled, with_labels
from hocket.models.model import ModelInfo
from hocket.models.weights.checkpoint import Checkpoint, CheckpointError
from hocket.runtime.config import EngineConfig, Role

# Every slot has room for the longest sequence: 10 GB in all, for Llama 4 Scout's positions.
_DEFAULT_LENGTH = 1 << 20
_LEAST_STEP_TOKENS = 1024  # of an attention rank on a GPU
_IMAGE_VALUES = 1 << 26
_DRAFTS = 7  # with the token before them, a tile of eight rows
_STEP_DRAFTS = 256  # each has a row of logits


class EngineInfo(msgspec.Struct, frozen=True, kw_only=True):
    """What a running engine chose."""

    device: str
    dtype: str
    max_model_len: int
    vocab_size: int
    hidden_size: int
    quantization: str | None = None  # the setting's, or the checkpoint's method


class DraftModel(msgspec.Struct, frozen=True):
    model: ModelInfo
    weights: Checkpoint | None


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    config: EngineConfig
    role: Role
    weights: Checkpoint | None  # None for random ones
    model: ModelInfo
    vocab_size: int  # ids from here on have an output row but no text, and are never sampled
    max_model_len: int  # of a sequence, with an encoder-decoder's source
    draft: DraftModel | None = None
    tokenizer: str | None = None  # the text of tokenizer.json, for grammars
    eos: frozenset[int] = frozenset()
    device: str = "cpu"
    replica_sizes: tuple[int, ...] = (1,)  # the shards of each, which may share this one's host
    replica_id: int = 0
    trace: str | None = None
    link_timeout: float = 30.0  # the engine's, which a prefill replica's config cannot tell

    @classmethod
    def resolve(
        cls,
        config: EngineConfig,
        checkpoint: Checkpoint,
        model: ModelInfo,
        vocab_size: int | None,
        role: Role = "both",
    ) -> Self:
        """Refuse what cannot run. `device` is known once shards are placed."""
        link_timeout = config.link_timeout
        config = config.for_role(role)
        length = _length(config, model)
        if length > model.max_positions:
            reason = model.limits.get("max_model_len")
            raise CheckpointError(
                f"max_model_len is {length}, but {config.model} has only "
                f"{model.max_positions} positions" + (f": {reason}" if reason else "")
            )
        check_supported(config, model, config.model)
        _check_cuts(config, model)
        if config.speculative_model and (model.encoder_only or config.speculative_model != "ngram"):
            _check_limit("speculative_model", config, model, config.model)
        if sparsity := config.sparsity:
            _check_limit("double_sparsity", config, model, config.model)
            _check_has_keys(config, model)
            model = with_labels(model, sparsity.channels, sparsity.tokens, length)
        if config.load_format != "dummy":
            checkpoint.weight_files()
        return cls(
            config=config,
            role=role,
            weights=None if config.load_format == "dummy" else checkpoint,
            model=model,
            vocab_size=min(vocab_size or model.vocab_size, model.vocab_size),
            max_model_len=model.sequence_len(length),
            link_timeout=link_timeout,
        )

    @property
    def length(self) -> int:
        """`max_model_len` as users count it."""
        return _length(self.config, self.model)

    @property
    def dtype(self) -> str:
        return self.model.dtype if self.config.dtype == "auto" else self.config.dtype

    @property
    def max_step_tokens(self) -> int:
        """A CPU's steps are small, so that their activations stay in its caches.

        A pipeline's are smaller, since its stages idle while they fill and drain. Attention ranks
        share a GPU's, since each shard's experts take all their rows.
        """
        if self.config.pipeline_parallel_size > 1:
            usual = 2048 if self.device == "cuda" else 256
        elif self.model.encoder_only:  # No stream waits for its steps.
            usual = 8192 if self.device == "cuda" else 1024
        else:
            usual = 8192 if self.device == "cuda" else 512
        if self.device == "cuda":
            usual = max(usual // self.config.data_parallel_size, _LEAST_STEP_TOKENS)
        return self.config.max_num_batched_tokens or usual

    @property
    def longest_span(self) -> int:
        """The rows by which a step may exceed its budget, since they attend both ways."""
        if self.model.encoder_only:
            return self.max_model_len
        return self.model.vision.span if self.model.vision else 0

    @property
    def image_rows(self) -> int:
        """That an attention rank keeps of the images that it has encoded."""
        return _IMAGE_VALUES // self.model.hidden_size if self.model.vision else 0

    @property
    def prefix_caching(self) -> bool:
        return self.config.enable_prefix_caching and not self.model.encoder_only

    @property
    def steps_in_flight(self) -> int:
        stages = self.config.pipeline_parallel_size
        return stages + 1 if self.config.overlap_scheduling else stages

    @property
    def max_drafts(self) -> int:
        """For one sequence in one step."""
        if not self.config.speculative_model or self.role == "prefill":
            return 0
        return self.config.num_speculative_tokens or _DRAFTS

    @property
    def max_step_drafts(self) -> int:
        return min(_STEP_DRAFTS, self.max_drafts * self.config.max_num_seqs)

    @property
    def max_decode_rows(self) -> int:
        return min(self.config.max_num_seqs + self.max_step_drafts, self.max_step_tokens)

    @property
    def may_split(self) -> bool:
        """One shard has no collective to hide, so "auto" leaves its steps whole."""
        mode = self.config.micro_batching
        return mode == "on" or (mode == "auto" and self.config.stage_shards > 1)

    @property
    def sparse_replies(self) -> bool:
        """Whether double sparsity applies to any layer."""
        return bool(labelled(self.model))

    @property
    def useful_threads(self) -> int:
        """With less work than this each, CPU threads only spin, and starve the other actors."""
        weights = max(layer.active_parameters for layer in self.model.layers)
        return max(1, weights // (66_000 * self.config.tensor_parallel_size))


def _length(config: EngineConfig, model: ModelInfo) -> int:
    return config.max_model_len or min(model.max_positions, _DEFAULT_LENGTH)


def check_supported(config: EngineConfig, model: ModelInfo, name: str) -> None:
    """Refuse a setting that this model cannot run under, as the target or as the draft."""
    if reason := model.limits.get(config.dtype):
        raise CheckpointError(f"dtype cannot be {config.dtype!r} for {name}: {reason}")
    if config.kv_cache_dtype != "auto":
        _check_limit("kv_cache_dtype", config, model, name)
    if config.tensor_parallel_size > 1:
        _check_limit("tensor_parallel_size", config, model, name)
    if model.max_ranks and config.tensor_parallel_size > model.max_ranks:
        raise CheckpointError(
            f"tensor_parallel_size is {config.tensor_parallel_size}, but {name} has "
            f"only {model.max_ranks} attention heads"
        )


def _check_limit(setting: str, config: EngineConfig, model: ModelInfo, name: str) -> None:
    if reason := model.limits.get(setting):
        value = getattr(config, setting)
        raise CheckpointError(f"{setting} cannot be {value!r} for {name}: {reason}")


def _check_has_keys(config: EngineConfig, model: ModelInfo) -> None:
    if any(map(has_keys, model.caches)):
        return
    if any(isinstance(cache, Labels) for cache in model.caches):
        reason = "its own indexer chooses the tokens already"
    else:
        reason = "it has no layer of ordinary attention, only latents or recurrent state"
    raise CheckpointError(f"double_sparsity cannot be used with {config.model}: {reason}")


def _check_cuts(config: EngineConfig, model: ModelInfo) -> None:
    """Stages, and a split over some of the layers, begin and end at the model's cuts."""
    stages = config.pipeline_parallel_size
    if stages > 1:
        _check_limit("pipeline_parallel_size", config, model, config.model)
    if stages > len(model.cuts) + 1:
        joined = len(model.cuts) + 1 < model.num_layers
        reason = ", since some share KV, an indexer or other values" if joined else ""
        raise CheckpointError(
            f"pipeline_parallel_size is {stages}, but the layers of {config.model} "
            f"can be cut into at most {len(model.cuts) + 1} stage(s){reason}"
        )
    start, stop = config.micro_batching_layers or (0, model.num_layers)
    if not 0 <= start < stop <= model.num_layers:
        raise ValueError(f"micro_batching_layers must rise, within 0 to {model.num_layers}")
    edges = [0, *model.cuts, model.num_layers]
    if start not in edges or stop not in edges:
        raise CheckpointError(
            f"micro_batching_layers must be two of {edges} for {config.model}: between its "
            "other layers, more than the hidden states passes"
        )
