"""Runs one Jinja template, and finds by trial what it needs of its input."""

from contextlib import suppress
from functools import cached_property
from typing import Any

from hocket.chat.full_tools import in_full
from hocket.chat.messages import Message, in_parts
from hocket.chat.tools import EFFORTS
from hocket.runtime.errors import InvalidRequestError

Tools = list[dict[str, Any]]

_SAMPLE = {"role": "user", "content": "7301958246"}


class Jinja:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        self.source = source
        self._special_tokens = special_tokens
        self._efforts: dict[str, str | None] = {}

    def render(
        self, variables: dict[str, Any], messages: list[Message], tools: Tools | None = None
    ) -> str:
        reads_only_parts, no_tools = self._needs
        shaped = [in_parts(message, reads_only_parts) for message in messages]
        try:
            return self._run(variables, shaped, tools or no_tools)
        except InvalidRequestError:
            if not tools or (full := list(map(in_full, tools))) == tools:
                raise
        return self._run(variables, shaped, full)

    def render_with(
        self, variables: dict[str, Any], messages: list[Message], tools: Tools, prompts: bool
    ) -> str:
        """For a trial, to which a refusal is an answer: it gives no text."""
        try:
            return self.render(variables | {"add_generation_prompt": prompts}, messages, tools)
        except InvalidRequestError:
            return ""

    def nearest_effort(self, asked: str) -> str | None:
        """Some templates raise at a `reasoning_effort` that their model does not know."""
        if asked not in self._efforts:
            level = EFFORTS.index(asked)
            ranked = sorted(EFFORTS, key=lambda effort: abs(EFFORTS.index(effort) - level - 0.1))
            # Any effort at all is nearer to another than to none.
            same_kind = (effort for effort in ranked if (effort == "none") == (asked == "none"))
            self._efforts[asked] = next(filter(self._takes_effort, same_kind), None)
        return self._efforts[asked]

    def _takes_effort(self, effort: str) -> bool:
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        try:
            self.render(variables | {"add_generation_prompt": True}, [_SAMPLE])
        except InvalidRequestError:
            return False
        return True

    @cached_property
    def _needs(self) -> tuple[bool, Tools | None]:
        """Whether it reads a content only as a list of parts, and what it takes for no tools."""
        choices: list[Tools | None] = [None, []]
        for no_tools in choices:
            for only_parts in False, True:
                with suppress(InvalidRequestError):
                    text = self._run({}, [in_parts(_SAMPLE, only_parts)], no_tools)
                    if _SAMPLE["content"] in text:
                        return only_parts, no_tools
        return False, None

    def _run(self, variables: dict[str, Any], messages: list[Message], tools: Tools | None) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template as render

        given = self._special_tokens | variables
        try:
            (text,), _ = render([messages], tools=tools, chat_template=self.source, **given)
        except Exception as error:  # A template is a program, and may raise anything.
            raise InvalidRequestError(f"messages: the chat template says: {error}") from error
        return text
