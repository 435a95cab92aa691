"""Starts a private Ray through Ray's private names, with only the processes that it needs."""

import inspect
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import ray
from ray._common.usage import usage_lib
from ray._private import node, ray_constants, services

from hocket.actors.hosts.ray_internals import join, replaced

_core: Any = ray._raylet

AGENT_PORTS = (
    "dashboard_agent_listen_port",
    "metrics_agent_port",
    "metrics_export_port",
    "runtime_env_agent_port",
)

_NO_PORT = -1  # what an agent reports for a service that it lacks
_PRESTARTED_WORKERS = 4  # enough for a server's actors, where Ray would start one for each core
# A raylet must have a dashboard agent, and ends with it. This one takes no time and no memory.
_IDLE_AGENT = subprocess.list2cmdline(
    [sys.executable, "-I", "-S", "-c", "import signal; signal.pause()"]
)


class Launcher:
    """Starts a Ray on loopback, whose processes have their own variables and sessions."""

    def __init__(
        self, environment: Mapping[str, str], spawned: Callable[[int], None], patience: int
    ) -> None:
        self._environment = environment
        self._spawned = spawned
        self._patience = patience
        self._has_dashboard = False
        self._essential: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, settings: dict[str, Any], ports: dict[str, int], **options: Any) -> None:
        settings = settings | {"AUTH_MODE": "token"}
        _configure(settings, self._environment["RAY_AUTH_TOKEN_PATH"])
        self._has_dashboard = options["include_dashboard"]
        # Ray would start an autoscaler and the dashboard's server regardless, and wait for them.
        unused = {"start_monitor": _start_nothing}
        if not self._has_dashboard:
            unused["start_api_server"] = _start_nothing
            ports = ports | {"metrics_agent_port": _NO_PORT}
        with (
            replaced(node.Node, **unused),
            replaced(
                ray_constants,
                ENABLE_RAY_CLUSTER=False,
                NUM_REDIS_GET_RETRIES=self._patience,
                RAY_DASHBOARD_STARTUP_TIMEOUT_S=self._patience,
            ),
            replaced(
                services,
                ConsolePopen=self._spawn,
                start_raylet=partial(_start_raylet, services.start_raylet, ports),
                get_node=partial(self._keep_trying, services.get_node),
            ),
            replaced(
                node,
                wait_for_persisted_port=partial(self._read_port, node.wait_for_persisted_port),
            ),
            replaced(usage_lib, set_usage_stats_enabled_via_env_var=lambda _: None),
        ):
            folder = os.path.join(self._environment["RAY_TMPDIR"], "ray")
            join("local", _system_config=settings, _temp_dir=folder, **options)

    def stop(self) -> None:
        ray.shutdown(wait_for_processes=True)
        _configure({}, None)

    def dead(self) -> str | None:
        """The name of a process that has ended, and that Ray cannot do without."""
        return next((name for name, process in self._essential.items() if _ended(process)), None)

    def _spawn(self, command: list[str], **options: Any) -> subprocess.Popen[bytes]:
        options["env"] = options["env"] | self._environment
        options["env"].pop("RAY_AUTH_TOKEN", None)  # It would outrank the token's file.
        options["stdin"] = options["stdin"] or subprocess.DEVNULL
        command = [self._lighter(part) for part in command]
        process = subprocess.Popen(command, start_new_session=True, **options)
        self._spawned(process.pid)
        name = os.path.basename(command[0])
        if name in ("gcs_server", "raylet"):
            self._essential[name] = process
        return process

    def _lighter(self, argument: str) -> str:
        """Of the raylet, without the processes that would only cost time and memory."""
        flag, _, value = str(argument).partition("=")
        if flag == "--dashboard_agent_command" and not self._has_dashboard:
            return f"{flag}={_IDLE_AGENT}"
        if flag == "--num_prestart_python_workers":
            return f"{flag}={min(int(value), _PRESTARTED_WORKERS)}"
        return argument

    def _read_port(self, read: Any, *where: Any, timeout_ms: int) -> Any:
        return self._keep_trying(partial(read, *where, timeout_ms=500))

    def _keep_trying(self, ask: Any, *arguments: Any) -> Any:
        """Ray itself gives up after 30 seconds, and waits as long for a process that has died."""
        deadline = time.monotonic() + self._patience
        while time.monotonic() < deadline:
            try:
                return ask(*arguments)
            except RuntimeError:
                if name := self.dead():
                    raise ChildProcessError(f"Ray's {name} ended as it started") from None
                time.sleep(0.05)
        raise TimeoutError(f"Ray did not start within {self._patience} seconds")


def _start_nothing(*arguments: Any, **options: Any) -> None:
    pass


def _start_raylet(start: Any, ports: dict[str, int], *arguments: Any, **options: Any) -> Any:
    """A raylet reads its agents' ports from files, and dies if they take 15 seconds to come."""
    call = inspect.signature(start).bind(*arguments, **options)
    for name, port in ports.items():
        call.arguments[name] = max(port, 0)
        _core.persist_port(call.arguments["session_dir"], call.arguments["node_id"], name, port)
    return start(*call.args, **call.kwargs)


def _ended(process: subprocess.Popen[bytes]) -> bool:
    """Unlike `poll`, this leaves its pid taken, so no stranger's session can get that id."""
    try:
        return os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:
        return True


def _configure(settings: dict[str, Any], token_path: str | None) -> None:
    """Sets up the part of Ray that runs in this process. With no arguments, as the user has it."""
    _core.Config.initialize(json.dumps(settings) if settings else "")
    loader = _core.AuthenticationTokenLoader.instance()
    loader.reset_cache()
    if token_path is None:
        return
    # The loader reads only the C environment, once. `os.environ` never changes.
    os.unsetenv("RAY_AUTH_TOKEN")
    os.putenv("RAY_AUTH_TOKEN_PATH", token_path)
    try:
        loader.has_token(ignore_auth_mode=True)
    finally:
        os.unsetenv("RAY_AUTH_TOKEN_PATH")
        for name in os.environ.keys() & {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}:
            os.putenv(name, os.environ[name])
