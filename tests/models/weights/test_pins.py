import json
import shutil
from pathlib import Path

import pytest

from hocket import CheckpointError
from hocket.models.hosted.build import build_module
from hocket.models.hosted.spec import HostedSpec
from hocket.models.weights import checkpoint, digests
from hocket.models.weights.checkpoint import ChangedError, Checkpoint, folder_stamps
from tests.support.checkpoints import edited
from tests.support.rewrites import FILE, overwrite_half, rename_over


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
    for file in "README.md", "trainer_state.json", "run_config.json", "copy/config.json":
        (tmp_path / file).write_text("{}")
    assert pinned(tmp_path).fingerprint == found[0]
    (tmp_path / "1_Pooling").mkdir()
    deciding = [FILE, "config.json", "generation_config.json", "tokenizer_config.json"]
    deciding += ["tokenizer.model.v3", "chat_template.jinja", "hf_quant_config.json"]
    deciding += ["sentence_xlm-roberta_config.json", "1_Pooling/config.json"]
    for file in deciding:
        with (tmp_path / file).open("a") as opened:
            opened.write(" ")
        found.append(pinned(tmp_path).fingerprint)
    assert len(set(found)) == 1 + len(deciding)


def test_for_vllm_only_the_weights_that_it_reads_are_pinned(tmp_path):
    for file in "optimizer.pt", "optimizer.safetensors", "training_args.bin", "model-q4.gguf":
        (tmp_path / file).touch()
    for file in "model.pt", "pytorch_model.bin", FILE:
        (tmp_path / file).touch()
        assert list(Checkpoint.open(str(tmp_path)).pin_weights(any_format=True).digests) == [file]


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


def test_a_folder_is_at_rest_while_only_its_logs_change(llama, retrained, tmp_path):
    before = folder_stamps(edited(llama, tmp_path))
    for file in "train.log", "results.jsonl", "optimizer.pt":
        (tmp_path / file).touch()
    (tmp_path / "latest-run").symlink_to("gone")
    assert folder_stamps(str(tmp_path)) == before
    rename_over(tmp_path, retrained)
    assert folder_stamps(str(tmp_path)) != before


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


def test_code_is_pinned_only_where_it_may_run(llama, tmp_path):
    before = Checkpoint.open(edited(llama, tmp_path)).pin_settings().fingerprint
    (tmp_path / "modeling.py").write_text("one = 1")
    checkpoint = Checkpoint.open(str(tmp_path))
    assert checkpoint.pin_settings().fingerprint == before
    with_code = checkpoint.pin_settings(code=True)
    (tmp_path / "modeling.py").write_text("one = 2")
    with pytest.raises(CheckpointError, match=r"modeling\.py.*has changed"):
        with_code.verify_settings()
    config = json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "modeling.Config"}})
    digests = (with_code.digests["modeling.py"],)
    with pytest.raises(CheckpointError, match=r"Python files.*have changed"):
        build_module(HostedSpec(config=config, code=(str(tmp_path), None), code_digests=digests))
