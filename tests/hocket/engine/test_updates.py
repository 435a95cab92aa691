import asyncio
import shutil

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from hocket import InvalidRequestError, OverloadedError
from hocket.models.weights import buckets
from hocket.models.weights.update import Update
from hocket.runtime.devices.device import CpuDevice, CudaDevice
from tests.support import checkpoints, reference, tiny_models
from tests.support.checkpoints import edited
from tests.support.engines import cases, greedy, kill, prompt, running, stats_when, whole


async def ask(engine, max_tokens=6):
    return await whole(engine.generate(prompt(40), greedy(max_tokens, logprobs=0)))


@pytest.mark.parametrize(("shards", "stages"), [(1, 1), (2, 1), (1, 2)])
async def test_open_requests_finish_on_the_old_weights_and_no_old_kv_is_reused(
    llama, retrained, device, monkeypatch, shards, stages
):
    monkeypatch.setattr(CpuDevice, "graph_sizes", CudaDevice.graph_sizes)
    sizes = {"tensor_parallel_size": shards, "pipeline_parallel_size": stages, "max_num_seqs": 6}
    async with running(llama, device=device, **sizes) as engine:
        old = [asyncio.create_task(ask(engine, 60)) for _ in range(8)]
        await stats_when(engine, lambda stats: stats.running)
        update, meanwhile = asyncio.create_task(engine.update_weights(retrained)), []
        while not update.done():
            meanwhile.append(asyncio.create_task(ask(engine)))
            await asyncio.sleep(0.02)
        results = await asyncio.gather(*old, *meanwhile, ask(engine))
        assert await update == 1 == (await engine.stats()).weights_version
        assert (await engine.stats()).weights_pause_seconds > 0
    assert [result.weights_version for result in results[:8]] == [0] * 8
    assert next(r for r in results if r.weights_version).usage.cached_tokens == 0
    for result in results:
        reference.assert_greedy([llama, retrained][result.weights_version], result)


async def test_the_same_path_may_be_rewritten(llama, retrained, tmp_path):
    async with running(edited(llama, tmp_path)) as engine:
        for version, source in enumerate([retrained, llama], 1):
            shutil.copy(f"{source}/model.safetensors", tmp_path)
            assert await engine.update_weights(tmp_path) == version
            reference.assert_greedy(source, await ask(engine))


@pytest.mark.parametrize(
    ("name", "shards"), [("llama", 1), ("llama3", 3), ("mixtral", 1), ("deepseek", 2)]
)
async def test_named_tensors_travel_in_bounded_buckets_and_are_written_in_place(
    tiny, tmp_path, device, monkeypatch, name, shards
):
    new, sizes, add = checkpoints.make(name, tmp_path, seed=1), [], Update.add
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 20_000)
    monkeypatch.setattr(
        Update, "add", lambda u, b, k: sizes.append(sum(len(p.data) for p in b)) or add(u, b, k)
    )
    async with running(tiny(name), device=device, tensor_parallel_size=shards) as engine:
        await ask(engine)
        await engine.update_weights(iter(reference.model(new).state_dict().items()))
        reference.assert_greedy(new, await ask(engine))
        assert len(sizes) > 10 and max(sizes) <= 20_000

        await engine.update_weights({"model.norm.weight": torch.zeros(72, dtype=torch.bfloat16)})
        assert (await ask(engine)).logprobs[0].logprob == pytest.approx(-torch.tensor(258).log())


async def test_a_refused_update_leaves_the_old_weights(llama, retrained, tiny, tmp_path):
    good = reference.model(retrained).state_dict()
    misshapen = edited(retrained, tmp_path / "misshapen")
    stored = load_file(f"{retrained}/model.safetensors") | {"model.norm.weight": torch.ones(7)}
    save_file(stored, f"{misshapen}/model.safetensors")
    refused = [
        (misshapen, r"model\.norm\.weight has shape"),
        (edited(retrained, tmp_path / "eps", rms_norm_eps=0.1), "rms_norm_eps"),
        (tmp_path / "nowhere", "neither a folder"),
        (good | {"model.norm.weight": torch.ones(7)}, "has shape"),
        (good | {"other.norm.weight": torch.ones(72)}, "no tensor other"),
        (good | {"model.norm.weight": torch.ones(72).char()}, "int8"),
        (good | {"lm_head.weight": good["lm_head.weight"] * 2}, "tied"),
        ([*good.items(), *good.items()], "twice"),
        ([*good.items(), "junk"], "pairs"),
        ([], "no tensors"),
        (7, "pairs"),
    ]
    async with running(llama, tensor_parallel_size=2) as engine:
        for source, message in refused:
            with pytest.raises(InvalidRequestError, match=message):
                await engine.update_weights(source)
        result = await ask(engine)
        assert await engine.update_weights(good) == 1
    assert result.weights_version == 0
    reference.assert_greedy(llama, result)


async def test_giving_up_on_an_update_lets_held_requests_go_on(llama, retrained, tmp_path):
    async with running(edited(llama, tmp_path, max_position_embeddings=30_000)) as engine:
        endless = engine.generate([5], greedy(29_000))
        await anext(endless)
        update = asyncio.create_task(engine.update_weights(retrained))
        await asyncio.sleep(0.2)
        held = asyncio.create_task(ask(engine))
        await stats_when(engine, lambda stats: stats.waiting)
        update.cancel()
        reference.assert_greedy(llama, await held)
        await endless.aclose()


async def test_weights_that_are_half_written_never_serve(llama, retrained, monkeypatch):
    monkeypatch.setattr(Update, "write", lambda _: 1 / 0)
    async with running(llama) as engine:
        assert await engine.update_weights(retrained) == 1
        reference.assert_greedy(retrained, await ask(engine))  # on a replacement


async def test_a_full_queue_refuses_streams_but_complete_waits(llama):
    async with running(llama, max_num_seqs=1, max_waiting_seqs=1) as engine:
        endings = await asyncio.gather(*(ask(engine) for _ in range(3)), return_exceptions=True)
        assert [isinstance(ending, OverloadedError) for ending in endings] == [False, False, True]
        assert len(await engine.complete([[5]] * 9, greedy(2))) == 9


@pytest.mark.parametrize(
    ("model_type", "sizes"),
    cases(
        [
            ("glm4_moe", {"tensor_parallel_size": 2}),
            ("gemma3", {"pipeline_parallel_size": 2}),
            ("nemotron_h", {"tensor_parallel_size": 2}),
            ("gpt2", {"tensor_parallel_size": 2}),
            ("llava", {}),
        ],
        quick=[("glm4_moe", {"tensor_parallel_size": 2})],
    ),
)
async def test_any_model_takes_a_checkpoint_a_state_dict_or_its_stored_tensors(model_type, sizes):
    old = tiny_models.checkpoint(model_type)
    new = tiny_models.checkpoint(model_type, seed=1)
    async with running(old, **sizes) as engine:
        await engine.update_weights(new)
        reference.assert_greedy(new, await ask(engine))
        await engine.update_weights(reference.model(old).state_dict())
        reference.assert_greedy(old, await ask(engine))
        await engine.update_weights(load_file(f"{new}/model.safetensors"))
        reference.assert_greedy(new, await ask(engine))
        kill(engine)
        reference.assert_greedy(new, await ask(engine))


async def test_a_hosted_models_config_may_be_saved_again_but_not_changed(tmp_path):
    model = tiny_models.checkpoint("gpt2")
    published = edited(model, tmp_path / "published", drop=["scale_attn_weights"], n_ctx=7)
    overrides = {"layer_norm_epsilon": 0.01}
    async with running(published, hf_overrides=overrides) as engine:
        assert await engine.update_weights(edited(model, tmp_path / "same", use_cache=False)) == 1
        with pytest.raises(InvalidRequestError, match="scale_attn_weights False, not True"):
            await engine.update_weights(edited(model, tmp_path / "new", scale_attn_weights=False))


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


async def test_a_trainers_wrapped_names_and_sharded_tensors_are_loaded(
    llama, retrained, process_group
):
    from torch.distributed._shard.api import _shard_tensor
    from torch.distributed._shard.sharding_spec import ChunkShardingSpec
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (1,))
    distributed = {
        f"module._orig_mod.{name}": distribute_tensor(tensor, mesh, [Shard(0)])
        for name, tensor in reference.model(retrained).state_dict().items()
    }
    chunks = ChunkShardingSpec(0, ["rank:0/cpu"])
    sharded = {
        name.replace(".mlp.", "._fsdp_wrapped_module.mlp."): _shard_tensor(tensor, chunks)
        for name, tensor in reference.model(llama).state_dict().items()
    }
    async with running(llama) as engine:
        await engine.update_weights(distributed)
        reference.assert_greedy(retrained, await ask(engine))
        await engine.update_weights(sharded)
        reference.assert_greedy(llama, await ask(engine))
