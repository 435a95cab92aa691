"""Where a model's files are: a folder, or one commit of a hub repository."""

import hashlib
import json
from pathlib import Path
from typing import Any, Self

import huggingface_hub as hub
import msgspec
from huggingface_hub.errors import HFValidationError

_DEFINING = (".safetensors", "config.json", "tokenizer.json", "modules.json", "tokens_map.json")


class CheckpointError(ValueError):
    """The checkpoint is missing, broken, or needs something that Hocket does not implement."""


class UnsupportedError(CheckpointError):
    """A sound checkpoint that only another engine can run."""

    def __str__(self) -> str:
        return f'{self.args[0]}. vLLM may run it: set engine="vllm" (--engine vllm)'


class Checkpoint(msgspec.Struct, frozen=True):
    """A description that any node can turn into files. `commit` is None for a folder."""

    name: str
    commit: str | None
    files: frozenset[str]

    @classmethod
    def open(cls, model: str, revision: str | None = None) -> Self:
        folder = Path(model).expanduser()
        if folder.is_dir():
            return cls(str(folder.resolve()), None, _listing(folder))
        try:
            snapshot = Path(hub.hf_hub_download(model, "config.json", revision=revision)).parent
        except (OSError, HFValidationError) as error:
            raise CheckpointError(
                f"{model!r} is neither a folder nor a hub model that can be fetched: {error}"
            ) from error
        try:
            siblings = hub.model_info(model, revision=revision, timeout=30).siblings or []
            files = frozenset(sibling.rfilename for sibling in siblings)
        except Exception:  # Offline, by choice or not: what the cache holds is the checkpoint.
            files = _listing(snapshot)
        return cls(model, snapshot.name, files)

    def path(self, file: str) -> Path:
        """The file on this machine, downloaded if need be."""
        if file not in self.files:
            raise CheckpointError(f"{self.name} has no {file}")
        if self.commit is None:
            return Path(self.name, file)
        return Path(hub.hf_hub_download(self.name, file, revision=self.commit))

    def settings(self, file: str, kind: type = dict) -> Any:
        """The JSON in an optional file: empty if there is no such file."""
        if file not in self.files:
            return kind()
        try:
            settings = json.loads(self.path(file).read_bytes())
        except ValueError as error:
            raise CheckpointError(f"{file} of {self.name} is not valid JSON: {error}") from error
        if not isinstance(settings, kind):
            raise CheckpointError(f"{file} of {self.name} does not hold a {kind.__name__}")
        return settings

    def fingerprint(self) -> str:
        """Tells checkpoints apart wherever they are copied to. Large files are only sampled."""
        digest = hashlib.blake2b((self.commit or "").encode(), digest_size=8)
        for file in sorted(self.files if self.commit is None else ()):
            if file.endswith(_DEFINING):
                size = self.path(file).stat().st_size
                with self.path(file).open("rb") as opened:
                    for offset in range(0, size, max(4096, size // 1024)):
                        opened.seek(offset)
                        digest.update(opened.read(4096))
        return digest.hexdigest()

    def stamp(self) -> object:
        """Changes whenever a folder's weights are rewritten."""
        files = self.weight_files() if self.commit is None else []
        return [
            (found.st_size, found.st_mtime_ns) for found in (self.path(f).stat() for f in files)
        ]

    def download_weights(self) -> None:
        for file in self.weight_files():
            self.path(file)

    def weight_files(self) -> list[str]:
        index = self.settings("model.safetensors.index.json").get("weight_map", {})
        files = ["model.safetensors"] if "model.safetensors" in self.files else index.values()
        if not files:
            raise CheckpointError(
                f"{self.name} has no model.safetensors or model.safetensors.index.json; "
                "other weight formats are not supported"
            )
        return sorted(set(files))


def _listing(folder: Path) -> frozenset[str]:
    paths = [*folder.glob("*"), *folder.glob("*/*.json")]
    return frozenset(path.relative_to(folder).as_posix() for path in paths if path.is_file())
