import asyncio
import json

import pytest

from hocket import InvalidRequestError
from tests.support import checkpoints, reference
from tests.support.checkpoints import edited
from tests.support.engines import greedy, prompt, running

MODES = {"lasttoken": slice(-1, None), "mean_tokens": slice(None), "cls_token": slice(1)}


def with_pooling(llama, folder, mode, modules=("Transformer", "Pooling", "Normalize")):
    edited(llama, folder)
    (folder / "1_Pooling").mkdir()
    flags = {f"pooling_mode_{name}": name == mode for name in [*MODES, "max_tokens"]}
    (folder / "1_Pooling/config.json").write_text(json.dumps(flags))
    listed = [
        {"type": f"sentence_transformers.models.{m}", "path": f"{i}_{m}"}
        for i, m in enumerate(modules)
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    return str(folder)


@pytest.mark.parametrize("mode", [None, *MODES])
async def test_one_vector_chunked_cold_or_warm_alone_or_beside_generation(
    llama, tmp_path, device, mode
):
    model, rows = with_pooling(llama, tmp_path, mode) if mode else llama, MODES[mode or "lasttoken"]
    settings = {"max_num_batched_tokens": 32, "micro_batching": "on", "kv_cache_tokens": 400}
    async with running(
        model, device=device, tensor_parallel_size=2 if mode is None else 1, **settings
    ) as engine:
        vectors = [*await engine.embed([prompt(300)]), *await engine.embed([prompt(300)])]
        (result,), (short, batched) = await asyncio.gather(
            engine.complete([prompt(70)], greedy(40)), engine.embed([prompt(1), prompt(300)])
        )
    assert [*vectors, batched] == [reference.embedding(llama, prompt(300), rows)] * 3
    assert short == reference.embedding(llama, prompt(1))
    reference.assert_greedy(llama, result)


async def test_a_bare_decoder_embeds_but_does_not_generate(tiny, tmp_path):
    reference.model(tiny("mistral")).model.save_pretrained(tmp_path)
    checkpoints.byte_level().save(str(tmp_path / "tokenizer.json"))
    async with running(str(tmp_path)) as engine:
        assert await engine.embed([prompt(9)]) == [reference.embedding(tiny("mistral"), prompt(9))]
        with pytest.raises(InvalidRequestError, match="no output head"):
            await engine.complete(["text"])
