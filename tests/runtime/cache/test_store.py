import pytest
import torch
from msgspec.structs import replace

from hocket.models.caches import Paged, State
from hocket.models.partition import partition
from hocket.runtime.cache.groups import cache_groups
from hocket.runtime.cache.store import CacheStore
from hocket.runtime.devices.device import open_device
from tests.support.runners import settings_for

DRAFTS = 2
CACHES = (
    Paged(layer=0, heads=2, head_dim=32, query_heads=4),
    State(layer=0, heads=4, values=5),
    Paged(layer=1, heads=1, head_dim=64, query_heads=4),
    Paged(layer=1, heads=2, head_dim=32, query_heads=4),
    Paged(layer=1, heads=2, head_dim=32, query_heads=4, window=20),
    State(layer=2, heads=4, values=5),
    State(layer=3, heads=1, values=7),
)
FULL, STATE, WINDOW = range(3)


@pytest.fixture
def info(tiny):
    return replace(settings_for(tiny("deep")).model, caches=CACHES, cuts=(2,))


def store_for(info, draft=None):
    groups = cache_groups(info, draft, DRAFTS)
    return CacheStore(open_device("cpu", "float32", None), groups, slots=3, max_len=40)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_cpus_kv_is_in_the_weights_type_and_its_state_in_fp32(info, dtype):
    groups = cache_groups(info, None, DRAFTS)
    store = CacheStore(open_device("cpu", dtype, None), groups, slots=3, max_len=40)
    caches = store.add(info, partition(info, 0, 1), DRAFTS)
    assert caches[0].pool.dtype == getattr(torch, dtype)
    assert caches[1].pool.dtype == torch.float32


def test_each_cache_has_this_ranks_heads_and_its_groups_blocks_and_table(info):
    store = store_for(info)
    caches = store.add(info, partition(info, 1, 2), DRAFTS)
    assert store.block_bytes() == (2 * 16 * (32 + 32 + 64) * 4, (10 + 10 + 7) * 4, 2 * 16 * 32 * 4)
    store.allocate([5, 6, 7])
    assert [caches[i].pool.shape[:3] for i in (0, 2, 4)] == [(2, 6, 1), (2, 6, 1), (2, 8, 1)]
    assert [caches[i].pool.shape for i in (1, 6)] == [(7, 2, 5), (7, 1, 7)]

    store.assign([(FULL, 2, 1, 4), (STATE, 0, 2, 6), (WINDOW, 1, 0, 7)])
    assigned = {i: cache.table.nonzero().tolist() for i, cache in caches.items()}
    assert [assigned[i] for i in (0, 2, 3)] == [[[2, 1]]] * 3
    assert [assigned[i] for i in (1, 5, 6)] == [[[0, 2]]] * 3
    assert caches[4].table[1, 0] == 7
    assert caches[1].table.shape == (4, 1 + DRAFTS)


def test_a_stage_holds_only_its_layers_caches_and_may_have_no_pages(info):
    store = store_for(info)
    assert set(store.add(info, partition(info, 0, 1, 1, 2), DRAFTS)) == {5, 6}
    assert store.block_bytes() == (0, (20 + 7) * 4, 0)


def test_a_model_may_have_no_cache(info):
    info = replace(info, caches=())
    store = store_for(info)
    assert store.add(info, partition(info, 0, 1), DRAFTS) == {}
    assert store.block_bytes() == ()


def test_a_copy_reaches_every_cache_of_its_group_and_not_a_draft_models(info):
    store = store_for(info, draft=info)
    caches = store.add(info, partition(info, 0, 1), DRAFTS)
    drafting = store.add(info, partition(info, 0, 1), DRAFTS, draft=True)
    store.allocate([3] * len(store.groups))
    for pool in store.pools:
        pool.tensor.copy_(torch.randn(pool.tensor.shape))
    store.copy_blocks([(STATE, 1, 3)])
    for index in 1, 5, 6:
        assert caches[index].pool[3].equal(caches[index].pool[1])
        assert not caches[index].pool[2].equal(caches[index].pool[1])
        assert not drafting[index].pool[3].equal(drafting[index].pool[1])
    assert drafting[4].table is caches[0].table  # It keeps the pages before its window too.
