"""`hocket serve`: its first signal lets open requests finish, and its second ends it at once."""

import argparse
import asyncio
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import yaml

from hocket.actors.tasks import cancel, off_loop
from hocket.cli.flags import given_settings, is_on
from hocket.cli.terminal import note, progress, timestamped_log
from hocket.engine.resolve import resolve_config
from hocket.runtime.config import EngineConfig
from hocket.serve.arguments import read_log_level, read_models, read_origins

# `timeout` signals the command and then its group, and launchers pass on a terminal's Ctrl-C.
_ECHO_SECONDS = 0.3
_GUARD_SECONDS = 1
# What each of these opens to any caller in vLLM needs the admin key here.
_OPENING_VARIABLES = {
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "loading an adapter",
    "VLLM_SERVER_DEV_MODE": "sleeping and waking",
}


async def serve(arguments: argparse.Namespace) -> None:
    """Serves until cancelled, which is its normal end."""
    from hocket.actors.hosts.ray_cluster import Cluster
    from hocket.actors.hosts.ray_internals import set_command_line
    from hocket.serve.deployment import Command, Server
    from hocket.serve.ingress import bind
    from hocket.serve.keys import KeySource, read_keys
    from hocket.serve.log_relay import receiving_log
    from hocket.serve.standalone import Standalone

    def abort(status: int) -> NoReturn:
        """Any orderly way out may wait on Ray."""
        try:
            if private := Cluster.private:
                private.kill()
            sys.stderr.flush()
        finally:
            os._exit(status)

    async def guard() -> None:
        while not (failure := Cluster.failure()):  # noqa: ASYNC110
            await asyncio.sleep(_GUARD_SECONDS)
        note(f"hocket: {failure}")
        abort(1)

    configs = model_configs(arguments)
    _check_vllm_variables(configs)
    names = ", ".join(config.name for config in configs)
    origins = read_origins(arguments.allowed_origins)
    host = arguments.host
    keys = (
        KeySource("api_key", key=api_keys(arguments)),
        KeySource("admin_key", key=arguments.admin_key),
    )
    read_keys(keys)
    if arguments.api_key or arguments.admin_key:  # Ray records it, and its dashboard shows it.
        set_command_line(f"hocket serve {names}")
    with bind(host, arguments.port) as probe:
        port = probe.getsockname()[1]
    async with AsyncExitStack() as stack:
        stack.enter_context(_signals(abort))
        with progress():
            # A mistake shows here, and at once. Among several models, it must stop no other.
            resolved = await off_loop(resolve_config, configs[0]) if len(configs) == 1 else None
            await stack.enter_async_context(Cluster.connected())
            stack.push_async_callback(cancel, asyncio.create_task(guard()))
            if arguments.environment and not Cluster.private:
                variables = " and ".join(arguments.environment)
                note(
                    f"hocket: the cluster's nodes do not get {variables} from a flag; set it there"
                )
            # The shards will be on this machine, where their own downloads would show no progress.
            if (
                Cluster.private
                and resolved
                and resolved.model
                and resolved.config.load_format != "dummy"
            ):
                await off_loop(resolved.checkpoint.download_weights, resolved.model.num_layers)
            del resolved  # Its tokenizer is large, and only the replica needs one.
            log = await stack.enter_async_context(receiving_log())
            command = Command(host, port, os.getpid(), log, has_ray_metrics=not Cluster.private)
            level = read_log_level(arguments.log_level)
            server = Standalone(configs, Server(keys, level, origins, command))
            stack.push_async_callback(server.close)
            await server.start()
        timestamped_log()
        note(f"Serving {names} at http://{f'[{host}]' if ':' in host else host}:{port}")
        try:
            note(f"hocket: {await server.watch()}")
            abort(1)
        except asyncio.CancelledError:
            note("Letting open requests finish")


def api_keys(arguments: argparse.Namespace) -> list[str] | None:
    """A server that `$VLLM_API_KEY` guarded must not open because one word was changed."""
    key = os.environ.get("VLLM_API_KEY")
    if arguments.api_key or key is None:
        return arguments.api_key
    if "HOCKET_API_KEY" in os.environ:
        note("hocket: $VLLM_API_KEY has no effect: the key is $HOCKET_API_KEY")
        return None
    if not key.strip():
        raise ValueError("$VLLM_API_KEY must not be empty: unset it for a server with no key")
    note("hocket: the API key is $VLLM_API_KEY")
    return [key]


def _check_vllm_variables(configs: list[EngineConfig]) -> None:
    if is_on("VLLM_USE_MODELSCOPE") and any(config.engine == "hocket" for config in configs):
        raise ValueError(
            "$VLLM_USE_MODELSCOPE is not supported: "
            "unset it, and give the folder of a model downloaded from ModelScope"
        )
    for name, opened in _OPENING_VARIABLES.items():
        if is_on(name):
            note(f"hocket: ${name} has no effect: {opened} needs the admin key; see --admin-key")


def model_configs(arguments: argparse.Namespace) -> list[EngineConfig]:
    """The flags are each model's defaults."""
    settings = given_settings(arguments)
    listed = [{"model": model} for model in (arguments.model, *arguments.more_models) if model]
    if arguments.models:
        listed += _read_list(arguments.models)
    if not listed:
        raise ValueError("name a MODEL, or several with --models")
    is_plain = len(listed) == 1 and not arguments.models
    models = read_models(settings | (listed[0] if is_plain else {"models": listed}))
    if any(model.deployment for model in models):
        raise ValueError("deployment_config is for `serve deploy`; here, give a model `replicas`")
    return [model.config for model in models]


def _read_list(given: str) -> list[Any]:
    """YAML or JSON, itself or in a file."""
    try:
        listed = yaml.safe_load(
            given if given.lstrip().startswith("[") else Path(given).read_bytes()
        )
    except yaml.YAMLError as error:
        raise ValueError(f"--models is neither YAML nor JSON: {error}") from None
    if isinstance(listed, dict) and listed.keys() == {"models"}:
        listed = listed["models"]
    if not isinstance(listed, list):
        raise ValueError("--models must be a list, with the settings of a model in each item")
    return listed


@contextmanager
def _signals(abort: Callable[[int], NoReturn]) -> Iterator[None]:
    """The first cancels this task. These handlers run even while the event loop is held up."""
    task = asyncio.current_task()
    assert task is not None
    first: float | None = None

    def handle(number: int, _: FrameType | None) -> None:
        nonlocal first
        if first is None:
            first = time.monotonic()
            task.get_loop().call_soon_threadsafe(task.cancel)
        elif time.monotonic() - first > _ECHO_SECONDS:
            abort(128 + number)

    with ExitStack() as stack:
        for number in signal.SIGINT, signal.SIGTERM:
            task.get_loop().remove_signal_handler(number)
            stack.callback(signal.signal, number, signal.signal(number, handle))
        yield
