"""Finds how a model writes a call: by parsing back its template's own rendering of known ones."""

import json
import re
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Literal

from hocket.chat.derive import IDS, NAMES, SAMPLE, Call, derive, opener_in
from hocket.chat.formats import CallFormat, ThoughtFormat, is_bare
from hocket.chat.known import ANNOUNCED, CHANNELS, HARMONY, KIMI, MARKED
from hocket.chat.messages import Message
from hocket.chat.parameters import Parameters
from hocket.chat.phrases import TAG, common_end, common_start
from hocket.chat.replies import ReplyForm, ReplyParser
from hocket.chat.thoughts import ANSWER, QUESTION, Render, after_question
from hocket.chat.tools import Function

Ids = Literal["any", "nine", "named"]  # nine letters and digits; `functions.NAME:INDEX`

_TYPES: dict[str, dict[str, Any]] = {
    **{key: {"type": "string"} for key in ("origin", "place", "code")},
    "stops": {"type": "integer"},
    "direct": {"type": "boolean"},
    # Some templates raise at an object or an array that does not say what it holds.
    "party": {"type": "object", "properties": {}, "additionalProperties": {"type": "string"}},
    "sights": {"type": "array", "items": {"type": "string"}},
}
_SCHEMA = {
    "type": "object",
    "properties": {key: own | {"description": "So."} for key, own in _TYPES.items()},
    "required": [],
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "So.", "parameters": _SCHEMA}}
    for name in NAMES
]
# None of these was used to derive a format, and each is a way to misread one.
_HARD: list[Call] = [
    (NAMES[0], {"code": "007", "place": 'the "old" <pier> & Åland\'s\nquay', "stops": 2}),
    (NAMES[1], {"direct": True, "party": {"adults": 2, "name": "Li"}, "sights": ["a, b", "1.5"]}),
    (NAMES[0], {}),
]
_RESULT = "Two streets on."


@dataclass(frozen=True)
class Proof:
    """What a template does with tools, and what it needs of past calls."""

    format: CallFormat | None = None
    lists_tools: bool = False
    renders_calls: bool = False
    renders_results: bool = False
    parallel: bool = True  # a message may have several calls
    wants_text: bool = False  # it takes arguments as JSON text, not as an object
    wants_null: bool = False  # it shows calls only where `content` is null
    ids: Ids = "any"
    turn_end: str = ""  # the token that follows calls, where it is not an answer's

    def shaped(self, message: Message) -> Message:
        is_null = self.wants_null and "tool_calls" in message and not message["content"]
        return message | {"content": None} if is_null else message


def prove(render: Render, thoughts: ThoughtFormat, eos: str, signs: str) -> Proof:
    """`signs` is the text in which a template that renders no call may name its format."""
    prompt = render([{"role": "user", "content": QUESTION}], _TOOLS, True)
    unproved = Proof(lists_tools=NAMES[0] in prompt)
    asked = next((calls for words, calls in ANNOUNCED if re.search(words, prompt)), None)
    kinds_of_id: tuple[Ids, ...] = ("any", "named")
    for ids, wants_null, wants_text in product(kinds_of_id, (False, True), (False, True)):
        if unproved.renders_calls and (ids, wants_null) != (unproved.ids, unproved.wants_null):
            break  # Calls are shown, so any other shape would only add to them, as "None" does.
        needs = replace(unproved, wants_text=wants_text, wants_null=wants_null, ids=ids)
        trial = _Trial(render, thoughts, eos, needs)
        if not trial.shows_call():
            continue
        if proof := trial.prove(asked):
            return proof
        if not unproved.renders_calls:
            unproved = replace(needs, renders_calls=True)
    if unproved.renders_calls or not unproved.lists_tools:
        return unproved
    marked = next((calls for marker, calls in MARKED if marker in signs), None)
    result = {"role": "tool", "content": _RESULT, "tool_call_id": IDS[0], "name": NAMES[0]}
    chat = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}, result]
    renders_results = _RESULT in render(chat, _TOOLS, True)
    return replace(unproved, format=asked or marked, renders_results=renders_results)


class _Trial:
    """Gives past calls to a template in one of the shapes that templates want."""

    def __init__(self, render: Render, thoughts: ThoughtFormat, eos: str, needs: Proof) -> None:
        self._render = render
        self._thoughts = thoughts
        self._needs = needs
        # A turn of plain text shows what the template puts around whatever the model writes.
        plain = after_question(render, _TOOLS, {"content": ANSWER})
        self._before, _, self._after = plain.partition(ANSWER)
        self._prompt = after_question(render, _TOOLS, None)
        self._turn_ends = {*TAG.findall(self._after), eos}
        self._own_end = self._find_own_end()

    def turn(self, calls: list[Call], content: str = "", ids: tuple[str, ...] = IDS) -> str:
        needs = self._needs
        tool_calls = [
            {
                "id": f"functions.{name}:{index}" if needs.ids == "named" else ids[index],
                "type": "function",
                "function": {
                    "name": name,
                    "arguments": json.dumps(own) if needs.wants_text else own,
                },
            }
            for index, (name, own) in enumerate(calls)
        ]
        reply = needs.shaped({"content": content, "tool_calls": tool_calls})
        return after_question(self._render, _TOOLS, reply)

    def shows_call(self) -> bool:
        """A template may list its tools after the question too."""
        listed = (self._before + self._after).count(NAMES[0])
        return self.turn([(NAMES[0], SAMPLE)]).count(NAMES[0]) > listed

    def prove(self, asked: CallFormat | None) -> Proof | None:
        calls = HARMONY if self._thoughts == CHANNELS else derive(self._write)
        if calls and asked and not calls.opener.strip():
            # The model will do as its prompt asks, whatever past calls look like.
            calls = asked.also_after(calls.opener)
        if calls is None or not all(self._reads(calls, [call]) for call in _HARD):
            return None
        # After text, a call may have another header.
        after_text = self.turn([(NAMES[0], SAMPLE)], ANSWER).partition(ANSWER)[2]
        opener = opener_in(after_text, self._write).strip()
        if opener and opener != calls.opener.strip() and is_bare(calls.opener):
            calls = calls.also_after(opener)
        first = TAG.match(calls.opener)
        if first and first[0] in self._turn_ends:  # The reply would end there, if it were forced.
            rest = calls.opener[first.end() :].lstrip()
            calls = replace(calls, opener=rest).also_after(calls.opener)
        ids = self._needs.ids
        if KIMI.next_opener in calls.opener:
            ids = "named"
        elif "[TOOL_CALLS]" in calls.opener or not self.turn(_HARD[:1], ids=("call_" + "0" * 24,)):
            ids = "nine"
        return replace(
            self._needs,
            format=calls,
            renders_calls=True,
            renders_results=True,
            parallel=self._reads(calls, _HARD[:2]),
            ids=ids,
            turn_end=self._own_end,
        )

    def _reads(self, calls: CallFormat, given: list[Call]) -> bool:
        parameters = {name: Parameters(Function(name, parameters=_SCHEMA)) for name in NAMES}
        form = ReplyForm(calls=calls, names=frozenset(NAMES), parameters=parameters)
        piece = ReplyParser(form).push(self._write(given), last=True)
        try:
            parsed = [(call.name, json.loads(call.arguments)) for call in piece.calls]
        except ValueError:
            return False
        return parsed == given and not piece.answer.strip()

    def _write(self, calls: list[Call]) -> str:
        turn = self.turn(calls)
        listed = len(common_start(turn, self._before))
        places = (turn.find(known, listed) for known in (*NAMES, *IDS))
        first = min((at for at in places if at >= 0), default=0)
        lead, before, prompt = map(self._thoughtless, (turn[:first], self._before, self._prompt))
        shared = common_start(_spaceless(lead), _spaceless(before))
        # Where an answer has a header of its own, a call's may begin as that does.
        prompt = _spaceless(prompt)
        if shared != _spaceless(before) and shared.startswith(prompt) and TAG.search(prompt):
            shared = prompt
        start = re.match(r"\s*".join(["", *map(re.escape, shared)]), lead)
        assert start
        return self._without_ending(lead[start.end() :].lstrip("\n") + turn[first:])

    def _thoughtless(self, text: str) -> str:
        opener, closer = map(re.escape, (self._thoughts.opener, self._thoughts.closer))
        return re.sub(rf"\s*(({opener}\s*)?{closer}|{opener})\s*", "", text) if opener else text

    def _without_ending(self, text: str) -> str:
        # What the template writes after every turn may have any word in it.
        own = text.removesuffix(common_end(text, self._after))
        last = max(0, *map(own.rfind, (*NAMES, *_TYPES)))
        tags = list(TAG.finditer(text, last))
        for tag in tags:
            if tag[0] in self._turn_ends:
                return text[: tag.start()].rstrip()
        if tags and tags[-1][0] == self._own_end:
            return text[: tags[-1].start()].rstrip()
        return own.rstrip()

    def _find_own_end(self) -> str:
        """Calls may end their turn with a token of their own, as Llama's `<|eom_id|>` is."""
        one = self.turn(_HARD[-1:]).rpartition(NAMES[0])[2]
        two = self.turn(_HARD[1:]).partition(NAMES[1])[2]
        tags = TAG.findall(one)
        if not (tags and TAG.search(self._after)) or self._turn_ends.intersection(tags):
            return ""
        return "" if two.count(tags[-1]) > 1 or tags[-1].startswith("</") else str(tags[-1])


def _spaceless(text: str) -> str:
    return "".join(text.split())
