"""Runs the CUDA path with no GPU, and prints what it did as JSON.

Tensors are on torch's meta device and have no values, so any read by the host raises. Streams,
events and graphs only keep a log. Each kernel launch is compiled for an H100 instead of run.
"""

import json
import sys
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import torch
import uvloop
from msgspec.structs import replace
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import JITFunction

from hocket.models.kernels.cuda.cards import Card
from hocket.models.weights.bindings import Weights
from hocket.runtime.comms import collectives
from hocket.runtime.devices.device import CudaDevice
from hocket.runtime.execution.runner import Runner
from hocket.runtime.messages import Admission, Drafting, Sampling, Scoring, Step
from hocket.runtime.settings import DraftModel
from tests.support.cards import compile_for, compiled
from tests.support.runners import prepare, settings_for

aten, log, current = torch.ops.aten, [], []


class NoSync(TorchDispatchMode):
    """Fails on what makes a real GPU's host wait, though the meta device would allow it."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with self:  # Inference mode passes composite operations, such as `to`, on whole.
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        tensors = [t for t in torch.utils._pytree.tree_leaves(args) if isinstance(t, torch.Tensor)]
        on = {tensor.device.type for tensor in tensors} | {str(kwargs.get("device") or "")} - {""}
        if op in (aten.index.Tensor, aten.index_put_.default):
            assert all(index is None or index.dtype != torch.bool for index in args[1]), "a mask"
        assert op is not aten._local_scalar_dense.default
        if len(on) > 1:
            assert op is aten._to_copy.default and kwargs.get("non_blocking"), f"{op} blocks"
            if args[0].is_meta:
                log.append(f"download on {current[-1].name}")
                return torch.zeros(args[0].shape, dtype=args[0].dtype)
            assert args[0].data_ptr() in pinned, "an upload from pageable memory"
        return op(*args, **kwargs)


class Stream:
    names = iter(["compute", "copy", "communication"])

    def __init__(self, *args, **kwargs):
        self.name = next(self.names)

    def wait_stream(self, other):
        log.append(f"{self.name} waits for {other.name}")

    def record_event(self):
        return Event(self)


class Event:
    def __init__(self, stream):
        self.stream = stream

    def wait(self):
        current[-1].wait_stream(self.stream)

    def query(self):
        return True


class Graph:
    def replay(self):
        log.append("replay")


class Nccl:
    class Options:
        pass

    def __init__(self, store, rank, size, options):
        self.rank, self.size = lambda: rank, lambda: size

    def __getattr__(self, name):
        return lambda *args: log.append(f"{name} on {current[-1].name}")


@contextmanager
def use_stream(stream):
    current.append(stream)
    yield
    current.pop()


def compile_instead(kernel, *args, **kwargs):
    compile_for(90, kernel, *args, **kwargs)
    log.append(f"{kernel.__name__} on {current[-1].name}")


pinned = {}


async def main(model, dtype, extras):
    extras = json.loads(extras)
    settings = settings_for(model, "cuda", load_format="dummy", micro_batching="on", **extras)
    if extras.get("speculative_model") == "itself":
        settings = replace(settings, draft=DraftModel(settings.model, None))
    device = CudaDevice(torch.device("meta"), getattr(torch, dtype))
    device.ops.card = Card((9, 0))
    runner = Runner(settings, device, collectives.NcclGroup(None, 0, 2, None))
    everything = Sampling((1, 2), 0.7, 40, 0.9, 0.1, 1, 1, 1.1, {5: 1}, 4, frozenset([1]), 3)
    admissions = [Admission(0, [1] * 90, 0, 90, everything), Admission(1, [1], 0, 1, Sampling())]
    steps = {
        "prefill": Step(
            0,
            admissions,
            [(0, 0, 0, 1)],
            [0, 1],
            [90, 1],
            [0, 1],
            [Scoring(0, 89, 0, 1, 2)],
            90,
            45,
        ),
        "decode": Step(1, [], [(0, 0, 1, 2)], [0, 1], [1, 1], [0, 1], [], 91, 1),
    }
    if settings.max_drafts:
        drafts = [Drafting(0, 3, 1, 2), Drafting(1, 1, 0, 1)]
        steps["drafts"] = Step(2, [], [], [0, 1], [4, 2], [0, 1], [], 96, 3, drafts)
        steps["embeds"] = replace(
            steps["prefill"], embeds=[(2, bytes(8 * settings.model.hidden_size))]
        )
    report = {}
    with NoSync():
        await runner.warm_up()
        prepare(runner, 8)
        before_serving = len(compiled)
        for name, step in steps.items():
            log.clear()
            launched = await runner.launch(step)
            await launched.arrived
            report[name] = log[:]
    report["compiled while serving"] = len(compiled) - before_serving
    by_size = sorted(compiled.values(), key=lambda binary: binary.metadata.shared)
    report["shared memory"] = {binary.name: binary.metadata.shared for binary in by_size}
    print(json.dumps(report))


if __name__ == "__main__":
    with (
        patch.multiple(
            torch.cuda,
            Stream=Stream,
            CUDAGraph=Graph,
            stream=use_stream,
            current_stream=lambda: current[-1],
            device=nullcontext,
            graph=lambda *args, **kwargs: nullcontext(),
            graph_pool_handle=object,
        ),
        patch.object(torch.distributed, "ProcessGroupNCCL", Nccl, create=True),
        patch.object(torch.Tensor, "pin_memory", lambda t: pinned.setdefault(t.data_ptr(), t)),
        patch.object(torch.Tensor, "record_stream", lambda *args: None),
        patch.object(JITFunction, "run", compile_instead),
        patch.object(Weights, "randomise"),
    ):
        uvloop.run(main(*sys.argv[1:]))
