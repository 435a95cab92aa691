"""Builds the Serve application from its arguments."""

import re
from collections.abc import Sequence
from typing import Any

import ray
from ray import serve
from ray.serve.config import DeploymentActorConfig

from hocket.actors.hosts.ray_internals import HEAD_NODE
from hocket.runtime.config import EngineConfig
from hocket.serve.arguments import (
    ModelArguments,
    read_log_level,
    read_models,
    read_origins,
    serve_options,
)
from hocket.serve.deployment import Hocket, Replica, Server
from hocket.serve.fleet import Fleet, fleet_name
from hocket.serve.keys import KeySource

_SPARE_REQUESTS = 64
_FLEET_CALLS = 1_000_000  # questions must never crowd out the answers that they wait for
_GATEWAY_REQUESTS = 1_000_000  # Each model limits its own.


def build_app(args: dict[str, Any]) -> serve.Application:
    """`args`: `EngineConfig`'s fields and `deployment_config`, or a list of such in `models`; and
    `api_key_file`, `admin_key_file`, `allowed_origins`, `log_level` and `gateway_config`.
    """
    args = dict(args)
    for name in "api_key", "admin_key":
        if args.pop(name, None) is not None:
            raise ValueError(
                f"{name} must not be among the arguments, which Ray logs and shows. Choose a new "
                f"key, and set HOCKET_{name.upper()} on every node, or name a file in {name}_file"
            )
    keys = (
        KeySource("api_key", file=args.pop("api_key_file", None)),
        KeySource("admin_key", file=args.pop("admin_key_file", None)),
    )
    server = Server(
        keys,
        read_log_level(args.pop("log_level", "info")),
        read_origins(args.pop("allowed_origins", ())),
    )
    gateway = serve_options("gateway_config", args)
    args.pop("gateway_config", None)
    models = read_models(args)
    first = models[0]
    are_several = args.get("models") is not None
    # Past this limit Serve's proxy would answer in plain text, and a gateway answers in JSON.
    if are_several or gateway or first.deployment.get("max_queued_requests", -1) >= 0:
        return _behind_gateway(models, server, gateway, are_several)
    return application([first.config], server, first.deployment)


def application(
    configs: Sequence[EngineConfig], server: Server, given: dict[str, Any]
) -> serve.Application:
    """One deployment, whose replicas run the models and take HTTP requests."""
    options = deployment_options(configs[0], {"max_queued_requests": -1} | given, len(configs))
    return serve.deployment(Hocket, **options).bind(configs, server)


def _behind_gateway(
    models: Sequence[ModelArguments], server: Server, given: dict[str, Any], are_several: bool
) -> serve.Application:
    deployments = []
    for model in models:
        name = re.sub(r"[^\w.-]+", "_", model.config.name, flags=re.ASCII)[-80:]
        options = deployment_options(model.config, {"name": f"Hocket-{name}"} | model.deployment)
        deployment = serve.deployment(Replica, **options)
        deployments.append(deployment.bind([model.config], server, are_several))
    defaults = {"name": "Gateway", "max_ongoing_requests": _GATEWAY_REQUESTS}
    gateway = serve.deployment(Hocket, **_replica_options(defaults | given, fleets=1))
    return gateway.bind([model.config for model in models], server, deployments)


def deployment_options(
    config: EngineConfig, given: dict[str, Any], fleets: int = 1
) -> dict[str, Any]:
    """Serve's own defaults suit small models: 5 requests a replica, and scaling at 2."""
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
    } | given
    autoscales = given.get("autoscaling_config") or given.get("num_replicas") == "auto"
    if config.placement_group:
        if autoscales or given.get("num_replicas") not in (None, 1):
            raise ValueError(
                "one Serve replica takes all of placement_group: set replicas, "
                "and neither num_replicas nor autoscaling_config"
            )
        options["max_surge_percent"] = 0  # A new one needs the old one's place.
    if autoscales:
        target = {"target_ongoing_requests": 0.75 * running}
        options["autoscaling_config"] = target | dict(given.get("autoscaling_config") or {})
    return _replica_options(options, fleets)


def _replica_options(given: dict[str, Any], fleets: int) -> dict[str, Any]:
    options = {
        "max_surge_percent": 20,  # rounded up, so a new replica starts before an old one stops
        "graceful_shutdown_timeout_s": 600,
        "graceful_shutdown_wait_loop_s": 0.5,
        "health_check_period_s": 2,
        "health_check_timeout_s": 120,  # A busy host is slow to answer. A death is seen at once.
        "logging_config": {"enable_access_log": False},
    } | given
    # The replica only handles text. Its shards get their devices from a placement group.
    options["ray_actor_options"] = {"num_cpus": 0.1} | given.get("ray_actor_options", {})
    options["deployment_actors"] = [
        *map(_fleet, range(fleets)),
        *given.get("deployment_actors", []),
    ]
    return options


def _fleet(index: int) -> DeploymentActorConfig:
    return DeploymentActorConfig(
        name=fleet_name(index),
        actor_class=ray.remote(Fleet),
        actor_options={
            "num_cpus": 0,
            "max_concurrency": _FLEET_CALLS,
            # Beside Serve's controller, so that a lost worker node cannot take the version along.
            "resources": {HEAD_NODE: 0.001},
        },
    )
