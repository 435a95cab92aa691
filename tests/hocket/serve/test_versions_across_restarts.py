import asyncio
import os
import signal

import psutil
import pytest

from hocket import Client, EngineError
from hocket.actors.supervision import feed, parcels
from tests.support import reference
from tests.support.checkpoints import edited
from tests.support.engines import greedy, prompt, running, until, whole
from tests.support.rewrites import rename_over
from tests.support.servers import serving

pytest.importorskip("ray")
pytestmark = [pytest.mark.exhaustive, pytest.mark.timeout(900)]


async def answer_or(client, refusal):
    """The next reply, or None once requests are refused with these words."""
    while True:
        try:
            (result,) = await client.complete([prompt(9)], greedy(4))
            return result
        except EngineError as error:
            if refusal and refusal in str(error):
                return None
        await asyncio.sleep(0.5)


async def test_serve_never_answers_from_a_rewritten_file(llama, retrained, tmp_path):
    folder = edited(llama, tmp_path / "model")
    with serving(folder, tmp_path / "log", "--device", "cpu", HOCKET_ADMIN_KEY="admin") as (_, url):
        async with Client(url, "admin") as client:
            rename_over(folder, retrained)
            os.kill((await client.stats()).shards[0].pid, signal.SIGKILL)
            assert await answer_or(client, "weights version 0 cannot be loaded") is None
            rename_over(folder, llama)
            restored = await answer_or(client, None)
            assert await client.update_weights(retrained) == 1
            updated = await answer_or(client, None)
    assert (restored.weights_version, updated.weights_version) == (0, 1)
    reference.assert_greedy(llama, restored)
    reference.assert_greedy(retrained, updated)


async def test_a_new_replica_keeps_the_named_tokenizer_across_an_update(llama, retrained, tmp_path):
    other = edited(llama, tmp_path / "other", "tokenizer_config.json", chat_template="ab")
    flags = ["--device", "cpu", "--tokenizer", other]
    with serving(llama, tmp_path / "log", *flags, HOCKET_ADMIN_KEY="admin") as (process, url):
        async with Client(url, "admin") as client:
            assert await client.update_weights(retrained) == 1
            (listener,) = [
                child
                for child in psutil.Process(process.pid).children(recursive=True)
                if child.is_running() and "ServeReplica" in " ".join(child.cmdline())
            ]
            listener.kill()
            assert (await answer_or(client, None)).weights_version == 1
            reply = await whole(client.chat([{"role": "user", "content": "hi"}], greedy(1)))
    assert len(reply.prompt_token_ids) == 2


async def test_a_shard_killed_with_staged_tensors_leaves_none(
    shared_ray, llama, retrained, monkeypatch
):
    monkeypatch.setattr("hocket.models.weights.buckets.BUCKET_BYTES", 20_000)
    # As on another machine, where a shard needs files of its own.
    monkeypatch.setattr(feed, "Survey", lambda file: parcels.Survey(file / "elsewhere"))
    staged = []

    def tensors(pid):
        for number, pair in enumerate(reference.model(retrained).state_dict().items()):
            if number == 10:
                held = [os.readlink(fd.path) for fd in os.scandir(f"/proc/{pid}/fd")]
                staged.extend(os.path.dirname(p) for p in held if ".hocket-lock" in p)
                os.kill(pid, signal.SIGKILL)
            yield pair

    async with running(llama, executor="ray") as engine:
        assert await engine.update_weights(tensors((await engine.stats()).shards[0].pid)) == 1
        (folder,) = staged
        await until(lambda: not os.path.exists(folder), 300)
        (result,) = await engine.complete([prompt(9)], greedy(4))
    assert result.weights_version == 1
    reference.assert_greedy(retrained, result)
