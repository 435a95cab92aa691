"""Times streamed text and forced calls through each API, and `/tokenize`, with vLLM beside it.

    python scripts/bench.py apis --vllm VENV

Both servers get one chat template that knows tools, so that their prompts are the same.
"""

import argparse
import json
import random
import re
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from benchmarks.features.table import CONTEXT, TRIPS
from benchmarks.harness import launches, options
from benchmarks.harness.checkpoints import SMALL_MODEL
from benchmarks.harness.servers import Servers, session
from benchmarks.harness.tables import print_header, print_row, speed_ratio
from benchmarks.harness.turns import timed
from hocket.actors.tasks import together

Json = dict[str, Any]

TOKENS = 32
_SERVERS = "Hocket", "vLLM"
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
        seconds, done = await timed(together(*map(send, bodies)))
    return seconds / sum(done)


def report(
    labels: tuple[str, str, str],
    bodies: Callable[[random.Random], list[Json]],
    servers: Servers,
    turns: int,
) -> None:
    async def trial(name: str, url: str, seed: int) -> float:
        wake_up = bodies(random.Random(seed + 1))[:1]
        await seconds_for_each(url, labels[0], wake_up)
        return await seconds_for_each(url, labels[0], bodies(random.Random(seed)))

    runs = servers.take_turns(" ".join(labels), _SERVERS, trial, turns)
    rates = [f"{1 / statistics.median(runs[n]):,.0f}" if n in runs else "" for n in _SERVERS]
    ratio = speed_ratio(runs["Hocket"], runs["vLLM"]) if len(runs) == 2 else ""
    print_row(*labels, *rates, ratio)


def add_options(parser: argparse.ArgumentParser) -> None:
    options.add_turns(parser, 3)
    options.add_peers(parser, "vllm")


def run(arguments: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder, Servers() as servers:
        template = Path(folder, "chat.jinja")
        template.write_text(_TEMPLATE)
        flags = ["--chat-template", str(template), "--enable-auto-tool-choice"]
        flags += ["--tool-call-parser", "hermes"]
        both = {"Hocket": launches.hocket({"model": SMALL_MODEL, "max_model_len": CONTEXT}, flags)}
        if arguments.vllm:
            both["vLLM"] = launches.vllm(arguments.vllm, SMALL_MODEL, CONTEXT, flags=flags)
        servers.start_together(both)
        time_it = partial(report, servers=servers, turns=arguments.turns)
        print_header(["Route", "Work", "Requests"], [*_SERVERS, "Hocket's speed / vLLM's"])
        for path in APIS:
            for work, forces in ("Text", False), ("A forced call", True):
                for count in 3, 30:
                    time_it((path, work, str(count)), partial(generations, path, forces, count))
        for count, words in (300, 20), (30, 2000):
            time_it(("/tokenize", f"{words:,} words", str(count)), partial(texts, count, words))
