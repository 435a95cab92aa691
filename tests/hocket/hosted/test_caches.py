"""Windows and recurrent state stay exact wherever the runtime reuses, rolls back or moves them."""

import pytest

from hocket.models.caches import PAGE_SIZE
from hocket.runtime.devices.device import CpuDevice, CudaDevice
from tests.support.comparison import assert_exact, scored
from tests.support.engines import across_a_kill, cases, greedy, prompt, running, whole
from tests.support.tiny_configs import WINDOW
from tests.support.tiny_models import checkpoint

# A window with sinks, chunks, the delta rule and Mamba 2.
MODELS = ["gpt_oss", "llama4_text", "qwen3_next", "nemotron_h"]
SMALL = {"max_model_len": 160, "max_num_batched_tokens": 40, "max_num_seqs": 4}


def each_model(*quick):
    return pytest.mark.parametrize("model_type", cases(MODELS, quick=quick))


@each_model("qwen3_next")
async def test_a_prefix_hit_goes_only_as_far_as_every_cache_can(device, model_type):
    model = checkpoint(model_type)
    stem = prompt(100)
    async with running(model, device=device, kv_cache_tokens=160, **SMALL) as engine:
        results = await engine.complete([stem], scored(20))
        reply = results[0].token_ids
        # The next turn, branches ever further behind the window, and the last of those again.
        for ids in stem + reply, stem[:99], stem[:70], stem[:35], stem[:35]:
            results += await engine.complete([ids + prompt(4, len(results))], scored(3))
    assert_exact(model, *results)
    cached = [result.usage.cached_tokens for result in results]
    assert cached[1] >= 96
    assert cached[-1] == 32


async def test_a_prefix_whose_window_pages_were_taken_is_computed_again(device):
    model = checkpoint("gpt_oss")
    stem = prompt(600)
    settings = {"max_num_seqs": 1, "max_num_batched_tokens": 32, "kv_cache_tokens": 2048}
    async with running(model, device=device, **settings) as engine:
        await engine.complete([stem], greedy(1))
        late, early = await engine.complete([stem + prompt(3), stem[:70]], scored(3))
    assert_exact(model, late, early)
    assert late.usage.cached_tokens == 592
    assert early.usage.cached_tokens == 0  # though the full layers still have those pages


@pytest.mark.parametrize(
    ("model_type", "drafter"),
    cases(
        [(name, drafter) for name in MODELS for drafter in ("ngram", "model")],
        quick=[("nemotron_h", "model")],
    ),
)
async def test_rejected_drafts_leave_no_trace(device, monkeypatch, all_drafts, model_type, drafter):
    monkeypatch.setattr(CpuDevice, "graph_sizes", CudaDevice.graph_sizes)
    model = checkpoint(model_type)
    draft = checkpoint(model_type, noise=0.01) if drafter == "model" else drafter
    # Among so few tokens n-grams always match, and are often wrong. Replies cross a window's edge.
    few = list(range(2, 6))
    params = scored(30, logit_bias=dict.fromkeys(few, 100))
    settings = {"speculative_model": draft, "num_speculative_tokens": 3, "micro_batching": "on"}
    async with running(model, device=device, **settings, **SMALL) as engine:
        results = await engine.complete([few * 2, few[::-1] * 4, prompt(45)], params)
        stats = await engine.stats()
    assert_exact(model, *results, among=few)
    assert 0 < stats.accepted_tokens < stats.draft_tokens
    assert stats.split_steps > 0


async def test_a_draft_model_outlives_its_table_of_positions(all_drafts):
    model = checkpoint("gpt2")
    settings = {
        "speculative_model": checkpoint("gpt2", n_positions=32),
        "num_speculative_tokens": 2,
    }
    async with running(model, **settings, **SMALL) as engine:
        results = await engine.complete([prompt(28)], scored(12))
    assert_exact(model, *results)


@each_model("gpt_oss")
async def test_preempted_sequences_are_rebuilt(device, model_type):
    model = checkpoint(model_type)
    settings = SMALL | {"kv_cache_tokens": 96, "max_model_len": 96}
    async with running(model, device=device, **settings) as engine:
        results = await engine.complete([prompt(14, seed) for seed in range(4)], scored(40))
        assert (await engine.stats()).preemptions > 0
    assert_exact(model, *results)


@each_model("qwen3_next")
async def test_a_reused_slot_and_padding_rows_inherit_nothing(device, monkeypatch, model_type):
    """Each stop token wastes the overlapped row after it, and three rows are padded to four."""
    monkeypatch.setattr(CpuDevice, "graph_sizes", CudaDevice.graph_sizes)
    model = checkpoint(model_type)
    prompts = [prompt(length, seed) for seed in range(2) for length in (30, 1, 2, 17)]
    async with running(model, device=device, **SMALL) as engine:
        first = await engine.complete(prompts[:3], scored(9))
        stops = [result.token_ids[4] for result in first]
        stopped = await engine.complete(prompts, scored(9, stop_token_ids=stops))
    assert_exact(model, *first, *stopped)
    assert [result.finish_reason for result in stopped[:3]] == ["stop"] * 3


@pytest.mark.parametrize(
    ("model_type", "prefill", "decode"),
    cases(
        [(name, *sizes) for name in MODELS for sizes in [(1, 2), (2, 3)]]
        + [("qwen3_next", 4, 1), ("gemma4_text", 2, 1)],
        quick=[("qwen3_next", 1, 2)],
    ),
)
async def test_caches_are_handed_to_a_replica_of_another_size(device, model_type, prefill, decode):
    model = checkpoint(model_type)
    settings = {
        "prefill_replicas": 1,
        "decode_replicas": 1,
        "prefill_tensor_parallel_size": prefill,
        "tensor_parallel_size": decode,
        "micro_batching": "off",
    }
    prompts = [prompt(length) for length in (1, 16, 17, 70)]
    async with running(model, device=device, **settings, **SMALL) as engine:
        results = await engine.complete(prompts, scored(6))
        results += await engine.complete([prompt(70) + prompt(20)], scored(6))
        assert (await engine.stats()).handoffs == 5
    assert_exact(model, *results)


@each_model()
async def test_a_stream_outlives_its_shard(device, model_type):
    model = checkpoint(model_type)
    async with running(model, device=device, **SMALL) as engine:
        result = await across_a_kill(engine, engine.generate(prompt(45), scored(30)))
    assert len(result.token_ids) == 30
    assert_exact(model, result)


async def test_a_sequence_holds_no_more_pages_than_its_window(device):
    model = checkpoint("phi3")  # All its layers have a window.
    held = []
    async with running(model, device=device, max_num_batched_tokens=16) as engine:
        async for _ in engine.generate(prompt(300), greedy(60)):
            held.append((await engine.stats()).kv_tokens_held)
    assert WINDOW <= max(held) <= WINDOW + 2 * PAGE_SIZE


async def test_a_window_layers_pool_does_not_grow_with_the_context(device, pools):
    model = checkpoint("gemma3_text")
    settings = {"max_num_seqs": 1, "max_num_batched_tokens": 32, "device": device}
    for context in 256, 1024:
        async with running(model, kv_cache_tokens=context, **settings) as engine:
            result = await whole(engine.generate(prompt(context - 4), scored(4)))
        assert_exact(model, result)
    short, long = pools.values()
    growth = [round(long[index].nbytes / short[index].nbytes) for index in sorted(short)]
    assert growth == [1, 4, 1, 4]
