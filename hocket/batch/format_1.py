"""The model's fingerprint in result files of format 1. Stored files depend on every detail of it,
so it shares no logic with the code that reads checkpoints."""

import hashlib
from pathlib import Path

from hocket.models.weights.checkpoint import Checkpoint
from hocket.runtime.config import EngineConfig

_SAMPLED = (".safetensors", "config.json", "tokenizer.json", "modules.json", "tokens_map.json")
_BLOCK = 4096


def model_fingerprint(checkpoint: Checkpoint, config: EngineConfig) -> str:
    identity = (
        _sampled(checkpoint),
        config.load_format,
        config.served_model_name,
        _template(checkpoint, config.chat_template),
        config.logprobs_mode,
    )
    return hashlib.blake2b(repr(identity).encode(), digest_size=8).hexdigest()


def _sampled(checkpoint: Checkpoint) -> str:
    """Of a hub model's commit, or of about a thousand blocks of each file in a folder."""
    digest = hashlib.blake2b((checkpoint.commit or "").encode(), digest_size=8)
    if checkpoint.commit is not None:
        return digest.hexdigest()
    folder = Path(checkpoint.name)
    for path in sorted([*folder.glob("*"), *folder.glob("*/*.json")], key=str):
        if path.is_file() and path.name.endswith(_SAMPLED):
            size = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, size, max(_BLOCK, size // 1024)):
                    file.seek(offset)
                    digest.update(file.read(_BLOCK))
    return digest.hexdigest()


def _template(checkpoint: Checkpoint, given: str | None) -> str | None:
    if given is not None:
        return given if "{{" in given or "{%" in given else Path(given).read_text("utf-8-sig")
    if "chat_template.jinja" in checkpoint.files:
        return checkpoint.path("chat_template.jinja").read_text("utf-8-sig")
    stored = checkpoint.settings("tokenizer_config.json").get("chat_template")
    if isinstance(stored, list):
        return {named["name"]: named["template"] for named in stored}.get("default")
    return stored or None
