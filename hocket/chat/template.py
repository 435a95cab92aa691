"""Chat messages to prompt text, through the model's Jinja template."""

import asyncio
import hashlib
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any

from hocket.chat.bulk import check_bulk, find_excess, max_chat_values
from hocket.chat.continuation import continued
from hocket.chat.formats import CallFormat, ThoughtFormat
from hocket.chat.history import shape_past_calls
from hocket.chat.jinja import Jinja
from hocket.chat.known import (
    HERMES,
    MISTRAL,
    REASONING_PARSERS,
    THINK,
    TOOL_CALL_PARSERS,
)
from hocket.chat.messages import ImagePart, Message, functions, read_messages, too_long
from hocket.chat.omissions import all_shown
from hocket.chat.parameters import Parameters
from hocket.chat.plain_tools import with_calls_as_text, with_tools_listed
from hocket.chat.proof import Proof, prove
from hocket.chat.replies import ReplyForm
from hocket.chat.thoughts import find_thoughts
from hocket.chat.tools import ChatOptions
from hocket.chat.writing import write_calls
from hocket.runtime.errors import InvalidRequestError

CheckImages = Callable[[list[ImagePart]], None]

_INLINE_VALUES = 128
_KEPT = 64  # proofs, and sets of special tokens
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
        *,
        added: Mapping[str, int] | None = None,
        hidden: Set[int] = frozenset(),
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> None:
        """`for_images` is a processor's own template. `defaults` are variables of every chat.

        `added` has the tokenizer's added tokens, of which a reply's text leaves `hidden` out.
        """
        self._named_calls = TOOL_CALL_PARSERS[tool_call_parser] if tool_call_parser else None
        self._named_thoughts = REASONING_PARSERS[reasoning_parser] if reasoning_parser else None
        self._added = added or {}
        self._special_ids = {text: token for text, token in self._added.items() if token in hidden}
        self._eos = special_tokens.get("eos_token", "")
        self._usual = Jinja(sources["default"], special_tokens)
        self._for_tools = self._usual
        if "tool_use" in sources:
            self._for_tools = Jinja(sources["tool_use"], special_tokens)
        self._for_images = Jinja(for_images, special_tokens) if for_images else self._usual
        self._reserved = {*_RESERVED, *special_tokens}
        self._defaults = defaults or {}
        for name in self._defaults.keys() & self._reserved:
            raise ValueError(f"default_chat_template_kwargs: {name} cannot be set")
        self._proofs: dict[bytes, Proof] = {}
        self._special_in = lru_cache(_KEPT)(self._find_special)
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
        takes_calls = bool(options.callable) or "tool" in self._for_tools.source
        messages, images = read_messages(given, max_tokens, max_chars, takes_calls)
        if images:
            check_images(images)
        uses_tools = bool(options.callable or functions(messages))
        jinja = self._for_tools if uses_tools else self._for_images if images else self._usual
        variables = self._variables(jinja, options)

        # A bound reply starts at once, unless its caller has asked for thinking first.
        direct = bound and variables.get("enable_thinking") is not True
        if direct:
            variables = variables | {"enable_thinking": False}
        for message in messages:
            # OpenAI's newer name for the system role is unknown to most templates.
            if message["role"] == "developer" and "developer" not in jinja.source:
                message["role"] = "system"

        # Tools that may not be called are not shown, or the model would call them all the same.
        tools = options.tools if options.callable else []
        proof = self.proof(variables) if uses_tools else Proof()
        calls = self._call_format(proof, options)
        # With its prose masked, a model that never learnt calls would copy its last one for ever.
        is_taught = proof.lists_tools or proof.renders_calls
        must_answer = (
            bound and not (options.must_call or is_taught) and messages[-1]["role"] == "tool"
        )
        if uses_tools:
            messages = shape_past_calls(messages, proof)
            check_bulk("messages", messages, max_values)
            write = partial(write_calls, calls or HERMES)
            if calls and not proof.renders_calls:
                messages = with_calls_as_text(messages, write, proof.renders_results)
            if tools and not proof.lists_tools:
                messages = with_tools_listed(messages, tools, write)
                tools = []
        if options.documents:
            variables = variables | {"documents": options.documents}

        def render(chat: list[Message], prompts: bool = options.add_generation_prompt) -> str:
            shown = list(map(proof.shaped, chat))
            return jinja.render(variables | {"add_generation_prompt": prompts}, shown, tools)

        messages = all_shown(messages, render)
        text, form = self._opening(messages, render, options.continue_final_message, direct)
        self._warm = True  # The first rendering imports transformers, which takes a second.
        if options.callable and not must_answer:
            form = _with_calls(form, calls, proof, options)
        form = self._with_tokens(form, proof)
        if bound and not options.must_call:  # A grammar's answer may spell a marker.
            form = replace(form, special=())
        return ChatPrompt(text, form, images)

    def _opening(
        self, messages: list[Message], render: Callable[..., str], continues: bool, direct: bool
    ) -> tuple[str, ReplyForm]:
        """The prompt, and where in a reply it leaves the model."""
        thoughts = self.thoughts
        if continues:
            thoughts = thoughts if thoughts.opener else THINK
            text, opened = continued(messages, render, thoughts)
            if not (opened or thoughts.has_channels):
                thoughts = replace(thoughts, answer_opener="")
            return text, ReplyForm(is_thinking=opened, thoughts=thoughts, is_answering=not opened)
        text = render(messages)
        opened = thoughts.is_opened_by(text)
        if direct:
            text += thoughts.closing if opened else ""
            if not (thoughts.has_channels or thoughts.answer_opener.startswith("<|")):
                # Only a token can frame a grammar's answer. Anything else is a part of it.
                thoughts = replace(thoughts, answer_opener="", answer_closer="")
            return text, ReplyForm(thoughts=thoughts)
        return text, ReplyForm(bool(thoughts.opener), opened, thoughts=thoughts)

    def _call_format(self, proof: Proof, options: ChatOptions) -> CallFormat | None:
        if self._named_calls == MISTRAL and proof.format and "[TOOL_CALLS]" in proof.format.opener:
            return proof.format  # That one name stands for each of Mistral's formats.
        if calls := self._named_calls or proof.format:
            return calls
        # A model that was taught no format is shown one, and a grammar holds a forced call to any.
        if options.must_call or not (proof.lists_tools or proof.renders_calls):
            return HERMES
        if options.callable:
            raise InvalidRequestError(
                "tools: the model's chat template shows no format of calls that can be read back; "
                "name one with tool_call_parser, or force a call with tool_choice"
            )
        return None

    def _with_tokens(self, form: ReplyForm, proof: Proof) -> ReplyForm:
        if form.is_plain and not form.thoughts.opener:
            return form
        texts = (*form.thoughts.texts, *(form.calls.texts if form.calls else ()))
        special = self._special_in(*texts)
        ends = (proof.turn_end, *form.calls.turn_ends) if form.calls else ()
        return replace(
            form,
            special=tuple(special),
            shown_ids=frozenset(special.values()),
            stop_ids=frozenset(self._added[end] for end in ends if end in self._added),
        )

    def _find_special(self, *texts: str) -> dict[str, int]:
        joined = "\0".join(texts)
        return {text: token for text, token in self._special_ids.items() if text in joined}

    @cached_property
    def thoughts(self) -> ThoughtFormat:
        variables = self._defaults | {"enable_thinking": True}
        sources = self._usual.source + self._for_tools.source
        found = find_thoughts(partial(self._usual.render_with, variables), sources)
        named = self._named_thoughts
        return named if named and named.closer != found.closer else found

    def proof(self, variables: dict[str, Any]) -> Proof:
        """Variables may change the format, if the template reads them."""
        source = self._for_tools.source
        variables = {name: value for name, value in variables.items() if name in source}
        key = hashlib.blake2b(ascii(variables).encode()).digest()
        if (proof := self._proofs.get(key)) is None:
            render = partial(self._for_tools.render_with, variables)
            proof = prove(render, self.thoughts, self._eos, "".join([source, *self._added]))
            if len(self._proofs) >= _KEPT:
                self._proofs.clear()
            self._proofs[key] = proof
        return proof

    def _variables(self, jinja: Jinja, options: ChatOptions) -> dict[str, Any]:
        for name in options.template_kwargs.keys() & self._reserved:
            raise InvalidRequestError(f"chat_template_kwargs: {name} cannot be set")
        if (effort := options.reasoning_effort) is None:
            return self._defaults | options.template_kwargs
        variables = self._defaults | {"enable_thinking": effort != "none"} | options.template_kwargs
        known = jinja.nearest_effort(effort)
        return variables | {"reasoning_effort": known} if known else variables


def _with_calls(
    form: ReplyForm, calls: CallFormat | None, proof: Proof, options: ChatOptions
) -> ReplyForm:
    parameters = {
        function.name: Parameters(function, options.must_call or bool(function.strict))
        for function in options.callable
    }
    thoughts = form.thoughts
    if any(each.is_held for each in parameters.values()):  # No grammar holds a thought.
        thoughts = replace(thoughts, ends_at_call=False)
    return replace(
        form,
        calls=calls,
        names=frozenset(parameters),
        one_call=options.one_call,
        parallel=proof.parallel,
        parameters=parameters,
        thoughts=thoughts,
    )


def _is_short(messages: Any, options: ChatOptions) -> bool:
    if options.tools or options.documents:
        return False
    if find_excess([messages, options.template_kwargs], _INLINE_VALUES):
        return False
    return isinstance(messages, list) and not any(
        not isinstance(message, dict) or message.get("tool_calls") or message.get("function_call")
        for message in messages
    )
