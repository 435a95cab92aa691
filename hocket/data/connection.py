"""A Ray for a script's datasets. Left to themselves, Ray Data's readers call a bare `ray.init`."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from hocket.actors.hosts.ray_cluster import Cluster
from hocket.background import Background

# Ray Data collects usage in the driver, which has none of the private Ray's variables, and asks
# a Prometheus on this machine for more.
_NO_USAGE = "RAY_DATA_USAGE_DISABLED"


@contextmanager
def connected() -> Iterator[None]:
    """Joins the user's cluster, or starts a private Ray that ends with the block."""
    with ExitStack() as stack:
        stack.enter_context(closing(Background(Cluster.connected())))
        if Cluster.private and _NO_USAGE not in os.environ:
            os.environ[_NO_USAGE] = "1"
            stack.callback(os.environ.pop, _NO_USAGE, None)
        yield
