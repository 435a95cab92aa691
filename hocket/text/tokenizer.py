"""A checkpoint's tokenizer.json, used directly: transformers' own classes would import torch."""

import asyncio
import json
import re
from collections.abc import Sequence, Set
from typing import Any, Self

import tokenizers

from hocket.models.checkpoint import Checkpoint, CheckpointError

_INLINE_CHARS = 2000  # longer text is encoded on a thread, so that it stalls no stream
_SPECIAL_NAMES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "mask_token")

# Byte-level BPE writes a printable byte as itself, and the others as letters from U+0100 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_BYTES = {chr(b): b for b in range(256)} | {chr(256 + i): b for i, b in enumerate(_UNPRINTABLE)}


class Tokenizer:
    def __init__(
        self, source: str, settings: dict[str, Any], shown: Set[str] = frozenset()
    ) -> None:
        """Tokens in `shown` stay in a reply's text, even if they are special."""
        self.source, backend = source, tokenizers.Tokenizer.from_str(source)
        if any(
            t.special and t.content in shown for t in backend.get_added_tokens_decoder().values()
        ):
            parsed = json.loads(source)
            for entry in parsed["added_tokens"]:
                entry["special"] &= entry["content"] not in shown
            backend = tokenizers.Tokenizer.from_str(json.dumps(parsed))
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self.size = max(backend.get_vocab().values()) + 1
        added = backend.get_added_tokens_decoder()
        self.added: dict[str, int] = {entry.content: token for token, entry in added.items()}
        self.special_tokens: dict[str, str] = {
            name: token["content"] if isinstance(token, dict) else token
            for name in _SPECIAL_NAMES
            if (token := settings.get(name))
        }
        self._anchor = backend.encode("a", add_special_tokens=False).ids
        self._anchor_chars = len(backend.decode(self._anchor))

    @classmethod
    def load(cls, checkpoint: Checkpoint, shown: Set[str] = frozenset()) -> Self | None:
        if "tokenizer.json" not in checkpoint.files:
            return None
        path = checkpoint.path("tokenizer.json")
        settings = checkpoint.settings("special_tokens_map.json")
        settings |= checkpoint.settings("tokenizer_config.json")
        try:
            return cls(path.read_text("utf-8-sig"), settings, shown)
        except Exception as error:  # tokenizers raises nothing narrower.
            raise CheckpointError(f"tokenizer.json of {checkpoint.name}: {error}") from error

    def vocab(self) -> dict[str, int]:
        return self._backend.get_vocab()

    @property
    def eos_id(self) -> int | None:
        return self._backend.token_to_id(self.special_tokens.get("eos_token", ""))

    async def encode(self, text: str, templated: bool = False) -> list[int]:
        """BOS is added as the tokenizer says, unless the text has one or a template wrote it."""
        bos = self.special_tokens.get("bos_token")
        add = not templated and not (bos and text.startswith(bos))

        def encode() -> list[int]:
            # Unlike `encode`, this releases the GIL.
            return self._backend.encode_batch_fast([text], add_special_tokens=add)[0].ids

        return encode() if len(text) <= _INLINE_CHARS else await asyncio.to_thread(encode)

    def continuation(self, ids: Sequence[int], skip_special: bool = True) -> str:
        """The text that `ids` add after a whole character.

        They are decoded behind a plain token, since SentencePiece drops a text's first space.
        """
        text = self._backend.decode([*self._anchor, *ids], skip_special_tokens=skip_special)
        return text[self._anchor_chars :]

    def token_bytes(self, token: int) -> bytes:
        """One token's text, which may be only a part of a character."""
        text, piece = (
            self.continuation([token], skip_special=False),
            self._backend.id_to_token(token) or "",
        )
        if "\ufffd" not in text:
            return text.encode()
        if match := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(match[1])
        if all(letter in _BYTES for letter in piece):
            return bytes(_BYTES[letter] for letter in piece)
        return text.encode()

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)
