"""The tokenizer that transformers built for a checkpoint, run by the tokenizers library alone."""

import asyncio
import re
from collections.abc import Sequence
from typing import Any, Self

import tokenizers
from tokenizers import normalizers

from hocket.prompts import MAX_CHARS_PER_TOKEN
from hocket.text.resolver import Resolved

_INLINE_CHARS = 2000  # longer text is encoded on a thread, so that it stalls no stream

# Byte-level BPE writes a printable byte as itself, and the others as letters from U+0100 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_BYTES = {chr(b): b for b in range(256)} | {chr(256 + i): b for i, b in enumerate(_UNPRINTABLE)}


class Tokenizer:
    def __init__(self, resolved: Resolved) -> None:
        self.resolved = resolved
        self.source = resolved.source
        backend = tokenizers.Tokenizer.from_str(resolved.source)
        self._backend = backend
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = resolved.split_special_tokens
        self.size = max(backend.get_vocab().values()) + 1
        added = backend.get_added_tokens_decoder()
        self.added: dict[str, int] = {entry.content: token for token, entry in added.items()}
        self.hidden = frozenset(token for token, entry in added.items() if entry.special)
        self.bos_id = self._special_id("bos_token")
        self.eos_id = self._special_id("eos_token")
        self.adds_bos = self.encode_now("")[:1] == [self.bos_id]
        self.special_count = len(self.encode_now(""))  # that it adds to a text
        self._anchor = backend.encode("a", add_special_tokens=False).ids
        self._anchor_chars = len(self.decode(self._anchor))
        self._forms: dict[tuple[int, bool], list[tuple[int | None, int, int]]] = {}
        self._token_texts: dict[int, str] = {}
        self.drops_first_space = self._text(self._anchor, False) == " " + self.decode(self._anchor)

    def lower_cased(self) -> Self:
        """A copy that lowers a text's case before anything else, unless it does so later."""
        copy = type(self)(self.resolved)
        present: Any = copy._backend.normalizer
        steps = [present] if present is not None else []
        if isinstance(present, normalizers.Sequence):
            steps = [present[index] for index in range(len(present))]
        if not any(isinstance(step, normalizers.Lowercase) for step in steps):
            copy._backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])
        return copy

    def vocab(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def _special_id(self, name: str) -> int | None:
        return self._backend.token_to_id(self.resolved.special_tokens.get(name, ""))

    async def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if len(text) <= _INLINE_CHARS:
            return self.encode_now(text, add_special_tokens)
        return await asyncio.to_thread(self.encode_now, text, add_special_tokens)

    def encode_now(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Unlike the backend's `encode`, this releases the GIL.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    async def encode_cut(
        self,
        texts: list[str],
        limit: int | None,
        add_special_tokens: bool = True,
        keep_end: bool = False,
    ) -> tuple[list[int], int]:
        """One text or a pair, cut to `limit` tokens as transformers cuts the longer first.

        Also returns where the model's second segment begins, or 0.
        """
        if len(texts) == 1 and limit is None:
            return await self.encode(texts[0], add_special_tokens), 0
        if sum(map(len, texts)) <= _INLINE_CHARS:
            return self._encode_cut(texts, limit, add_special_tokens, keep_end)
        return await asyncio.to_thread(self._encode_cut, texts, limit, add_special_tokens, keep_end)

    def _encode_cut(
        self, texts: list[str], limit: int | None, special: bool, keep_end: bool
    ) -> tuple[list[int], int]:
        """The library's own truncation would pair each cut piece with each of the other text."""
        parts = [self._enough(text, limit, keep_end) for text in texts]
        form = self._form(len(parts), special)
        if limit is not None:
            room = limit - sum(text is None for text, _, _ in form)
            for left, part in zip(range(len(parts), 0, -1), sorted(parts, key=len), strict=True):
                kept = min(max(room // left, 0), len(part))
                part[:] = part[len(part) - kept :] if keep_end else part[:kept]
                room -= len(part)
        ids: list[int] = []
        second = 0
        for text, token, segment in form:
            if segment and not second and self.resolved.has_type_ids:
                second = len(ids)
            ids += [token] if text is None else parts[text]
        return ids, second

    def _enough(self, text: str, tokens: int | None, from_end: bool) -> list[int]:
        """At least so many of its tokens, if it has them. No more of it is read than that takes."""
        chars = len(text) if tokens is None else tokens * MAX_CHARS_PER_TOKEN + _INLINE_CHARS
        while True:
            part = text[-chars:] if from_end else text[:chars]
            ids = self.encode_now(part, add_special_tokens=False)
            if chars >= len(text) or len(ids) > 2 * (tokens or 0):
                return ids
            chars *= 4

    def _form(self, texts: int, special: bool) -> list[tuple[int | None, int, int]]:
        """In their order: a text's number, or None and a special token; each with its segment."""
        if (texts, special) not in self._forms:
            sample = self._backend.encode("a", "a" if texts == 2 else None, False, special)
            length = len(self._anchor)
            form: list[tuple[int | None, int, int]] = []
            seen = 0  # of the texts' tokens. Some post-processors spoil `sequence_ids`.
            pieces = zip(sample.special_tokens_mask, sample.ids, sample.type_ids, strict=True)
            for is_special, token, segment in pieces:
                if is_special:
                    form.append((None, token, segment))
                    continue
                if seen % length == 0:
                    form.append((seen // length, token, segment))
                seen += 1
            self._forms[texts, special] = form
        return self._forms[texts, special]

    def continuation(self, ids: Sequence[int], first: bool = False) -> str:
        """The text that `ids` add to a reply: after a whole character, or at a text's start."""
        alone = len(ids) == 1 and not first  # Nearly every token of a reply is decoded so.
        if alone and ids[0] in self._token_texts:
            return self._token_texts[ids[0]]
        text = self._text(list(ids), first)
        if alone:
            self._token_texts[ids[0]] = text
        return text

    def _text(self, ids: list[int], first: bool) -> str:
        """SentencePiece drops a text's first space, so later ids go behind a plain token."""
        if first:
            return self.decode(ids)
        return self.decode(self._anchor + ids)[self._anchor_chars :]

    def token_bytes(self, token: int, first: bool = False) -> bytes:
        """One token's text, which may be only a part of a character."""
        text = self._text([token], first)
        piece = self._backend.id_to_token(token) or ""
        if "\ufffd" not in text:
            return text.encode()
        if match := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(match[1])
        if all(letter in _BYTES for letter in piece):
            return bytes(_BYTES[letter] for letter in piece)
        return text.encode()

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """As the vocabulary spells them. An id that it lacks has an empty one."""
        return [self._backend.id_to_token(token) or "" for token in ids]

    async def decode_long(self, ids: Sequence[int]) -> str:
        """On a thread, where a batch releases the GIL."""
        decode = self._backend.decode_batch
        (text,) = await asyncio.to_thread(decode, [list(ids)], skip_special_tokens=False)
        return str(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)
