"""`scripts/gpu-check` meets a GPU seldom, so its plan is checked here."""

import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def plan():
    return subprocess.check_output([ROOT / "scripts/gpu-check", "--plan"], text=True)


def test_every_path_that_it_names_exists(plan):
    paths = re.findall(r"tests/\S+", plan)
    assert len(paths) > 40
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_every_row_of_the_gpu_benchmark_runs(plan, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from benchmarks.gpu.main import ROWS

    assert sorted(re.findall(r"bench\.py gpu (\S+)", plan)) == sorted(ROWS)


def test_the_docs_describe_every_stage():
    refused = subprocess.run([ROOT / "scripts/gpu-check", "none"], capture_output=True, text=True)
    stages = refused.stderr.partition("The stages are: ")[2].split()
    page = (ROOT / "docs/checking.md").read_text().partition("| Stage |")[2].partition("\n\n")[0]
    assert re.findall(r"^\| `([\w-]+)`", page, re.M) == stages


def test_two_stages_in_one_argument_are_refused():
    command = [ROOT / "scripts/gpu-check", "--plan", "kernels attention"]
    assert subprocess.run(command, capture_output=True).returncode == 2
