"""Builds the Serve application from its arguments."""

from typing import Any

import ray
from ray import serve
from ray.serve.config import DeploymentActorConfig

from hocket.actors.hosts.ray_internals import HEAD_NODE
from hocket.runtime.config import EngineConfig
from hocket.serve.deployment import Command, Hocket
from hocket.serve.fleet import FLEET, Fleet
from hocket.serve.keys import KeySource, KeySources

_SPARE_REQUESTS = 64
_FLEET_CALLS = 1_000_000  # questions must never crowd out the answers that they wait for


def build_app(args: dict[str, Any]) -> serve.Application:
    """`args`: `EngineConfig`'s fields, `deployment_config`, `api_key_file` and `admin_key_file`."""
    args = dict(args)
    for name in "api_key", "admin_key":
        if args.pop(name, None) is not None:
            raise ValueError(
                f"{name} must not be among the arguments, which Ray logs and shows. Choose a new "
                f"key, and set HOCKET_{name.upper()} on every node, or name a file in {name}_file"
            )
    options = dict(args.pop("deployment_config", None) or {})
    keys = (
        KeySource("api_key", file=args.pop("api_key_file", None)),
        KeySource("admin_key", file=args.pop("admin_key_file", None)),
    )
    return application(EngineConfig.read(args), keys, options)


def application(
    config: EngineConfig,
    keys: KeySources,
    options: dict[str, Any],
    command: Command | None = None,
) -> serve.Application:
    """For a `command`, the replica listens on a port itself."""
    return serve.deployment(Hocket, **deployment_options(config, options)).bind(
        config, keys, command
    )


def deployment_options(config: EngineConfig, given: dict[str, Any]) -> dict[str, Any]:
    """Serve's own defaults suit small models: 5 requests a replica, scaling at 2, a 20 s drain."""
    # With "auto", how many replicas there will be is not known yet.
    seqs = [
        (8 if count == "auto" else count) * config.for_role(role).running_seqs
        for role, count in config.roles.items()
    ]
    running = seqs[-1]
    most = sum(seqs) + config.max_waiting_seqs
    options = {
        "name": "Hocket",
        # The engine's queue fills first, and it answers 429 itself.
        "max_ongoing_requests": most + _SPARE_REQUESTS,
        "max_queued_requests": most,
        "backpressure_config": {"status_code": 429, "retry_after_s": 1},
        "graceful_shutdown_timeout_s": 600,
        "graceful_shutdown_wait_loop_s": 0.5,
        "health_check_period_s": 2,
        "health_check_timeout_s": 120,  # A busy host is slow to answer. A death is seen at once.
        "logging_config": {"enable_access_log": False},
    } | given
    # The replica only handles text. Its shards get their devices from a placement group.
    options["ray_actor_options"] = {"num_cpus": 0.1} | given.get("ray_actor_options", {})
    if given.get("autoscaling_config") or given.get("num_replicas") == "auto":
        target = {"target_ongoing_requests": 0.75 * running}
        options["autoscaling_config"] = target | dict(given.get("autoscaling_config") or {})
    fleet = DeploymentActorConfig(
        name=FLEET,
        actor_class=ray.remote(Fleet),
        actor_options={
            "num_cpus": 0,
            "max_concurrency": _FLEET_CALLS,
            # Beside Serve's controller, so that a lost worker node cannot take the version along.
            "resources": {HEAD_NODE: 0.001},
        },
    )
    options["deployment_actors"] = [fleet, *given.get("deployment_actors", [])]
    return options
