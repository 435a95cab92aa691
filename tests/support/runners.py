"""A runner without actors, for tests that write their own steps."""

import msgspec

from hocket import EngineConfig
from hocket.engine.resolve import describe_model
from hocket.models.weights.checkpoint import Checkpoint
from hocket.runtime.cache.sizes import PoolSizes
from hocket.runtime.comms.groups import Groups
from hocket.runtime.devices.device import CudaDevice, open_device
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


def prepare(runner, pages):
    """With so many blocks in every group."""
    runner.prepare(PoolSizes(pages, pages, (pages,) * len(runner.store.groups)))


async def run(runner, step):
    launched = await runner.launch(step)
    await launched.arrived
    return launched.result()
