"""A Ray that belongs to this process alone.

By default Ray listens on the host's network address, reports usage, and asks the cloud metadata
addresses where it runs. This one does none of that, and has a token of its own.
"""

import errno
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from hocket.actors.hosts import reaper
from hocket.actors.hosts.ray_launcher import AGENT_PORTS, Launcher
from hocket.models.weights.scratch import Scratch

_PATIENCE = 600  # seconds that any part of Ray waits for another on a busy host

_SETTINGS = {
    # A CPU shard's threads all wait whenever one of Ray's chores takes a core. Nobody reads these.
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
    "event_stats": False,
    "gcs_pull_resource_loads_period_milliseconds": 60_000,
    # And these chores are in no hurry.
    "kill_idle_workers_interval_ms": 2000,
    "memory_monitor_refresh_ms": 1000,
    "object_manager_timer_freq_ms": 1000,
    "raylet_check_gc_period_milliseconds": 5000,
    "raylet_report_resources_period_milliseconds": 500,
    "report_worker_backlog_interval_ms": 10_000,
    "worker_niceness": 0,  # By default a shard yields to every other process.
    # On one machine a death is seen directly, so slowness need never be taken for one.
    "agent_register_timeout_ms": 1000 * _PATIENCE,
    "gcs_rpc_server_connect_timeout_s": _PATIENCE,
    "gcs_rpc_server_reconnect_timeout_s": _PATIENCE,
    "gcs_server_request_timeout_seconds": _PATIENCE,
    "grpc_client_keepalive_timeout_ms": 1000 * _PATIENCE,
    "grpc_keepalive_timeout_ms": 1000 * _PATIENCE,
    "health_check_timeout_ms": 1000 * _PATIENCE,
    "py_gcs_connect_timeout_s": _PATIENCE,
    "raylet_client_num_connect_attempts": _PATIENCE,
    "worker_fork_server_timeout_ms": 1000 * _PATIENCE,
    "worker_register_timeout_seconds": _PATIENCE,
}
# The same for the parts of Ray that are written in Python.
_VARIABLES = {
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",  # It then looks for new files twice a second.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "RAY_SERVE_DEPLOYMENT_ACTOR_HEALTH_CHECK_TIMEOUT_S": str(_PATIENCE),
}
_LEAST_FREE_BYTES = 8 << 20


def scratch() -> Scratch:
    """Ray's sockets lie deep in its folder, and a socket's path may have only 107 bytes."""
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) <= 20 else "/tmp"
    if shutil.disk_usage(parent).free < _LEAST_FREE_BYTES:  # Ray would hang, and not fail.
        raise OSError(errno.ENOSPC, f"No space left for Ray's files in {parent}")
    return Scratch(parent)


def environment(folder: Path) -> dict[str, str]:
    """The variables under which Ray's processes use loopback only, and run in this folder."""
    # Only this file, in the home folder, stops the metadata requests. The user's own home is
    # not ours to write in, so Ray gets another, and the caches are pointed back.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    token = folder / "token"  # Only this user can enter the folder.
    token.write_text(secrets.token_hex(32))
    defaults = {"PYTHONWARNINGS": "ignore::DeprecationWarning"}
    with suppress(RuntimeError):  # This user has no home.
        home = Path.home()
        defaults["XDG_CACHE_HOME"] = str(home / ".cache")
        defaults["TRITON_HOME"] = str(home)
        defaults["PYTHONUSERBASE"] = str(home / ".local")
    return {
        **{name: os.environ.get(name, value) for name, value in defaults.items()},
        **{f"RAY_{name}": str(int(value)) for name, value in _SETTINGS.items()},
        **_VARIABLES,
        "HOME": str(folder),
        "RAY_TMPDIR": str(folder),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this selects loopback.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(token),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }


class PrivateRay:
    """Its processes have sessions of their own, so a signal to the caller's group spares them."""

    def __init__(self) -> None:
        self._scratch = scratch()
        self.environment = environment(self._scratch.path)
        # Chosen here, so that Ray's start does not depend on how soon its agents choose.
        self._ports = {name: _reserve_port() for name in AGENT_PORTS}
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", reaper.__file__, self._scratch.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        self._launcher = Launcher(self.environment, self._reap_later, _PATIENCE)

    def _reap_later(self, session: int) -> None:
        assert self._reaper.stdin
        self._reaper.stdin.write(f"{session}\n".encode())

    def start(self, **options: Any) -> None:
        ports = {name: held.getsockname()[1] for name, held in self._ports.items()}
        self._launcher.start(_SETTINGS, ports, **{"include_dashboard": False} | options)

    def failure(self) -> str | None:
        name = self._launcher.dead()
        return name and f"Ray's {name} has died"

    def close(self) -> None:
        try:
            self._launcher.stop()
        finally:
            self.kill()

    def kill(self) -> None:
        """Ends Ray's processes without asking."""
        if self._reaper.returncode is None:
            self._reaper.communicate(b"\n")  # A forked child may be keeping the pipe open.
        for held in self._ports.values():
            held.close()
        self._scratch.close()


def _reserve_port() -> socket.socket:
    """Bound but not listening: the system gives the port to nobody, yet a server may ask for it."""
    held = socket.socket()
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    held.bind(("127.0.0.1", 0))
    return held
