"""Counts what a step costs on the CUDA path, with no GPU: launches, uploads and the host's time.

A scheduler plans the steps, and a runner launches them on tensors without values. Nothing is
compiled, unless --cards asks for each kernel's registers and shared memory. It measures the
checkout that is first on PYTHONPATH, which may be an older one.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
import tomllib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from functools import partial
from itertools import count, product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import uvloop
from torch.utils._python_dispatch import TorchDispatchMode

import hocket

sys.path.append(str(Path(hocket.__file__).parents[1]))  # for its `tests`

from hocket.models.caches import pages_for
from hocket.models.kernels.cuda.cards import Card
from hocket.runtime.cache.sizes import PoolSizes, Sizing
from hocket.runtime.comms.groups import Groups
from hocket.runtime.devices.device import CudaDevice
from hocket.runtime.execution.runner import Runner
from hocket.runtime.messages import Request, Sampling
from hocket.runtime.scheduling.limits import Limits
from hocket.runtime.scheduling.ranks import plan_steps
from hocket.runtime.scheduling.scheduler import Scheduler
from hocket.runtime.scheduling.split import ALWAYS, SplitPolicy
from hocket.runtime.settings import Settings
from tests.support import cards
from tests.support import paper_gpu as paper
from tests.support.runners import settings_for

SHAPES = tomllib.loads(Path(__file__).with_name("shapes.toml").read_text())
SAMPLINGS = {"greedy": Sampling(), "top-p": Sampling(temperature=0.7, top_p=0.9)}
KINDS = ["decode", "mixed", "prefill"]
PROMPT_TOKENS = {"mixed": 48, "prefill": 2048}
CONTEXT = 32  # of a decoding sequence, at least. No count depends on it.
STEPS = 5

aten = torch.ops.aten
# These change no memory on the device, though they are not views.
NO_LAUNCH = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided),
    *(aten._unsafe_view, aten.resize_, aten.set_),
}


@dataclass
class Counts:
    """Launches are by name. Triton's begin with "triton."."""

    outside: Counter[str] = field(default_factory=Counter)  # launched by the host, one by one
    inside: Counter[str] = field(default_factory=Counter)  # by the replays of graphs
    in_layers: int = 0  # those of both kinds that the model's `forward` makes
    replays: int = 0
    uploads: int = 0
    upload_bytes: int = 0
    downloads: int = 0
    host_seconds: float = 0.0  # of the runner, but for its time inside torch's operations


@dataclass(frozen=True)
class Case:
    step: str = "decode"  # one of KINDS
    sampling: str = "greedy"  # a key of SAMPLINGS
    sequences: int = 8  # that decode, unless the step is a prefill
    prompt_tokens: int | None = None  # in place of the step's usual count


class LaunchCounter(TorchDispatchMode):
    """Adds to `counts`, which its user may replace. `counting` sets one up."""

    def __init__(self) -> None:
        super().__init__()
        self.counts = Counts()
        self.forwards = 0  # now running: a split step has two

    def add(self, name: str) -> None:
        self.counts.outside[name] += 1
        self.counts.in_layers += self.forwards > 0

    def launch(self, kernel: Any, *args: Any, **kwargs: Any) -> None:
        self.add(f"triton.{kernel.fn.__name__}")
        paper.log_launch(kernel, *args, **kwargs)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        outputs = torch.utils._pytree.tree_leaves(result)
        if not any(torch.is_tensor(each) and each.is_meta and each.numel() for each in outputs):
            return result
        source = {aten._to_copy: 0, aten.copy_: 1}.get(op.overloadpacket)
        if source is not None and not args[source].is_meta:
            self.counts.uploads += 1
            self.counts.upload_bytes += args[source].nbytes
        elif not (
            op.is_view or torch.Tag.inplace_view in op.tags or op.overloadpacket in NO_LAUNCH
        ):
            self.add(op.overloadpacket.__name__)
        return result


class _TorchClock(TorchDispatchMode):
    """Operations without values run in Python, so their time says nothing of a GPU's host."""

    seconds = 0.0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        began = time.thread_time()
        result = op(*args, **kwargs or {})
        self.seconds += time.thread_time() - began
        return result


@contextmanager
def counting() -> Iterator[LaunchCounter]:
    """The value-free CUDA path. torch's operations count inside `with counter, NoSync():`."""
    counter = LaunchCounter()
    with paper.paper_gpu(lambda *args, **kwargs: counter.launch(*args, **kwargs)):
        paper_capture = torch.cuda.graph

        class Graph(torch.cuda.CUDAGraph):
            captured: Counts

            def replay(self) -> None:
                super().replay()
                counter.counts.replays += 1
                counter.counts.inside += self.captured.outside
                counter.counts.in_layers += self.captured.in_layers

        @contextmanager
        def capture(graph: Graph, *args: Any, **kwargs: Any) -> Iterator[None]:
            graph.captured = Counts()
            with (
                patch.object(counter, "counts", graph.captured),
                paper_capture(graph, *args, **kwargs),
            ):
                yield

        with patch.multiple(torch.cuda, CUDAGraph=Graph, graph=capture):
            yield counter


async def count_steps(
    model: str, cases: list[Case], split: bool = False, arch: int = 90, **engine_settings: Any
) -> list[Counts]:
    """One for each case, on one runner. A split step is that of the first of two ranks."""
    defaults = {
        "load_format": "dummy",
        "dtype": "bfloat16",
        "max_num_seqs": max(case.sequences for case in cases) + 1,
        "micro_batching": "on" if split else "off",
    }
    settings = settings_for(model, "cuda", **defaults | engine_settings)
    config = settings.config
    with counting() as counter:
        dtype = getattr(torch, config.dtype)
        device = CudaDevice(torch.device("meta"), dtype, config.batch_invariant)
        device.ops.card = Card(divmod(arch, 10))
        runner = Runner(settings, device, Groups(paper.group_of(2 if split else 1)))
        _count_forwards(runner, counter)
        pages = config.max_num_seqs * pages_for(min(settings.max_model_len, 1 << 14))
        pools = PoolSizes(pages, config.max_num_seqs, (pages,) * len(runner.store.groups))
        with counter, paper.NoSync():
            runner.prepare(pools)
            return [await _count_case(settings, pools, runner, counter, case) for case in cases]


def _count_forwards(runner: Runner, counter: LaunchCounter) -> None:
    forward = runner.model.implementation.forward

    async def counted(*args: Any, **kwargs: Any) -> Any:
        counter.forwards += 1
        hidden = await forward(*args, **kwargs)
        counter.forwards -= 1
        return hidden

    runner.model.implementation.forward = counted


async def _count_case(
    settings: Settings, pools: PoolSizes, runner: Runner, counter: LaunchCounter, case: Case
) -> Counts:
    """The median of each count over a few steps. A step with a prompt also admits it."""
    policy = SplitPolicy()
    if settings.may_split:
        policy = SplitPolicy(ALWAYS, ALWAYS, graphs=not settings.config.enforce_eager)
    groups = Sizing.of(settings).groups
    step_tokens = settings.max_step_tokens
    scheduler = Scheduler(
        Limits(pools=pools, groups=groups, step_tokens=step_tokens, prefix_caching=False)
    )
    ids = count()

    def add(tokens: int, max_tokens: int) -> None:
        scheduler.add(Request(next(ids), [1] * tokens, max_tokens, SAMPLINGS[case.sampling]))

    async def run_step() -> Counts:
        (step,) = plan_steps([scheduler], policy)
        counts = counter.counts = Counts()
        paper.log.clear()
        with _TorchClock() as clock:
            began = time.thread_time()
            launched = await runner.launch(step)
            counts.host_seconds = time.thread_time() - began - clock.seconds
        counts.downloads = sum(entry.startswith("download") for entry in paper.log)
        scheduler.commit(await launched.read())
        return counts

    if case.step != "prefill":
        # Lengths differ, so that sequences take new pages in turn, as they do in service.
        lengths = [CONTEXT + index % 16 for index in range(case.sequences)]
        for length in lengths:
            add(length, max_tokens=64)
        for _ in range(sum(lengths) // step_tokens + 2):
            await run_step()
    steps = []
    for _ in range(STEPS):
        if case.step != "decode":
            add(case.prompt_tokens or PROMPT_TOKENS[case.step], max_tokens=1)
        steps.append(await run_step())
    return Counts(*(_median([getattr(s, each.name) for s in steps]) for each in fields(Counts)))


def _median(values: list[Any]) -> Any:
    if isinstance(values[0], Counter):
        return sorted(values, key=Counter.total)[len(values) // 2]
    return statistics.median_low(values)


def write_shape(folder: str, name: str, layers: int | None = None) -> str:
    """A checkpoint for `load_format="dummy"`, with the first `layers` of one of `SHAPES`."""
    config = {"max_position_embeddings": 4096, "dtype": "bfloat16"} | SHAPES[name]
    config["num_hidden_layers"] = min(layers or sys.maxsize, config["num_hidden_layers"])
    if pattern := config.get("hybrid_override_pattern"):
        config["hybrid_override_pattern"] = pattern[:layers]
    if config.get("q_lora_rank") == 0:  # TOML has no null.
        config["q_lora_rank"] = None
    Path(folder, "config.json").write_text(json.dumps(config))
    return folder


def _launches(names: Counter[str]) -> str:
    triton = sum(number for name, number in names.items() if name.startswith("triton."))
    return f"{triton} + {names.total() - triton}"


def _print(model: str, layers: int, counted: dict[Case, Counts], names: bool) -> None:
    print(f"\n{model}, {layers} layers. Launches are Triton's + torch's.\n")
    print(
        "| Step | Sampling | Outside graphs | Replays | Inside graphs | A layer "
        "| Uploads | Their bytes | Downloads | Host, ms |"
    )
    print("|---|---|" + "--:|" * 8)
    for case, counts in counted.items():
        print(
            f"| {case.step} | {case.sampling} | {_launches(counts.outside)} | {counts.replays} "
            f"| {_launches(counts.inside)} | {counts.in_layers / layers:.1f} | {counts.uploads} "
            f"| {counts.upload_bytes:,} | {counts.downloads} | {1000 * counts.host_seconds:.2f} |"
        )
    for (case, counts), place in product(counted.items(), ("outside", "inside")):
        if names and (launches := getattr(counts, place)):
            listed = ", ".join(f"{name} {number}" for name, number in launches.most_common())
            print(f"\n{case.step}, {case.sampling}, {place}: {listed}")


def _print_kernels(model: str, cases: list[Case], args: argparse.Namespace) -> None:
    """A kernel that is compiled in several variants has the most that any of them needs."""
    found: dict[str, dict[int, list[dict[str, Any]]]] = {}
    for arch in args.cards:
        cards.compiled.clear()
        with patch.object(paper, "log_launch", partial(_compile, arch)):
            uvloop.run(count_steps(model, cases, args.split, arch, **args.settings))
        for binary in cards.compiled.values():
            found.setdefault(binary.name, {}).setdefault(arch, []).append(cards.needs(binary))
    print("\nVariants, and at most: registers a thread, bytes shared, bytes spilled.\n")
    print("| Kernel |", *(f"sm_{arch} |" for arch in args.cards))
    print("|---|" + "--:|" * len(args.cards))
    for name, by_card in sorted(found.items()):
        print(f"| {name} |", *(f"{_most(by_card.get(arch, []))} |" for arch in args.cards))


def _compile(arch: int, kernel: Any, *args: Any, **kwargs: Any) -> None:
    """Tensors are made anew, since the strides of a slice are only arguments."""
    given = [each.new_empty(each.shape) if torch.is_tensor(each) else each for each in args]
    cards.compile_for(arch, kernel, *given, **kwargs)


def _most(variants: list[dict[str, Any]]) -> str:
    if not variants:
        return ""
    most = (max(each[key] for each in variants) for key in ("registers", "shared", "spilled"))
    return f"{len(variants)}: " + " / ".join(f"{number:,}" for number in most)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="+", help=f"a checkpoint's folder, or one of: {', '.join(SHAPES)}")
    add(
        "--layers",
        type=int,
        default=12,
        help="the first so many of a named shape; 0 for all",
    )
    add("--step", nargs="+", choices=KINDS, default=KINDS)
    add("--sampling", nargs="+", choices=SAMPLINGS, default=list(SAMPLINGS))
    add("--split", action="store_true", help="as two micro-batches, on the first of two ranks")
    add("--sequences", type=int, default=Case.sequences, help="that decode")
    add("--prompt-tokens", type=int, help=f"in a step, in place of {PROMPT_TOKENS}")
    add("--settings", type=json.loads, default={}, help="EngineConfig's, as JSON")
    add("--names", action="store_true", help="list the launches too")
    add("--cards", nargs="+", type=int, choices=[80, 89, 90], help="compile the kernels for these")
    args = parser.parse_args()
    if args.layers < 0 or args.sequences < 1:
        parser.error("--layers must be 0 or more, and --sequences 1 or more")
    if unknown := [name for name in args.models if name not in SHAPES and not Path(name).is_dir()]:
        parser.error(f"{unknown[0]} is neither a folder nor one of: {', '.join(SHAPES)}")
    cases = [
        Case(step, sampling, args.sequences, args.prompt_tokens)
        for step, sampling in product(args.step, args.sampling)
    ]
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            model = write_shape(folder, name, args.layers) if name in SHAPES else name
            counts = uvloop.run(count_steps(model, cases, args.split, **args.settings))
            layers = settings_for(model, load_format="dummy").model.num_layers
            _print(name, layers, dict(zip(cases, counts, strict=True)), args.names)
            if args.cards:
                _print_kernels(model, cases, args)


if __name__ == "__main__":
    main()
