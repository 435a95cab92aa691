"""Chat messages to prompt text, through the model's Jinja template."""

import asyncio
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from hocket.chat.bulk import check_bulk, find_excess, max_chat_values
from hocket.chat.continuation import continued
from hocket.chat.jinja import Jinja
from hocket.chat.messages import (
    ImagePart,
    Message,
    functions,
    parse_arguments,
    read_messages,
    too_long,
)
from hocket.chat.omissions import all_shown
from hocket.chat.plain_tools import with_calls_as_text, with_tools_listed
from hocket.chat.proof import Proof, prove
from hocket.chat.replies import ReplyForm
from hocket.chat.tools import END_THINK, HERMES, THINK, ChatOptions
from hocket.runtime.errors import InvalidRequestError

CheckImages = Callable[[list[ImagePart]], None]

_INLINE_VALUES = 128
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
        self,
        sources: dict[str, str],
        special_tokens: dict[str, str],
        for_images: str | None = None,
        defaults: dict[str, Any] | None = None,
    ) -> None:
        """`for_images` is a processor's own template. `defaults` are variables of every chat."""
        self._usual = Jinja(sources["default"], special_tokens)
        self._for_tools = self._usual
        if "tool_use" in sources:
            self._for_tools = Jinja(sources["tool_use"], special_tokens)
        self._for_images = Jinja(for_images, special_tokens) if for_images else self._usual
        self._reserved = {*_RESERVED, *special_tokens}
        self._defaults = defaults or {}
        for name in self._defaults.keys() & self._reserved:
            raise ValueError(f"default_chat_template_kwargs: {name} cannot be set")
        self._knows_tools = bool(re.search(r"\{[{%][^}]*\btools\b", self._for_tools.source))
        signs = (THINK, END_THINK, "enable_thinking")
        self._thinks = any(sign in self._usual.source + self._for_tools.source for sign in signs)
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
            raise too_long(f"{len(messages)} messages", max_tokens)
        work = partial(self._prompt, messages, options, bound, max_tokens, max_chars, check_images)
        if self._warm and _is_short(messages, options):
            return work()
        return await asyncio.to_thread(work)

    async def text(self, messages: list[Message], **variables: Any) -> str:
        """The template's rendering of messages that need no checks, and get no reply."""
        return await asyncio.to_thread(self._usual.render, variables, messages)

    def _prompt(
        self,
        given: Any,
        options: ChatOptions,
        bound: bool,
        max_tokens: int,
        max_chars: int,
        check_images: CheckImages,
    ) -> ChatPrompt:
        max_values = max_chat_values(max_tokens)
        check_bulk("messages", given, max_values)
        check_bulk("tools", options.tools, max_values)
        check_bulk("chat_template_kwargs", options.template_kwargs, max_values)
        check_bulk("documents", options.documents, max_values)
        knows_tools = self._knows_tools
        messages, images = read_messages(
            given, max_tokens, max_chars, knows_tools or bool(options.callable)
        )
        if images:
            check_images(images)
        past_calls = functions(messages)
        uses_tools = bool(options.callable or past_calls)
        jinja = self._for_tools if uses_tools else self._for_images if images else self._usual
        variables = self._variables(jinja, options)

        # A bound reply starts at once, unless its caller has asked for thinking first.
        direct = bound and variables.get("enable_thinking") is not True
        if direct:
            variables = variables | {"enable_thinking": False}
        proof = self._proof(variables) if uses_tools and knows_tools else None
        if options.callable and knows_tools and proof is None:
            raise InvalidRequestError(
                "tools: the model's chat template writes a call in neither the Hermes nor the "
                "Llama 3 format"
            )
        if past_calls:
            _shape_arguments(past_calls, proof)
            check_bulk("messages", messages, max_values)
        for message in messages:
            # OpenAI's newer name for the system role is unknown to most templates.
            if message["role"] == "developer" and "developer" not in jinja.source:
                message["role"] = "system"

        # Tools that may not be called are not shown, or the model would call them all the same.
        tools = options.tools if options.callable else []
        if uses_tools and not knows_tools:
            messages = with_calls_as_text(messages, _hermes)
            messages = with_tools_listed(messages, tools, _hermes) if tools else messages
            proof = Proof(HERMES, parallel=True, wants_text=False)
        if options.documents:
            variables = variables | {"documents": options.documents}

        def render(chat: list[Message], prompts: bool = options.add_generation_prompt) -> str:
            return jinja.render(variables | {"add_generation_prompt": prompts}, chat, tools)

        messages = all_shown(messages, render)
        if options.continue_final_message:
            text, opened = continued(messages, render)
            may_think = False
        else:
            text = render(messages)
            may_think = self._thinks and not direct
            opened = self._thinks and text.rstrip().endswith(THINK)
            if opened and direct:
                text += f"\n{END_THINK}\n\n"
                opened = False
        self._warm = True  # The first rendering imports transformers, which takes a second.
        form = ReplyForm(
            may_think=may_think,
            is_thinking=opened,
            calls=proof.format if proof and options.callable else None,
            names=frozenset(function.name for function in options.callable),
            one_call=options.one_call,
            parallel=not proof or proof.parallel,
        )
        return ChatPrompt(text, form, images)

    def _variables(self, jinja: Jinja, options: ChatOptions) -> dict[str, Any]:
        for name in options.template_kwargs.keys() & self._reserved:
            raise InvalidRequestError(f"chat_template_kwargs: {name} cannot be set")
        if (effort := options.reasoning_effort) is None:
            return self._defaults | options.template_kwargs
        variables = self._defaults | {"enable_thinking": effort != "none"} | options.template_kwargs
        known = jinja.nearest_effort(effort)
        return variables | {"reasoning_effort": known} if known else variables

    def _proof(self, variables: dict[str, Any]) -> Proof | None:
        """Variables may change the format. Only the usual ones' proofs are kept."""
        if variables not in _USUAL_VARIABLES:
            return prove(partial(self._for_tools.render, variables))
        index = _USUAL_VARIABLES.index(variables)
        if index not in self._proofs:
            self._proofs[index] = prove(partial(self._for_tools.render, _USUAL_VARIABLES[index]))
        return self._proofs[index]


def _hermes(calls: list[dict[str, Any]]) -> str:
    bodies = (json.dumps(call, ensure_ascii=False) for call in calls)
    return "\n".join(f"{HERMES.opener}\n{body}\n{HERMES.closer}" for body in bodies)


def _is_short(messages: Any, options: ChatOptions) -> bool:
    if options.tools or options.documents:
        return False
    if find_excess([messages, options.template_kwargs], _INLINE_VALUES):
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
