import asyncio

import pytest

from hocket.actors.channel import Channel, ChannelClosedError, Listener
from hocket.actors.mailbox import Mailbox
from hocket.actors.shard import Shard
from hocket.runtime.messages import Admission, Sampling, Step
from tests.support import reference
from tests.support.runners import runner_for


async def test_only_a_peer_with_the_secret_is_served_and_then_the_port_closes():
    listener = Listener(b"secret")
    address = await listener.open("127.0.0.1")
    stranger = await Channel.connect(address, b"guess", Step, "the shard")
    stranger.send(Step(666))
    with pytest.raises(ChannelClosedError):
        await stranger.receive()

    client = await Channel.connect(address, b"secret", Step, "the shard")
    server = await listener.accept(Step, "the scheduler")
    large = Step(1, slots=list(range(500_000)))
    client.send(large)
    client.send(Step(2))
    assert [await server.receive(), await server.receive()] == [large, Step(2)]
    with pytest.raises(ConnectionRefusedError):
        await asyncio.open_connection(*address)
    client.close()
    with pytest.raises(ChannelClosedError, match="the scheduler"):
        await server.receive()
    server.close()


async def test_a_number_has_one_turn():
    mailbox = Mailbox()
    async with mailbox.turn(0):
        pass
    with pytest.raises(ValueError, match="twice"):
        async with mailbox.turn(0):
            pass


async def test_forward_runs_steps_in_order_and_sends_each_result_before_the_next(llama):
    shard, log = Shard(b""), []
    shard._runner = runner_for(llama, 1)
    launch = shard._runner.launch
    shard._runner.launch = lambda step: log.append(step.number) or launch(step)
    copier = asyncio.create_task(shard._copier.serve(lambda result: log.append(result.tokens)))
    first = Step(0, [Admission(0, [7], 0, 1, Sampling())], [(0, 0, 0, 1)], [0], [1], [0])
    later = [Step(number, [], [], [0], [1], [0]) for number in (2, 1)]
    await asyncio.gather(*(shard.forward(step) for step in [*later, first]))
    copier.cancel()
    tokens = [token for (token,) in log[1::2]]
    assert log[::2] == [0, 1, 2]
    assert tokens == reference.logits(llama, [7, *tokens])[:-1].argmax(1).tolist()
