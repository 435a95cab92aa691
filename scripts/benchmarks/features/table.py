"""The features that are timed. To time another, add a row to `FEATURES`."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from benchmarks.features.jobs import Reply
from benchmarks.harness.checkpoints import EXPERT_MODEL, SMALL_MODEL
from benchmarks.harness.engines import greedy
from hocket import SamplingParams


@dataclass(frozen=True, eq=False)
class Setup:
    """A model and Hocket's settings for it. Features with the same one share its servers."""

    name: str
    model: str | dict[str, Any]  # a hub id, or a config for random weights
    settings: dict[str, Any] = field(default_factory=dict)


class Size(NamedTuple):
    requests: int
    tokens_in: int
    tokens_out: int  # 0 asks for embeddings


@dataclass(frozen=True)
class Feature:
    setup: Setup
    small: Size
    large: Size  # ten times the requests, or ten times the tokens
    params: dict[str, Any] = field(default_factory=dict)  # besides greedy, with EOS ignored
    ending: str = ""  # of every prompt
    check: Callable[[Reply, Size], bool] | None = None  # besides the count of tokens
    changes_text: bool = False  # so a server that gives the greedy text has ignored it
    vllm_flags: tuple[str, ...] | None = ()  # None where vLLM does not run the same
    by_default: bool = True

    def sampling(self, size: Size) -> SamplingParams | None:
        return greedy(size.tokens_out, **self.params) if size.tokens_out else None


CONTEXT = 4096  # every server's max_model_len

_GEMMA_3_270M = {
    "model_type": "gemma3_text",
    "vocab_size": 262144,
    "hidden_size": 640,
    "intermediate_size": 2048,
    "num_hidden_layers": 18,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "sliding_window": 512,
}
_LFM2_350M = {
    "model_type": "lfm2",
    "vocab_size": 65536,
    "hidden_size": 1024,
    "block_dim": 1024,
    "conv_dim": 1024,
    "intermediate_size": 6656,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "full_attn_idxs": [2, 5, 8, 10, 12, 14],
}
_QWEN_3_5_CUT = {
    "model_type": "qwen3_5_text",
    "vocab_size": 65536,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
_DEEPSEEK_V3_2_SHRUNK = {
    "model_type": "deepseek_v32",
    "vocab_size": 65536,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "first_k_dense_replace": 1,
    "n_routed_experts": 32,
    "moe_intermediate_size": 256,
    "q_lora_rank": 384,
    "index_n_heads": 16,
    "index_topk": 512,
}

SMOL = Setup("SmolLM2-135M", SMALL_MODEL)
GRANITE = Setup("granite-3.1-1b-a400m", EXPERT_MODEL)
GEMMA = Setup("Gemma-3-270M's shape, random weights", _GEMMA_3_270M)
LFM2 = Setup("LFM2-350M's shape, random weights", _LFM2_350M)
QWEN = Setup("8 layers of Qwen3.5-0.8B's, random weights", _QWEN_3_5_CUT)
DEEPSEEK = Setup("DeepSeek-V3.2 shrunk, random weights", _DEEPSEEK_V3_2_SHRUNK)

TRIP = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 30},
        "days": {"type": "integer", "minimum": 1, "maximum": 30},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
TRIPS = {"type": "array", "items": TRIP, "minItems": 20}  # It cannot end within a reply.


def _has_logprobs(reply: Reply, size: Size) -> bool:
    return len(reply.logprobs) == size.tokens_out and max(reply.logprobs) <= 0


def _has_prompt_logprobs(reply: Reply, size: Size) -> bool:
    return len(reply.logprobs) == size.tokens_in - 1 + size.tokens_out and max(reply.logprobs) <= 0


def _begins_trips(reply: Reply, size: Size) -> bool:
    """A grammar may allow any amount of white space, so the reply may not have got far."""
    written = re.sub(r"\s", "", reply.text)
    opening = '[{"city":"'
    return opening.startswith(written[: len(opening)])


def _has_length_one(reply: Reply, size: Size) -> bool:
    return math.isclose(math.hypot(*reply.embedding), 1, abs_tol=0.01)


def _smol_with(name: str, **settings: Any) -> Setup:
    return Setup(f"{SMOL.name}, {name}", SMALL_MODEL, settings)


_FEW = Size(3, 8, 20)
_MANY = Size(30, 8, 20)
_SHORT = Size(1, 360, 4)
_LONG = Size(1, 3600, 40)

FEATURES = {
    "greedy": Feature(SMOL, _FEW, _MANY),
    "top-p": Feature(SMOL, _FEW, _MANY, {"temperature": 0.8, "top_p": 0.9}, changes_text=True),
    "penalties": Feature(
        SMOL,
        _FEW,
        _MANY,
        {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.5},
        changes_text=True,
    ),
    "logprobs": Feature(SMOL, _FEW, _MANY, {"logprobs": 5}, check=_has_logprobs),
    "prompt-logprobs": Feature(
        SMOL,
        Size(1, 96, 1),
        Size(10, 96, 1),
        {"logprobs": 1, "prompt_logprobs": 1},
        check=_has_prompt_logprobs,
    ),
    "grammar": Feature(
        SMOL,
        _FEW,
        _MANY,
        {"json_schema": TRIPS},
        ending="\nTrips in JSON:",
        check=_begins_trips,
        changes_text=True,
    ),
    "long-context": Feature(SMOL, _SHORT, _LONG),
    "embeddings": Feature(
        SMOL,
        Size(2, 64, 0),
        Size(20, 64, 0),
        check=_has_length_one,
        vllm_flags=("--runner", "pooling", "--convert", "embed"),
    ),
    "experts": Feature(GRANITE, Size(1, 24, 8), Size(10, 24, 8)),
    "window": Feature(GEMMA, Size(1, 160, 4), Size(1, 1600, 40)),
    "hybrid": Feature(LFM2, Size(1, 48, 8), Size(10, 48, 8)),
    "bad-words": Feature(
        SMOL,
        _FEW,
        _MANY,
        {"bad_words": ["the", "a", "is", "of the", "in the", "to be", "."]},
        changes_text=True,
        by_default=False,
    ),
    "allowed-tokens": Feature(
        SMOL,
        _FEW,
        _MANY,
        {"allowed_token_ids": list(range(1000, 3000))},
        changes_text=True,
        by_default=False,
    ),
    # vLLM's Qwen3.5 imports torchvision, which its environment lacks.
    "delta-rule": Feature(QWEN, Size(1, 96, 8), Size(10, 96, 8), vllm_flags=None, by_default=False),
    "ngram": Feature(
        _smol_with("ngram drafts", speculative_model="ngram"),
        Size(1, 32, 20),
        Size(1, 320, 200),
        vllm_flags=("--speculative-config", '{"method": "ngram", "num_speculative_tokens": 7}'),
        by_default=False,
    ),
    "fp8-kv": Feature(
        _smol_with("fp8 KV", kv_cache_dtype="fp8_e4m3"),
        _SHORT,
        _LONG,
        vllm_flags=None,
        by_default=False,
    ),
    "double-sparsity": Feature(
        _smol_with("double sparsity", double_sparsity={}),
        _SHORT,
        _LONG,
        vllm_flags=None,
        by_default=False,
    ),
    "data-parallel": Feature(
        Setup(f"{GRANITE.name}, two attention ranks", GRANITE.model, {"data_parallel_size": 2}),
        Size(1, 24, 8),
        Size(10, 24, 8),
        vllm_flags=None,
        by_default=False,
    ),
    "indexer": Feature(DEEPSEEK, _SHORT, _LONG, vllm_flags=None, by_default=False),
    **{
        kind: Feature(
            _smol_with(kind, quantization=kind), _FEW, _MANY, vllm_flags=None, by_default=False
        )
        for kind in ("int8", "int4", "fp8")
    },
}
# The time from a server's launch until it answers, by size: 0.27 GB of weights, and 2.7.
LOADING = {"small": SMOL, "large": GRANITE}
