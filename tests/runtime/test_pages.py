import random

import pytest

from hocket.runtime.cache.pages import PADDING_PAGE, PagePool


def cache(pool, tokens, salt=None):
    lease = pool.lease(salt, tokens, len(tokens), len(tokens) // 16)
    hit = len(lease.nodes)
    pool.publish(lease, tokens, len(tokens))
    pool.release(lease)
    return hit


def test_the_least_recently_used_leaf_is_evicted_first():
    pool, old, new = PagePool(4), [1] * 32, [2] * 32
    assert [cache(pool, tokens) for tokens in (new, old, new)] == [0, 0, 2]
    cache(pool, [3] * 16)
    assert [cache(pool, tokens) for tokens in (new, old)] == [2, 1]


def test_only_the_same_salt_hits():
    pool = PagePool(16)
    assert [cache(pool, [7] * 32, salt) for salt in ("A", "A", "B", None, "")] == [0, 2, 0, 0, 0]


@pytest.mark.parametrize("seed", range(20))
def test_a_hit_is_always_the_right_page_and_no_page_is_lost(seed):
    draw, pool, leases, contents, hits = random.Random(seed), PagePool(12), [], {}, 0
    for _ in range(400):
        if leases and draw.random() < 0.45:
            pool.release(leases.pop(draw.randrange(len(leases))))
        else:
            pages, salt, before = draw.randint(1, 5), draw.choice([None, "A"]), pool.available
            tokens = [token for _ in range(pages) for token in [draw.randrange(2)] * 16]
            lease = pool.lease(salt, tokens, draw.randint(0, len(tokens)), pages)
            if lease is None:
                assert pool.available == before < pages
                continue
            held = {page for other in leases for page in other.pages}
            for index, page in enumerate(lease.pages):
                prefix = salt, tokens[: 16 * (index + 1)]
                if index < len(lease.nodes):
                    assert contents[page] == prefix
                    hits += 1
                else:
                    assert page not in held and page != PADDING_PAGE
                    contents[page] = prefix
            pool.publish(lease, tokens, draw.randint(0, len(tokens)))
            leases.append(lease)
        assert pool.available == 12 - len({page for lease in leases for page in lease.pages})
    assert hits > 10
