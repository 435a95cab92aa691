"""Builds one rank's part of a model and fills it."""

import msgspec

from hocket.models.model import Model, ModelInfo
from hocket.models.native.decoder import Decoder
from hocket.models.native.spec import ModelSpec
from hocket.models.partition import Partition
from hocket.models.weights.bindings import Weights, open_tensors, stores_another_head
from hocket.models.weights.checkpoint import Checkpoint
from hocket.models.weights.scratch import remove_abandoned


def load_model(
    weights: Weights, info: ModelInfo, part: Partition, max_len: int, source: Checkpoint | None
) -> Model:
    """With no `source`, the weights are random. `info.dtype` is the one that they will have."""
    remove_abandoned()  # A shard that was killed on this node may have left staged tensors.
    assert isinstance(info.spec, ModelSpec)
    spec = msgspec.structs.replace(info.spec, dtype=info.dtype)
    weights.spec = spec
    if source is None:
        model = Decoder(weights, spec, part, max_len)
        weights.randomise()
        return model
    with open_tensors(source) as stored:
        # Fine-tunes often train the head and leave `tie_word_embeddings` set. The head wins.
        rows = slice(part.vocab.start, part.vocab.stop)
        if spec.tie_word_embeddings and stores_another_head(stored, rows):
            spec = msgspec.structs.replace(spec, tie_word_embeddings=False)
        model = Decoder(weights, spec, part, max_len)
        weights.check_stored(stored, source.name)
        for name, tensor in weights.slices(stored):
            weights.check_values(stored[name].name, tensor)
            weights.bindings[name].write(tensor)
    return model
