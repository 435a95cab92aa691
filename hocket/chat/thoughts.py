"""Finds how a model marks its thought and its answer: from its template's rendering of both."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hocket.chat.formats import ThoughtFormat
from hocket.chat.known import NO_THOUGHTS, THINK, THOUGHT_FORMATS
from hocket.chat.messages import THOUGHT_KEYS, Message
from hocket.chat.phrases import TAG, common_end, common_start, is_tagged

# Messages, tools and whether to add the generation prompt. Empty where the template refuses.
Render = Callable[[list[Message], list[dict[str, Any]], bool], str]

QUESTION = "Which way is the harbour?"
ANSWER = "The harbour is due north."
_THOUGHT = "The map will tell."


def after_question(render: Render, tools: list[dict[str, Any]], reply: Message | None) -> str:
    """An assistant's turn, with the end of the user's. With no reply, the generation prompt."""
    replies = [] if reply is None else [{"role": "assistant", **reply}]
    text = render([{"role": "user", "content": QUESTION}, *replies], tools, reply is None)
    return text.rpartition(QUESTION)[2]


def find_thoughts(render: Render, source: str) -> ThoughtFormat:
    """Most templates drop a past thought, and only name its markers."""
    prompt = after_question(render, [], None)
    plain = after_question(render, [], {"content": ANSWER})
    thinking = after_question(
        render, [], {"content": ANSWER} | dict.fromkeys(THOUGHT_KEYS, _THOUGHT)
    )
    before, has_thought, rest = thinking.partition(_THOUGHT)
    between, has_answer, _ = rest.partition(ANSWER)
    before_result = _before_result(render)
    named = [each for each in THOUGHT_FORMATS if _is_named(each, source, before_result)]
    header = _answer_header(prompt, plain)
    if has_thought and has_answer:
        for known in named:
            if known.closer in between:
                return known
        if derived := _derived(prompt, before, between, header):
            return derived
    if named:
        return named[0]
    if THINK.opener in source or "enable_thinking" in source:
        return THINK
    return replace(NO_THOUGHTS, answer_opener=header)


def _before_result(render: Render) -> str:
    call = {"id": "a7Kq2xW9b", "type": "function", "function": {"name": "look", "arguments": {}}}
    chat: list[Message] = [
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": ANSWER, "tool_call_id": call["id"]},
    ]
    return render(chat, [], False).rpartition(ANSWER)[0].rstrip()


def _is_named(known: ThoughtFormat, source: str, before_result: str) -> bool:
    """MiniMax puts a tool's result in the tags that others put an answer in."""
    if known.answer_opener and before_result.endswith(known.answer_opener):
        return False
    if known.has_channels:
        return known.answer_opener in source
    framing = [known.answer_opener, known.answer_closer] if known.answer_opener else []
    return all(text in source for text in (known.closer, *framing))


def _answer_header(prompt: str, plain: str) -> str:
    """What the model writes before an answer, where the generation prompt leaves it a choice."""
    before, has_answer, _ = plain.partition(ANSWER)
    is_open = has_answer and is_tagged(prompt) and before.startswith(prompt)
    return before.removeprefix(prompt).rstrip().lstrip("\n") if is_open else ""


def _derived(prompt: str, before: str, between: str, header: str) -> ThoughtFormat | None:
    opener = before.removeprefix(common_start(prompt, before)).rstrip().lstrip("\n")
    if not opener:  # The prompt has opened the thought.
        opener = "".join(TAG.findall(before)[-1:])
    between = between.rstrip()
    if between.strip() == header.strip() or common_end(between, header) != header:
        header = ""
    closer = between.removesuffix(header).strip()
    if not (is_tagged(opener) and is_tagged(closer)):
        return None
    has_channels = bool(header) and prompt.rstrip().endswith(closer[closer.rfind("<") :])
    return ThoughtFormat(opener, closer, answer_opener=header, has_channels=has_channels)
