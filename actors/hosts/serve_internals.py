"""The private names of Ray Serve that Hocket touches."""

from hocket.actors.hosts.ray_internals import (  # noqa: F401
    begin_deleting,
    deployment_actors,
    is_draining,
    keep_serve_grpc_on_loopback,
    serve_is_running,
    serve_polling_often,
)
