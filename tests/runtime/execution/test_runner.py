import pytest

from hocket.models.layers import Mlp
from hocket.runtime.messages import Admission, Sampling, Scoring, Step
from tests.support import reference
from tests.support.engines import prompt
from tests.support.runners import run, runner_for

SCORED = Sampling(logprobs=0)


def values(entries):
    return [entry.logprob for entry in entries]


@pytest.mark.parametrize("split", range(9))
async def test_nine_new_tokens_after_32_cached_may_be_cut_anywhere(llama, device, split):
    runner, tokens = runner_for(llama, 3, device), prompt(41)
    pages = [(0, 0, index, index + 1) for index in range(3)]
    await run(runner, Step(0, [Admission(0, tokens, 0, 41, SCORED)], pages, [0], [32]))
    step = Step(1, [], [], [0], [9], [0], [Scoring(0, 8, 0, 33, 0)], 41, split)
    result = await run(runner, step)
    expected = reference.logits(llama, tokens).log_softmax(1)
    wanted = expected[range(32, 41), tokens[33:] + result.tokens].tolist()
    assert values([*result.scored, result.logprobs[0]]) == pytest.approx(wanted, abs=1e-4)
    assert result.tokens == [expected[40].argmax()]


@pytest.mark.parametrize(("split", "last_layers_rows"), [(0, [3]), (4, [1, 3]), (11, [2, 2])])
async def test_the_last_mlp_leaves_out_rows_that_are_not_sampled(
    llama, device, monkeypatch, split, last_layers_rows
):
    runner = runner_for(llama, 3, device)
    prompts = [prompt(7, 0), prompt(6, 1), prompt(9, 2)]
    admissions = [Admission(slot, ids, 0, len(ids), SCORED) for slot, ids in enumerate(prompts)]
    pages = [(0, slot, 0, slot + 1) for slot in range(3)]
    rows = []
    call = Mlp.__call__
    monkeypatch.setattr(
        Mlp, "__call__", lambda mlp, x, *rest: rows.append(len(x)) or call(mlp, x, *rest)
    )
    first = await run(runner, Step(0, admissions, pages, [0, 1, 2], [7, 6, 5], [0, 1], split=split))
    assert rows[-len(last_layers_rows) :] == last_layers_rows
    second = await run(runner, Step(1, [], [], [2], [4], [0]))
    best = [reference.logits(llama, ids)[-1].log_softmax(0).max().item() for ids in prompts]
    entries = [*first.logprobs.values(), *second.logprobs.values()]
    assert values(entries) == pytest.approx(best, abs=1e-4)


@pytest.mark.parametrize(("rows", "split"), [(1, 0), (5, 0), (2, 1), (3, 1), (5, 2), (8, 4)])
async def test_a_padded_graph_equals_eager_and_writes_only_the_padding_page(
    llama, device, rows, split
):
    results, pools = [], []
    for graphs in (False, True):
        runner = runner_for(llama, rows, device, graphs, micro_batching="on" if split else "off")
        with runner._device.scope():
            runner.store.pools[0].tensor.zero_()
        slots = list(range(rows))
        admissions = [Admission(slot, prompt(3, slot), 0, 3, SCORED) for slot in slots]
        pages = [(0, slot, 0, slot + 1) for slot in slots]  # up to the pool's last page
        await run(runner, Step(0, admissions, pages, slots, [3] * rows, slots))
        if graphs:
            runner.model._run = None  # Only a graph can run the next steps.
        # All are launched before any is read: a replay must not overwrite the last one's result.
        steps = [Step(n, [], [], slots, [1] * rows, slots, split=split) for n in (1, 2, 3)]
        launched = [await runner.launch(step) for step in steps]
        await launched[-1].arrived
        results.append([each.result() for each in launched])
        pools.append(runner.store.pools[0].tensor[:, :, 1:].cpu())
    for eager, replayed in zip(*results, strict=True):
        assert replayed.tokens == eager.tokens
        assert values(replayed.logprobs.values()) == pytest.approx(
            values(eager.logprobs.values()), abs=1e-4
        )
    assert pools[1].allclose(pools[0], atol=1e-4)
