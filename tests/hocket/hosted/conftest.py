import pytest

from hocket.models.hosted.model import HostedModel


@pytest.fixture
def pools(monkeypatch):
    """For each shard's model that has run, its caches' pools by their index."""
    seen = {}
    forward = HostedModel.forward

    def recording(model, batch, collectives):
        seen[model] = {index: cache.pool for index, cache in batch.caches.items()}
        return forward(model, batch, collectives)

    monkeypatch.setattr(HostedModel, "forward", recording)
    return seen


@pytest.fixture
def all_drafts(monkeypatch):
    def choose(speculator, sequences, room):
        return dict.fromkeys(sequences, speculator._policy.most)

    monkeypatch.setattr("hocket.runtime.scheduling.speculation.Speculator.choose", choose)
