"""`quantization=` quantises plain weights while they are loaded."""

import functools
import re

import pytest
import torch

from hocket.models.formats import format_for
from hocket.models.weights.quantise import quantise
from tests.support import reference
from tests.support.checkpoints import edited
from tests.support.comparison import SETTINGS, assert_exact, mean_distance, scored_replies
from tests.support.engines import cases, running
from tests.support.quantised import new_folder
from tests.support.rewrites import with_tensors
from tests.support.tiny_models import checkpoint

# Latent attention applies kv_b_proj to each head's queries and results, not as a matrix.
_LEFT_PLAIN = r"\.gate\.|router|shared_expert_gate|bias|conv1d|kv_b_proj"
_VOCABULARY = r"embed|lm_head"


@functools.cache
def twin_of(folder, quantization):
    """Each whole matrix is quantised and dequantised, with no thought of shards."""

    def rounded(name, weight):
        inputs = weight.shape[-1]
        format = format_for(quantization, inputs, bool(re.search(_VOCABULARY, name)))
        rows = torch.nn.functional.pad(weight.reshape(-1, inputs), (0, -inputs % format.group))
        return quantise(rows, format).dequantise()[:, :inputs].reshape(weight.shape)

    def round_matrices(tensors):
        for name, weight in tensors.items():
            if weight.dim() < 2 or re.search(_LEFT_PLAIN, name):
                continue
            if name.endswith(".weight"):
                tensors[name] = rounded(name, weight).contiguous()
            else:  # gpt-oss's experts have their inputs first.
                tensors[name] = rounded(name, weight.mT).mT.contiguous()

    return with_tensors(edited(folder, new_folder()), round_matrices)


@pytest.fixture
def plain(tiny):
    """No group divides these models' widths."""
    native = ["llama", "llama3", "qwen3_moe", "deepseek"]
    return lambda name: tiny(name) if name in native else checkpoint(name)


@pytest.mark.parametrize(
    ("name", "quantization", "ranks", "stages"),
    cases(
        [
            ("llama", "int4", 1, 1),
            ("llama", "int4", 2, 2),
            ("llama", "int8", 3, 1),
            ("llama3", "fp8", 2, 1),
            ("qwen3_moe", "int4", 3, 1),
            ("deepseek", "int8", 2, 1),
            ("phi3", "int4", 3, 1),
            ("gemma3_text", "int8", 2, 2),
            ("gpt_oss", "int4", 2, 1),
            ("granitemoe", "fp8", 3, 1),
            ("qwen3_next", "int4", 2, 2),
        ],
        quick=[("llama", "int4", 2, 2), ("qwen3_moe", "int4", 3, 1)],
    ),
)
async def test_every_sharding_computes_exactly_on_the_same_dequantised_weights(
    plain, device, name, quantization, ranks, stages
):
    layout = {"tensor_parallel_size": ranks, "pipeline_parallel_size": stages, "device": device}
    async with running(plain(name), quantization=quantization, **layout, **SETTINGS) as engine:
        assert_exact(twin_of(plain(name), quantization), *await scored_replies(engine))


@pytest.mark.parametrize("quantization", cases(["int8", "int4", "fp8"], quick=["int4"]))
async def test_16_bit_arithmetic_adds_little_error(llama, device, quantization):
    settings = {"quantization": quantization, "dtype": "bfloat16", "device": device}
    async with running(llama, **settings, **SETTINGS) as engine:
        assert mean_distance(twin_of(llama, quantization), await scored_replies(engine)) < 0.04


@pytest.mark.parametrize("source", cases(["checkpoint", "tensors"], quick=["tensors"]))
async def test_an_update_is_quantised_as_a_load_is(llama, retrained, device, source):
    settings = {"quantization": "int4", "tensor_parallel_size": 2, "device": device}
    new = retrained if source == "checkpoint" else reference.model(retrained).state_dict()
    async with running(llama, **settings, **SETTINGS) as engine:
        await engine.update_weights(new)
        assert_exact(twin_of(retrained, "int4"), *await scored_replies(engine))
