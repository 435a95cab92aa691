"""Builds one rank's part of a model and fills it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import msgspec
import torch

from hocket.models.model import Model, ModelInfo
from hocket.models.native.decoder import Decoder
from hocket.models.native.spec import ModelSpec
from hocket.models.native.stored import NativeNaming
from hocket.models.partition import Partition
from hocket.models.sparsity import DoubleSparsity
from hocket.models.weights.bindings import Weights
from hocket.models.weights.checkpoint import Checkpoint
from hocket.models.weights.dummy import randomise
from hocket.models.weights.places import Naming
from hocket.models.weights.reader import Reader, open_tensors
from hocket.models.weights.scratch import remove_abandoned

if TYPE_CHECKING:
    from hocket.models.encoders.tower import Tower


@dataclass(frozen=True)
class Loaded:
    model: Model
    tower: "Tower | None" = None


_Build = Callable[[Weights, Partition, int], Model]
_BuildAll = Callable[[Weights, Partition, int], Loaded]


def load_model(
    weights: Weights,
    info: ModelInfo,
    part: Partition,
    max_len: int,
    source: Checkpoint | None,
    eager: bool = False,
) -> Loaded:
    """With no `source`, the weights are random. `info.dtype` is the one that they will have."""
    remove_abandoned()  # A shard that was killed on this node may have left staged tensors.
    weights.dtype = getattr(torch, info.dtype)
    weights.quantisation = info.quantisation
    weights.holds_head = info.num_layers - 1 in part.layers
    weights.naming, build = _implementation(info, eager=eager)
    if source is None:
        model = build(weights, part, max_len)
        randomise(weights)
        return model
    with open_tensors(source) as stored:
        reader = Reader(stored, weights.naming, info.quantisation)
        head = weights.naming.head
        # Fine-tunes often train the head and leave `tie_word_embeddings` set. The head wins.
        if weights.holds_head and head in weights.naming.ties and reader.differs(head):
            weights.naming, build = _implementation(info, may_tie=False, eager=eager)
            reader = Reader(stored, weights.naming, info.quantisation)
        # After an update, the source of a quantised model may be plain. Its config decides then.
        weights.stored = partial(reader.cuts, weights) if reader.is_quantised else None
        model = build(weights, part, max_len)
        weights.stored = None
        reader.check_names(weights)
        reader.check_ties(weights.ties_to_check().keys() - {head})
        reader.write(weights, check_values=True)
    return model


def naming_of(info: ModelInfo) -> Naming:
    naming, _ = _implementation(info)
    return naming


def _implementation(
    info: ModelInfo, may_tie: bool = True, eager: bool = False
) -> tuple[Naming, _BuildAll]:
    naming, build = _text_implementation(info, may_tie, eager)
    vision = info.vision
    if vision is None:
        return naming, lambda *arguments: Loaded(build(*arguments))

    from hocket.models.encoders.build import build_with_tower
    from hocket.models.encoders.tower import Tower, TowerNaming

    module = build_with_tower(vision.config)

    def build_both(weights: Weights, part: Partition, max_len: int) -> Loaded:
        return Loaded(build(weights, part, max_len), Tower(module, vision, weights, part))

    return TowerNaming(naming, module), build_both


def _text_implementation(info: ModelInfo, may_tie: bool, eager: bool) -> tuple[Naming, _Build]:
    if not may_tie:
        info = msgspec.structs.replace(info, tied=False)
    if isinstance(info.spec, ModelSpec):
        tied = may_tie and info.spec.tie_word_embeddings
        spec = msgspec.structs.replace(info.spec, dtype=info.dtype, tie_word_embeddings=tied)
        return NativeNaming(spec), partial(_build_native, spec, info)

    # These import transformers' modelling code, which would cost a native shard seconds.
    from hocket.models.encoders.bert import Encoder
    from hocket.models.encoders.build import build_encoder
    from hocket.models.encoders.seq2seq import Seq2Seq
    from hocket.models.hosted.build import build_module
    from hocket.models.hosted.model import HostedModel
    from hocket.models.hosted.spec import HostedSpec
    from hocket.models.hosted.stored import HostedNaming

    assert isinstance(info.spec, HostedSpec)
    if info.source or info.encoder_only:
        module = build_encoder(info.spec, tied=may_tie)
        return HostedNaming(module), partial(Seq2Seq if info.source else Encoder, module, info)
    module = build_module(info.spec, tied=may_tie)
    return HostedNaming(module), partial(HostedModel, module, info, eager=eager)


def _build_native(
    spec: ModelSpec, info: ModelInfo, weights: Weights, part: Partition, max_len: int
) -> Model:
    return Decoder(weights, spec, part, max_len, DoubleSparsity(weights.ops, info, part))
