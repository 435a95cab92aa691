"""Checks a request's texts and token ids against the model's vocabulary and context."""

from typing import Any

from hocket.engine.resolve import ResolvedConfig
from hocket.prompts import MAX_CHARS_PER_TOKEN, check_ids, check_text
from hocket.runtime.errors import ContextLengthError, InvalidRequestError
from hocket.runtime.settings import EngineInfo
from hocket.text.tokenizer import Tokenizer


class Inputs:
    def __init__(self, resolved: ResolvedConfig, info: EngineInfo) -> None:
        self.max_tokens = info.max_model_len
        self.max_chars = info.max_model_len * MAX_CHARS_PER_TOKEN
        self.why_no_longer = resolved.unsupported.longer_context or ""
        self.vocab_size = info.vocab_size
        self._tokenizer = resolved.request_settings.tokenizer
        self._why_no_tokenizer = resolved.request_settings.why_no_tokenizer

    def need_tokenizer(self, field: str) -> Tokenizer:
        if self._tokenizer is None:
            raise InvalidRequestError(
                f"{field}: the model has no tokenizer that loads, so only token ids work: "
                + self._why_no_tokenizer
            )
        return self._tokenizer

    def check_text(self, field: str, text: str, max_chars: int | None = None) -> None:
        tokenizer = self.need_tokenizer(field)
        max_chars = max_chars or self.max_chars
        if len(text) > max_chars:
            raise self.too_long(
                field, None, f"{len(text)} characters; at most {max_chars} are read"
            )
        check_text(field, text)
        fill_token = tokenizer.resolved.fill_token
        if fill_token and fill_token in text:
            raise InvalidRequestError(
                f"{field}: infilling at {fill_token} is not supported; send the tokenizer's ids"
            )

    def prompt_ids(self, field: str, ids: Any) -> list[int]:
        size = len(ids) if isinstance(ids, list) else len(check_ids(field, ids))
        if not size:
            raise InvalidRequestError(f"{field}: has 0 tokens; 1 to {self.max_tokens} fit")
        if size > self.max_tokens:
            raise self.too_long(field, size)
        return self.token_ids(field, ids)

    def too_long(self, field: str, tokens: int | None, note: str = "") -> ContextLengthError:
        notes = "; ".join(filter(None, [note, self.why_no_longer]))
        return ContextLengthError.of_prompt(field, self.max_tokens, tokens, notes)

    def has_token(self, token: int) -> bool:
        return 0 <= token < self.vocab_size

    def token_ids(self, field: str, values: Any) -> list[int]:
        ids = check_ids(field, values)
        if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
            raise InvalidRequestError(f"{field}: token ids must be 0 to {self.vocab_size - 1}")
        return ids
