"""What an engine will not do, by its model or because vLLM runs it. Requests are told why."""

from dataclasses import dataclass
from typing import Self

from hocket.models.model import ModelInfo
from hocket.runtime.config import EngineConfig

_RANDOM_CHANNELS = (
    'double_sparsity chose its channels on the random weights of load_format="dummy"; '
    "give it a channel_file, or start from a checkpoint"
)


@dataclass(frozen=True, kw_only=True)
class Unsupported:
    """Each field is a reason, or None where the thing works."""

    generate: str | None = None
    embed: str | None = None
    images: str | None = None
    transcribe: str | None = None
    prompt_embeds: str | None = None
    stops_with_grammar: str | None = None
    suppressed_tokens: str | None = None
    weight_updates: str | None = None
    resuming: str | None = None
    adapters: str | None = None
    sleep: str | None = None
    longer_context: str | None = None  # than the engine's, though config.json promises one

    @classmethod
    def by_model(cls, config: EngineConfig, model: ModelInfo) -> Self:
        no_embeds = model.limits.get("prompt_embeds")
        sparsity = config.sparsity
        random_channels = config.load_format == "dummy" and sparsity and not sparsity.channel_file
        return cls(
            weight_updates=_RANDOM_CHANNELS if random_channels else None,
            generate=_why_no_text(model),
            embed=_why_no_embedding(model),
            images=model.limits.get("images"),
            transcribe=None if model.source == "audio" else "it takes no audio",
            prompt_embeds=f"not supported by this model: {no_embeds}" if no_embeds else None,
            longer_context=None if config.max_model_len else model.limits.get("max_model_len"),
        )

    @classmethod
    def by_vllm(cls) -> Self:
        reason = 'not supported with engine="vllm"'
        return cls(
            embed=reason,
            images=reason,
            transcribe=reason,
            prompt_embeds=reason,
            stops_with_grammar=reason,
            suppressed_tokens=reason,
            weight_updates=reason,
            resuming=reason,
            adapters=reason,
            sleep=reason,
        )


def _why_no_text(model: ModelInfo) -> str | None:
    if model.source == "audio":
        return "it takes only audio, through transcribe or /v1/audio/transcriptions"
    if model.ranks_pairs:
        return "it has no output head, and can only rerank"
    return "it has no output head, and can only embed" if model.headless else None


def _why_no_embedding(model: ModelInfo) -> str | None:
    if model.ranks_pairs:
        return "the model scores pairs of texts, through rerank or /v1/rerank"
    return "an encoder-decoder gives no embeddings" if model.source else None
