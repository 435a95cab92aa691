"""What `quantization` means for a checkpoint, and for a draft model."""

import pytest

from hocket import CheckpointError, EngineConfig
from hocket.engine.resolve import resolve_config
from tests.support.engines import running
from tests.support.quantised import quantised


def test_an_unknown_quantization_is_refused_with_the_choices():
    with pytest.raises(ValueError, match="quantization cannot be 'int3': choose from int8, int4"):
        EngineConfig("model", quantization="int3")


def test_vllms_name_for_a_method_must_be_the_checkpoints(llama):
    awq, _ = quantised("llama", "awq")
    model = resolve_config(EngineConfig(awq, quantization="awq_marlin")).model
    assert model == resolve_config(EngineConfig(awq)).model
    for folder in awq, llama:
        with pytest.raises(CheckpointError, match="quantization='gptq'"):
            resolve_config(EngineConfig(folder, quantization="gptq_marlin"))


def test_a_draft_model_stays_as_it_is_stored(llama):
    config = EngineConfig(llama, quantization="int4", speculative_model=llama)
    settings = resolve_config(config).settings["both"]
    assert settings.model.quantisation.name == "int4"
    assert settings.draft.model.quantisation is None


async def test_the_start_says_what_is_quantised(llama, caplog):
    caplog.set_level("INFO", "hocket")
    async with running(llama, quantization="int8") as engine:
        assert engine.info.quantization == "int8"
    assert "quantising it to int8: about 8." in caplog.text
