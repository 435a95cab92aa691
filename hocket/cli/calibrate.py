"""`hocket calibrate`."""

import argparse
import os
import secrets
from contextlib import AsyncExitStack
from pathlib import Path
from pydoc_data.topics import topics

import msgspec
from rich.console import Console
from rich.progress import Progress

from hocket.actors.hosts.host import load_host
from hocket.actors.sharded import loaded_shards
from hocket.actors.sparsity import measure_channels
from hocket.actors.tasks import off_loop
from hocket.cli.flags import engine_config
from hocket.cli.terminal import note, progress
from hocket.engine.channel_file import encode_channels
from hocket.engine.resolve import ResolvedConfig, read_version, resolve_config
from hocket.runtime.config import EngineConfig

_PASSAGE_TOKENS = 2048
_LEAST_TOKENS = 16
_CHARACTERS = 32  # that are read for each token wanted


async def calibrate(arguments: argparse.Namespace) -> None:
    output = Path(arguments.output)
    _check_output(output, arguments.text)
    text = _read_text(arguments.text, arguments.tokens)
    config = _measuring(engine_config(arguments))
    resolved = await off_loop(resolve_config, config)
    version = await off_loop(read_version, config, resolved)
    settings = msgspec.structs.replace(list(resolved.settings.values())[-1], weights=version.base)
    length = min(_PASSAGE_TOKENS, settings.max_model_len)
    passages = await _passages(resolved, text, arguments.tokens, length)

    async with (await load_host(config)).connected(), AsyncExitStack() as stack:
        with progress():
            loading = loaded_shards(settings, secrets.token_bytes(32))
            _, placement, _ = await stack.enter_async_context(loading)
        console = Console(stderr=True)
        with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task("Measuring", total=len(passages))

            def advance() -> None:
                bar.advance(task)
                if bar.disable:
                    note(f"Measured passage {bar.tasks[0].completed:.0f} of {len(passages)}")

            channels = await measure_channels(placement.shards, passages, advance)
    try:
        await off_loop(output.write_bytes, encode_channels(config.model, version, channels))
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(output)) from error
    note(f"Wrote {output}, from {sum(map(len, passages))} tokens")


def _check_output(output: Path, text: str | None) -> None:
    """A bad path must show now, and not after the run."""
    if text and output.exists() and output.samefile(text):
        raise ValueError(f"{output} is the text itself")
    if output.is_dir():
        raise ValueError(f"cannot write {output}: it is a folder")
    if not output.parent.is_dir():
        raise ValueError(f"cannot write {output}: its folder does not exist")
    if not os.access(output if output.exists() else output.parent, os.W_OK):
        raise ValueError(f"cannot write {output}: permission denied")


def _read_text(path: str | None, tokens: int) -> str:
    if tokens < _LEAST_TOKENS:
        raise ValueError(f"--tokens must be at least {_LEAST_TOKENS}")
    if path is None:
        return " ".join(topics.values())[: tokens * _CHARACTERS]
    try:
        with open(path, encoding="utf-8-sig") as file:
            return file.read(tokens * _CHARACTERS).strip()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from None


def _measuring(config: EngineConfig) -> EngineConfig:
    """With the least choice, every layer is measured, so the file serves any setting."""
    if config.engine == "vllm":
        raise ValueError('calibrate is for Hocket\'s own engine, not engine="vllm"')
    if config.load_format == "dummy":
        raise ValueError("calibrate needs real weights, not dummy ones")
    return msgspec.structs.replace(config, double_sparsity={"tokens": 1})


async def _passages(
    resolved: ResolvedConfig, text: str, tokens: int, length: int
) -> list[list[int]]:
    tokenizer = resolved.request_settings.tokenizer
    if tokenizer is None:
        raise ValueError(f"{resolved.config.model} has no tokenizer to read a text with")
    ids = (await tokenizer.encode(text))[:tokens]
    if len(ids) < _LEAST_TOKENS:
        raise ValueError(f"the text has {len(ids)} tokens, and needs at least {_LEAST_TOKENS}")
    assert resolved.model is not None
    if max(ids) >= resolved.model.vocab_size:
        raise ValueError(f"the text has the token {max(ids)}, which the model lacks")
    return [ids[first : first + length] for first in range(0, len(ids), length)]
