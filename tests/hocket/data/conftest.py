import pytest


@pytest.fixture(scope="module")
def cluster(shared_ray):
    import ray.data

    from hocket.data import connected

    ray.data.DataContext.get_current().enable_progress_bars = False
    with connected():
        yield
