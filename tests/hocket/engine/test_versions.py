"""One version is one set of weights, whatever happens to their files."""

import asyncio
import errno
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

from hocket import CheckpointError, EngineError, InvalidRequestError
from hocket.models.weights.reader import Reader
from hocket.models.weights.update import Update
from hocket.runtime.cache.sizes import Budget
from hocket.runtime.execution.runner import Runner
from tests.support import reference
from tests.support.checkpoints import edited
from tests.support.engines import greedy, kill, managed_replica, prompt, running, until
from tests.support.rewrites import FILE, overwrite_half, rename_over, truncate, with_tensors

NORM = "model.norm.weight"


async def assert_serves(engine, version, model):
    (result,) = await engine.complete([prompt(9)], greedy(4, logprobs=0))
    assert result.weights_version == (await engine.stats()).weights_version == version
    reference.assert_greedy(model, result)


async def replace_the_replica(engine):
    managed = managed_replica(engine, "both")
    killed = managed.endpoint
    kill(engine)
    await until(lambda: managed.endpoint is not killed)


def spoil(stored):
    stored[NORM][3] = torch.nan


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


async def test_a_file_that_changes_while_an_update_waits_is_refused(llama, retrained, tmp_path):
    async with running(llama) as engine:
        streams = engine._lifecycle.running.streams
        for number, rewrite in enumerate([overwrite_half, rename_over, truncate, None]):
            folder = edited(retrained, tmp_path / str(number))
            mapped = np.memmap(Path(folder, FILE), mode="r+")
            mapped[-2] = mapped[-2]  # A page that is dirty already is written without a trace.
            async with streams.pinned():
                update = asyncio.create_task(engine.update_weights(folder))
                await until(lambda: not streams._admitting.is_set())
                if rewrite:
                    rewrite(folder, llama)
                else:
                    mapped[-2] ^= 1
            with pytest.raises(InvalidRequestError, match=f"{FILE}.*has changed"):
                await update
            await assert_serves(engine, 0, llama)


async def test_a_file_that_changes_as_it_is_written_leaves_the_old_version(
    llama, retrained, tmp_path, monkeypatch
):
    folder = edited(retrained, tmp_path)
    write_slices = Reader.write
    write = Update.write

    def interrupted(reader, weights, check_values):
        monkeypatch.setattr(Reader, "write", write_slices)
        overwrite_half(folder, llama)
        write_slices(reader, weights, check_values)

    def writing(update):
        monkeypatch.setattr(Reader, "write", interrupted)
        write(update)

    monkeypatch.setattr(Update, "write", writing)
    async with running(llama) as engine:
        with pytest.raises(InvalidRequestError, match="has changed"):
            await engine.update_weights(folder)
        await assert_serves(engine, 0, llama)


async def test_a_file_that_changes_during_the_first_load_is_refused(
    llama, retrained, tmp_path, monkeypatch
):
    monkeypatch.setattr(Reader, "check_names", lambda *_: overwrite_half(tmp_path, retrained))
    with pytest.raises(CheckpointError, match="has changed"):
        async with running(edited(llama, tmp_path)):
            pass


async def test_a_replacement_goes_by_content_and_not_by_time(llama, retrained, tmp_path):
    async with running(edited(llama, tmp_path)) as engine:
        overwrite_half(tmp_path, retrained)
        await replace_the_replica(engine)
        with pytest.raises(EngineError, match="has changed"):
            await engine.complete([prompt(9)], greedy(4))
        # With no replica to check it, an update is tried on the next start.
        with pytest.raises(InvalidRequestError, match=f"{NORM} holds NaN"):
            await engine.update_weights(with_tensors(edited(llama, tmp_path / "nan"), spoil))
        edited(llama, tmp_path, rms_norm_eps=0.1)  # The engine keeps the config that it read.
        await until(lambda: engine.ready)
        await assert_serves(engine, 0, llama)


async def test_an_update_with_a_bad_tensor_is_refused_by_name(llama, tmp_path):
    bias = {"model.layers.0.self_attn.o_proj.bias": torch.ones(72)}
    refused = [
        (with_tensors(edited(llama, tmp_path / "nan"), spoil), f"{NORM} holds NaN"),
        (with_tensors(edited(llama, tmp_path / "bias"), lambda t: t.update(bias)), "o_proj.bias"),
        ({NORM: torch.full([72], torch.inf)}, f"{NORM} holds NaN or infinite"),
        ({NORM: torch.full([72], 1e39, dtype=torch.float64)}, f"{NORM}.*float32"),
    ]
    async with running(llama) as engine:
        first = engine.weights.fingerprint
        for source, message in refused:
            with pytest.raises(InvalidRequestError, match=message):
                await engine.update_weights(source)
        with pytest.raises(InvalidRequestError, match="since it was checked"):
            await engine.update_weights(llama, fingerprint="another")
        await assert_serves(engine, 0, llama)
        await engine.update_weights({NORM: torch.ones(72), "mtp.fc.weight": torch.ones(2)})
        assert engine.weights.fingerprint != first
        await engine.update_weights(llama)
        assert (engine.weights.number, engine.weights.fingerprint) == (2, first)


async def test_a_full_disk_refuses_an_update_and_keeps_nothing(llama, temporary, monkeypatch):
    open_file = Path.open

    def fill(path, *arguments):
        if not path.name.isdigit():
            return open_file(path, *arguments)
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    async with running(llama) as engine:
        monkeypatch.setattr(Path, "open", fill)
        with pytest.raises(InvalidRequestError, match=f"No space.*{temporary}"):
            await engine.update_weights({NORM: torch.ones(72)})
        assert not list(temporary.glob("hocket-*/[0-9]*"))
        await assert_serves(engine, 0, llama)
    assert not list(temporary.glob("hocket-*"))


async def test_a_replacement_with_less_memory_serves_what_the_engine_accepts(llama, monkeypatch):
    affordable = iter([8, 7])
    monkeypatch.setattr(Runner, "budget", lambda *_: Budget(next(affordable), (1,)))
    async with running(llama) as engine:
        await replace_the_replica(engine)
        (result,) = await engine.complete([prompt(124)], greedy(4))
        assert engine.info.max_model_len == 128
    reference.assert_greedy(llama, result)


async def test_a_trainer_may_save_into_one_linked_folder_again_and_again(
    llama, retrained, tmp_path
):
    folder = Path(edited(llama, tmp_path / "run"))
    (link := tmp_path / "latest").symlink_to(folder)
    async with running(str(link)) as engine:
        for version, model in enumerate([retrained, llama, retrained], 1):
            edited(model, folder)
            assert await engine.update_weights(link) == version
            for file in "train.log", "optimizer.pt", "run_config.json":
                (folder / file).write_text(str(version))
        link.unlink()
        await replace_the_replica(engine)
        await assert_serves(engine, 3, retrained)
