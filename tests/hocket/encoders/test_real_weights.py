"""In fp32 the published models give transformers' results: alone, and mixed, sharded and split."""

import asyncio

import numpy as np
import pytest
from PIL import Image, ImageDraw
from sentence_transformers import CrossEncoder, SentenceTransformer

from hocket import SamplingParams, TranscriptionParams
from tests.support import encoders, vision
from tests.support.engines import running, whole

pytestmark = [pytest.mark.exhaustive, pytest.mark.timeout(600)]

SHARDED = {"tensor_parallel_size": 2, "micro_batching": "on"}
TEXTS = [
    "The ferry leaves at seven.",
    "The ferry leaves at seven, unless there is fog. It carries 12 cars and the post. " * 7,
    "Tickets are sold on board, and most passengers buy coffee there.",
]


async def in_both_layouts(model, ask, items, **settings):
    """The first item alone on one shard, and then all of them together on two."""
    async with running(model, **settings) as engine:
        alone = await ask(engine, items[:1])
    async with running(model, **settings | SHARDED) as engine:
        mixed = await ask(engine, items)
        assert (await engine.stats()).split_steps > 0
    return zip([items[0], *items], alone + mixed, strict=True)


@pytest.mark.parametrize("model", ["google/flan-t5-small", "facebook/bart-large-cnn"])
async def test_text_to_text(model):
    def ask(engine, texts):
        return engine.complete(texts, SamplingParams(max_tokens=24, logprobs=3))

    for _, result in await in_both_layouts(model, ask, TEXTS):
        encoders.assert_generated(model, result, max_new_tokens=24)
    encoders.model.cache_clear()


async def test_t5_answers_under_a_regex_in_its_own_words():
    async with running("google/flan-t5-small") as engine:
        asked = "Is this review positive or negative? {}"
        prompts = [asked.format(text) for text in ("A wonderful film.", "A terrible, dull film.")]
        results = await engine.complete(prompts, SamplingParams(regex="positive|negative"))
    assert [(r.text, len(r.token_ids)) for r in results] == [("positive", 2), ("negative", 2)]


async def test_whisper():
    model = "openai/whisper-tiny"

    def ask(engine, sounds):
        return asyncio.gather(*(engine.transcribe(encoders.audio_file(each)) for each in sounds))

    sounds = [encoders.sound(seconds, seed) for seed, seconds in enumerate([3, 30, 0.5])]
    for samples, result in await in_both_layouts(model, ask, sounds, max_model_len=40):
        tokens = [token for token in result.segments[0].token_ids if token != 50257]
        expected = encoders.transcribed(model, samples, max_new_tokens=36)
        assert tokens == expected


async def test_whispers_timestamps():
    model = "openai/whisper-tiny"
    samples = encoders.sound(20, 1)
    params = TranscriptionParams(language="en", timestamps=True)
    async with running(model, max_model_len=40) as engine:
        result = await engine.transcribe(encoders.audio_file(samples), params)
    options = {"language": "en", "return_timestamps": True, "max_new_tokens": 37}
    expected = encoders.transcribed(model, samples, **options)
    tokens = result.segments[0].token_ids
    assert tokens == expected[: len(tokens)]
    assert result.segments[0].end == min((tokens[-1] - 50364) / 50, 20)


async def test_smolvlm():
    model = "HuggingFaceTB/SmolVLM-256M-Instruct"
    image = Image.new("RGB", (400, 100), "white")
    ImageDraw.Draw(image).ellipse((150, 10, 250, 90), "red")
    chats = [
        vision.asking(image, "Which colour is the circle?"),
        vision.asking("Describe this:", vision.picture(30, 300)),
        vision.asking("Say hello."),
    ]

    def ask(engine, chats):
        params = SamplingParams(max_tokens=8, temperature=0, logprobs=3)
        return asyncio.gather(*(whole(engine.chat(chat, params)) for chat in chats))

    results = list(await in_both_layouts(model, ask, chats))
    assert "red" in results[0][1].text.lower()
    for chat, result in results:
        vision.assert_exact(model, chat, result)


@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "paraphrase-multilingual-MiniLM-L12-v2"])
async def test_embeddings(name):
    model = f"sentence-transformers/{name}"
    reference = SentenceTransformer(model, device="cpu")

    def ask(engine, texts):
        return engine.embed(texts, truncate_prompt_tokens=-1)

    for text, vector in await in_both_layouts(model, ask, [*TEXTS, " " * 20000 + "late"]):
        expected = reference.encode(text, normalize_embeddings=True)
        np.testing.assert_allclose(vector, expected, atol=1e-5)


async def test_reranking():
    model = "cross-encoder/ms-marco-MiniLM-L6-v2"
    reference = CrossEncoder(model, device="cpu")
    query = "When does the ferry leave?"
    for text, score in await in_both_layouts(model, lambda e, texts: e.rerank(query, texts), TEXTS):
        assert score == pytest.approx(reference.predict((query, text)), abs=1e-4)
