"""How long one-token requests wait behind a big one, through `hocket serve`, and its throughput.

It speaks only HTTP, so `--tree` may name a checkout of any version.
"""

import argparse
import asyncio
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import aiohttp

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_AFTER_SECONDS = 1, 2.5, 4

draw = random.Random(0)


def text(tokens: int) -> list[int]:
    return draw.choices(range(100, 10_000), k=tokens)


@contextmanager
def server(tree: Path, model: str, flags: list[str]) -> Iterator[str]:
    command = [sys.executable, "-m", "hocket", "serve", model, "--port", "0", *flags]
    environment = os.environ | {"PYTHONPATH": str(tree), "RAY_ADDRESS": "local"}
    with (
        tempfile.NamedTemporaryFile("w") as file,
        subprocess.Popen(command, cwd=tree, env=environment, stdout=file, stderr=file) as process,
    ):
        log = Path(file.name)
        try:
            while not (found := re.search(r"Serving .* at (\S+)\n", log.read_text())):
                if process.poll() is not None:
                    raise SystemExit(log.read_text())
                time.sleep(0.2)
            yield found[1]
        finally:
            process.terminate()


async def complete(
    session: aiohttp.ClientSession, delay: float = 0, **body: Any
) -> tuple[float, int]:
    """The seconds that it took, and its tokens."""
    await asyncio.sleep(delay)
    began = time.perf_counter()
    async with session.post("/v1/completions", json={"ignore_eos": True, **body}) as reply:
        if not reply.ok:
            raise RuntimeError(await reply.text())
        usage = (await reply.json())["usage"]
    return time.perf_counter() - began, usage["total_tokens"]


async def measure(url: str, model: str) -> None:
    big_requests: dict[str, dict[str, Any]] = {
        "512 replies of 32 tokens": {
            "prompt": [text(8) for _ in range(4)],
            "n": 128,
            "max_tokens": 32,
            "seed": 0,
        },
        "16 prompts of 1,024 tokens": {"prompt": [text(1024) for _ in range(16)], "max_tokens": 1},
    }
    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout()) as session:
        await complete(session, model=model, prompt=[text(300), text(300)], n=128, max_tokens=3)
        print("| Big request | Its time, s | Its tokens/s | Small ones' waits, s | Longest |")
        print("|---|--:|--:|--:|--:|")
        for name, body in big_requests.items():
            small = [
                complete(session, delay, model=model, prompt=text(8), max_tokens=1)
                for delay in SMALL_AFTER_SECONDS
            ]
            big = complete(session, model=model, **body)
            (seconds, tokens), *answers = await asyncio.gather(big, *small)
            waits = [wait for wait, _ in answers]
            listed = ", ".join(f"{wait:.2f}" for wait in waits)
            share = max(waits) / seconds
            print(f"| {name} | {seconds:.1f} | {tokens / seconds:.0f} | {listed} | {share:.1%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("--tree", type=Path, default=Path(__file__).parent.parent)
    parser.add_argument("--model", default=MODEL)
    args, flags = parser.parse_known_args()
    with server(args.tree.resolve(), args.model, flags) as url:
        asyncio.run(measure(url, args.model))


if __name__ == "__main__":
    main()
