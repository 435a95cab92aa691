"""Runs a workload against anything that streams, and checks the replies that it times."""

import statistics
import time
from collections import deque
from collections.abc import AsyncIterator, Callable

import msgspec

from hocket.actors.tasks import together
from hocket.bench.workloads import Workload
from hocket.outputs import Chunk
from hocket.params import SamplingParams
from hocket.runtime.errors import EngineError

Generate = Callable[[list[int], SamplingParams], AsyncIterator[Chunk]]
Encode = Callable[[str], list[int]]


class Measurement(msgspec.Struct):
    tokens_per_second: float
    seconds: float
    first_token_ms: float  # medians over the requests
    between_tokens_ms: float


async def warm_up(generate: Generate, workload: Workload, vocab_size: int) -> None:
    short = Workload(workload.at_once, workload.at_once, tokens_in=32, tokens_out=4)
    await measure(generate, short, short.prompts(vocab_size, seed=0))


async def measure(
    generate: Generate, workload: Workload, prompts: list[list[int]], encode: Encode | None = None
) -> Measurement:
    """A later turn's prompt holds the earlier replies: their token ids, or else their text.

    Text needs `encode`. Without it, the random tokens of `prompts` stand for the replies.
    """
    wanted = workload.tokens_out
    waiting = deque(prompts)
    params = SamplingParams(max_tokens=wanted, temperature=0, repetition_penalty=1, ignore_eos=True)
    firsts = []
    gaps = []

    async def ask(prompt: list[int]) -> list[int]:
        sent = time.perf_counter()
        first = 0.0
        tokens = 0
        ids = []
        texts = []
        async for chunk in generate(prompt, params):
            first = first or time.perf_counter()
            tokens = chunk.usage.completion_tokens if chunk.usage else tokens
            ids += chunk.token_ids
            texts.append(chunk.text)
        if tokens != wanted:
            raise EngineError(f"a reply had {tokens} tokens, not {wanted}")
        firsts.append(first - sent)
        gaps.append((time.perf_counter() - first) / max(wanted - 1, 1))
        if encode and not ids:
            return encode("".join(texts))[:wanted]
        return ids

    async def user() -> None:
        while waiting:
            conversation = list(waiting.popleft())
            for turn in range(workload.turns):
                length = workload.prompt_length(turn)
                reply = await ask(conversation[:length])
                conversation[length : length + len(reply)] = reply

    start = time.perf_counter()
    await together(*(user() for _ in range(workload.at_once)))
    seconds = time.perf_counter() - start
    first_ms = 1000 * statistics.median(firsts)
    gap_ms = 1000 * statistics.median(gaps)
    return Measurement(workload.counted_tokens / seconds, seconds, first_ms, gap_ms)
