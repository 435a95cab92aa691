"""What is run while replicas die: a tiny random model in fp32, a layout, and requests."""

import functools
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from hocket import EngineConfig, SamplingParams
from hocket.params import AnyPrompt
from tests.support import adapters, checkpoints, tiny_models, vision

MODELS = ["dense", "expert", "hybrid", "image"]
LAYOUTS: dict[str, dict[str, Any]] = {
    "replicas": {"replicas": 2},
    "pools": {"prefill_replicas": 2, "decode_replicas": 2},
    "tensor": {"replicas": 2, "tensor_parallel_size": 2, "micro_batching": "on"},
    "stages": {"replicas": 2, "pipeline_parallel_size": 2},
    "ranks": {"replicas": 2, "data_parallel_size": 2, "micro_batching": "on"},
}
REQUESTS = 12
TOKENS = 24
ADAPTERS = 2

_ADAPTED = r"^(?!.*vis).*(q_proj|down_proj|in_proj_qkv)\.weight$"
_TEXT_TOKENS = range(2, 258)
# These decide how sums are rounded, so the undisturbed engine has them too.
_ROUNDING = "tensor_parallel_size", "data_parallel_size"


@dataclass(frozen=True)
class Checkpoints:
    weights: tuple[str, str]  # Updates go from one to the other.
    draft: str


@functools.cache
def _checkpoints(model: str) -> Checkpoints:
    if model == "image":
        return Checkpoints(
            (vision.checkpoint("qwen3_vl"), vision.checkpoint("qwen3_vl", 1)), "ngram"
        )

    def build(seed: int, noise: float = 0) -> str:
        folder = Path(tempfile.mkdtemp(dir=tiny_models.scratch()))
        if model == "hybrid":
            return tiny_models.build("qwen3_5_text", folder, seed, noise)
        return checkpoints.make("llama" if model == "dense" else "deepseek", folder, seed, noise)

    return Checkpoints((build(0), build(1)), build(0, 0.005) if model == "dense" else "ngram")


@dataclass(frozen=True)
class Scenario:
    model: str
    layout: str

    @property
    def exists(self) -> bool:
        return self.layout != "ranks" or self.model == "expert"

    @property
    def share(self) -> int:
        """Of a run's kills. A replica of two shards costs twice as much to replace."""
        return 2 if self.layout in ("replicas", "pools") else 1

    @property
    def features(self) -> list[str]:
        """The counts that must not stay at zero."""
        due = {
            "migrations": True,
            "hand-offs": self.layout == "pools",
            "accepted drafts": self.model == "dense",
            "encodings": self.model == "image",
        }
        return [name for name, is_due in due.items() if is_due]

    def config(self, **settings: Any) -> EngineConfig:
        draft = _checkpoints(self.model).draft
        drafts = {"speculative_model": draft, "num_speculative_tokens": 3}
        # A spare has slots for all streams, and kills also fall between a prompt's chunks.
        small = {"max_num_seqs": 8, "max_num_batched_tokens": 64}
        return self._config(**LAYOUTS[self.layout], **drafts, **small, **settings)

    def undisturbed_config(self) -> EngineConfig:
        layout = {name: size for name, size in LAYOUTS[self.layout].items() if name in _ROUNDING}
        return self._config(executor="local", micro_batching="off", max_num_seqs=32, **layout)

    def _config(self, **settings: Any) -> EngineConfig:
        return EngineConfig(
            self.folder(0),
            served_model_name=self.model,
            device="cpu",
            dtype="float32",
            enable_lora=True,
            max_loras=2,
            max_model_len=256,
            kv_cache_tokens=4096,
            **settings,
        )

    def folder(self, weights: int) -> str:
        return _checkpoints(self.model).weights[weights]

    def tensors(self, weights: int) -> dict[str, Any]:
        return load_file(Path(self.folder(weights), "model.safetensors"))

    def adapter(self, number: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """Its tensors and its config."""
        tensors, config, _ = adapters.by_hand(self.folder(0), _ADAPTED, rank=2 + number)
        return tensors, config

    def request(
        self, index: int, lora: str | None, tokens: int = TOKENS
    ) -> tuple[AnyPrompt, SamplingParams]:
        """Greedy replies repeat themselves, and so have drafts from n-grams."""
        params = SamplingParams(
            max_tokens=tokens,
            seed=index,
            temperature=1 if index % 2 else 0,
            frequency_penalty=1 if index % 2 else 0,
            logprobs=0,
            ignore_eos=True,
            lora=lora,
        )
        if self.model == "image" and index % 4:
            picture = vision.picture(30 + index, 30, index)
            return vision.asking("What is in", picture, "?" * index), params
        return random.Random(index).choices(_TEXT_TOKENS, k=5 + 9 * index), params
