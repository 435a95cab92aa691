"""A setting that a model cannot run under is refused by name."""

import pytest
from msgspec.structs import replace

from hocket import CheckpointError, EngineConfig
from hocket.models.weights.checkpoint import Checkpoint
from hocket.runtime.settings import Settings
from tests.support.checkpoints import edited
from tests.support.runners import settings_for


def resolve(folder, changes, **settings):
    info = replace(settings_for(folder).model, **changes)
    return Settings.resolve(EngineConfig(folder, **settings), Checkpoint.open(folder), info, None)


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("kv_cache_dtype", "fp8_e5m2"),
        ("tensor_parallel_size", 2),
        ("pipeline_parallel_size", 2),
        ("max_model_len", 1 << 30),
    ],
)
def test_a_limit_refuses_its_setting_with_its_reason(llama, setting, value):
    limited = {"limits": {setting: "it is so made"}}
    assert resolve(llama, limited).model.limits
    with pytest.raises(CheckpointError, match=f"{setting} .*it is so made"):
        resolve(llama, limited, **{setting: value})


def test_stages_and_splits_need_cuts(tiny):
    deep = tiny("deep")
    resolve(deep, {"cuts": (1,)}, pipeline_parallel_size=2, micro_batching_layers=(1, 4))
    with pytest.raises(CheckpointError, match=r"pipeline_parallel_size .* at most 2"):
        resolve(deep, {"cuts": (1,)}, pipeline_parallel_size=3)
    with pytest.raises(CheckpointError, match=r"micro_batching_layers .* \[0, 1, 4\]"):
        resolve(deep, {"cuts": (1,)}, micro_batching_layers=(1, 3))


def test_a_context_of_millions_must_be_asked_for(llama, tmp_path):
    folder = edited(llama, tmp_path, max_position_embeddings=10 << 20)
    assert settings_for(folder).max_model_len == 1 << 20
    assert settings_for(folder, max_model_len=2 << 20).max_model_len == 2 << 20
