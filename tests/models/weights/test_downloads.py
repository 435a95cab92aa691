"""Which files are fetched from a hub, here one on loopback that serves a folder."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, hf_api
from safetensors.torch import load_file, save_file

from hocket import CheckpointError, EngineConfig
from hocket.engine.resolve import open_tokenizer
from hocket.models.adapters.read import read_adapter
from hocket.models.describe import describe
from hocket.models.weights.checkpoint import Checkpoint
from tests.support import adapters, tiny_models
from tests.support.checkpoints import edited
from tests.support.loading import load
from tests.support.rewrites import FILE, with_tensors
from tests.support.runners import settings_for

MODEL = "org/model"
COMMIT = "c" * 40
INDEX = "model.safetensors.index.json"


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        self.wfile.write(self.answer())

    def answer(self):
        hub = self.server
        path = self.path.partition("?")[0]
        hub.paths.append(path)
        if path.startswith("/api/"):
            siblings = [{"rfilename": file.name} for file in hub.folder.iterdir()]
            listing = json.dumps({"id": MODEL, "sha": COMMIT, "siblings": siblings})
            return self.begin(hub.listing_status, listing.encode())
        file = hub.folder / path.rpartition("/")[2]
        if not file.exists():
            return self.begin(404, b"", {"X-Error-Code": "EntryNotFound"})
        if self.command == "GET" and "range" not in self.headers and file.suffix == ".safetensors":
            hub.fetched.add(file.stem)
        data = file.read_bytes()
        return self.begin(200, data, {"ETag": hashlib.sha256(data).hexdigest()})

    def begin(self, status, body, headers=None):
        self.send_response(status)
        usual = {"X-Repo-Commit": COMMIT, "Content-Length": len(body)}
        for name, value in (usual | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder = tmp_path / "repository"
        server.folder.mkdir()
        server.listing_status = 200
        server.fetched = set()
        server.paths = []
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def publish(hub, model, file_of):
    """With an index, and each tensor in the file that `file_of` names."""
    stored = load_file(Path(edited(model, hub.folder), FILE))
    files = {name: f"{file_of(name)}.safetensors" for name in stored}
    for file in set(files.values()):
        save_file({name: stored[name] for name in stored if files[name] == file}, hub.folder / file)
    (hub.folder / INDEX).write_text(json.dumps({"weight_map": files}))
    (hub.folder / FILE).unlink()


def by_role(name):
    if "vision" in name or "projector" in name:
        return "tower"
    if ".experts." in name:
        return "expert" + name.partition(".experts.")[2].partition(".")[0]
    if ".layers." in name:
        return "layer" + name.partition(".layers.")[2].partition(".")[0]
    return "embedding" if "embed_tokens" in name else "last"


@pytest.mark.parametrize("model_type", ["llava", "gemma3"])
def test_a_stage_fetches_neither_other_stages_layers_nor_a_tower(hub, model_type):
    publish(hub, tiny_models.checkpoint(model_type), by_role)
    layers = {file.stem for file in hub.folder.glob("layer*")}
    weights = load(MODEL, 0, 1, 0, 2)
    assert hub.fetched == set(map(by_role, weights.bindings))
    assert {"embedding", "layer0"} <= hub.fetched < {"embedding", *layers}
    Checkpoint.open(MODEL).download_weights()
    assert hub.fetched == {"embedding", "last", *layers}


@pytest.mark.parametrize("model_type", ["mixtral", "olmoe"])
def test_a_rank_fetches_only_its_own_experts(hub, model_type):
    publish(hub, tiny_models.checkpoint(model_type), by_role)
    experts = sorted(file.stem for file in hub.folder.glob("expert*"))
    load(MODEL, 1, 2)
    assert hub.fetched & set(experts) == set(experts[len(experts) // 2 :])


def test_names_are_checked_against_the_index_before_any_download(hub, llama, tmp_path):
    bias = {"model.layers.1.mlp.up_proj.bias": torch.ones(4)}
    publish(hub, with_tensors(edited(llama, tmp_path / "more"), lambda t: t.update(bias)), by_role)
    with pytest.raises(CheckpointError, match=r"no layer.*up_proj\.bias"):
        load(MODEL, 0, 1, 0, 2)
    assert not hub.fetched


def test_a_tensor_that_the_index_leaves_out_is_named(hub, llama):
    publish(hub, llama, by_role)
    stored = load_file(hub.folder / "last.safetensors") | {"model.norm.bias": torch.ones(72)}
    save_file(stored, hub.folder / "more")
    (hub.folder / "more").replace(hub.folder / "last.safetensors")
    with pytest.raises(CheckpointError, match=r"model\.norm\.bias, which its index lacks"):
        load(MODEL)


def test_a_missing_head_is_seen_without_a_download(hub, llama):
    edited(llama, hub.folder, tie_word_embeddings=False)
    assert describe(Checkpoint.open(MODEL)).headless
    assert not hub.fetched


def test_a_hub_that_cannot_list_is_named_unless_the_cache_will_do(hub, llama):
    publish(hub, llama, by_role)
    hub.listing_status = 500
    with pytest.raises(CheckpointError, match="hub answered 500"):
        load(MODEL)
    hub.listing_status = 200
    load(MODEL, 0, 1, 0, 2)
    hub.listing_status = 500
    assert "model.norm.weight" in load(MODEL, 0, 1, 1, 2).bindings
    with pytest.raises(CheckpointError, match=r"tokenizer\.json.*hub answered 500"):
        Checkpoint.open(MODEL).path("tokenizer.json")


@pytest.mark.parametrize(
    ("file", "message"),
    [("model.gguf", "GGUF"), ("adapter_config.json", "adapter"), ("README.md", "no config.json")],
)
def test_a_repository_of_something_else_is_named(hub, llama, file, message):
    shutil.copy(Path(llama, "config.json"), hub.folder / file)
    with pytest.raises(CheckpointError, match=message):
        Checkpoint.open(MODEL)


@pytest.mark.parametrize(("tokenizer", "revision"), [(MODEL, "v2"), ("org/other", "main")])
def test_only_the_models_own_tokenizer_is_read_at_its_revision(hub, llama, tokenizer, revision):
    edited(llama, hub.folder)
    open_tokenizer(EngineConfig(model=MODEL, revision="v2", tokenizer=tokenizer))
    assert f"/{tokenizer}/resolve/{revision}/tokenizer_config.json" in hub.paths


def test_an_adapter_on_the_hub_is_its_folders(hub, llama):
    folder = adapters.make(llama).folder
    shutil.copytree(folder, hub.folder, dirs_exist_ok=True)
    info = settings_for(llama).model
    assert read_adapter(MODEL, info, 16, revision="main") == read_adapter(folder, info, 16)
