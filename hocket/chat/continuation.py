"""The prompt of a chat whose last message is left open, for the model to go on with."""

from collections.abc import Callable
from contextlib import suppress

from hocket.chat.formats import ThoughtFormat
from hocket.chat.messages import Message
from hocket.runtime.errors import InvalidRequestError

Render = Callable[[list[Message], bool], str]  # with or without the generation prompt

_END = "73019582469"  # digits, which no filter of a template changes


def continued(messages: list[Message], render: Render, thoughts: ThoughtFormat) -> tuple[str, bool]:
    """The text, and whether it ends inside a thought."""
    *earlier, last = messages
    if "tool_calls" in last:
        raise InvalidRequestError("continue_final_message: the last message has tool calls")
    is_reply = last["role"] == "assistant"
    if is_reply and earlier and (thought := _open_thought(last, thoughts)) is not None:
        return _inside_thought(render(earlier, True), thought, thoughts), True
    with suppress(InvalidRequestError):
        text = render([*earlier, last | {"content": f"{last['content']}{_END} "}], False)
        before, found, after = text.rpartition(_END)
        if found:  # Where the template trims a message, the prompt ends with no space either.
            return before if after.startswith(" ") else before.rstrip(), False
    if not (is_reply and earlier):
        render(messages, False)  # Its own refusal says more.
        raise InvalidRequestError("continue_final_message: the template leaves out that message")
    text = render(earlier, True)
    if thoughts.is_opened_by(text):
        text += thoughts.closing
    return text + last["content"], False


def _open_thought(message: Message, thoughts: ThoughtFormat) -> str | None:
    """Templates close or drop such a thought, so they are not given it."""
    content: str = message["content"].lstrip()
    if content.startswith(thoughts.opener) and thoughts.closer not in content:
        return content.removeprefix(thoughts.opener)
    return None if content else message.get("reasoning_content")


def _inside_thought(prompt: str, thought: str, thoughts: ThoughtFormat) -> str:
    before, found, after = prompt.rpartition(thoughts.opener)
    if not found or after.strip() not in ("", thoughts.closer):
        return prompt + thoughts.opener + thought
    if after.isspace() and not thought[:1].isspace():
        return prompt + thought
    return before + thoughts.opener + thought
