"""The servers that `compare` puts beside each other, and what each holds in memory."""

import argparse
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import tokenizers

from benchmarks.compare.limits import kv_values, layer_parameters, vocabulary_parameters
from benchmarks.harness import checkpoints, launches
from benchmarks.harness.launches import Launch
from hocket.bench.workloads import Workload
from hocket.models.model import ModelInfo

_LLAMA_SLOTS = 16
_LLAMA_KV_ITEMSIZE = 2
_VLLM_CONTEXT = 4096  # the same for all workloads, since what vLLM has compiled depends on it


@dataclass(frozen=True)
class Contest:
    """One model, and what it is timed on."""

    model: str
    info: ModelInfo
    workloads: dict[str, Workload]
    tokenizer: tokenizers.Tokenizer | None = None  # None for random weights
    quantization: str | None = None

    @property
    def load_flags(self) -> list[str]:
        return [] if self.tokenizer else ["--load-format", "dummy"]

    def weight_bytes(self, layer_bits: float = 16, vocabulary_bits: float = 16) -> float:
        layers = layer_parameters(self.info) * layer_bits
        return (layers + vocabulary_parameters(self.info) * vocabulary_bits) / 8


class Contender:
    name: str
    is_peer = True
    kv_bytes: int | None = None  # None where the server must be asked

    def launch(self) -> Launch:
        """Converts the model first, if need be."""
        raise NotImplementedError

    def weight_bytes(self) -> float:
        """As the checkpoint has them, or as they are quantised."""
        raise NotImplementedError

    def held_bytes(self) -> float:
        """The weights in its memory, where it may have widened them."""
        return self.weight_bytes()

    def runs(self, workload: str) -> bool:
        return True


class Hocket(Contender):
    is_peer = False

    def __init__(
        self, name: str, contest: Contest, flags: list[str], checkout: Path = launches.ROOT
    ) -> None:
        self.name = f"{name}, {contest.quantization}" if contest.quantization else name
        self._contest = contest
        self._flags = flags + contest.load_flags
        self._checkout = checkout
        if contest.quantization:
            self._flags += ["--quantization", contest.quantization]

    def launch(self) -> Launch:
        return launches.hocket({"model": self._contest.model}, self._flags, self._checkout)

    def weight_bytes(self) -> float:
        info = self._contest.info
        return self._contest.weight_bytes(info.layer_bits, info.vocabulary_bits)


class HocketOnW8A8(Contender):
    name = "Hocket, W8A8 checkpoint"
    is_peer = False

    def __init__(self, contest: Contest, arguments: argparse.Namespace) -> None:
        self._contest = contest
        self._arguments = arguments

    def launch(self) -> Launch:
        model = checkpoints.w8a8_checkpoint(self._arguments.vllm, self._contest.model)
        return launches.hocket({"model": model})

    def weight_bytes(self) -> float:
        return self._contest.weight_bytes(layer_bits=8)


class Vllm(Contender):
    kv_bytes = launches.VLLM_KV_GIB << 30

    def __init__(
        self, contest: Contest, arguments: argparse.Namespace, dtype: str, flags: str
    ) -> None:
        weights = f"W8A8 checkpoint, {dtype}" if contest.quantization else dtype
        self.name = f"vLLM, {weights} {flags}".strip()
        self._contest = contest
        self._arguments = arguments
        self._dtype = dtype
        self._flags = shlex.split(flags) + contest.load_flags

    def launch(self) -> Launch:
        contest = self._contest
        model = contest.model
        if contest.quantization:
            model = checkpoints.w8a8_checkpoint(self._arguments.vllm, model)
        context = min(_VLLM_CONTEXT, contest.info.max_positions)
        return launches.vllm(self._arguments.vllm, model, context, self._dtype, self._flags)

    def weight_bytes(self) -> float:
        return self._contest.weight_bytes(layer_bits=8 if self._contest.quantization else 16)

    def held_bytes(self) -> float:
        bits = 32 if self._dtype == "float32" else 16
        return self._contest.weight_bytes(8 if self._contest.quantization else bits, bits)


class LlamaCpp(Contender):
    def __init__(
        self,
        contest: Contest,
        arguments: argparse.Namespace,
        kind: str,
        flags: str,
        slots: int,
    ) -> None:
        """It runs the contest's workloads that need so many `slots`."""
        self.name = f"llama.cpp, {kind}, {slots} slots {flags}".strip()
        self._contest = contest
        self._arguments = arguments
        self._kind = kind
        self._flags = shlex.split(flags)
        self._slots = slots
        longest = max(w.context for w in contest.workloads.values() if _llama_slots(w) == slots)
        self._context = (longest // 256 + 1) * 256
        self.kv_bytes = slots * self._context * kv_values(contest.info) * _LLAMA_KV_ITEMSIZE

    def launch(self) -> Launch:
        source = self._arguments.llama_cpp
        return launches.llama_server(source, self._file(), self._slots, self._context, self._flags)

    def weight_bytes(self) -> float:
        return self._file().stat().st_size

    def runs(self, workload: str) -> bool:
        return _llama_slots(self._contest.workloads[workload]) == self._slots

    def _file(self) -> Path:
        return checkpoints.gguf(self._arguments.llama_cpp, self._contest.model, self._kind)


def contenders(arguments: argparse.Namespace, contest: Contest) -> Iterator[Contender]:
    for impl in arguments.model_impl:
        name = "Hocket" if impl == "auto" else f"Hocket, {impl}"
        yield Hocket(name, contest, ["--model-impl", impl])
    for checkout in arguments.checkout:
        yield Hocket(f"Hocket in {checkout}", contest, [], checkout)
    if arguments.vllm and contest.quantization == "int8":
        yield HocketOnW8A8(contest, arguments)
    if arguments.vllm and contest.quantization in (None, "int8"):
        for dtype in arguments.vllm_dtype:
            for flags in ["", *arguments.vllm_flags]:
                yield Vllm(contest, arguments, dtype, flags)
    if arguments.llama_cpp and contest.tokenizer:
        kinds = arguments.llama_cpp_dtype
        if contest.quantization:
            kinds = [checkpoints.GGUF_PEERS[contest.quantization]]
        slot_counts = sorted(set(map(_llama_slots, contest.workloads.values())))
        for kind in kinds:
            for flags in ["", *arguments.llama_cpp_flags]:
                for slots in slot_counts:
                    yield LlamaCpp(contest, arguments, kind, flags, slots)


def _llama_slots(workload: Workload) -> int:
    """With a slot for each conversation, each finds its own KV again."""
    return workload.at_once if workload.turns > 1 else _LLAMA_SLOTS
