"""Makes one vector of an input's hidden states as sentence-transformers does, or a pair's score."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from hocket.engine.dense import Dense, activation_of
from hocket.models.weights.checkpoint import Checkpoint, CheckpointError

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


@dataclass(frozen=True)
class Pooling:
    modes: tuple[Mode, ...] = ("lasttoken",)  # their vectors are joined in this order
    skipped: int = 0  # leading tokens that are left out
    dimensions: int | None = None  # how much of the joined vector is kept
    layers: tuple[Dense | None, ...] = ()  # that the vector then passes; None sets its length to 1

    def span(self, length: int) -> tuple[int, int]:
        """The positions that are needed. Those before them may come from the prefix cache."""
        if self.modes == ("lasttoken",):
            return length - 1, length
        if self.modes == ("cls",):
            return self.skipped, self.skipped + 1
        return self.skipped, length

    def vector(self, summaries: list[bytes], length: int) -> list[float]:
        """Of length 1. Each step that computed a part of the span gave a summary, [5, hidden]."""
        parts = np.stack([np.frombuffer(part, np.float32).reshape(5, -1) for part in summaries])
        sums, weighted_sums, maxima, firsts, lasts = parts.astype(np.float64).swapaxes(0, 1)
        start, stop = self.span(length)
        count = stop - start
        total = sums.sum(0)
        pooled = {
            "cls": firsts[0],
            "max": maxima.max(0),
            "mean": total / count,
            "mean_sqrt_len_tokens": total / count**0.5,
            "weightedmean": weighted_sums.sum(0) / (count * (start + 1 + stop) / 2),
            "lasttoken": lasts[-1],
        }
        joined = np.concatenate([pooled[mode] for mode in self.modes])
        for layer in self.layers:
            joined = layer(joined) if layer else _unit(joined)
        return _unit(joined[: self.dimensions]).astype(np.float32).tolist()


@dataclass(frozen=True)
class PairScore:
    """In place of `Pooling` for a reranker, whose shard gives one number for a prompt."""

    activation: Callable[[np.ndarray], np.ndarray]

    def span(self, length: int) -> tuple[int, int]:
        return 0, 1

    def vector(self, summaries: list[bytes], length: int) -> list[float]:
        return self.activation(np.frombuffer(summaries[0], np.float32)).tolist()


def read_pair_score(checkpoint: Checkpoint, model_config: dict[str, Any]) -> PairScore:
    """With the activation that `CrossEncoder` would choose."""
    name = (
        checkpoint.settings("config_sentence_transformers.json").get("activation_fn")
        or (model_config.get("sentence_transformers") or {}).get("activation_fn")
        or model_config.get("sbert_ce_default_activation_function")
        or "torch.nn.Sigmoid"
    )
    try:
        return PairScore(activation_of(name))
    except NotImplementedError as error:
        raise CheckpointError(f"the {error} of {checkpoint.name} is not supported") from None


def relevances(vectors: list[list[float]], documents: int) -> list[float]:
    """From the results of `VectorJobs.ranking`: pairs' scores, or each document's cosine."""
    if len(vectors) == documents:
        return [score for (score,) in vectors]
    query, *others = np.array(vectors)
    return [float(other @ query) for other in others]


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / max(np.linalg.norm(vector), 1e-12)
