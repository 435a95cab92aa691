"""Whichever disk is full, the message says which."""

import errno
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub as hub
import pytest

from hocket.cli.main import main
from hocket.models import child
from hocket.models.weights.checkpoint import Checkpoint, CheckpointError

FULL = "No space left on device"
LOCAL = ["--executor", "local", "--device", "cpu"]


def no_space(*_, **__):
    raise OSError(errno.ENOSPC, FULL)


def test_standard_output():
    program = (
        "import sys; from hocket.cli import main, terminal, text\n"
        "async def generate(_): terminal.show('Paris')\n"
        "text.generate = generate; sys.exit(main.main(['generate', 'model', 'hi']))"
    )
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-c", program]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, env=buffered)
    assert (done.returncode, done.stderr) == (1, f"hocket: [Errno 28] {FULL}: 'standard output'\n")


def test_a_trace(llama, capsys):
    main(["generate", llama, "hi", "--max-tokens", "1", "--trace", "/dev/full", *LOCAL])
    assert f"/dev/full: [Errno 28] {FULL}" in capsys.readouterr().err


def test_a_channel_file(llama, capsys):
    assert main(["calibrate", llama, "--tokens", "16", "-o", "/dev/full", *LOCAL]) == 1
    assert f"{FULL}: '/dev/full'" in capsys.readouterr().err


def test_the_temporary_folder_of_a_benchmark(llama, capsys, monkeypatch):
    monkeypatch.setattr(Path, "write_text", no_space)
    assert main(["bench", llama, "--workload", "host", *LOCAL]) == 1
    assert f"{FULL} in the temporary folder {tempfile.gettempdir()}" in capsys.readouterr().err


def test_the_temporary_folder_of_a_child_process(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import pathlib; pathlib.Path('/dev/full').write_text('answer')")
    with pytest.raises(OSError, match=f"{FULL} in the temporary folder"):
        child.ask_a_process(str(script), None, str)


def test_the_folder_of_a_private_ray(monkeypatch):
    from hocket.actors.hosts import ray_private

    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=40_000))
    with pytest.raises(OSError, match="No space left for Ray's files in /"):
        ray_private.PrivateRay()


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, FULL), RuntimeError(f"IO Error: {FULL} (os error 28)")]
)
def test_the_hubs_cache(monkeypatch, error):
    def download(*_, **__):
        raise error

    monkeypatch.setattr(hub, "hf_hub_download", download)
    place = f"{FULL} in the hub's cache {hub.constants.HF_HUB_CACHE}"
    with pytest.raises(CheckpointError, match=place):
        Checkpoint.open("org/model")
    with pytest.raises(CheckpointError, match=f"model.safetensors of org/model .*{place}"):
        Checkpoint("org/model", "abc", frozenset(["model.safetensors"])).path("model.safetensors")
