"""Every private name of Ray's core and of Serve that Hocket touches.

Those of Ray Data are in hocket/data. pyproject.toml bounds Ray's version."""

import atexit
import ctypes
import inspect
import json
import logging
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import ray
from ray._common import constants
from ray._common.usage import usage_lib
from ray._private import node, ray_constants, services, utils, worker
from ray._private.state import state
from ray.core.generated import gcs_pb2
from ray.job_config import JobConfig
from ray.util.placement_group import PlacementGroup

_core: Any = ray._raylet
_tables: Any = gcs_pb2
_serialize_job: Any = JobConfig._serialize

AGENT_PORTS = (
    "dashboard_agent_listen_port",
    "metrics_agent_port",
    "metrics_export_port",
    "runtime_env_agent_port",
)

_CONTROLLER = "SERVE_CONTROLLER_ACTOR"
_NO_PORT = -1  # what an agent reports for a service that it lacks
_POLL_SECONDS = 0.1
_PRESTARTED_WORKERS = 4  # enough for a server's actors, where Ray would start one for each core
# A raylet must have a dashboard agent, and ends with it. This one takes no time and no memory.
_IDLE_AGENT = subprocess.list2cmdline(
    [sys.executable, "-I", "-S", "-c", "import signal; signal.pause()"]
)

HEAD_NODE = constants.HEAD_NODE_RESOURCE_NAME

recorded_address = utils.read_ray_address
free_resources = state.available_resources_per_node


def node_groups() -> list[Any]:
    """The kinds of node that the cluster's autoscaler may add."""
    config = state.get_cluster_config()
    return list(config.node_group_configs) if config else []


def group_with_id(group_id: str) -> PlacementGroup:
    return PlacementGroup(_core.PlacementGroupID(bytes.fromhex(group_id)))


def free_in_bundle(group: PlacementGroup, index: int, resource: str) -> float:
    name = f"{resource}_group_{index}_{group.id.hex()}"
    return float(sum(node.get(name, 0) for node in free_resources().values()))


def is_driver() -> bool:
    return bool(worker.global_worker.mode == worker.SCRIPT_MODE)


def actor_is_dead(actor_id: str) -> bool:
    return bool(state.actor_table(actor_id)["State"] == "DEAD")


def set_command_line(text: str) -> None:
    _core.setproctitle(text)


def disown() -> None:
    """For a forked child. Ray's clean-up would speak for the parent, on sockets that both have."""
    atexit.unregister(ray.shutdown)
    atexit.register(_cut_connections)
    # Destructors would wait for threads that the child does not have.
    for connection in worker.global_worker, worker._global_node, state:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(connection))
    # So would the C++ exit handlers. The latest runs first, and `_exit` is given the status.
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)


def _cut_connections() -> None:
    """Even dropping an actor's handle sends a message. Ray does not say which sockets it owns."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(FileNotFoundError):  # The listing's own.
            kind = os.readlink(f"/proc/self/fd/{descriptor}")
            if descriptor > 2 and kind.startswith(("socket:", "anon_inode:[eventpoll]")):
                os.dup2(nothing, descriptor)


def join(address: str, **options: Any) -> None:
    """`ray.init`, without its changes to this process's signals and variables."""
    debugger = os.environ.get("PYTHONBREAKPOINT")
    try:
        # Ray's crash handler would take SIGTERM from the program, and end it three seconds later.
        with (
            _replaced(ray_constants, RAY_DISABLE_FAILURE_SIGNAL_HANDLER=True),
            _replaced(JobConfig, _serialize=_with_our_import_path),
        ):
            ray.init(address, logging_level=logging.ERROR, **options)
    finally:
        if debugger is None:
            os.environ.pop("PYTHONBREAKPOINT", None)
        else:
            os.environ["PYTHONBREAKPOINT"] = debugger


def _with_our_import_path(job: Any) -> bytes:
    """Ray has workers import from the working folder too, which may be a checkpoint with code."""
    ours = set(map(os.path.realpath, sys.path))
    folders = job._py_driver_sys_path
    job._py_driver_sys_path = [each for each in folders if os.path.realpath(each) in ours]
    return _serialize_job(job)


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
            _replaced(node.Node, **unused),
            _replaced(
                ray_constants,
                ENABLE_RAY_CLUSTER=False,
                NUM_REDIS_GET_RETRIES=self._patience,
                RAY_DASHBOARD_STARTUP_TIMEOUT_S=self._patience,
            ),
            _replaced(
                services,
                ConsolePopen=self._spawn,
                start_raylet=partial(_start_raylet, services.start_raylet, ports),
                get_node=partial(self._keep_trying, services.get_node),
            ),
            _replaced(
                node,
                wait_for_persisted_port=partial(self._read_port, node.wait_for_persisted_port),
            ),
            _replaced(usage_lib, set_usage_stats_enabled_via_env_var=lambda _: None),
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


@contextmanager
def _replaced(module: Any, **values: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for name, value in values.items():
            stack.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)
        yield


def serve_is_running() -> bool:
    """Importing Serve would take a second."""
    try:
        ray.get_actor(_CONTROLLER, namespace="serve")
    except ValueError:
        return False
    return True


def in_serve_replica() -> bool:
    name = ray.get_runtime_context().get_actor_name()
    return bool(name and name.startswith("SERVE_REPLICA::"))


def deployment_actors(application: str, deployment: str, name: str) -> list[Any]:
    """Of any deployment, and of each version that it has just now. This blocks."""
    from ray.serve._private.common import DeploymentID
    from ray.serve._private.utils import get_deployment_actor_name

    pattern = get_deployment_actor_name(DeploymentID(deployment, application), name, "\0")
    start, end = pattern.split("\0")
    named: Any = ray.util.list_named_actors(all_namespaces=True)
    found = []
    for actor in named:
        if actor["name"].startswith(start) and actor["name"].endswith(end):
            with suppress(ValueError):  # It has just ended.
                found.append(ray.get_actor(**actor))
    return found


def outdated_bundles(whole_application: bool = False) -> list[tuple[str, dict[str, float]]]:
    """What the replicas of this one's deployment that have older settings hold, by node."""
    if not in_serve_replica():
        return []
    return _bundles_of(_in_controller(partial(_outdated_actors, whole_application)))


def has_outdated_replica() -> bool:
    """Whether this is a Serve replica whose deployment still has one with older settings."""
    return in_serve_replica() and bool(_in_controller(partial(_outdated_actors, False)))


def own_bundles() -> list[tuple[str, dict[str, float]]]:
    """What this Serve replica holds already, by node."""
    return _bundles_of([ray.get_runtime_context().get_actor_id()])


def _bundles_of(owners: list[Any]) -> list[tuple[str, dict[str, float]]]:
    table = state._connect_and_get_accessor().get_placement_group_table()
    return [
        (bundle.node_id.hex(), dict(bundle.unit_resources))
        for group in map(_tables.PlacementGroupTableData.FromString, table)
        if group.state == group.CREATED and group.creator_actor_id.hex() in owners
        for bundle in group.bundles
    ]


def stop_outdated_replica() -> None:
    """Drains one of this replica's deployment."""
    _in_controller(_stop_outdated)


def is_draining() -> bool:
    """Whether Serve is stopping this replica. It tells a replica only once no request is open."""
    from ray import serve

    return _in_controller(partial(_is_stopping, serve.get_replica_context().replica_id))


def _is_stopping(replica_id: Any, deployments: dict[Any, Any], own: Any) -> bool:
    from ray.serve._private.common import ReplicaState

    stopping = deployments[own]._replicas.get(states=[ReplicaState.STOPPING])
    return any(replica.replica_id == replica_id for replica in stopping)


def _in_controller(work: Callable[[dict[Any, Any], Any], Any]) -> Any:
    """It is given the state of each deployment by its id, and the id of this replica's."""
    from ray import serve

    own = serve.get_replica_context().replica_id.deployment_id

    def run(controller: Any) -> Any:
        return work(controller.deployment_state_manager._deployment_states, own)

    return ray.get(ray.get_actor(_CONTROLLER, namespace="serve").__ray_call__.remote(run))


def _outdated_actors(whole_application: bool, deployments: dict[Any, Any], own: Any) -> list[str]:
    return [
        replica.actor_id
        for key, deployment in deployments.items()
        if key == own or (whole_application and key.app_name == own.app_name)
        for replica in deployment._replicas.get()
        if replica.version.requires_actor_restart(deployment.target_version)
    ]


def _stop_outdated(deployments: dict[Any, Any], own: Any) -> None:
    """However many new replicas ask, one goes at a time."""
    from ray.serve._private.common import ReplicaState

    deployment = deployments[own]
    if not deployment._replicas.count(states=[ReplicaState.STOPPING]):
        deployment._stop_or_update_outdated_version_replicas(max_to_stop=1)


def begin_deleting(application: str) -> None:
    from ray import serve

    serve.delete(application, _blocking=False)


@contextmanager
def serve_polling_often() -> Iterator[None]:
    """Each stage of a deployment waits for the controller's next turn, then the client's."""
    from ray.serve._private import client

    controller = ray.get_actor(_CONTROLLER, namespace="serve")
    usual: Any = controller.__ray_call__.remote(_set_control_interval, _POLL_SECONDS)
    try:
        with _replaced(client, CLIENT_POLLING_INTERVAL_S=_POLL_SECONDS):
            yield
    finally:
        controller.__ray_call__.remote(_set_control_interval, usual)


def _set_control_interval(_: object, seconds: float) -> float:
    """Runs in the controller. Returns the interval that it had."""
    from ray.serve._private import controller

    module: Any = controller
    usual = module.CONTROL_LOOP_INTERVAL_S
    module.CONTROL_LOOP_INTERVAL_S = seconds
    return usual


def mute_worker_logs() -> None:
    worker._worker_logs_enabled = False


def keep_serve_grpc_on_loopback() -> None:
    """After a replica's constructor, Serve opens a port on every interface of a loopback node."""
    from ray.serve._private import replica

    if ray.util.get_node_ip_address() == "127.0.0.1":
        module: Any = replica
        add_port = module.add_port_to_grpc_server
        module.add_port_to_grpc_server = lambda server, address: add_port(
            server, address.replace("[::]", "127.0.0.1")
        )
