import functools
import os

import pytest
import torch
import uvloop

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
os.environ.pop("RAY_ADDRESS", None)

from tests.support import checkpoints


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(name) is the folder of a random checkpoint that transformers made."""
    return functools.cache(lambda name: checkpoints.make(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def llama(tiny):
    return tiny("llama")


@pytest.fixture(scope="session")
async def shared_ray():
    from hocket.actors.hosts.ray_cluster import Cluster

    os.environ["RAY_ADDRESS"] = "local"  # never a cluster that the developer has running
    async with Cluster.connected():
        del os.environ["RAY_ADDRESS"]
        yield
