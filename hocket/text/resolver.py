"""Asks transformers what a folder of tokenizer files means, and keeps the answer as plain data.

As a script it hides torch, which transformers would otherwise spend seconds importing.
"""

import sys
from pathlib import Path
from typing import Any

import msgspec

QUESTION = "question.msgpack"
ANSWER = "answer.msgpack"


class Resolved(msgspec.Struct, frozen=True):
    """All that it takes to tokenise as `AutoTokenizer` does, with only the tokenizers library."""

    source: str  # the tokenizer that transformers built, in tokenizer.json's format
    special_tokens: dict[str, str] = {}  # by the names that templates know them by
    special_ids: frozenset[int] = frozenset()
    templates: dict[str, str] = {}
    split_special_tokens: bool = False
    sanitize_control_tokens: bool = False
    fill_token: str | None = None  # Code Llama's class rearranges a text around it
    model_max_length: int = sys.maxsize


def resolve(folder: Path, name: str, options: dict[str, Any]) -> Resolved | str:
    """The tokenizer, or why there is none. The folder's own code is never run."""
    try:
        return _describe(_load(folder, name, options))
    except Exception as error:  # transformers and tokenizers raise every kind.
        return " ".join(f"{type(error).__name__}: {error}".replace(str(folder), name).split())


def _load(folder: Path, name: str, options: dict[str, Any]) -> Any:
    from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, TokenizersBackend

    safely = {"trust_remote_code": False, "local_files_only": True}
    try:
        config = AutoConfig.from_pretrained(folder, **safely)
    except Exception:  # Whether the model can run is not for its tokenizer to say.
        config = PreTrainedConfig.from_pretrained(folder)
    config.name_or_path = name  # transformers corrects some hub models' tokenizers by name.
    tokenizer = AutoTokenizer.from_pretrained(folder, **options | safely | {"config": config})
    # DeepSeek's distilled models name this class wrongly. transformers 5.27 sees that for itself,
    # but 5.17 builds a tokenizer that drops every space.
    if type(tokenizer).__name__ == "LlamaTokenizer" and _is_byte_level(folder / "tokenizer.json"):
        return TokenizersBackend.from_pretrained(folder, **options | safely)
    return tokenizer


def _is_byte_level(file: Path) -> bool:
    stored = msgspec.json.decode(file.read_bytes()) if file.exists() else {}
    return (stored.get("decoder") or {}).get("type") == "ByteLevel"


def _describe(tokenizer: Any) -> Resolved:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise NotImplementedError(f"{type(tokenizer).__name__} is not built on tokenizers")
    if tokenizer.vocab_size <= len(tokenizer.all_special_ids):
        raise ValueError(f"{type(tokenizer).__name__} found no vocabulary")
    templates = tokenizer.chat_template or {}
    described = {
        "source": tokenizer.backend_tokenizer.to_str(),
        "special_tokens": tokenizer.special_tokens_map,
        "special_ids": [token for token in tokenizer.all_special_ids if token is not None],
        "templates": {"default": templates} if isinstance(templates, str) else templates,
        "split_special_tokens": bool(tokenizer.split_special_tokens),
        "sanitize_control_tokens": bool(getattr(tokenizer, "sanitize_control_tokens", False)),
        "fill_token": getattr(tokenizer, "fill_token", None),
        "model_max_length": int(min(tokenizer.model_max_length, sys.maxsize)),
    }
    return msgspec.convert(described, Resolved)


def _main(folder: Path) -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]
    name, options = msgspec.msgpack.decode((folder / QUESTION).read_bytes())
    (folder / ANSWER).write_bytes(msgspec.msgpack.encode(resolve(folder, name, options)))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
