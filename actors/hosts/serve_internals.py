"""The private names of Ray Serve that Hocket touches.

Serve is imported only where it runs, since that takes a second.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import ray

from hocket.actors.hosts.ray_internals import bundles_of, replaced

_CONTROLLER = "SERVE_CONTROLLER_ACTOR"
_POLL_SECONDS = 0.1


def serve_is_running() -> bool:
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
    return bundles_of(_in_controller(partial(_outdated_actors, whole_application)))


def has_outdated_replica() -> bool:
    """Whether this is a Serve replica whose deployment still has one with older settings."""
    return in_serve_replica() and bool(_in_controller(partial(_outdated_actors, False)))


def own_bundles() -> list[tuple[str, dict[str, float]]]:
    """What this Serve replica holds already, by node."""
    return bundles_of([ray.get_runtime_context().get_actor_id()])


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
        with replaced(client, CLIENT_POLLING_INTERVAL_S=_POLL_SECONDS):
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


def keep_serve_grpc_on_loopback() -> None:
    """After a replica's constructor, Serve opens a port on every interface of a loopback node."""
    from ray.serve._private import replica

    if ray.util.get_node_ip_address() == "127.0.0.1":
        module: Any = replica
        add_port = module.add_port_to_grpc_server
        module.add_port_to_grpc_server = lambda server, address: add_port(
            server, address.replace("[::]", "127.0.0.1")
        )
