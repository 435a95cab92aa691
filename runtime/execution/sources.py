"""Runs a step's sources through an encoder-decoder's encoder, ahead of the decoder's rows."""

from collections.abc import Sequence

import numpy as np

from hocket.models.caches import whole_pages
from hocket.runtime.devices.device import Device
from hocket.runtime.devices.rows import Rows
from hocket.runtime.devices.slots import Slots
from hocket.runtime.execution.loaded_model import LoadedModel
from hocket.runtime.messages import EncoderInput, Step


async def encode_sources(step: Step, model: LoadedModel, slots: Slots, device: Device) -> None:
    """Afterwards their slots stand at the decoder's first token."""
    if model.info.source == "audio" and device.ops.batch_invariant:
        # The libraries for spectra and convolutions choose their order of sums by the count.
        for source in step.sources:
            await _encode([source], False, model, slots, device)
    else:
        await _encode(step.sources, bool(step.split), model, slots, device)


async def _encode(
    by_slot: Sequence[tuple[int, EncoderInput]],
    split: bool,
    model: LoadedModel,
    slots: Slots,
    device: Device,
) -> None:
    held = np.array([slot for slot, _ in by_slot])
    sources = [source for _, source in by_slot]
    lengths = np.array([source.rows for source in sources])
    first_half = len(sources) // 2 if split else 0
    audio = []
    if model.info.source == "audio":
        halves = filter(None, [sources[:first_half], sources[first_half:]])
        audio = [device.upload(_samples(half)) for half in halves]
    rows = slots.marked(Rows.of(held, lengths))
    await model.encode(rows, int(lengths[:first_half].sum()), audio)
    taken = np.array([whole_pages(source.rows) for source in sources])
    slots.expect(held, taken)
    slots.advance(*device.upload(np.array([held, taken])))


def _samples(sources: list[EncoderInput]) -> np.ndarray:
    """[sources, samples]: the shorter ones end in silence."""
    windows = [np.frombuffer(source.data, np.float32) for source in sources]
    samples = np.zeros((len(windows), max(map(len, windows))), np.float32)
    for row, window in zip(samples, windows, strict=True):
        row[: len(window)] = window
    return samples
