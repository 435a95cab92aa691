"""`hocket bench`."""

import argparse
import secrets
import tempfile

import msgspec

from hocket.bench.measure import Generate, Measurement, measure, warm_up
from hocket.bench.remote import openai_stream
from hocket.bench.workloads import ANY_VOCABULARY, WORKLOADS, write_host_model
from hocket.cli.flags import api_key, engine_config, is_url
from hocket.cli.terminal import note, show, started
from hocket.models.weights.scratch import naming_the_disk
from hocket.runtime.config import EngineConfig
from hocket.runtime.errors import InvalidRequestError


async def bench(arguments: argparse.Namespace) -> None:
    names = arguments.workload or list(WORKLOADS)
    required = bool(arguments.workload)
    if is_url(arguments):
        name = vars(arguments).get("served_model_name")
        async with openai_stream(arguments.model, api_key(arguments), name) as generate:
            results = await _measure(generate, names, ANY_VOCABULARY, required)
    else:
        config = engine_config(arguments)
        on_the_model = [name for name in names if name != "host"]
        results = await _measure_engine(config, on_the_model, required)
        if "host" in names:
            with tempfile.TemporaryDirectory() as folder:
                with naming_the_disk():
                    model = write_host_model(folder)
                config = msgspec.structs.replace(
                    config,
                    model=model,
                    load_format="dummy",
                    revision=None,
                    max_model_len=None,
                    hf_overrides=None,
                    tokenizer=None,
                    tokenizer_revision=None,
                )
                results |= await _measure_engine(config, ["host"], required)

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


async def _measure_engine(
    config: EngineConfig, names: list[str], required: bool
) -> dict[str, Measurement]:
    if not names:
        return {}
    async with started(config) as engine:
        return await _measure(engine.generate, names, engine.info.vocab_size, required)


async def _measure(
    generate: Generate, names: list[str], vocab: int, required: bool
) -> dict[str, Measurement]:
    """Unless `required`, one that is refused, as too long for the model, is left out."""
    results = {}
    for name in names:
        note(f"Running {name}")
        workload = WORKLOADS[name]
        await warm_up(generate, workload, vocab)
        prompts = workload.prompts(vocab, secrets.randbits(32))
        try:
            results[name] = await measure(generate, workload, prompts)
        except InvalidRequestError as error:
            if required:
                raise
            note(f"Skipping {name}: {error}")
    return results
