"""Chats with images give transformers' results, however their steps are cut."""

import asyncio
import json
import random
from pathlib import Path

import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

from hocket import InvalidRequestError
from tests.support import reference, vision
from tests.support.checkpoints import edited
from tests.support.engines import across_a_kill, cases, running, whole
from tests.support.vision import asking, assert_exact, file_of, picture, scored

SMALL = {"max_model_len": 512, "max_num_seqs": 4}
LAYOUTS = {
    "whole": {},
    "chunked": {"max_num_batched_tokens": 11},
    "split": {"tensor_parallel_size": 2, "micro_batching": "on", "max_num_batched_tokens": 150},
    "stages": {
        "pipeline_parallel_size": 2,
        "micro_batching": "on",
        "micro_batching_layers": (1, 3),
    },
    "hand-off": {"prefill_replicas": 1, "decode_replicas": 1, "speculative_model": "ngram"},
    "hosted": {"model_impl": "transformers", "enforce_eager": True},
}
CHATS = [
    asking(picture(), "What is this?"),
    asking("Which is older, ", picture(20, 70, 1), " or", " ", picture(33, 33, 2), picture(), "?"),
    [{"role": "user", "content": "No picture at all."}],
    [
        *asking(picture(seed=3), "Look."),
        {"role": "assistant", "content": "I do."},
        *asking("And now?", picture(70, 20, 4)),
    ],
]
QUICK = [("idefics3", "chunked"), ("qwen3_vl", "stages")]


async def answered(engine, folder, chats, params):
    results = await asyncio.gather(*(whole(engine.chat(chat, params)) for chat in chats))
    for chat, result in zip(chats, results, strict=True):
        assert_exact(folder, chat, result)
    return results


@pytest.mark.parametrize(
    ("model_type", "layout"),
    cases([(name, layout) for name in vision.TYPES for layout in LAYOUTS], quick=QUICK),
)
async def test_alone_and_in_a_mixed_batch(model_type, layout, device):
    folder = vision.checkpoint(model_type)
    async with running(folder, device=device, **SMALL | LAYOUTS[layout]) as engine:
        await answered(engine, folder, CHATS[:1], scored(6, prompt_logprobs=1))
        await answered(engine, folder, CHATS, scored(24))
        stats = await engine.stats()
    assert (stats.split_steps > 0) == ("micro_batching" in LAYOUTS[layout])
    assert (stats.handoffs > 0) == (layout == "hand-off")


@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", vision.EXPERT_TYPES)
async def test_attention_ranks_take_different_images(model_type):
    folder = vision.checkpoint(model_type)
    async with running(folder, data_parallel_size=2, micro_batching="on", **SMALL) as engine:
        await answered(engine, folder, CHATS, scored(8))


@pytest.mark.parametrize("model_type", cases(vision.TYPES, quick=["qwen3_5"]))
async def test_an_image_is_encoded_once_and_known_by_its_content(model_type):
    folder = vision.checkpoint(model_type)
    async with running(folder, **SMALL) as engine:

        async def ask(*parts, **params):
            before = (await engine.stats()).encodings
            (result,) = await answered(engine, folder, [asking(*parts)], scored(4, **params))
            return (await engine.stats()).encodings - before, result

        encodings, first = await ask(picture(), "A question that fills a page or two?")
        assert encodings > 0
        # The same text with another picture of that size
        again, other = await ask(picture(seed=1), "A question that fills a page or two?")
        assert (again, other.prompt_token_ids) == (encodings, first.prompt_token_ids)
        assert other.logprobs != first.logprobs
        again, second = await ask(picture(), "A question that fills a page or two? And why?")
        assert again == 0 and second.usage.cached_tokens > 0
        again, moved = await ask("First some words.", file_of(picture(), "BMP"), "And?")
        assert (again, moved.usage.cached_tokens) == (0, 0)
        again, _ = await ask(picture(), "Another tenant's", cache_salt="b")
        assert again == encodings


async def test_files_are_read_as_transformers_loads_them():
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned by a quarter
    clear = picture().convert("RGBA")
    clear.putalpha(picture(seed=5).convert("L"))
    files = [
        file_of(picture(), "JPEG", exif=exif),
        file_of(picture().convert("CMYK"), "JPEG"),
        file_of(clear),
        file_of(clear, "WEBP"),
        file_of(picture().convert("L").convert("I;16")),
        file_of(picture().convert("P"), "GIF"),
        file_of(picture(1, 1)),
        file_of(picture(3, 1)),
        file_of(picture(200, 3), "TIFF"),
    ]
    folder = vision.checkpoint("idefics3")
    async with running(folder, **SMALL) as engine:
        await answered(engine, folder, [asking(file, "?") for file in files], scored(2))


@pytest.mark.parametrize("model_type", cases(vision.TYPES, quick=["qwen2_5_vl"]))
async def test_a_stream_outlives_its_replica(model_type):
    folder = vision.checkpoint(model_type)
    async with running(folder, replicas=2, **SMALL) as engine:
        result = await across_a_kill(engine, engine.chat(CHATS[1], scored(100)))
    assert_exact(folder, CHATS[1], result)


@pytest.mark.parametrize(
    ("model_type", "seed"),
    cases([(name, seed) for name in vision.TYPES for seed in range(3)], quick=[("gemma3", 0)]),
)
async def test_random_chats_under_random_settings(model_type, seed, monkeypatch, random_drafts):
    """The pool is too small for them all, and the shards keep hardly more than one image."""
    monkeypatch.setattr("hocket.runtime.settings._IMAGE_VALUES", 40 * 64)
    draw = random.Random(f"{model_type} {seed}")
    settings = {
        "tensor_parallel_size": draw.choice([1, 2]),
        "pipeline_parallel_size": draw.choice([1, 1, 2]),
        "micro_batching": draw.choice(["on", "off"]),
        "speculative_model": draw.choice([None, "ngram", vision.checkpoint(model_type, 1)]),
        "max_num_batched_tokens": draw.choice([7, 40, 200]),
        "overlap_scheduling": draw.random() < 0.75,
        "kv_cache_tokens": 464,
    }

    def parts():
        for _ in range(draw.randint(1, 2)):
            yield "word " * draw.randrange(5)
            yield picture(draw.choice([16, 50]), 24, draw.randrange(2))

    folder = vision.checkpoint(model_type)
    async with running(folder, **settings) as engine:
        chats = [asking(*parts()) for _ in range(8)]
        await answered(engine, folder, chats, scored(120))
        if model_type == "qwen3_5":  # A hybrid has states for only a few sequences at once.
            return
        # The order in which their images are decoded decides which chats meet in the pool.
        for _ in range(5):
            if not (await engine.stats()).preemptions:
                draw.shuffle(chats)
                await answered(engine, folder, chats, scored(120))
        assert (await engine.stats()).preemptions > 0


async def test_an_update_changes_the_tower_and_voids_what_it_encoded():
    folder = vision.checkpoint("idefics3")
    retrained = vision.checkpoint("idefics3", 1)
    async with running(folder, **SMALL) as engine:
        await answered(engine, folder, CHATS[:1], scored(3))
        await engine.update_weights(retrained)
        await answered(engine, retrained, CHATS[:1], scored(3))
        await engine.update_weights(reference.model(folder).state_dict())
        await answered(engine, folder, CHATS[:1], scored(3))


@pytest.mark.parametrize("lacking", ["processor", "tower", "permission", "sound processor"])
async def test_without_images_a_checkpoint_still_serves_text(lacking, tmp_path):
    whole_folder = vision.checkpoint("idefics3")
    folder = Path(edited(whole_folder, tmp_path))
    settings = {"limit_mm_per_prompt": {"image": 0}} if lacking == "permission" else {}
    if lacking == "processor":
        (folder / "preprocessor_config.json").unlink()
        (folder / "processor_config.json").unlink()
    if lacking == "sound processor":
        (folder / "preprocessor_config.json").write_text(json.dumps({"size": "large"}))
    if lacking == "tower":
        tensors = load_file(folder / "model.safetensors")
        text = {name: each for name, each in tensors.items() if "text" in name or "lm_" in name}
        save_file(text, folder / "model.safetensors")
    causes = {"processor": "preprocessor_config", "tower": "no weights", "permission": "limit_mm"}
    async with running(str(folder), **SMALL | settings) as engine:
        await answered(engine, whole_folder, CHATS[2:3], scored(3))
        with pytest.raises(InvalidRequestError, match=causes.get(lacking, "does not load")):
            await whole(engine.chat(CHATS[0], scored(3)))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": "bfloat16"},
        {"quantization": "int8"},
        {"kv_cache_dtype": "fp8"},
        {"double_sparsity": {"channels": 8, "tokens": 256}},
    ],
)
async def test_approximate_settings_stay_near(settings):
    folder = vision.checkpoint("idefics3")
    async with running(folder, **SMALL | settings) as engine:
        assert_exact(folder, CHATS[0], await whole(engine.chat(CHATS[0], scored(1))), 0.5)


async def test_a_processors_files_as_windows_saves_them(tmp_path):
    folder = vision.checkpoint("idefics3")
    saved = Path(edited(folder, tmp_path))
    for name in "preprocessor_config.json", "processor_config.json", "chat_template.json":
        text = (saved / name).read_text()
        (saved / name).write_text(text + "\n\n", "utf-8-sig", newline="\r\n")
    async with running(str(saved), **SMALL) as engine:
        await answered(engine, folder, CHATS[:1], scored(1))


async def test_the_processor_takes_the_servers_options():
    folder = vision.checkpoint("idefics3")
    options = {"do_image_splitting": False}
    async with running(folder, mm_processor_kwargs=options, **SMALL) as engine:
        result = await whole(engine.chat(CHATS[0], scored(1)))
    assert result.prompt_token_ids.count(258) == 16
    with pytest.raises(ValueError, match=r"mm_processor_kwargs: .* no option 'max_pixel'"):
        async with running(folder, mm_processor_kwargs={"max_pixel": 9}, **SMALL):
            pass


@pytest.mark.exhaustive
async def test_images_may_come_resized_already():
    options = {"do_resize": False}
    async with running(vision.checkpoint("qwen2_vl"), mm_processor_kwargs=options) as engine:
        result = await whole(engine.chat(asking(picture(80, 64)), scored(1)))
    assert result.prompt_token_ids.count(258) == 80
