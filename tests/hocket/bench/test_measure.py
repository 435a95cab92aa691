import json

import pytest

from hocket.bench.measure import measure
from hocket.bench.workloads import WORKLOADS, Workload
from hocket.cli.main import main
from hocket.outputs import Chunk, Usage

AGENT = Workload(2, 2, 10, 3, turns=3, added=4)
REPLY = [0, 1, 0]  # The workloads' own tokens begin higher.


async def conversations(chunk, encode=None):
    """The prompts that were sent, by conversation."""
    sent = {}

    async def generate(prompt, params):
        sent.setdefault(tuple(prompt[:10]), []).append(prompt)
        yield chunk
        yield Chunk(usage=Usage(len(prompt), params.max_tokens, 0))

    result = await measure(generate, AGENT, AGENT.prompts(1000, seed=0), encode)
    assert result.tokens_per_second * result.seconds == pytest.approx(2 * 3 * 3)
    assert [[len(prompt) for prompt in turns] for turns in sent.values()] == [[10, 17, 24]] * 2
    return sent.values()


@pytest.mark.parametrize("chunk", [Chunk(token_ids=REPLY), Chunk(text="0101")], ids=["ids", "text"])
async def test_a_turn_holds_the_conversation_so_far(chunk):
    for first, second, third in await conversations(chunk, lambda text: list(map(int, text))):
        assert second[:13] == first + REPLY
        assert third[:20] == second + REPLY


async def test_random_tokens_stand_for_a_reply_whose_tokens_are_unknown():
    for first, second, third in await conversations(Chunk(text="010")):
        assert third[:17] == second
        assert third[:10] == first


def test_a_workload_too_long_for_the_model_is_skipped_unless_asked_for(llama, capsys, monkeypatch):
    monkeypatch.setattr("hocket.cli.bench.WORKLOADS", {"agent": WORKLOADS["agent"], "short": AGENT})
    command = ["bench", llama, "--executor", "local", "--device", "cpu", "--max-model-len", "64"]

    assert main([*command, "--json"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["workload"] == "short"
    assert "Skipping agent" in printed.err

    assert main([*command, "--workload", "agent"]) == 1
