from types import SimpleNamespace

import torch

from hocket.models.weights.trainer_streams import in_stream_order


def test_each_read_follows_its_write_and_comes_before_the_next(monkeypatch):
    events = []

    def stream(name):
        def wait(other):
            events.append(f"{name} waits for {other.name}")

        return lambda card: SimpleNamespace(name=f"{name} {card}", wait_stream=wait)

    def tensors():
        for number in range(2):
            events.append("write")
            yield number

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda card: card)  # Card 0 is not in use.
    monkeypatch.setattr(torch.cuda, "current_stream", stream("trainer"))
    monkeypatch.setattr(torch.cuda, "default_stream", stream("engine"))
    for _ in in_stream_order(tensors()):
        events.append("read")
    assert events == 2 * [
        "write",
        "engine waits for trainer 1",
        "read",
        "trainer waits for engine 1",
    ]
