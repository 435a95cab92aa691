"""Asks transformers what a folder of tokenizer files means, and keeps the answer as plain data.

As a script it hides torch, which transformers would otherwise spend seconds importing. Only a
checkpoint's own code gets to see it.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import msgspec

_WAY_ROUND = "name an equal tokenizer that is plain data in tokenizer (--tokenizer)"
_SAMPLE = "  It's 12345678 o'CLOCK,\r\n\n\tcaf\u00e9 e\u0301 \u4f60\u597dWorld \U0001f642 (x+=1)  "


class Question(msgspec.Struct, frozen=True):
    name: str  # of the checkpoint that the files are from
    options: dict[str, Any]  # `AutoTokenizer`'s
    run_code: bool  # whether the checkpoint's own tokenizer class may run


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
    has_type_ids: bool = False  # the model is told which text of a pair a token is from
    language_codes: dict[str, str] = {}  # Whisper's, by the languages' names


def resolve(folder: Path, question: Question) -> Resolved | str:
    """The tokenizer, or why there is none."""
    try:
        return _describe(_load(folder, question), question)
    except Exception as error:  # transformers and tokenizers raise every kind.
        message = f"{type(error).__name__}: {error}".replace(str(folder), question.name)
        return " ".join(message.split())


def _load(folder: Path, question: Question) -> Any:
    from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, TokenizersBackend

    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception:  # Whether the model can run is not for its tokenizer to say.
        config = PreTrainedConfig.from_pretrained(folder)
    config.name_or_path = question.name  # transformers corrects some models' tokenizers by name.
    options = question.options | {
        "trust_remote_code": question.run_code,
        "local_files_only": not question.run_code,  # The class may be in another repository.
    }
    tokenizer = AutoTokenizer.from_pretrained(folder, **options | {"config": config})
    # DeepSeek's distilled models name this class wrongly. transformers 5.27 sees that for itself,
    # but 5.17 builds a tokenizer that drops every space.
    if type(tokenizer).__name__ == "LlamaTokenizer" and _is_byte_level(folder / "tokenizer.json"):
        return TokenizersBackend.from_pretrained(folder, **options)
    return tokenizer


def _is_byte_level(file: Path) -> bool:
    stored = msgspec.json.decode(file.read_bytes()) if file.exists() else {}
    return (stored.get("decoder") or {}).get("type") == "ByteLevel"


def _backend(tokenizer: Any) -> Any:
    """The same tokenizer in the tokenizers library."""
    if hasattr(tokenizer, "backend_tokenizer"):
        return tokenizer.backend_tokenizer
    for value in vars(tokenizer).values():
        if type(value).__module__ == "tiktoken.core":
            return _from_tiktoken(value, tokenizer.added_tokens_decoder)
    raise NotImplementedError(
        f"{type(tokenizer).__name__} is built on neither tokenizers nor tiktoken; {_WAY_ROUND}"
    )


def _from_tiktoken(encoding: Any, added: dict[int, Any]) -> Any:
    """tiktoken has no public name for an encoding's parts. `_check_ids` guards what is read."""
    import tokenizers
    from transformers.convert_slow_tokenizer import TikTokenConverter

    converter = TikTokenConverter(pattern=encoding._pat_str)
    converter.load_tiktoken_bpe = lambda _: encoding._mergeable_ranks
    source = json.loads(converter.converted().to_str())
    vocab = source["model"]["vocab"]
    # tiktoken allows gaps between ids, and grammars do not.
    gaps = set(range(encoding.n_vocab)) - {*vocab.values(), *encoding._special_tokens.values()}
    special = encoding._special_tokens | {f"<|no_token_{token}|>": token for token in sorted(gaps)}
    vocab |= special  # So that they keep their ids.
    backend = tokenizers.Tokenizer.from_str(json.dumps(source))
    shown = {token for token, entry in added.items() if not entry.special}
    backend.add_tokens(
        [
            tokenizers.AddedToken(text, special=token not in shown, normalized=False)
            for text, token in special.items()
        ]
    )
    return backend


def _check_ids(tokenizer: Any, backend: Any) -> None:
    """A checkpoint's class may add steps in Python, which the backend alone would leave out."""
    text = _SAMPLE + _SAMPLE.join(tokenizer.all_special_tokens)
    if list(tokenizer.encode(text)) != backend.encode(text).ids:
        raise NotImplementedError(
            f"{type(tokenizer).__name__} changes texts or ids in Python; {_WAY_ROUND}"
        )


def _describe(tokenizer: Any, question: Question) -> Resolved:
    backend = _backend(tokenizer)
    if question.run_code:
        _check_ids(tokenizer, backend)
    if tokenizer.vocab_size <= len(tokenizer.all_special_ids):
        raise ValueError(f"{type(tokenizer).__name__} found no vocabulary")
    templates = tokenizer.chat_template or {}
    described = {
        "source": backend.to_str(),
        "special_tokens": tokenizer.special_tokens_map,
        "special_ids": [token for token in tokenizer.all_special_ids if token is not None],
        "templates": {"default": templates} if isinstance(templates, str) else templates,
        "split_special_tokens": bool(tokenizer.split_special_tokens),
        "sanitize_control_tokens": bool(getattr(tokenizer, "sanitize_control_tokens", False)),
        "fill_token": getattr(tokenizer, "fill_token", None),
        "model_max_length": int(min(tokenizer.model_max_length, sys.maxsize)),
        "has_type_ids": "token_type_ids" in tokenizer.model_input_names,
        "language_codes": getattr(sys.modules[type(tokenizer).__module__], "TO_LANGUAGE_CODE", {}),
    }
    return msgspec.convert(described, Resolved)


def _main(answer_file: str) -> None:
    folder, question = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=tuple[str, Question])
    if question.run_code:  # These two would keep a copy of the folder's files for good.
        os.environ["HF_MODULES_CACHE"] = str(Path(folder, "modules"))
        os.environ["TIKTOKEN_CACHE_DIR"] = ""
    else:
        sys.modules["torch"] = None  # type: ignore[assignment]
    Path(answer_file).write_bytes(msgspec.msgpack.encode(resolve(Path(folder), question)))


if __name__ == "__main__":
    _main(sys.argv[1])
