"""The `host` workload through each layout of a server, with OpenAI's API and with `Client`."""

import os
import statistics
import tempfile

import uvloop
from serve_layouts import LAYOUTS, server
from turns import print_header, print_row

from hocket import Client
from hocket.bench.measure import measure
from hocket.bench.remote import openai_stream
from hocket.bench.workloads import WORKLOADS, write_host_model

HOST = WORKLOADS["host"]
TURNS = 5
VOCABULARY = 1024


async def rates(layout: str, model: str) -> list[float]:
    """The first turn only warms up."""
    settings = {"model": model, "load_format": "dummy", "device": "cpu"}
    async with server(layout, settings, 1) as url, openai_stream(url) as api, Client(url) as client:
        found: list[list[float]] = [[], []]
        for turn in range(1 + TURNS):
            for way, generate in enumerate([api, client.generate]):
                prompts = HOST.prompts(VOCABULARY, seed=2 * turn + way)
                run = await measure(generate, HOST, prompts)
                found[way].append(run.tokens_per_second)
    return [statistics.median(each[1:]) for each in found]


def main() -> None:
    os.environ["RAY_ADDRESS"] = "local"
    with tempfile.TemporaryDirectory() as folder:
        model = write_host_model(folder)
        rows = {layout: uvloop.run(rates(layout, model)) for layout in LAYOUTS}
    print_header(["Layout"], ["OpenAI's API, tokens/s", "`Client`"])
    for layout, row in rows.items():
        print_row(layout, *(f"{rate:,.0f}" for rate in row))


if __name__ == "__main__":
    main()
