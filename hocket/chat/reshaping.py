"""Other shapes of a chat, for a template that refuses it as it was sent. No text is lost."""

from collections.abc import Callable, Iterator

from hocket.chat.messages import Message, has_image, joined

INSTRUCTING = ("system", "developer")

_Change = Callable[[list[Message]], list[Message]]


def shapes(messages: list[Message]) -> Iterator[list[Message]]:
    """The chat itself, and then the least changed first."""
    yield messages
    seen = [messages]
    starts = [messages]
    if has_unusual_instructions(messages):
        starts.append(one_system_message(messages))
    for changes in _ATTEMPTS:
        for shape in starts:
            for change in changes:
                shape = change(shape)
            if shape not in seen:
                seen.append(shape)
                yield shape


def has_unusual_instructions(messages: list[Message]) -> bool:
    later = (message["role"] in INSTRUCTING for message in messages[1:])
    return messages[0]["role"] == "developer" or any(later)


def one_system_message(messages: list[Message]) -> list[Message]:
    texts = [message["content"] for message in messages if message["role"] in INSTRUCTING]
    others = [message for message in messages if message["role"] not in INSTRUCTING]
    return [{"role": "system", "content": joined(*texts)}, *others]


def text_before_calls(message: Message) -> list[Message]:
    """The thought stays with the calls."""
    if not _has_both(message):
        return [message]
    return [{"role": "assistant", "content": message["content"]}, message | {"content": ""}]


def _has_both(message: Message) -> bool:
    return "tool_calls" in message and bool(message["content"])


def _texts_before_calls(messages: list[Message]) -> list[Message]:
    """gpt-oss's template takes a thought or a text beside a call, but not both."""
    return [part for message in messages for part in text_before_calls(message)]


def _users_text_in_result(messages: list[Message]) -> list[Message]:
    """In Mistral's templates, only the assistant may follow a result."""
    shaped: list[Message] = []
    texts: list[list[str]] = []
    for message in messages:
        follows_result = bool(shaped) and shaped[-1]["role"] == "tool"
        if follows_result and message["role"] == "user" and not has_image(message):
            texts[-1].append(message["content"])
        else:
            shaped.append(message)
            texts.append([message["content"]])
    return [each | {"content": joined(*own)} for each, own in zip(shaped, texts, strict=True)]


def _one_text_a_turn(messages: list[Message]) -> list[Message]:
    """Mistral's take one text between two of the user's. That is the answer, once there is one."""
    shaped: list[Message] = []
    held: list[str] = []
    first_held = 0
    for message in messages:
        if _has_both(message):
            first_held = first_held if held else len(shaped)
            held.append(message["content"])
            message = message | {"content": ""}
        elif held and message["role"] == "assistant" and "tool_calls" not in message:
            message = message | {"content": joined(*held, message["content"])}
            held = []
        shaped.append(message)
    if held:
        shaped.insert(first_held, {"role": "assistant", "content": joined(*held)})
    return shaped


_ATTEMPTS: list[list[_Change]] = [
    [],
    [_texts_before_calls],
    [_users_text_in_result],
    [_users_text_in_result, _one_text_a_turn],
]
