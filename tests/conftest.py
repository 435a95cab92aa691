import functools
import os
import random
import signal
from types import SimpleNamespace

# Many processes share a few cores here: none may spin, and Serve must notice load quickly.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
os.environ["RAY_SERVE_HANDLE_AUTOSCALING_METRIC_PUSH_INTERVAL_S"] = "0.5"
os.environ["RAY_SERVE_REPLICA_AUTOSCALING_METRIC_PUSH_INTERVAL_S"] = "0.5"

import pytest
import torch
import uvloop

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
os.environ.pop("RAY_ADDRESS", None)

from hocket.bench.server import free_port
from tests.support import checkpoints
from tests.support.checkpoints import edited
from tests.support.servers import serving


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the exhaustive tests too")
    parser.addoption("--rehearse", action="store_true", help="the CPU stands in for the GPU")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[i for i in items if "exhaustive" in i.keywords])
        items[:] = [item for item in items if "exhaustive" not in item.keywords]


def pytest_sessionstart():
    """A shell's background job ignores Ctrl-C, and the servers that tests start would too."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    if request.config.getoption("--rehearse"):
        return "cpu"
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(name) is the folder of a random checkpoint that transformers made."""
    return functools.cache(
        lambda name, noise=0: checkpoints.make(name, tmp_path_factory.mktemp(name), noise=noise)
    )


@pytest.fixture(scope="session")
def llama(tiny):
    return tiny("llama")


@pytest.fixture(scope="session")
def retrained(tmp_path_factory):
    """`llama` with other weights."""
    return checkpoints.make("llama", tmp_path_factory.mktemp("retrained"), seed=1)


@pytest.fixture(scope="session")
async def shared_ray():
    from hocket.actors.hosts.ray_cluster import Cluster

    os.environ["RAY_ADDRESS"] = "local"  # never a cluster that the developer has running
    async with Cluster.connected(include_dashboard=True, dashboard_port=free_port()):
        del os.environ["RAY_ADDRESS"]
        yield


@pytest.fixture(scope="session")
def server(llama, tmp_path_factory):
    """One real server, with a context so long that a request outlasts a test."""
    folder = tmp_path_factory.mktemp("served")
    model, log = edited(llama, folder / "model", max_position_embeddings=65536), folder / "log"
    flags = "--served-model-name tiny --device cpu --max-num-seqs 4 --max-waiting-seqs 12"
    flags += " --max-num-batched-tokens 64 --api-key user"
    with serving(model, log, *flags.split(), HOCKET_ADMIN_KEY="admin") as (process, url):
        yield SimpleNamespace(process=process, url=url, log=log)


@pytest.fixture
def random_drafts(monkeypatch):
    """A tiny model's drafts seldom pay, so sequences draft by lot instead."""
    draw = random.Random(0)

    def choose(speculator, sequences, room):
        return {s: draw.randint(0, speculator._policy.most) for s in sequences}

    monkeypatch.setattr("hocket.runtime.scheduling.speculation.Speculator.choose", choose)
