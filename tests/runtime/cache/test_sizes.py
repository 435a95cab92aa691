from hocket.runtime.cache.groups import FULL, CacheGroup
from hocket.runtime.cache.sizes import Budget, Sizing

MB = 1 << 20
GB = 1 << 30
WINDOW = CacheGroup("window", 1024)
STATE = CacheGroup("state", ring=1)
QWEN3_NEXT = (75 * MB, 384 << 10)  # bytes of a state, and of a page


def sizing(*groups, longest=8192, slots=256):
    return Sizing(groups=groups, longest=longest, slots=slots, tokens_in_flight=2048)


def test_one_full_group_takes_what_the_poorest_shard_has_and_the_slots_can_use():
    budgets = [Budget(1000, (10,)), Budget(900, (10,))]
    assert sizing(FULL, longest=50).for_budgets(budgets).blocks == (90,)
    assert sizing(FULL, longest=500).for_budgets(budgets).blocks == (90,)
    assert sizing(FULL, longest=10, slots=3).for_budgets(budgets).blocks == (30,)
    assert sizing(FULL, longest=500).for_budgets(budgets, promised=95).pages == 95


def test_a_longest_sequence_needs_only_its_window_and_what_is_in_flight():
    budget = Budget(8192 + 5 * 200, (1, 5))
    sizes = sizing(FULL, WINDOW).for_budgets([budget], promised=8192)
    assert sizes.pages >= 8192 and budget.holds(sizes)
    assert 64 + 128 < sizes.blocks[1] < 200


def test_a_window_pool_follows_a_fixed_context_until_every_slot_has_its_window():
    assert sizing(WINDOW).for_context(100, []).blocks == (100,)
    pools = [sizing(WINDOW, slots=2).for_context(pages, []).blocks for pages in (10**4, 10**5)]
    assert pools[0] == pools[1] < (1000,)


def test_a_budget_holds_one_longest_sequence_first_then_rings_and_snapshots():
    hybrid = sizing(STATE, FULL)
    least = Budget(0, QWEN3_NEXT).needs(hybrid.for_one_sequence(8192))
    assert hybrid.for_budgets([Budget(least, QWEN3_NEXT)], promised=8192).blocks == (1, 8192)
    budget = Budget(16 * GB, QWEN3_NEXT)
    sizes = hybrid.for_budgets([budget])
    assert budget.holds(sizes) and sizes.pages > 8192
    assert 32 < sizes.sequences < 256
    assert sizes.blocks[0] > 1.5 * sizes.sequences


def test_no_budget_near_the_longest_leaves_one_sequence_to_run_alone():
    hybrid = sizing(STATE, FULL)
    least = Budget(0, QWEN3_NEXT).needs(hybrid.for_one_sequence(8192))
    for nbytes in range(least - GB, least + 2 * GB, 100 * MB):
        assert hybrid.for_budgets([Budget(nbytes, QWEN3_NEXT)]).sequences >= 8


def test_the_least_budget_for_the_whole_context_runs_eight_long_sequences():
    groups = sizing(FULL, WINDOW, STATE)
    block_bytes = (1, 5, 200)
    least = Budget(0, block_bytes).needs(groups.for_whole_context())
    sizes = groups.for_budgets([Budget(least, block_bytes)])
    assert (sizes.pages, sizes.sequences) == (8192, 8)
    assert sizes.blocks[1] >= 8 * 65


def test_where_the_longest_cannot_fit_several_sequences_still_run():
    sizes = sizing(STATE, FULL).for_budgets([Budget(2 * GB, QWEN3_NEXT)])
    assert sizes.pages > 1000 and sizes.sequences > 8


def test_state_beside_a_fixed_context_stays_modest():
    large = sizing(STATE, FULL).for_context(4096, [Budget(80 * GB, QWEN3_NEXT)])
    assert large.blocks[0] * 75 * MB <= 4096 * QWEN3_NEXT[1] and large.sequences >= 4
    assert sizing(STATE, FULL).for_context(16, [Budget(GB, (4096, 4096))]).sequences == 256


def test_one_slot_still_has_snapshots():
    sizes = sizing(STATE, longest=32, slots=1).for_budgets([Budget(GB, (MB,))])
    assert (sizes.pages, sizes.sequences, sizes.blocks) == (32, 1, (33,))
