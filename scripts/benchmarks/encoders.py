"""Times models with encoders beside transformers and sentence-transformers, in paired turns.

    python scripts/bench.py encoders t5 whisper minilm rerank smolvlm [--dtype float32] [--turns 5]

Each workload is 64 distinct requests of mixed lengths, greedy, that end where the model ends them.
Both sides start from texts and files, in one dtype. The peer sorts its requests by length, and
uses the batch size that was its fastest in a first turn. Speech comes from espeak-ng.
"""

import argparse
import asyncio
import base64
import io
import random
import re
import subprocess
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import soundfile
import soxr
import torch
import transformers
from PIL import Image, ImageDraw
from transformers.image_utils import load_image

from benchmarks.harness import options
from benchmarks.harness.tables import print_header, print_row, speed_ratio
from benchmarks.harness.turns import take_turns, timed
from hocket import Client, Engine, EngineConfig, Result, SamplingParams

REPLY_TOKENS = 128
_QUESTIONS = [
    "What colours are there?",
    "How many shapes are there?",
    "Describe this picture.",
    "Describe this picture in detail, and say what it could be used for.",
]
_SIZES = [(640, 480), (480, 640), (1024, 768), (800, 450), (512, 512), (900, 300), (1200, 300)]


@dataclass(frozen=True)
class Workload:
    model: str
    requests: list[Any]  # shortest first
    ours: Callable[[Any, list[Any], str], Awaitable[list[Any]]]  # also given a new cache salt
    theirs: Callable[[list[Any]], list[Any]]  # one batch
    batch_sizes: tuple[int, ...]


def texts(count: int, fewest: int, most: int, seed: int) -> list[str]:
    """Runs of so many words of Python's manual."""
    words = re.findall(r"[A-Za-z]+[.,]?", " ".join(topics.values()))
    draw = random.Random(seed)
    sizes = sorted(draw.randint(fewest, most) for _ in range(count))
    starts = (draw.randrange(len(words) - most) for _ in sizes)
    return [" ".join(words[at : at + size]) for at, size in zip(starts, sizes, strict=True)]


def t5(count: int, dtype: torch.dtype, seed: int) -> Workload:
    name = "google/flan-t5-small"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=dtype)
    tasks = ["summarize: ", "translate English to German: "]
    prompts = [tasks[i % 2] + text for i, text in enumerate(texts(count, 10, 300, seed))]

    async def ours(engine: Any, prompts: list[str], salt: str) -> list[str]:
        params = SamplingParams(max_tokens=REPLY_TOKENS, temperature=0, cache_salt=salt)
        return [result.text for result in await engine.complete(prompts, params)]

    def theirs(prompts: list[str]) -> list[str]:
        inputs = tokenizer(prompts, padding=True, return_tensors="pt")
        made = model.generate(**inputs, max_new_tokens=REPLY_TOKENS)
        return tokenizer.batch_decode(made, skip_special_tokens=True)

    return Workload(name, prompts, ours, theirs, (8, 16, 32))


def whisper(count: int, dtype: torch.dtype, seed: int) -> Workload:
    name = "openai/whisper-tiny"
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=dtype)
    files = []
    with TemporaryDirectory() as folder:
        for text in texts(count, 5, 55, seed):
            speech = Path(folder, "speech.wav")
            subprocess.run(
                ["espeak-ng", "-v", "en-us", "-s", "150", "-w", speech, text], check=True
            )
            files.append(speech.read_bytes())

    async def ours(engine: Any, files: list[bytes], salt: str) -> list[str]:
        return [result.text for result in await asyncio.gather(*map(engine.transcribe, files))]

    def theirs(files: list[bytes]) -> list[str]:
        read = (soundfile.read(io.BytesIO(file), dtype="float32") for file in files)
        sounds = [soxr.resample(samples, rate, 16000) for samples, rate in read]
        features = processor(sounds, sampling_rate=16000, return_tensors="pt").input_features
        made = model.generate(features.to(dtype))
        return [text.strip() for text in processor.batch_decode(made, skip_special_tokens=True)]

    return Workload(name, sorted(files, key=len), ours, theirs, (2, 4, 16))


def minilm(count: int, dtype: torch.dtype, seed: int) -> Workload:
    from sentence_transformers import SentenceTransformer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = SentenceTransformer(name, device="cpu").to(dtype)

    async def ours(engine: Any, inputs: list[str], salt: str) -> list[Any]:
        return await engine.embed(inputs, truncate_prompt_tokens=-1)

    def theirs(inputs: list[str]) -> list[Any]:
        return list(model.encode(inputs, batch_size=len(inputs)))

    return Workload(name, texts(count, 5, 180, seed), ours, theirs, (2, 4, 8, 16, 32))


def rerank(count: int, dtype: torch.dtype, seed: int) -> Workload:
    from sentence_transformers import CrossEncoder

    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    model = CrossEncoder(name, device="cpu").to(dtype)
    query = "When is an exception raised by a with statement?"

    async def ours(engine: Any, documents: list[str], salt: str) -> list[float]:
        return await engine.rerank(query, documents)

    def theirs(documents: list[str]) -> list[float]:
        return list(model.predict([(query, each) for each in documents], batch_size=len(documents)))

    return Workload(name, texts(count, 20, 300, seed), ours, theirs, (2, 4, 8, 16, 32))


def _picture(draw: random.Random) -> str:
    """Shapes on a grainy ground, so that no two tiles are alike."""
    width, height = draw.choice(_SIZES)
    grain = np.random.default_rng(draw.getrandbits(32)).integers(225, 256, (height, width, 3))
    image = Image.fromarray(grain.astype(np.uint8))
    pen = ImageDraw.Draw(image)
    for _ in range(draw.randint(1, 5)):
        left = draw.randrange(width - 100)
        top = draw.randrange(height - 100)
        box = left, top, left + draw.randint(40, 100), top + draw.randint(40, 100)
        draw.choice([pen.ellipse, pen.rectangle])(box, draw.choice(["red", "blue", "green"]))
    file = io.BytesIO()
    image.save(file, "JPEG")
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def smolvlm(count: int, dtype: torch.dtype, seed: int) -> Workload:
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    processor = transformers.AutoProcessor.from_pretrained(name, padding_side="left")
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=dtype)
    draw = random.Random(seed)
    requests = [(_picture(draw), draw.choice(_QUESTIONS)) for _ in range(count)]

    def chat(image: dict[str, Any], question: str) -> list[dict[str, Any]]:
        return [{"role": "user", "content": [image, {"type": "text", "text": question}]}]

    async def ours(engine: Any, requests: list[tuple[str, str]], salt: str) -> list[str]:
        params = SamplingParams(max_tokens=REPLY_TOKENS, temperature=0, cache_salt=salt)
        chats = [chat({"type": "image_url", "image_url": url}, text) for url, text in requests]
        replies = (Result.collect(engine.chat(each, params)) for each in chats)
        return [result.text.strip() for result in await asyncio.gather(*replies)]

    def theirs(requests: list[tuple[str, str]]) -> list[str]:
        chats = [chat({"type": "image"}, text) for _, text in requests]
        inputs = processor(
            text=processor.apply_chat_template(chats, add_generation_prompt=True),
            images=[[load_image(url)] for url, _ in requests],
            padding=True,
            return_tensors="pt",
        )
        made = model.generate(**inputs, max_new_tokens=REPLY_TOKENS)[:, inputs.input_ids.shape[1] :]
        return [text.strip() for text in processor.batch_decode(made, skip_special_tokens=True)]

    def proportions(request: tuple[str, str]) -> float:
        size = load_image(request[0]).size
        return min(size) / max(size)

    return Workload(name, sorted(requests, key=proportions), ours, theirs, (1, 4, 8))


WORKLOADS = {each.__name__: each for each in (t5, whisper, minilm, rerank, smolvlm)}


async def by_peer(workload: Workload, requests: list[Any], size: int) -> list[Any]:
    batches = (requests[first : first + size] for first in range(0, len(requests), size))
    return [result for batch in batches for result in workload.theirs(batch)]


async def fastest_batch(workload: Workload, requests: list[Any]) -> int:
    sizes = workload.batch_sizes
    seconds = {size: (await timed(by_peer(workload, requests, size)))[0] for size in sizes}
    return min(sizes, key=seconds.get)


def agreement(ours: list[Any], theirs: list[Any]) -> str:
    if isinstance(ours[0], str):
        return f"{sum(map(str.__eq__, ours, theirs))} of {len(ours)} texts equal"
    return f"largest difference {np.abs(np.array(ours) - np.array(theirs)).max():.1e}"


async def compare(name: str, arguments: argparse.Namespace) -> None:
    dtype = arguments.dtype
    workload = WORKLOADS[name](arguments.requests, getattr(torch, dtype), arguments.seed)
    requests = workload.requests
    # No input repeats within a turn, and audio has no salt to keep one turn from the next.
    config = EngineConfig(workload.model, dtype=dtype, enable_prefix_caching=name != "whisper")
    async with AsyncExitStack() as stack:
        engine = await stack.enter_async_context(
            Client(arguments.url) if arguments.url else Engine(config)
        )
        await workload.ours(engine, requests[:2], "warm-up")
        workload.theirs(requests[:1])
        trial = requests[:: arguments.trial_stride]
        size = arguments.batch_size or await fastest_batch(workload, trial)
        trials = {
            "ours": lambda seed: timed(workload.ours(engine, requests, str(seed))),
            "theirs": lambda seed: timed(by_peer(workload, requests, size)),
        }
        turns = await take_turns(trials, arguments.turns)
    our_seconds, ours = zip(*turns["ours"], strict=True)
    their_seconds, theirs = zip(*turns["theirs"], strict=True)
    medians = f"{median(our_seconds):.3f}", f"{median(their_seconds):.3f}"
    ratio = speed_ratio(our_seconds, their_seconds)
    print_row(name, dtype, *medians, size, ratio, agreement(ours[-1], theirs[-1]))


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--requests", type=int, default=64)
    options.add_turns(parser, 5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--batch-size", type=int, help="the peer's; by default its fastest")
    parser.add_argument(
        "--trial-stride", type=int, default=1, help="find that on every nth request"
    )
    parser.add_argument("--url", help="a running server of the model, in place of an Engine")


async def run(arguments: argparse.Namespace) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print_header(["Model", "`dtype`"], ["Hocket, s", "Peer, s", "Its batch", "Ratio", "Agreement"])
    for name in arguments.workloads:
        await compare(name, arguments)
