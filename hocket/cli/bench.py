"""`hocket bench`."""

import argparse
import secrets
import tempfile

import msgspec

from hocket.bench.measure import Measurement, measure, warm_up
from hocket.bench.workloads import HOST_MODEL, WORKLOADS, write_config
from hocket.cli.flags import engine_config
from hocket.cli.terminal import note, show, started
from hocket.runtime.config import EngineConfig


async def bench(arguments: argparse.Namespace) -> None:
    config, names = engine_config(arguments), arguments.workload or list(WORKLOADS)
    results = await _measure(config, [name for name in names if name != "host"])
    if "host" in names:
        with tempfile.TemporaryDirectory() as folder:
            tiny = {"model": write_config(folder, HOST_MODEL), "load_format": "dummy"}
            config = msgspec.structs.replace(config, **tiny, revision=None, max_model_len=None)
            results |= await _measure(config, ["host"])

    if not arguments.json:
        show(f"{'workload':<10}{'tokens/s':>10}{'first token':>15}{'between tokens':>17}\n")
    for name, result in results.items():
        if arguments.json:
            fields = {"workload": name, **msgspec.structs.asdict(result)}
            show(msgspec.json.encode(fields).decode() + "\n")
        else:
            show(
                f"{name:<10}{result.tokens_per_second:>10.1f}"
                f"{result.first_token_ms:>12.1f} ms{result.between_tokens_ms:>14.1f} ms\n"
            )


async def _measure(config: EngineConfig, names: list[str]) -> dict[str, Measurement]:
    results: dict[str, Measurement] = {}
    if not names:
        return results
    async with started(config) as engine:
        for name in names:
            note(f"Running {name}")
            workload, vocab_size = WORKLOADS[name], engine.settings.vocab_size
            await warm_up(engine.generate, workload, vocab_size)
            prompts = workload.prompts(vocab_size, secrets.randbits(32))
            results[name] = await measure(engine.generate, workload, prompts)
    return results
