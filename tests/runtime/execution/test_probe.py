"""A sound model passes the probe. One whose results depend on the batching is refused."""

import pytest
import torch
from msgspec.structs import replace

from hocket import CheckpointError
from hocket.models.native.decoder import Decoder
from hocket.models.native.spec import ModelSpec
from tests.support.checkpoints import edited
from tests.support.engines import greedy, prompt, running
from tests.support.rewrites import with_tensors


@pytest.fixture
def spoil(monkeypatch):
    """Native models are probed, and their results pass through `fault(hidden, batch, model)`."""
    describe = ModelSpec.info
    forward = Decoder.forward
    monkeypatch.setattr(ModelSpec, "info", lambda spec: replace(describe(spec), needs_probe=True))

    def install(fault):
        async def spoilt(model, batch, collectives):
            model.last_batch = batch
            return fault(await forward(model, batch, collectives), batch, model)

        monkeypatch.setattr(Decoder, "forward", spoilt)

    return install


def scaled(hidden, rows, by=1.002):
    return torch.where(torch.as_tensor(rows).view(-1, 1), by * hidden, hidden)


def after_another(batch):
    return batch.slots != batch.slots[0]


FAULTS = {
    "shares its step": lambda x, batch, _: scaled(x, after_another(batch) & (batch.positions == 0)),
    "in chunks": lambda x, batch, _: scaled(x, len(batch) == 1),
    "two micro-batches": lambda x, batch, model: scaled(x, model.last_batch is not batch),
    "one at a time": lambda x, batch, _: scaled(x, len(batch.layers) == 1),
    "NaN": lambda x, *_: x / 0,
    "fails with ZeroDivisionError": lambda *_: 1 / 0,
}


@pytest.mark.parametrize("reason", FAULTS)
async def test_a_small_fault_of_one_row_is_refused_with_its_reason(llama, spoil, reason):
    spoil(FAULTS[reason])
    with pytest.raises(CheckpointError, match=reason):
        async with running(llama, micro_batching="on"):
            pass


@pytest.mark.parametrize("method", ["forward", "logits"])
async def test_batch_invariant_is_refused_if_only_the_last_bits_change(llama, monkeypatch, method):
    sound = getattr(Decoder, method)

    async def spoilt(model, given, collectives):
        return scaled(await sound(model, given, collectives), len(given) == 1, by=1 + 2**-20)

    monkeypatch.setattr(Decoder, method, spoilt)
    with pytest.raises(CheckpointError, match="batch_invariant cannot be kept"):
        async with running(llama, batch_invariant=True):
            pass


async def test_all_ranks_refuse_a_fault_of_one_rank_of_a_later_stage(llama, spoil):
    later = {}

    def fault(hidden, batch, model):
        return scaled(hidden, batch.layers.start > 0 and later.setdefault(0, model) is model)

    spoil(fault)
    with pytest.raises(CheckpointError, match="from one shard to another"):
        async with running(llama, tensor_parallel_size=2, pipeline_parallel_size=2):
            pass


async def test_a_difference_on_one_prompt_alone_is_taken_for_rounding(llama, spoil):
    flips = [True]
    spoil(lambda x, batch, _: scaled(x, len(batch) == 1 and bool(flips) and flips.pop()))
    async with running(llama):
        assert not flips


async def test_in_16_bits_a_few_rows_may_differ_but_not_most(tiny, spoil):
    rows = [5]
    spoil(lambda x, batch, _: scaled(x, after_another(batch) & (batch.positions < rows[0]), by=2))
    async with running(tiny("mixtral"), dtype="bfloat16"):
        rows[0] = 30
    with pytest.raises(CheckpointError, match="shares its step"):
        async with running(tiny("mixtral"), dtype="bfloat16"):
            pass


async def test_in_16_bits_a_fault_of_single_rows_is_not_taken_for_rounding(tiny, spoil):
    spoil(lambda x, batch, _: scaled(x, len(batch) == 1, by=2))
    with pytest.raises(CheckpointError, match="computed alone"):
        async with running(tiny("mixtral"), dtype="bfloat16"):
            pass


async def test_in_16_bits_a_slight_leak_between_sequences_is_refused(llama, spoil):
    spoil(lambda x, *_: x + 0.01 * x.roll(1, 0))
    with pytest.raises(CheckpointError, match="tokens of another prompt"):
        async with running(llama, dtype="bfloat16"):
            pass


@pytest.mark.parametrize(
    "settings",
    [
        {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "micro_batching": "off"},
        {"load_format": "dummy", "max_num_seqs": 1, "max_model_len": 4, "micro_batching": "on"},
    ],
)
@pytest.mark.usefixtures("spoil")
async def test_a_sound_model_passes(tiny, device, settings):
    async with running(tiny("deepseek"), device=device, **settings) as engine:
        (result,) = await engine.complete([prompt(2)], greedy(2))
    assert len(result.token_ids) == 2


@pytest.mark.exhaustive
async def test_a_refusal_reaches_the_caller_through_ray(shared_ray, llama, tmp_path):
    overflowing = edited(llama, tmp_path)
    with_tensors(overflowing, lambda stored: stored["model.norm.weight"].fill_(3e38))
    settings = {"executor": "ray", "model_impl": "transformers", "pipeline_parallel_size": 2}
    with pytest.raises(CheckpointError, match="NaN or infinite"):
        async with running(overflowing, **settings):
            pass
