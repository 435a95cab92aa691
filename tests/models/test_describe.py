"""Which implementation runs a checkpoint, and what neither does."""

import pytest

from hocket import CheckpointError, Engine, EngineConfig
from tests.support.checkpoints import edited

BEYOND_NATIVE = [
    ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "gpt2"),
    ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
    ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
    ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ({"hidden_act": "gelu"}, "gelu"),
]
BEYOND_BOTH = [
    ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
    ({"architectures": ["LlamaForRewardModel"]}, "LlamaForRewardModel"),
    ({"quantization_config": {"quant_method": "awq"}}, "awq"),
    ({"text_config": {"quantization_config": {"quant_method": "fp8"}}}, "fp8"),
    ({"is_causal": False}, "bidirectional"),
]
BROKEN = [
    ({"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "low_freq_factor"),
    ({"hidden_size": "wide"}, "hidden_size"),
    ({"num_key_value_heads": 2}, "num_key_value_heads"),
    ({"model_type": None}, "model_type"),
]


@pytest.mark.parametrize(
    ("model_impl", "changes", "named"),
    [("native", *case) for case in BEYOND_NATIVE + BEYOND_BOTH]
    + [("transformers", *case) for case in BEYOND_BOTH]
    + [("auto", *case) for case in BROKEN],
)
async def test_what_cannot_run_is_refused_by_name_before_any_actor(
    llama, tmp_path, monkeypatch, model_impl, changes, named
):
    monkeypatch.delattr("hocket.engine.lifecycle.start_sharded")
    folder = edited(llama, tmp_path, **changes)
    with pytest.raises(CheckpointError, match=named):
        async with Engine(EngineConfig(model=folder, model_impl=model_impl, executor="local")):
            pass
