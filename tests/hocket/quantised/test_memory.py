"""Weights stay packed, and nothing else is kept of them."""

import gc
import types

import numpy as np
import pytest
import torch

from hocket.models.describe import describe
from hocket.models.kernels.cpu.arena import Arena
from hocket.models.kernels.cpu.ops import CpuOps
from hocket.models.loader import load_model
from hocket.models.partition import partition
from hocket.models.weights.bindings import Weights
from hocket.models.weights.checkpoint import Checkpoint
from tests.support.engines import cases
from tests.support.quantised import original, quantised

# Wide enough that padding and all but the layers' matrices count for little.
WIDE = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 1024}
SIZES = {
    "llama": WIDE,
    "phi3": {"hidden_size": 256, "intermediate_size": 1024},
    "mixtral": WIDE | {"intermediate_size": 256},
    "gpt_oss": WIDE | {"intermediate_size": 512},
}


def bytes_held(model):
    """In all the tensors and arrays that can be reached from it. An arena's rest is untouched."""
    sizes = {}
    seen = set()
    waiting = [model]
    while waiting:
        found = waiting.pop()
        if id(found) in seen or isinstance(found, type | types.ModuleType | Arena):
            continue
        seen.add(id(found))
        if isinstance(found, np.ndarray):
            sizes.setdefault(found.ctypes.data, found.nbytes)
        elif isinstance(found, torch.Tensor):
            if not found.is_meta:
                sizes[found.untyped_storage().data_ptr()] = found.untyped_storage().nbytes()
        elif isinstance(found, types.FunctionType):
            waiting += found.__closure__ or []
        else:
            waiting += gc.get_referents(found)
    return sum(sizes.values())


def loaded_bytes(folder, dtype, ranks, quantization=None):
    """On the last rank."""
    checkpoint = Checkpoint.open(folder)
    info = describe(checkpoint, dtype=dtype, quantization=quantization)
    weights = Weights(CpuOps(getattr(torch, dtype)))
    model = load_model(weights, info, partition(info, ranks - 1, ranks, 0, 1), 16, checkpoint).model
    return bytes_held((model, weights))


@pytest.mark.parametrize(
    ("model_type", "format", "dtype", "ranks", "share"),
    cases(
        [
            ("llama", "awq", "bfloat16", 1, 0.37),
            ("llama", "awq", "float32", 2, 0.47),
            ("llama", "gptq_desc_act", "bfloat16", 2, 0.52),
            ("llama", "fp8_block_128", "bfloat16", 2, 0.57),
            ("llama", "compressed_int8_channel", "bfloat16", 1, 0.55),
            ("mixtral", "modelopt_nvfp4", "bfloat16", 2, 0.37),
            ("phi3", "compressed_int4", "bfloat16", 2, 0.37),
            ("gpt_oss", "mxfp4", "bfloat16", 2, 0.45),
        ],
        quick=[("llama", "awq", "bfloat16", 1, 0.37)],
    ),
)
def test_a_checkpoint_takes_its_share_of_16_bits(model_type, format, dtype, ranks, share):
    folder, twin = quantised(model_type, format, **SIZES[model_type])
    assert loaded_bytes(folder, dtype, ranks) < share * loaded_bytes(twin, "bfloat16", ranks)


@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", ["llama", "gpt_oss"])
@pytest.mark.parametrize(("quantization", "share"), [("int8", 0.55), ("fp8", 0.55), ("int4", 0.32)])
def test_weights_that_are_quantised_on_loading_do_too(model_type, quantization, share):
    folder = original(model_type, seed=0, **SIZES[model_type])
    plain = loaded_bytes(folder, "bfloat16", 2)
    assert loaded_bytes(folder, "bfloat16", 2, quantization) < share * plain
