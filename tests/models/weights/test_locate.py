"""A name that gives no checkpoint gets a message about its real cause."""

import shutil
from pathlib import Path

import pytest

from hocket import CheckpointError
from hocket.models.weights.checkpoint import Checkpoint


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("./nowhere", "nowhere does not exist"),
        ("~/nowhere/at/all", "/nowhere/at/all does not exist"),
        ("./nowhere.gguf", "does not exist"),
        ("s3://bucket/model", "not read from s3://"),
        ("gs://bucket/model", "not read from gs://"),
        ("org/model/model-Q4_K_M.gguf", "GGUF is not supported"),
        ("org/model-GGUF:Q4_K_M", "GGUF is not supported"),
        ("./model.gguf", "GGUF is not supported"),
        ("model.safetensors", "is a file: give the folder"),
    ],
)
def test_a_name_that_is_no_folder(tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    Path("model.gguf").touch()
    Path("model.safetensors").touch()
    with pytest.raises(CheckpointError, match=message):
        Checkpoint.open(name)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["model-Q8_0.gguf"], r"model-Q8_0\.gguf\. GGUF is not supported"),
        (["config.json", "model-Q8_0.gguf"], r"model-Q8_0\.gguf\. GGUF is not supported"),
        (["adapter_config.json", "adapter_model.safetensors"], "only a PEFT adapter.*base model"),
        (["config.json", "pytorch_model.bin"], r"pickled \(pytorch_model\.bin\)"),
        (["config.json", "model-00001-of-00002.safetensors"], "index.json that would list"),
        (["checkpoint-500/config.json"], "its folder checkpoint-500 has one"),
    ],
)
def test_a_folder_of_something_else(llama, tmp_path, files, message):
    for file in files:
        (tmp_path / file).parent.mkdir(exist_ok=True)
        shutil.copy(Path(llama, "config.json"), tmp_path / file)
    with pytest.raises(CheckpointError, match=message):
        Checkpoint.open(str(tmp_path)).weight_files()
