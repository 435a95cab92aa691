"""Builds one rank's part of a model and fills it."""

import msgspec
import torch

from hocket.models.checkpoint import Checkpoint
from hocket.models.llama import Llama
from hocket.models.partition import Partition
from hocket.models.spec import ModelSpec
from hocket.models.weights import Weights, open_tensors


def load_model(
    weights: Weights, spec: ModelSpec, part: Partition, max_len: int, source: Checkpoint | None
) -> Llama:
    """With no `source`, the weights are random."""
    if source and spec.tie_word_embeddings and _stores_another_head(source, part):
        spec = msgspec.structs.replace(spec, tie_word_embeddings=False)
    model = Llama(weights, spec, part, max_len)
    if source:
        weights.load(source)
    else:
        weights.randomise()
    return model


def _stores_another_head(checkpoint: Checkpoint, part: Partition) -> bool:
    """Fine-tunes often train the head and leave `tie_word_embeddings` set. The head wins."""
    rows = slice(part.vocab.start, part.vocab.stop)
    with open_tensors(checkpoint) as stored:
        head, embedding = stored.get("lm_head.weight"), stored.get("model.embed_tokens.weight")
        if head is None or embedding is None:
            return False
        return not torch.equal(head[rows], embedding[rows])
