"""Runs the CUDA path with no GPU, and reports what it did.

Tensors are on torch's meta device and have no values, so any read by the host raises. Streams,
events and graphs only keep a log. As a program it prints the report as JSON, and each kernel launch
is compiled for an H100 instead of run.
"""

import itertools
import json
import sys
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
import uvloop
from msgspec.structs import replace
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from hocket.models.adapters.adapter import EMPTY
from hocket.models.kernels import same_bits
from hocket.models.kernels.cuda.cards import Card
from hocket.runtime.comms import collectives
from hocket.runtime.comms.groups import Groups
from hocket.runtime.devices.device import CudaDevice
from hocket.runtime.execution.runner import Runner
from hocket.runtime.messages import (
    Admission,
    Drafting,
    EncoderInput,
    Layout,
    RankRows,
    Sampling,
    Scoring,
    Step,
)
from hocket.runtime.settings import DraftModel
from tests.support.cards import compile_for, compiled
from tests.support.runners import prepare, settings_for

aten = torch.ops.aten
log = []
current = []  # streams, the innermost last
pinned = {}
PEAK_BYTES = 100 << 20  # of every step
# A GPU refuses floats of two dtypes in these, and the meta device does not.
ONE_DTYPE = {
    *(aten.mm, aten.addmm, aten.mv, aten.convolution, aten.native_layer_norm),
    *(aten.index_copy, aten.index_copy_, aten.index_put, aten.index_put_),
    *(aten.index_add, aten.index_add_),
}


def with_same_bits(op, args, kwargs):
    """What torch's dispatcher does on a GPU. The replacements are registered for that alone."""
    replacement = same_bits._SUMS.get(op.name().removeprefix("aten::"))
    if replacement is None:
        return NotImplemented
    original = SimpleNamespace(call_boxed=lambda *_, **__: NotImplemented)
    return same_bits._answer(original, replacement, None, *args, **kwargs)


class NoSync(TorchDispatchMode):
    """Fails on what makes a real GPU's host wait, though the meta device would allow it."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [t for t in torch.utils._pytree.tree_leaves(args) if isinstance(t, torch.Tensor)]
        if op.overloadpacket in ONE_DTYPE:
            dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
            assert len(dtypes) <= 1, f"{op} is given {dtypes}"
        with self:  # Inference mode passes composite operations, such as `to`, on whole.
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            if (result := with_same_bits(op, args, kwargs)) is not NotImplemented:
                return result
        on = {tensor.device.type for tensor in tensors} | {str(kwargs.get("device") or "")} - {""}
        if op in (aten.index.Tensor, aten.index_put_.default):
            assert all(index is None or index.dtype != torch.bool for index in args[1]), "a mask"
        assert op is not aten._local_scalar_dense.default
        if len(on) > 1 and op is aten.copy_.default:
            target, source, *non_blocking = args
            assert any(non_blocking) or kwargs.get("non_blocking"), f"{op} blocks"
            assert target.is_meta and source.data_ptr() in pinned, "an upload from pageable memory"
            assert (target.shape, target.dtype) == (source.shape, source.dtype), "a staged copy"
        elif len(on) > 1:
            assert op is aten._to_copy.default and kwargs.get("non_blocking"), f"{op} blocks"
            if args[0].is_meta:
                log.append(f"download on {current[-1].name}")
                return torch.zeros(args[0].shape, dtype=args[0].dtype)
            assert args[0].data_ptr() in pinned, "an upload from pageable memory"
        return op(*args, **kwargs)


class NoLiterals(TorchFunctionMode):
    """A tensor made from the host's numbers is a blocking upload, which the meta device skips."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor):
            data = args[1] if function is torch.Tensor.new_tensor else args[0]
            assert torch.is_tensor(data) or not result.is_meta, f"{function.__name__} blocks"
        return result


class Stream:
    names = None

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
        self.rank = lambda: rank
        self.size = lambda: size

    def __getattr__(self, name):
        return lambda *args: log.append(f"{name} on {current[-1].name}")


@contextmanager
def use_stream(stream):
    current.append(stream)
    yield
    current.pop()


@contextmanager
def capturing(*args, **kwargs):
    """A copy to or from the host would be replayed with the same numbers, or not at all."""
    first = len(log)
    with patch.object(torch.Tensor, "pin_memory", None):
        yield
    assert not any("download" in entry for entry in log[first:])
    log.append("capture")


def pin(tensor):
    copy = tensor.clone()
    return pinned.setdefault(copy.data_ptr(), copy)


def log_launch(kernel, *args, **kwargs):
    if kernel.fn.__name__ == "grouped_product" and kwargs["LAYOUT"] is None:
        assert args[0].dtype == kwargs["weight"].dtype, "Triton multiplies no two dtypes"
    log.append(f"{kernel.fn.__name__} on {current[-1].name}")


def compile_instead(kernel, *args, **kwargs):
    """A tensor that is followed by its stride may be a slice of a wider one."""
    args = list(args)
    for index, (given, following) in enumerate(itertools.pairwise(args)):
        if (
            torch.is_tensor(given)
            and isinstance(following, int)
            and following in given.stride()[:1]
        ):
            args[index] = given.new_empty(given.shape)
    compile_for(90, kernel, *args, **kwargs)
    log_launch(kernel, *args, **kwargs)


@contextmanager
def paper_gpu(launch=log_launch):
    Stream.names = itertools.cycle(["compute", "copy", "communication"])
    with (
        patch.multiple(
            torch.cuda,
            Stream=Stream,
            CUDAGraph=Graph,
            stream=use_stream,
            current_stream=lambda: current[-1],
            device=nullcontext,
            graph=capturing,
            graph_pool_handle=object,
            max_memory_allocated=lambda device: PEAK_BYTES,
            memory_allocated=lambda device: 0,
            reset_peak_memory_stats=lambda device: None,
        ),
        patch.object(torch.distributed, "ProcessGroupNCCL", Nccl, create=True),
        patch.object(torch.Tensor, "pin_memory", pin),
        patch.object(torch.Tensor, "record_stream", lambda *args: None),
        patch.object(JITFunction, "run", launch),
        patch.object(InterpretedFunction, "run", launch),
        patch("hocket.models.loader.randomise"),
        patch.object(same_bits, "_register"),
    ):
        yield
    pinned.clear()


def open_device(settings):
    dtype = getattr(torch, settings.dtype)
    device = CudaDevice(torch.device("meta"), dtype, settings.config.batch_invariant)
    device.ops.card = Card((9, 0))
    return device


def group_of(size):
    return collectives.NcclGroup(None, 0, size, None) if size > 1 else collectives.ALONE


async def report_steps(model, dtype, ranks=2, **extras):
    """Of rank 0, inside `paper_gpu`: what it logs as it prepares, and in each kind of step."""
    extras = {"load_format": "dummy", "micro_batching": "on", "dtype": dtype} | extras
    settings = settings_for(model, "cuda", **extras)
    if extras.get("speculative_model") == "itself":
        settings = replace(settings, draft=DraftModel(settings.model, None))
    device = open_device(settings)
    device.mixed_graph_sizes = (16,)  # So the longer steps below run eagerly.
    attention_ranks = settings.config.data_parallel_size
    groups = Groups(group_of(ranks), group_of(attention_ranks))
    if attention_ranks > 1:
        groups.exchange._stream.name = "exchange"
    runner = Runner(settings, device, groups)
    everything = Sampling((1, 2), 0.7, 40, 0.9, 0.1, 1, 1, 1.1, {5: 1}, 4, frozenset([1]), 3)
    allowed = b"\xfe" * (settings.model.vocab_size // 8 + 1)
    everything = replace(everything, allowed=allowed, bad_words=[(4, 5), (4, 5, 6)])
    admissions = [Admission(0, [1] * 90, 0, 90, everything), Admission(1, [1], 0, 1, Sampling())]
    if settings.config.enable_lora:
        admissions[0].adapter = EMPTY
    prefill = Step(
        0,
        admissions,
        pages=[(0, 0, 0, 1)],
        slots=[0, 1],
        counts=[90, 1],
        sampled=[0, 1],
        scorings=[Scoring(0, 89, 0, 1, 2)],
        longest=90,
        split=45,
    )
    for number, kept in enumerate(runner.store.groups):
        if kept.kind == "state" and not kept.draft:
            prefill.restores.append((number, 1, 2))
            prefill.snapshots.append((number, 2, 3))
    decode = Step(1, slots=[0, 1], counts=[1, 1], sampled=[0, 1], longest=91, split=1)
    steps = {"prefill": prefill, "decode": replace(decode, pages=[(0, 1, 0, 2)])}
    chunk = [Admission(0, [1] * 12, 0, 12, Sampling(), adapter=admissions[0].adapter)]
    steps["mixed"] = replace(decode, admissions=chunk, counts=[12, 1], split=6)
    if settings.max_drafts:
        drafts = [Drafting(0, 3, 1, 2), Drafting(1, 1, 0, 1)]
        steps["drafts"] = replace(decode, counts=[4, 2], longest=96, split=3, drafts=drafts)
        if "prompt_embeds" not in settings.model.limits:
            steps["embeds"] = replace(prefill, embeds=[(2, bytes(8 * settings.model.hidden_size))])
    if settings.model.source:
        source = EncoderInput(0, settings.model.audio_positions or 50, b"", bytes(400))
        admissions[0].layout = Layout(source_len=source.rows)
        steps["source"] = replace(decode, admissions=admissions, sources=[(0, source)])
    if settings.model.encoder_only:
        steps = {"prefill": replace(prefill, sampled=[], scorings=[Scoring(0, 90, 0, 1, None)])}
    if settings.model.vision:
        tile = EncoderInput(0, 16, b"", bytes(3 * 32 * 32), (3, 32, 32), ((1, 0),) * 3)
        steps["image"] = replace(prefill, images=[(0, tile)], image_rows=[(2, 0, 0, 16)])
    if attention_ranks > 1:
        steps["idle"] = Step(2, split=1, ranks=RankRows([[1, 1], [1, 1]], decoding=True))
        steps["uneven"] = replace(prefill, ranks=RankRows([[45, 1], [46, 1]], decoding=False))
        steps["mixed"].ranks = RankRows([[6, 1], [7, 1]], decoding=False)
    report = {}
    with NoLiterals(), NoSync():
        await runner.warm_up()
        if settings.sparse_replies:
            assert await runner.measure_channels([1] * 40)
        log.clear()
        prepare(runner, 8)
        report["prepare"] = log[:]
        before_serving = len(compiled)
        for name, step in steps.items():
            log.clear()
            launched = await runner.launch(step)
            await launched.arrived
            report[name] = log[:]
    report["compiled while serving"] = len(compiled) - before_serving
    by_size = sorted(compiled.values(), key=lambda binary: binary.metadata.shared)
    report["shared memory"] = {binary.name: binary.metadata.shared for binary in by_size}
    return report


if __name__ == "__main__":
    model, dtype, extras = sys.argv[1:]
    with paper_gpu(compile_instead):
        print(json.dumps(uvloop.run(report_steps(model, dtype, **json.loads(extras)))))
