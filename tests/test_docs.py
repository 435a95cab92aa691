"""The examples in the docs run, on a tiny model in place of the real one."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from hocket import EngineConfig, SamplingParams
from hocket.cli.main import build_parser, main
from tests.support.checkpoints import REAL_MODEL
from tests.support.processes import ray_environment

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


# The examples of these need real models, and run in tests/hocket/encoders.
ENCODER_PAGES = ["images", "encoder-decoders", "embeddings"]
# Those of data run in tests/hocket/data, and that of adapters needs a trained one.
OWN_TESTS = [*ENCODER_PAGES, "data", "adapters"]


def blocks(language):
    return [
        code
        for page in PAGES
        if language != "python" or page.stem not in OWN_TESTS
        for code in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
    ]


def test_every_setting_and_param_is_described():
    for kind, page in (EngineConfig, "settings"), (SamplingParams, "python"):
        text = (ROOT / f"docs/{page}.md").read_text()
        assert {name for name in kind.__struct_fields__ if f"`{name}`" not in text} == set()


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)


def test_commands_parse_and_the_batch_example_runs(llama, tmp_path, capsys):
    lines = [
        shlex.split(line, comments=True)
        for code in blocks("sh")
        for line in code.replace("\\\n", "").splitlines()
    ]
    commands = [words[1:] for words in lines if words[:1] in (["hocket"], ["scripts/run"])]
    assert len([build_parser().parse_args(command) for command in commands]) >= 5
    files = ["-i", str(ROOT / "docs/examples/requests.jsonl"), "-o", str(tmp_path / "out")]
    assert main(["batch", llama, *files, "--executor", "local"]) == 0
    assert "3 succeeded" in capsys.readouterr().out


@pytest.mark.parametrize(
    "index", [0, *(pytest.param(index, marks=pytest.mark.exhaustive) for index in range(1, 6))]
)
def test_python_examples_run(shared_ray, server, llama, monkeypatch, tmp_path, index):
    import ray

    examples = blocks("python")
    assert len(examples) == 6
    monkeypatch.setenv("RAY_ADDRESS", ray.get_runtime_context().gcs_address)
    code = examples[index].replace(REAL_MODEL, llama).replace('8000")', '8000", "user")')
    code = code.replace("http://127.0.0.1:8000", server.url).replace('key="none"', 'key="user"')
    if "serve.run" in code:
        code = (
            f'from ray import serve\nserve.start(proxy_location="Disabled")\n{code}serve.shutdown()'
        )
    monkeypatch.chdir(tmp_path)
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, env=ray_environment())
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.exhaustive
def test_the_rl_example_samples_from_the_weights_that_it_trains(shared_ray, llama, monkeypatch):
    import ray

    monkeypatch.setenv("RAY_ADDRESS", ray.get_runtime_context().gcs_address)
    printed = subprocess.check_output(
        [sys.executable, ROOT / "docs/examples/rl_rollout.py", llama],
        text=True,
        env=ray_environment(),
    )
    gaps = re.findall(r"weights \d: .* gap ([\d.]+)", printed)
    assert len(gaps) == 3 and max(map(float, gaps)) < 1e-3
