"""Chat messages to prompt text, through the model's Jinja template."""

import asyncio
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from hocket.chat.tools import END_THINK, ChatOptions, PastCall, call_format
from hocket.models.checkpoint import Checkpoint
from hocket.runtime.errors import InvalidRequestError

_INLINE_MESSAGES = 32
# Arguments of transformers' renderer. A caller who could set `chat_template` could run their own.
_RESERVED = {
    *("add_generation_prompt", "chat_template", "continue_final_message", "conversations"),
    *("documents", "messages", "return_assistant_tokens_mask", "tools"),
}


class _TextPart(msgspec.Struct):
    type: Literal["text"]
    text: str = ""


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_TextPart] | None = None
    tool_calls: list[PastCall] | None = None


_Messages = Annotated[list[_Message], msgspec.Meta(min_length=1)]


def find_templates(checkpoint: Checkpoint, given: str | None) -> dict[str, str]:
    """The user's template or its file, else the checkpoint's: "default", and perhaps "tool_use"."""
    if given is not None:
        if "{{" in given or "{%" in given:
            return {"default": given}
        if not Path(given).is_file():
            raise ValueError(f"chat_template {given!r} is neither a Jinja template nor a file")
        return {"default": Path(given).read_text("utf-8-sig")}
    if "chat_template.jinja" in checkpoint.files:
        return {"default": checkpoint.path("chat_template.jinja").read_text("utf-8-sig")}
    stored = checkpoint.settings("tokenizer_config.json").get("chat_template")
    if isinstance(stored, list):
        return {named["name"]: named["template"] for named in stored}
    return {"default": stored} if stored else {}


class ChatTemplate:
    def __init__(self, sources: dict[str, str], special_tokens: dict[str, str]) -> None:
        self._source, self._special_tokens = sources["default"], special_tokens
        self._for_tools = sources.get("tool_use", self._source)
        self._knows_tools = bool(re.search(r"\{[{%][^}]*\btools\b", self._for_tools))
        self.call_format = call_format(self._for_tools)
        self.thinks = END_THINK in self._source or "enable_thinking" in self._source
        self._warm = False

    async def render(
        self, messages: Any, options: ChatOptions, max_messages: int, max_chars: int
    ) -> str:
        """A short chat is rendered at once, so it never queues for a thread behind long ones."""
        if isinstance(messages, list | tuple) and len(messages) > max_messages:
            raise InvalidRequestError(f"messages: {len(messages)} cannot fit the context")
        try:
            checked = msgspec.convert(messages, _Messages)
        except msgspec.ValidationError as error:
            raise InvalidRequestError(f"messages: {error}") from None
        conversation = [self._plain(*pair) for pair in zip(messages, checked, strict=True)]
        if (chars := sum(len(message["content"]) for message in conversation)) > max_chars:
            raise InvalidRequestError(f"messages: {chars} characters cannot fit the context")
        called = any(message.tool_calls for message in checked)
        self._check(options, called)
        source = self._for_tools if options.tools or called else self._source
        # Tools that may not be called are not shown, or the model would call them all the same.
        extras = {"tools": options.tools if options.callable else None, **options.template_kwargs}
        if self._warm and len(conversation) <= _INLINE_MESSAGES and not (options.tools or called):
            return self._render(source, conversation, extras)
        return await asyncio.to_thread(self._render, source, conversation, extras)

    def _check(self, options: ChatOptions, called: bool) -> None:
        if (options.tools or called) and not self._knows_tools:
            field = "tools" if options.tools else "messages"
            raise InvalidRequestError(f"{field}: the model's chat template knows no tools")
        if options.callable and not self.call_format:
            raise InvalidRequestError(
                "tools: the model's chat template has neither the Hermes nor the Llama 3 format"
            )
        for name in options.template_kwargs.keys() & {*_RESERVED, *self._special_tokens}:
            raise InvalidRequestError(f"chat_template_kwargs: {name} cannot be set")

    def _plain(self, given: Any, message: _Message) -> dict[str, Any]:
        """Templates ask whether a key is there, so the empty ones go."""
        plain = {key: value for key, value in given.items() if value not in (None, [])}
        if message.tool_calls:
            plain["tool_calls"] = [call.for_template() for call in message.tool_calls]
        if "reasoning" in plain:
            plain.setdefault("reasoning_content", plain["reasoning"])
        return plain | {"role": self._role(message.role), "content": _text(message.content)}

    def _render(
        self, source: str, conversation: list[dict[str, Any]], extras: dict[str, Any]
    ) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template as render

        self._warm = True  # That import took a second.
        try:
            (text,), _ = render(
                [conversation],
                chat_template=source,
                add_generation_prompt=True,
                **self._special_tokens | extras,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise InvalidRequestError(f"messages: the chat template says: {error}") from error
        return text

    def _role(self, role: str) -> str:
        """OpenAI's newer name for the system role is unknown to most templates."""
        return "system" if role == "developer" and "developer" not in self._source else role


def _text(content: str | list[_TextPart] | None) -> str:
    return "\n".join(part.text for part in content) if isinstance(content, list) else content or ""
