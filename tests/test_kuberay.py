"""The KubeRay example agrees with Hocket and with the Ray that it runs on."""

import inspect
import re
import tomllib
from pathlib import Path

import yaml

from hocket import EngineConfig

ROOT = Path(__file__).parents[1]
TEXT = (ROOT / "docs/examples/kuberay.yaml").read_text()
SPEC = yaml.safe_load(TEXT)["spec"]
CLUSTER = SPEC["rayClusterConfig"]
WORKER = CLUSTER["workerGroupSpecs"][0]["template"]["spec"]


def test_the_image_has_a_python_and_a_ray_that_hocket_runs_on():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ray_version, minor = re.search(r"rayproject/ray:([\d.]+)-py3(\d+)-gpu", TEXT).groups()
    assert project["requires-python"] == f">=3.{minor}"
    assert ray_version == CLUSTER["rayVersion"]
    required = f"ray[serve]>={ray_version.rpartition('.')[0]},"
    assert any(dependency.startswith(required) for dependency in project["dependencies"])


def test_an_old_cluster_outlasts_the_drain():
    from hocket.serve.app import deployment_options

    drain = deployment_options(EngineConfig("m"), {})["graceful_shutdown_timeout_s"]
    assert SPEC["rayClusterDeletionDelaySeconds"] >= drain
    assert WORKER["terminationGracePeriodSeconds"] >= drain


def test_a_worker_is_ready_once_its_raylet_is():
    from ray._private.ray_constants import DEFAULT_DASHBOARD_AGENT_LISTEN_PORT
    from ray.dashboard.modules.reporter import healthz_agent

    probe = WORKER["containers"][0]["readinessProbe"]["httpGet"]
    assert probe["port"] == DEFAULT_DASHBOARD_AGENT_LISTEN_PORT
    assert f'routes.get("{probe["path"]}")' in inspect.getsource(healthz_agent)


def test_requests_go_to_the_head_which_always_has_a_proxy():
    port = yaml.safe_load(SPEC["serveConfigV2"])["http_options"]["port"]
    head = CLUSTER["headGroupSpec"]["template"]["spec"]["containers"][0]
    assert {"containerPort": port, "name": "serve"} in head["ports"]
    assert f"http://hocket-head-svc:{port}" in TEXT
