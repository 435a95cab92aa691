"""A replica's metrics reach the endpoint from which Prometheus reads Ray's."""

import os
import subprocess
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

# Hocket's private Ray collects no metrics, so this one is told to, as a user's cluster would.
SCRIPT = """
import asyncio, sys, time, urllib.request
import ray
from ray import serve
from hocket import SamplingParams
from hocket.actors.hosts import ray_private
from hocket.actors.hosts.ray_cluster import Cluster
from hocket.serve import build_app
from hocket.bench.server import free_port

def scrape(model):
    serve.start(proxy_location="Disabled")
    app = build_app({"model": model, "served_model_name": "tiny", "device": "cpu"})
    llm = serve.run(app, route_prefix=None)
    llm.complete.remote([[5]] * 3, SamplingParams(max_tokens=2, ignore_eos=True)).result()
    token = open(Cluster.private.environment["RAY_AUTH_TOKEN_PATH"]).read()
    url = urllib.request.Request(
        f"http://127.0.0.1:{ray.nodes()[0]['MetricsExportPort']}/metrics",
        headers={"Authorization": f"Bearer {token}"},
    )
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        text = urllib.request.urlopen(url).read().decode()
        if "ray_hocket_finished_total" in text:
            time.sleep(12)  # for an export from after the requests
            text = urllib.request.urlopen(url).read().decode()
            break
        time.sleep(1)
    open(sys.argv[2], "w").write(text)

async def main():
    ray_private._SETTINGS["enable_metrics_collection"] = True
    async with Cluster.connected(include_dashboard=True, dashboard_port=free_port()):
        await asyncio.to_thread(scrape, sys.argv[1])

asyncio.run(main())
"""


@pytest.mark.exhaustive
def test_they_have_the_same_names_after_rays_prefix(llama, tmp_path):
    command = [sys.executable, "-c", SCRIPT, llama, tmp_path / "metrics"]
    subprocess.run(command, env=os.environ | {"RAY_ADDRESS": "local"}, check=True)
    values = {
        (sample.name, sample.labels.get("reason") or sample.labels.get("le")): sample.value
        for family in text_string_to_metric_families((tmp_path / "metrics").read_text())
        for sample in family.samples
        if sample.labels.get("model") == "tiny"
    }
    assert values["ray_hocket_up", None] == 1
    assert values["ray_hocket_finished_total", "length"] == 3
    assert values["ray_hocket_completion_tokens_total", None] == 6
    assert values["ray_hocket_replica_restarts_total", None] == 0
    lengths = "ray_hocket_completion_length_tokens_bucket"
    assert [values[lengths, bound] for bound in ("1.0", "2.0", "+Inf")] == [0, 3, 3]
