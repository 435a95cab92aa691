import shutil
from pathlib import Path

import pytest

from hocket import CheckpointError
from hocket.models import checkpoint, digests
from hocket.models.checkpoint import ChangedError, Checkpoint
from tests.support.checkpoints import edited
from tests.support.rewrites import FILE, overwrite_half


def pinned(folder):
    return Checkpoint.open(str(folder)).pin_settings().pin_weights()


def test_every_byte_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_BLOCK_BYTES", 16)
    monkeypatch.setattr(digests, "_READ_BYTES", 6)
    found = set()
    for index in range(41):
        data = bytes(index == place for place in range(40))
        (tmp_path / "file").write_bytes(data)
        assert digests.digest_file(tmp_path / "file") == digests.digest_bytes(data)
        found.add(digests.digest_bytes(data))
    assert len(found) == 41


def test_a_fingerprint_is_of_what_decides_results_wherever_it_lies(llama, tmp_path):
    shutil.copytree(llama, tmp_path, dirs_exist_ok=True)
    (tmp_path / "modules.json").write_text('[{"path": ""}, {"path": "1_Pooling"}]')
    found = [pinned(tmp_path).fingerprint]
    assert pinned(shutil.copytree(tmp_path, tmp_path / "copy")).fingerprint == found[0]
    for file in "README.md", "trainer_state.json", "copy/config.json":
        (tmp_path / file).write_text("{}")
    assert pinned(tmp_path).fingerprint == found[0]
    (tmp_path / "1_Pooling").mkdir()
    for file in FILE, "config.json", "chat_template.jinja", "1_Pooling/config.json":
        with (tmp_path / file).open("a") as opened:
            opened.write(" ")
        found.append(pinned(tmp_path).fingerprint)
    assert len(set(found)) == 5


def test_settings_and_weights_are_of_one_moment(llama, tmp_path):
    opened = Checkpoint.open(edited(llama, tmp_path)).pin_settings()
    edited(llama, tmp_path, rms_norm_eps=0.1)
    for read in opened.pin_weights, lambda: opened.settings("config.json"):
        with pytest.raises(ChangedError, match=r"config\.json"):
            read()


def test_a_reader_hashes_only_a_file_that_was_touched(llama, retrained, tmp_path, monkeypatch):
    files = pinned(edited(llama, tmp_path))
    hashed = []
    monkeypatch.setattr(
        checkpoint, "digest_file", lambda path: hashed.append(path) or digests.digest_file(path)
    )
    with files.unchanged():
        assert not hashed
    (tmp_path / FILE).touch()
    for _ in range(2):
        with files.unchanged():
            assert len(hashed) == 1
    with pytest.raises(ChangedError, match=FILE), files.unchanged():
        overwrite_half(tmp_path, retrained)


def test_a_commit_is_not_hashed():
    files = frozenset(["config.json", FILE])
    one, other = (Checkpoint("org/model", commit, files) for commit in "ab")
    assert one.pin_settings().pin_weights(any_format=True).digests == {"commit": "a"}
    assert one.fingerprint != other.fingerprint


def test_the_config_may_name_the_weights_file(llama, tmp_path):
    edited(llama, tmp_path, transformers_weights="tuned.safetensors")
    shutil.copy(tmp_path / FILE, tmp_path / "tuned.safetensors")
    assert pinned(tmp_path).weight_files() == ["tuned.safetensors"]


@pytest.mark.parametrize("file", ["adapter_config.json", "adapter_model.safetensors"])
def test_an_adapter_beside_whole_weights_is_refused(llama, tmp_path, file):
    Path(edited(llama, tmp_path), file).write_text("{}")
    with pytest.raises(CheckpointError, match=f"PEFT adapter.*{file}.*merged"):
        Checkpoint.open(str(tmp_path))
