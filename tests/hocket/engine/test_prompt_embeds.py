import pytest
import torch

from hocket import InvalidRequestError
from tests.support import reference
from tests.support.engines import across_a_kill, greedy, prompt, running, whole


def rows(count, seed=0):
    return torch.randn(count, 72, generator=torch.Generator().manual_seed(seed)) * 0.2


def expected(model, embeds, count):
    settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    return reference.model(model).generate(inputs_embeds=embeds[None], **settings)[0].tolist()


@pytest.mark.parametrize("shards", [1, 2])
async def test_they_are_chunked_split_and_cached_apart_from_all_else(llama, device, shards):
    first, zeros = rows(41), [0] * 41
    changed = first.clone()
    changed[20, 71] += 1
    settings = {"micro_batching": "on", "max_num_batched_tokens": 12, "device": device}
    async with running(llama, tensor_parallel_size=shards, **settings) as engine:
        reference.assert_greedy(llama, await whole(engine.generate(zeros, greedy(4))))
        for embeds, cached in (first, 0), (first, 32), (changed, 16), (rows(41, 1), 0):
            result = await whole(engine.generate(embeds, greedy(9)))
            assert result.token_ids == expected(llama, embeds, 9)
            assert (result.usage.prompt_tokens, result.usage.cached_tokens) == (41, cached)
        again = await whole(engine.generate(zeros, greedy(4)))
    reference.assert_greedy(llama, again)


async def test_they_survive_a_dead_shard(llama):
    async with running(llama) as engine:
        result = await across_a_kill(engine, engine.generate(rows(20), greedy(60)))
    assert result.token_ids == expected(llama, rows(20), 60)


async def test_other_forms_are_taken_and_bad_ones_named(llama):
    embeds = rows(5).bfloat16()
    async with running(llama) as engine:
        forms = [embeds, embeds[None], embeds.double().numpy(), torch.tensor(prompt(5))]
        *results, from_ids = await engine.complete(forms, greedy(3))
        for bad in (
            rows(0),
            rows(513),
            rows(2)[:, :9],
            rows(2)[0],
            rows(2) / 0,
            rows(4).view(2, 2, -1),
        ):
            with pytest.raises(InvalidRequestError, match=r"^prompt: "):
                await whole(engine.generate(bad, greedy(1)))
        with pytest.raises(InvalidRequestError, match=r"^prompt_logprobs: "):
            await whole(engine.generate(embeds, greedy(1, prompt_logprobs=0)))
    assert [result.token_ids for result in results] == [expected(llama, embeds.float(), 3)] * 3
    assert from_ids.prompt_token_ids == prompt(5)
