"""What cannot fit is refused before it is allocated, with the bytes and the setting to change."""

import pytest
from msgspec.structs import replace

from hocket import CheckpointError, EngineError
from hocket.runtime.cache.memory import Memory, check_weights_fit, size_pools
from hocket.runtime.cache.sizes import Budget
from hocket.runtime.cache.store import CacheStore
from hocket.runtime.execution.runner import Runner
from tests.support import reference
from tests.support.checkpoints import edited
from tests.support.engines import running
from tests.support.runners import settings_for

SHORTAGE = r"need [\d,]+ bytes .* only [\d,]+ bytes .* are free"


def memory(free, total=1 << 40, neighbours=1):
    return Memory(name="cuda:0 of a host", free=free, total=total, neighbours=neighbours)


async def test_a_model_that_is_too_large_is_never_built(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(Runner, "__init__", None)
    huge = edited(llama, tmp_path, intermediate_size=1 << 36)
    with pytest.raises(CheckpointError, match=f"{SHORTAGE}.*tensor_parallel_size"):
        async with running(huge, load_format="dummy"):
            pass


async def test_a_fixed_pool_that_is_too_large_is_never_allocated(llama, monkeypatch):
    monkeypatch.setattr(CacheStore, "allocate", None)
    with pytest.raises(EngineError, match=f"{SHORTAGE}.*lower kv_cache_tokens"):
        async with running(llama, kv_cache_tokens=1 << 36):
            pass


def test_shards_needs_add_up_only_where_they_share_a_memory(llama):
    settings = settings_for(llama, dtype="float32", tensor_parallel_size=2)
    whole = 4 * reference.model(llama).num_parameters()
    check_weights_fit(settings, [memory(int(0.51 * whole))] * 2)
    check_weights_fit(settings, [memory(whole, neighbours=2)] * 2)
    with pytest.raises(CheckpointError, match='dtype="bfloat16"'):
        check_weights_fit(settings, [memory(int(0.95 * whole), neighbours=2)] * 2)


def test_quantised_weights_count_as_they_are_packed(llama):
    plain = 2 * reference.model(llama).num_parameters()
    room = [memory(int(0.45 * plain))]
    with pytest.raises(CheckpointError, match='set quantization="int8" or quantization="int4"'):
        check_weights_fit(settings_for(llama, dtype="bfloat16"), room)
    with pytest.raises(CheckpointError, match='set quantization="int4", or'):
        check_weights_fit(settings_for(llama, quantization="int8"), room)
    check_weights_fit(settings_for(llama, quantization="int4"), room)


def test_other_replicas_count_once_whether_or_not_they_have_touched_their_pools(llama):
    settings = replace(settings_for(llama, kv_cache_tokens=16 * 400), replica_sizes=(1, 1))
    page = 1 << 20
    budgets = [Budget(page, (page,))]
    touched = memory(free=450 * page, total=900 * page, neighbours=2)
    assert size_pools(settings, budgets, [touched], promised=512).pages == 400
    untouched = memory(free=700 * page, total=700 * page, neighbours=2)
    with pytest.raises(EngineError, match="lower kv_cache_tokens"):
        size_pools(settings, budgets, [untouched], promised=0)
