"""Chat messages to prompt text, through the model's Jinja template."""

import asyncio
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from hocket.models.checkpoint import Checkpoint
from hocket.runtime.errors import InvalidRequestError

_INLINE_MESSAGES = 32


class _TextPart(msgspec.Struct):
    type: Literal["text"]
    text: str = ""


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_TextPart] | None = None


_Messages = Annotated[list[_Message], msgspec.Meta(min_length=1)]


def find_template(checkpoint: Checkpoint, given: str | None) -> str | None:
    """The user's template or its file, else the checkpoint's."""
    if given is not None:
        if "{{" in given or "{%" in given:
            return given
        if not Path(given).is_file():
            raise ValueError(f"chat_template {given!r} is neither a Jinja template nor a file")
        return Path(given).read_text("utf-8-sig")
    if "chat_template.jinja" in checkpoint.files:
        return checkpoint.path("chat_template.jinja").read_text("utf-8-sig")
    stored = checkpoint.settings("tokenizer_config.json").get("chat_template")
    if isinstance(stored, list):
        return next((named["template"] for named in stored if named["name"] == "default"), None)
    return stored


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        self._source, self._special_tokens = source, special_tokens
        self._warm = False

    async def render(self, messages: Any, max_messages: int, max_chars: int) -> str:
        """A short chat is rendered at once, so it never queues for a thread behind long ones."""
        if isinstance(messages, list | tuple) and len(messages) > max_messages:
            raise InvalidRequestError(f"messages: {len(messages)} cannot fit the context")
        try:
            checked = msgspec.convert(messages, _Messages)
        except msgspec.ValidationError as error:
            raise InvalidRequestError(f"messages: {error}") from None
        conversation = [
            {**given, "role": self._role(message.role), "content": _text(message.content)}
            for given, message in zip(messages, checked, strict=True)
        ]
        if (chars := sum(len(message["content"]) for message in conversation)) > max_chars:
            raise InvalidRequestError(f"messages: {chars} characters cannot fit the context")
        if self._warm and len(conversation) <= _INLINE_MESSAGES:
            return self._render(conversation)
        return await asyncio.to_thread(self._render, conversation)

    def _render(self, conversation: list[dict[str, Any]]) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template as render

        self._warm = True  # That import took a second.
        try:
            (text,), _ = render(
                [conversation],
                chat_template=self._source,
                add_generation_prompt=True,
                **self._special_tokens,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise InvalidRequestError(f"messages: the chat template says: {error}") from error
        return text

    def _role(self, role: str) -> str:
        """OpenAI's newer name for the system role is unknown to most templates."""
        return "system" if role == "developer" and "developer" not in self._source else role


def _text(content: str | list[_TextPart] | None) -> str:
    return "\n".join(part.text for part in content) if isinstance(content, list) else content or ""
