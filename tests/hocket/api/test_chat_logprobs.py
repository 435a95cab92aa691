"""A chat's logprobs spell its content, streamed or not, whatever the tokens and their edges."""

import random
from collections import Counter

import msgspec
import pytest

from hocket.api.openai.choices import ChatChoices
from hocket.api.openai.request import CompletionRequest
from hocket.chat.known import HERMES
from hocket.chat.replies import ReplyForm
from hocket.engine.jobs import Job
from hocket.outputs import Chunk, Result
from hocket.params import SamplingParams
from hocket.runtime.messages import Logprob
from hocket.text.detokenizer import Detokenizer
from hocket.text.resolver import Resolved
from hocket.text.tokenizer import Tokenizer
from tests.support import checkpoints
from tests.support.checkpoints import BOS, EOS

JOB = Job([], form=ReplyForm(may_think=True, calls=HERMES), starts_text=True)
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "é"}}\n</tool_call>'
PARTS = ["<think>hm</think>\n\n", CALL, "a word", " ", "\n", "你é", "<tool", "END"]
STRADDLING = [">\n\na", ">a", "d<", "dE", "\n<"]


def chunks_of(tokenizer, ids):
    """As the engine's stream gives them. A token's logprob is its place."""
    detokenizer = Detokenizer(tokenizer, ["END"], JOB.starts_text)
    for place, token in enumerate([*ids, EOS]):
        last = place == len(ids)
        text, stopped = detokenizer.push(None if last else token, last)
        yield Chunk(
            text=text,
            token_ids=[token],
            logprobs=[Logprob(token, -place, {token: -place})],
            finish_reason="stop" if last or stopped else None,
        )
        if stopped:
            return


def reply(tokenizer, chunks, stream):
    choices = ChatChoices(CompletionRequest(params=SamplingParams(), stream=stream), tokenizer, JOB)
    events = msgspec.json.decode(msgspec.json.encode([choices(chunk) for chunk in chunks]))
    content = "".join(event["delta" if stream else "message"]["content"] or "" for event in events)
    return content, [entry for event in events for entry in event["logprobs"]["content"]]


@pytest.mark.parametrize("make", [checkpoints.byte_level, checkpoints.sentencepiece])
def test_the_entries_bytes_are_the_content(make):
    backend = make()
    backend.add_tokens(STRADDLING)
    tokenizer = Tokenizer(Resolved(backend.to_str()))
    draw = random.Random(0)
    seen = Counter()
    for _ in range(150):
        text = "".join(draw.choices(PARTS, k=draw.randint(1, 5)))
        ids = backend.encode(text, add_special_tokens=False).ids
        for _ in range(draw.randrange(3)):
            ids.insert(draw.randint(0, len(ids)), draw.choice([BOS, draw.randrange(2, 258)]))

        content, entries = reply(tokenizer, chunks_of(tokenizer, ids), True)
        whole = Result.of(list(chunks_of(tokenizer, ids)))
        assert reply(tokenizer, [whole], False) == (content, entries)
        spelt = b"".join(bytes(entry["bytes"]) for entry in entries)
        assert spelt.decode(errors="replace") == content
        for entry in entries:
            own = tokenizer.token_bytes(ids[-int(entry["logprob"])])
            assert bytes(entry["bytes"]) in own or "\ufffd" in whole.text
            assert entry["top_logprobs"][0]["bytes"] == entry["bytes"]
            seen.update(cut=bytes(entry["bytes"]) != own)
        seen.update(parted=content != whole.text, invalid="\ufffd" in content)
    assert min(seen.values()) > 5, seen
