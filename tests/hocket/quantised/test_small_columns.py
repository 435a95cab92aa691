"""`quantization="int4"` on a model with columns of tiny weights, which it scales."""

import pytest
import torch

from hocket.models.formats import format_for
from hocket.models.weights.column_scales import column_scales
from hocket.models.weights.quantise import quantise
from tests.support import reference
from tests.support.checkpoints import edited
from tests.support.comparison import SETTINGS, assert_exact, scored
from tests.support.engines import cases, prompt, running
from tests.support.rewrites import with_tensors

FUSED = [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")]


def shrink_columns(tensors):
    for name, weight in tensors.items():
        if name.endswith("_proj.weight"):
            weight[:, 3::20] /= 16


def rounded(weight, is_vocabulary=False):
    inputs = weight.shape[1]
    format = format_for("int4", inputs, is_vocabulary)
    rows = torch.nn.functional.pad(weight, (0, -inputs % format.group))
    return quantise(rows, format).dequantise()[:, :inputs].contiguous()


def round_matrices(tensors, fused):
    plain = dict(tensors)
    for name, weight in plain.items():
        kind = name.split(".")[-2]
        if name.endswith("_proj.weight"):
            kinds = next((kinds for kinds in fused if kind in kinds), [kind])
            scales = column_scales([plain[name.replace(kind, each)] for each in kinds])
            tensors[name] = rounded(weight / scales) * scales
        elif weight.dim() == 2:
            tensors[name] = rounded(weight, is_vocabulary=True)


@pytest.fixture
def shrunk(llama, tmp_path):
    return with_tensors(edited(llama, tmp_path / "shrunk"), shrink_columns)


def twin_of(folder, tmp_path, fused=FUSED):
    """It holds the dequantised weights."""
    return with_tensors(edited(folder, tmp_path / "twin"), lambda ours: round_matrices(ours, fused))


async def replies(engine):
    return await engine.complete([prompt(23)], scored(4, prompt_logprobs=5))


@pytest.mark.parametrize(
    ("impl", "ranks"),
    cases([("native", 1), ("native", 3), ("transformers", 2)], quick=[("native", 3)]),
)
async def test_every_sharding_gets_the_same_scales(shrunk, tmp_path, device, impl, ranks):
    twin = twin_of(shrunk, tmp_path, FUSED if impl == "native" else [])
    layout = {"model_impl": impl, "tensor_parallel_size": ranks, "device": device}
    async with running(shrunk, quantization="int4", **layout, **SETTINGS) as engine:
        assert_exact(twin, *await replies(engine))


async def test_a_checkpoint_sets_the_scales_and_named_tensors_keep_them(
    llama, shrunk, tmp_path, device
):
    twin = twin_of(shrunk, tmp_path)
    name = "model.layers.0.self_attn.v_proj.weight"
    async with running(llama, quantization="int4", device=device, **SETTINGS) as engine:
        await engine.update_weights(shrunk)
        assert_exact(twin, *await replies(engine))
        await engine.update_weights({name: reference.model(shrunk).state_dict()[name]})
        assert_exact(twin, *await replies(engine))
