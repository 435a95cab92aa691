"""Checks a request's texts and token ids against the model's vocabulary and context."""

from typing import Any

from hocket.engine.resolve import ResolvedConfig
from hocket.prompts import MAX_CHARS_PER_TOKEN, check_ids, check_text
from hocket.runtime.errors import InvalidRequestError
from hocket.runtime.settings import EngineInfo
from hocket.text.tokenizer import Tokenizer


class Inputs:
    def __init__(self, resolved: ResolvedConfig, info: EngineInfo) -> None:
        self.max_tokens = info.max_model_len
        self.max_chars = info.max_model_len * MAX_CHARS_PER_TOKEN
        reason = resolved.unsupported.longer_context
        self.why_no_longer = f" ({reason})" if reason else ""
        self._vocab_size = info.vocab_size
        self._tokenizer = resolved.request_settings.tokenizer
        self._why_no_tokenizer = resolved.request_settings.why_no_tokenizer

    def need_tokenizer(self, field: str) -> Tokenizer:
        if self._tokenizer is None:
            raise InvalidRequestError(
                f"{field}: the model has no tokenizer that loads, so only token ids work: "
                + self._why_no_tokenizer
            )
        return self._tokenizer

    def check_text(self, field: str, text: str) -> None:
        tokenizer = self.need_tokenizer(field)
        if len(text) > self.max_chars:
            raise InvalidRequestError(
                f"{field}: {len(text)} characters cannot fit in {self.max_tokens} tokens"
            )
        check_text(field, text)
        fill_token = tokenizer.resolved.fill_token
        if fill_token and fill_token in text:
            raise InvalidRequestError(
                f"{field}: infilling at {fill_token} is not supported; send the tokenizer's ids"
            )

    def prompt_ids(self, field: str, ids: Any) -> list[int]:
        size = len(ids) if isinstance(ids, list) else len(check_ids(field, ids))
        if not 0 < size <= self.max_tokens:
            raise InvalidRequestError(
                f"{field}: has {size} tokens; 1 to {self.max_tokens} fit{self.why_no_longer}"
            )
        return self.token_ids(field, ids)

    def has_token(self, token: int) -> bool:
        return 0 <= token < self._vocab_size

    def token_ids(self, field: str, values: Any) -> list[int]:
        ids = check_ids(field, values)
        if ids and not 0 <= min(ids) <= max(ids) < self._vocab_size:
            raise InvalidRequestError(f"{field}: token ids must be 0 to {self._vocab_size - 1}")
        return ids
