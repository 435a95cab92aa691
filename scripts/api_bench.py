"""Times streamed text and forced calls through each API, and `/tokenize`, with vLLM beside it.

    python scripts/api_bench.py --vllm VENV

Both servers get one chat template that knows tools, so that their prompts are the same.
"""

import argparse
import json
import os
import random
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import peers
import uvloop
from features.interfaces import session
from features.table import CONTEXT, SMALL_MODEL, TRIPS
from turns import (
    Failures,
    print_header,
    print_row,
    speed_ratio,
    start_paused,
    take_turns,
    unwind_on_sigterm,
)

from hocket.actors.tasks import together
from hocket.bench.server import Server

Json = dict[str, Any]

TOKENS = 32
_TEMPLATE = (
    "{% if tools %}<|im_start|>system\nCall a tool within <tool_call> tags.\n"
    "{% for t in tools %}{{ t.function.name }}\n{% endfor %}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
    "\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SCHEMA = {"type": "object", "properties": {"trips": TRIPS}, "required": ["trips"]}
_WORDS = "".join(topics.values()).split()
_COUNT = re.compile(rb'"(?:completion|output)_tokens": ?(\d+)')


def chat(text: str, forces: bool) -> Json:
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": TOKENS}
    body["stream_options"] = {"include_usage": True}
    if forces:
        body["tools"] = [{"type": "function", "function": {"name": "plan", "parameters": _SCHEMA}}]
        body["tool_choice"] = {"type": "function", "function": {"name": "plan"}}
    return body


def response(text: str, forces: bool) -> Json:
    body = {"input": text, "max_output_tokens": TOKENS}
    if forces:
        body["tools"] = [{"type": "function", "name": "plan", "parameters": _SCHEMA}]
        body["tool_choice"] = {"type": "function", "name": "plan"}
    return body


def message(text: str, forces: bool) -> Json:
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": TOKENS}
    if forces:
        body["tools"] = [{"name": "plan", "input_schema": _SCHEMA}]
        body["tool_choice"] = {"type": "tool", "name": "plan"}
    return body


APIS = {"/v1/chat/completions": chat, "/v1/responses": response, "/v1/messages": message}


def passage(draw: random.Random, words: int) -> str:
    start = draw.randrange(len(_WORDS) - words)
    return " ".join(_WORDS[start : start + words])


def generations(path: str, forces: bool, requests: int, draw: random.Random) -> list[Json]:
    texts = [f"Write a long story about: {passage(draw, 6)}" for _ in range(requests)]
    return [APIS[path](text, forces) | {"stream": True, "temperature": 0} for text in texts]


def texts(requests: int, words: int, draw: random.Random) -> list[Json]:
    return [{"prompt": passage(draw, words)} for _ in range(requests)]


async def seconds_for_each(url: str, path: str, bodies: list[Json]) -> float:
    """For a token that is generated, or else for a request."""

    async def send(body: Json) -> int:
        async with pool.post(path, json=body | {"model": SMALL_MODEL}) as reply:
            data = await reply.read()
        if path not in APIS:
            return int(json.loads(data)["count"] > 0)
        return max(map(int, _COUNT.findall(data)))

    async with session(url) as pool:
        began = time.perf_counter()
        done = await together(*map(send, bodies))
        return (time.perf_counter() - began) / sum(done)


def report(
    labels: tuple[str, str, str],
    bodies: Callable[[random.Random], list[Json]],
    servers: dict[str, Server],
    turns: int,
    failures: Failures,
) -> None:
    def trial(name: str, seed: int) -> float:
        url = servers[name].url
        wake_up = bodies(random.Random(seed + 1))[:1]
        uvloop.run(seconds_for_each(url, labels[0], wake_up))
        return uvloop.run(seconds_for_each(url, labels[0], bodies(random.Random(seed))))

    runs = take_turns(" ".join(labels), servers, trial, turns, failures)
    rates = [
        f"{1 / statistics.median(runs[n]):,.0f}" if n in runs else "" for n in ("Hocket", "vLLM")
    ]
    ratio = speed_ratio(runs["Hocket"], runs["vLLM"]) if len(runs) == 2 else ""
    print_row(*labels, *rates, ratio)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=3)
    peers.add_vllm_option(parser)
    arguments = parser.parse_args()
    os.environ["RAY_ADDRESS"] = "local"
    unwind_on_sigterm()
    failures = Failures()
    with ExitStack() as stack:
        template = Path(stack.enter_context(tempfile.TemporaryDirectory()), "chat.jinja")
        template.write_text(_TEMPLATE)
        flags = ["--chat-template", str(template), "--enable-auto-tool-choice"]
        flags += ["--tool-call-parser", "hermes"]
        launches = {"Hocket": peers.hocket(SMALL_MODEL, [*flags, f"--max-model-len={CONTEXT}"])}
        if arguments.vllm:
            launches["vLLM"] = peers.vllm(arguments.vllm, SMALL_MODEL, CONTEXT, flags=flags)
        servers = {name: start_paused(name, launch, stack) for name, launch in launches.items()}
        time_it = partial(report, servers=servers, turns=arguments.turns, failures=failures)
        print_header(["Route", "Work", "Requests"], ["Hocket", "vLLM", "Hocket's speed / vLLM's"])
        for path in APIS:
            for work, forces in ("Text", False), ("A forced call", True):
                for count in 3, 30:
                    time_it((path, work, str(count)), partial(generations, path, forces, count))
        for count, words in (300, 20), (30, 2000):
            time_it(("/tokenize", f"{words:,} words", str(count)), partial(texts, count, words))
    failures.exit()


if __name__ == "__main__":
    main()
