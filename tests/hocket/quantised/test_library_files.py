"""What the formats' own libraries wrote: Hocket runs it, and the tests' writers agree with it."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support import library_files
from tests.support.comparison import SETTINGS, assert_exact, scored_replies
from tests.support.engines import cases, running
from tests.support.library_files import KEPT_FORMATS, digest, from_library, noted
from tests.support.quantised import convert, quantised
from tests.support.rewrites import FILE

ONE_OF_EACH_KIND = ["awq", "compressed_mixed", "fp8_block", "gptq_desc_act", "modelopt_nvfp4"]


def tensors(folder):
    return load_file(Path(folder, FILE))


def layout(folder):
    return {name: (tensor.dtype, tensor.shape) for name, tensor in tensors(folder).items()}


@pytest.mark.parametrize("format", cases(KEPT_FORMATS, quick=ONE_OF_EACH_KIND))
async def test_a_librarys_file_runs_as_that_library_dequantises_it(format):
    folder, twin = from_library(format)
    async with running(folder, **SETTINGS) as engine:
        assert_exact(twin, *await scored_replies(engine))


@pytest.mark.parametrize("format", cases(KEPT_FORMATS, quick=ONE_OF_EACH_KIND))
def test_the_tests_dequantise_and_lay_out_a_format_as_its_library_does(format):
    folder, twin = from_library(format)
    expected = noted(format, "digests")
    dequantised = tensors(twin)
    assert len(expected) == 7
    assert {name: digest(dequantised[name]) for name in expected} == expected
    assert layout(convert(library_files.source(), format).folder) == layout(folder)


def test_the_tests_dequantise_the_experts_of_gpt_oss_as_transformers_does():
    folder, twin = quantised("gpt_oss", "mxfp4")
    stored = tensors(folder)
    for projection in "gate_up_proj", "down_proj":
        name = f"model.layers.1.mlp.experts.{projection}"
        expected = convert_moe_packed_tensors(
            stored[f"{name}_blocks"], stored[f"{name}_scales"], dtype=torch.float32
        )
        assert torch.equal(tensors(twin)[name], expected)
