from hocket.runtime.cache.groups import FULL, CacheGroup
from hocket.runtime.cache.manager import CacheManager
from hocket.runtime.cache.tree import Scope


def cache(manager, tokens, salt=None):
    """Pass a sequence through, and return the pages that it found. Its last token has none."""
    tokens = [*tokens, 0]
    hit = manager.find_hit(Scope(salt), tokens, len(tokens) - 1, 0)
    lease = manager.lease(Scope(salt), hit, len(tokens) - 1)
    for end in range(hit.position + 16, len(tokens), 16):
        manager.grow(lease, end, 0)
        manager.publish(lease, tokens, end)
        manager.slide(lease, end)
    manager.release(lease)
    return lease.hit_pages


def test_the_least_recently_used_leaf_is_evicted_first():
    manager = CacheManager((FULL,), (4,))
    old = [1] * 32
    new = [2] * 32
    assert [cache(manager, tokens) for tokens in (new, old, new)] == [0, 0, 2]
    cache(manager, [3] * 16)
    assert [cache(manager, tokens) for tokens in (new, old)] == [2, 1]


def test_only_the_same_salt_hits():
    manager = CacheManager((FULL,), (16,))
    assert [cache(manager, [7] * 32, salt) for salt in ("A", "A", "B", None, "")] == [0, 2, 0, 0, 0]


def test_a_hit_needs_only_the_pages_of_its_window():
    manager = CacheManager((FULL, CacheGroup("window", 32)), (16, 4))
    tokens = list(range(160))
    assert [cache(manager, tokens[:length]) for length in (160, 160, 64)] == [0, 10, 0]


def test_the_least_of_the_groups_own_hits_is_not_a_hit():
    manager = CacheManager((FULL, CacheGroup("window", 32)), (12, 12))
    tokens = list(range(160))
    cache(manager, tokens)
    path = manager._tree.find(Scope(), tokens, 10)
    del path[8].blocks[0]  # The full group accepts 8 pages,
    del path[6].blocks[1]  # and the window 10 or 6, but not 8.
    assert manager.find_hit(Scope(), [*tokens, 0], 160, 0).position == 6 * 16
