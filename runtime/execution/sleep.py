"""A shard's part in a sleep. No step may be running."""

from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from hocket.runtime.devices.device import Device
    from hocket.runtime.execution.runner import Runner

Move = Literal["save", "release", "take", "restore"]  # the methods of `DeviceMemory`


def move_memory(device: "Device", runner: "Runner", move: Move, *args: int) -> None:
    """This blocks, and may run on any thread."""
    with device.scope():
        caches = device.memory.caches
        wakes_caches = move == "restore" and caches is not None and caches.awaits_restore
        getattr(device.memory, move)(*args)
        if move == "release" and runner.model.adapters:  # Their places lie among the matrices.
            runner.model.adapters.forget()
        if move == "release" and args == (2,):
            runner.model.weights.note_dropped()
        if wakes_caches:
            runner.store.touch()
