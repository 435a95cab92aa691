"""What an engine does beside generating from tokens works on hosted models too."""

import pytest

from tests.support import reference
from tests.support.comparison import SETTINGS, assert_exact, faults, scored
from tests.support.engines import cases, prompt, running, whole
from tests.support.tiny_models import MULTIMODAL_TYPES, checkpoint


@pytest.mark.parametrize("model_type", cases(["gemma3_text", "qwen3_next"], quick=["gemma3_text"]))
async def test_embeddings_and_prompt_embeddings(device, model_type):
    model = checkpoint(model_type)
    long = prompt(60)
    short = prompt(7)
    async with running(model, device=device, tensor_parallel_size=2, **SETTINGS) as engine:
        vectors = await engine.embed([long, short])
        embedded, plain = await engine.complete([reference.embeds(model, long), short], scored(8))
    assert vectors == [reference.embedding(model, long), reference.embedding(model, short)]
    embedded.prompt_token_ids = long
    assert_exact(model, embedded, plain)


@pytest.mark.parametrize(
    "model_type", cases(["qwen3_next", "gpt_oss", "gemma4", "nemotron_h"], quick=["gpt_oss"])
)
async def test_weights_are_updated_from_a_folder_and_from_a_trainers_tensors(device, model_type):
    old = checkpoint(model_type)
    new = checkpoint(model_type, seed=1)

    async def assert_serves(model):
        result = await whole(engine.generate(prompt(50), scored(4)))
        assert result.usage.cached_tokens == 0
        assert_exact(model, result)

    async with running(old, device=device, tensor_parallel_size=2, **SETTINGS) as engine:
        await assert_serves(old)
        await engine.update_weights(new)
        await assert_serves(new)
        await engine.update_weights(reference.model(old).state_dict())
        await assert_serves(old)


@pytest.mark.parametrize("model_type", cases(MULTIMODAL_TYPES, quick=["gemma3"]))
async def test_a_multimodal_checkpoint_serves_its_text_model(device, model_type):
    model = checkpoint(model_type)
    async with running(model, device=device, **SETTINGS) as engine:
        assert await faults(engine, model) == []
