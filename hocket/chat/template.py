"""Chat messages to prompt text, through the model's Jinja template."""

import asyncio
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from hocket.chat.bulk import check_bulk, find_excess
from hocket.chat.messages import (
    ImagePart,
    Message,
    functions,
    in_parts,
    parse_arguments,
    read_messages,
)
from hocket.chat.omissions import all_shown
from hocket.chat.proof import Proof, prove
from hocket.chat.replies import ReplyForm
from hocket.chat.tools import END_THINK, THINK, ChatOptions
from hocket.runtime.errors import InvalidRequestError

CheckImages = Callable[[list[ImagePart]], None]

_INLINE_VALUES = 128
_SAMPLE = {"role": "user", "content": "7301958246"}
# A JSON value that is shown takes a token or more. The rest is room for those that are not shown.
_VALUES_PER_TOKEN = 2
_SPARE_VALUES = 1 << 14
_USUAL_VARIABLES: list[dict[str, Any]] = [{}, {"enable_thinking": False}, {"enable_thinking": True}]
# Arguments of transformers' renderer. A caller who could set `chat_template` could run their own.
_RESERVED = {
    *("add_generation_prompt", "chat_template", "continue_final_message", "conversations"),
    *("documents", "messages", "return_assistant_tokens_mask", "tools"),
}


@dataclass(frozen=True)
class ChatPrompt:
    text: str
    form: ReplyForm
    images: list[ImagePart]  # in the order of their placeholders in the text


class ChatTemplate:
    def __init__(
        self, sources: dict[str, str], special_tokens: dict[str, str], for_images: str | None = None
    ) -> None:
        """`for_images` is a processor's own template, if it has one."""
        self._for_images = for_images
        self._reads_only_parts: dict[str, bool] = {}  # by source
        self._source = sources["default"]
        self._for_tools = sources.get("tool_use", self._source)
        self._special_tokens = special_tokens
        self._knows_tools = bool(re.search(r"\{[{%][^}]*\btools\b", self._for_tools))
        signs = (THINK, END_THINK, "enable_thinking")
        self._thinks = any(sign in self._source or sign in self._for_tools for sign in signs)
        self._proofs: dict[int, Proof | None] = {}
        self._warm = False

    async def prompt(
        self,
        messages: Any,
        options: ChatOptions,
        bound: bool,
        max_tokens: int,
        max_chars: int,
        check_images: CheckImages = lambda _: None,
    ) -> ChatPrompt:
        """`bound` says that a grammar holds the whole reply. Images are checked before rendering.

        A short chat is rendered at once, so it never queues for a thread behind long ones.
        """
        if isinstance(messages, list | tuple) and len(messages) > max_tokens:
            raise InvalidRequestError(f"messages: {len(messages)} cannot fit the context")
        work = partial(self._prompt, messages, options, bound, max_tokens, max_chars, check_images)
        if self._warm and _is_short(messages, options):
            return work()
        return await asyncio.to_thread(work)

    async def text(self, messages: list[Message], **variables: Any) -> str:
        """The template's rendering of messages that need no checks, and get no reply."""
        return await asyncio.to_thread(self._render, self._source, variables, messages, None)

    def _prompt(
        self,
        given: Any,
        options: ChatOptions,
        bound: bool,
        max_tokens: int,
        max_chars: int,
        check_images: CheckImages,
    ) -> ChatPrompt:
        max_values = _VALUES_PER_TOKEN * max_tokens + _SPARE_VALUES
        check_bulk("messages", given, max_values)
        check_bulk("tools", options.tools, max_values)
        check_bulk("chat_template_kwargs", options.template_kwargs, max_values)
        messages, images = read_messages(given, max_chars, self._knows_tools)
        if images:
            check_images(images)
        past_calls = functions(messages)
        self._check(options, bool(past_calls))

        # A bound reply starts at once, unless its caller has asked for thinking first.
        variables = options.template_kwargs
        direct = bound and variables.get("enable_thinking") is not True
        if direct:
            variables = variables | {"enable_thinking": False}
        source = self._for_tools if options.callable or past_calls else self._source
        if images and self._for_images and not (options.callable or past_calls):
            source = self._for_images
        proof = self._proof(variables) if options.callable or past_calls else None
        if options.callable and proof is None:
            raise InvalidRequestError(
                "tools: the model's chat template writes a call in neither the Hermes nor the "
                "Llama 3 format"
            )
        if past_calls:
            _shape_arguments(past_calls, proof)
            check_bulk("messages", messages, max_values)
        for message in messages:
            # OpenAI's newer name for the system role is unknown to most templates.
            if message["role"] == "developer" and "developer" not in source:
                message["role"] = "system"

        # Tools that may not be called are not shown, or the model would call them all the same.
        no_tools: list[Any] | None = None if source in (self._source, self._for_images) else []
        tools = options.tools if options.callable else no_tools
        variables = variables | {"add_generation_prompt": True}
        render = partial(self._render, source, variables, tools=tools)
        text = render(all_shown(messages, render))

        opened = self._thinks and text.rstrip().endswith(THINK)
        if opened and direct:
            text += f"\n{END_THINK}\n\n"
        form = ReplyForm(
            may_think=self._thinks and not direct,
            is_thinking=opened and not direct,
            calls=proof.format if proof and options.callable else None,
            names=frozenset(function.name for function in options.callable),
            one_call=options.one_call,
            parallel=not proof or proof.parallel,
        )
        return ChatPrompt(text, form, images)

    def _proof(self, variables: dict[str, Any]) -> Proof | None:
        """Variables may change the format. Only the usual ones' proofs are kept."""
        if variables not in _USUAL_VARIABLES:
            return prove(partial(self._render, self._for_tools, variables))
        index = _USUAL_VARIABLES.index(variables)
        if index not in self._proofs:
            render = partial(self._render, self._for_tools, _USUAL_VARIABLES[index])
            self._proofs[index] = prove(render)
        return self._proofs[index]

    def _check(self, options: ChatOptions, called: bool) -> None:
        if (options.tools or called) and not self._knows_tools:
            field = "tools" if options.tools else "messages"
            raise InvalidRequestError(f"{field}: the model's chat template knows no tools")
        for name in options.template_kwargs.keys() & {*_RESERVED, *self._special_tokens}:
            raise InvalidRequestError(f"chat_template_kwargs: {name} cannot be set")

    def _render(
        self,
        source: str,
        variables: dict[str, Any],
        messages: list[Message],
        tools: list[dict[str, Any]] | None,
    ) -> str:
        if source not in self._reads_only_parts:
            self._reads_only_parts[source] = not self._shows(source, _SAMPLE) and self._shows(
                source, in_parts(_SAMPLE, always=True)
            )
        shaped = [in_parts(message, self._reads_only_parts[source]) for message in messages]
        return self._run(source, variables, shaped, tools)

    def _shows(self, source: str, message: Message) -> bool:
        """Some processors' templates take a text for a list of parts, and show nothing of it."""
        try:
            return _SAMPLE["content"] in self._run(source, {}, [message], None)
        except InvalidRequestError:
            return False

    def _run(
        self,
        source: str,
        variables: dict[str, Any],
        messages: list[Message],
        tools: list[dict[str, Any]] | None,
    ) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template as render

        self._warm = True  # That import took a second.
        try:
            (text,), _ = render(
                [messages], tools=tools, chat_template=source, **self._special_tokens | variables
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise InvalidRequestError(f"messages: the chat template says: {error}") from error
        return text


def _is_short(messages: Any, options: ChatOptions) -> bool:
    if options.tools or find_excess([messages, options.template_kwargs], _INLINE_VALUES):
        return False
    return isinstance(messages, list) and not any(
        not isinstance(message, dict) or message.get("tool_calls") or message.get("function_call")
        for message in messages
    )


def _shape_arguments(past_calls: list[dict[str, Any]], proof: Proof | None) -> None:
    for function in past_calls:
        arguments = function["arguments"]
        if not (proof and proof.wants_text):
            function["arguments"] = parse_arguments(arguments)
        elif not isinstance(arguments, str):
            try:
                function["arguments"] = json.dumps(arguments, ensure_ascii=False)
            except (TypeError, ValueError) as error:
                raise InvalidRequestError(f"messages: {error}") from None
