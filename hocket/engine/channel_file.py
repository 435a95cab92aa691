"""The file that `hocket calibrate` writes: each head's channels in order, for one model."""

import os
from pathlib import Path
from typing import Literal

import msgspec

from hocket.actors.supervision.history import Version
from hocket.engine.resolve import ResolvedConfig
from hocket.models.caches import Paged
from hocket.models.channels import Channels, labelled
from hocket.models.model import ModelInfo
from hocket.models.weights.checkpoint import CheckpointError
from hocket.models.weights.digests import fingerprint_of, names_weights

_MOST_BYTES = 64 << 20


class ChannelFile(msgspec.Struct):
    hocket_channels: Literal[1]  # the format
    model: str  # only for messages
    weights: str
    channels: Channels


def encode_channels(name: str, version: Version, channels: Channels) -> bytes:
    return msgspec.json.encode(ChannelFile(1, name, _weights(version), channels)) + b"\n"


def read_channels(resolved: ResolvedConfig, version: Version) -> Channels | None:
    """Those of `double_sparsity`'s file, if it names one. This blocks."""
    sparsity = resolved.config.sparsity
    if sparsity is None or sparsity.channel_file is None:
        return None
    path = sparsity.channel_file
    file = read_channel_file(path)
    model = next(iter(resolved.settings.values())).model
    if not version.dummy and file.weights != _weights(version):  # Real ones may follow dummy ones.
        raise CheckpointError(
            f"the channel_file {path} was made for another model: {file.model!r} as it was then, "
            f"and not these weights of {resolved.config.model}; run `hocket calibrate` on them"
        )
    if not _fits(file.channels, model):
        raise CheckpointError(
            f"the channel_file {path} is damaged, or was made for another model: "
            f"it does not rank the channels of each head of {resolved.config.model}"
        )
    return file.channels


def read_channel_file(path: str) -> ChannelFile:
    try:
        file = Path(os.path.expanduser(path))  # No shell does that inside JSON.
        if file.stat().st_size > _MOST_BYTES:
            raise ValueError("it is too large")
        return msgspec.json.decode(file.read_text("utf-8-sig"), type=ChannelFile)
    except OSError as error:
        raise CheckpointError(f"cannot read the channel_file {path}: {error.strerror}") from None
    except (ValueError, msgspec.DecodeError) as error:
        raise CheckpointError(
            f"the channel_file {path} is not one that `hocket calibrate` writes: {error}"
        ) from None


def _weights(version: Version) -> str:
    """Another tokenizer or template changes no key's channels."""
    digests = version.checkpoint.digests
    return fingerprint_of({n: d for n, d in digests.items() if names_weights(n)})


def _fits(channels: Channels, model: ModelInfo) -> bool:
    for index in labelled(model):
        cache = model.caches[index]
        assert isinstance(cache, Paged)
        every = list(range(cache.head_dim))
        if [sorted(order) for order in channels.get(index, [])] != [every] * cache.heads:
            return False
    return True
