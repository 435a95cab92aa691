"""A runner without actors, for tests that write their own steps."""

from dataclasses import replace

import msgspec

from hocket import EngineConfig
from hocket.engine.resolve import describe_model
from hocket.models.weights.checkpoint import Checkpoint
from hocket.runtime.cache.sizes import PoolSizes
from hocket.runtime.comms.groups import Groups
from hocket.runtime.comms.mesh import MeshGroup
from hocket.runtime.devices.device import CpuDevice, CudaDevice, open_device
from hocket.runtime.devices.slots import Slots
from hocket.runtime.execution.runner import Runner
from hocket.runtime.settings import Settings


def settings_for(model, device="cpu", role="both", **settings):
    config = EngineConfig(model=model, **{"max_num_seqs": 8} | settings)
    checkpoint = Checkpoint.open(model)
    resolved = Settings.resolve(config, checkpoint, describe_model(config, checkpoint), None, role)
    return msgspec.structs.replace(resolved, device=device)


def runner_for(model, pages, device="cpu", graphs=False, **settings):
    opened = open_device("cuda:0" if device == "cuda" else device, "float32", None)
    opened.graph_sizes = CudaDevice.graph_sizes
    settings = {"enforce_eager": not graphs} | settings
    runner = Runner(settings_for(model, device, **settings), opened, Groups())
    prepare(runner, pages)
    return runner


def pad_as_a_gpu(monkeypatch):
    """A CPU's steps then have the shapes of a GPU's graphs, mixed ones too, but run as plain calls.

    Its kernels know no unused singles and tiles, so those are left out.
    """
    batch = Slots.batch

    def without_unused(*args):
        padded = batch(*args)
        singles = padded.singles[padded.singles >= 0]
        return replace(padded, singles=singles, tiles=padded.tiles[padded.tiles[:, 1] > 0])

    monkeypatch.setattr(Slots, "batch", without_unused)
    monkeypatch.setattr(CpuDevice, "graph_sizes", CudaDevice.graph_sizes)
    monkeypatch.setattr(CpuDevice, "mixed_graph_sizes", CudaDevice.mixed_graph_sizes)
    monkeypatch.setattr(CpuDevice, "capture", lambda device, work: work)
    monkeypatch.setattr(MeshGroup, "capturable", True)


def prepare(runner, pages):
    """With so many blocks in every group."""
    runner.prepare(PoolSizes(pages, pages, (pages,) * len(runner.store.groups)))


async def run(runner, step):
    launched = await runner.launch(step)
    await launched.arrived
    return launched.result()
