"""A job on a server whose adapters, weights and sleep change under it."""

import json
from contextlib import aclosing

import pytest

from hocket.batch.server import ServerBackend
from hocket.cli.batch import ROWS_REMAIN, batch
from hocket.cli.main import build_parser
from tests.support import adapters
from tests.support.batches import row
from tests.support.engines import greedy, running, whole
from tests.support.sites import listening

GREEDY = {"prompt": "a", "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
async def engine(llama):
    async with running(llama, enable_lora=True, served_model_name="base") as engine:
        yield engine


@pytest.fixture
async def run(engine, llama, tmp_path):
    """Runs a job of these bodies, or resumes it."""

    def run(*bodies):
        lines = [row(str(index), **GREEDY | body) for index, body in enumerate(bodies)]
        (tmp_path / "in").write_text("\n".join(lines))
        words = ["batch", site.url, "-i", str(tmp_path / "in"), "-o", str(tmp_path / "out")]
        return batch(build_parser().parse_args(words))

    await engine.load_lora("poet", adapters.make(llama).folder)
    async with listening(engine) as site:
        yield run


def choices(folder):
    results = map(json.loads, (folder / "out").read_text().splitlines())
    return {each["custom_id"]: each["response"]["body"]["choices"][0] for each in results}


async def test_rows_outlast_their_adapters_absence_but_not_its_change(
    run, engine, llama, tmp_path, monkeypatch
):
    async def unload_first(*args):
        monkeypatch.undo()
        await engine.unload_lora("poet")
        return await ServerBackend.answer(*args)

    named = {"model": "poet"}, {"lora": "poet"}, {"model": "base", "lora": "poet"}, {}
    bodies = [body | {"max_tokens": 8} for body in named]
    monkeypatch.setattr(ServerBackend, "answer", unload_first)
    assert await run(*bodies) == ROWS_REMAIN
    await engine.load_lora("poet", adapters.make(llama).folder)
    assert await run(*bodies) == 0
    tuned, plain = [await whole(engine.generate("a", greedy(8, lora=n))) for n in ("poet", None)]
    texts = [choice["text"] for _, choice in sorted(choices(tmp_path).items())]
    assert texts == [tuned.text] * 3 + [plain.text] and tuned.text != plain.text
    await engine.load_lora("poet", adapters.make(llama, seed=1).folder)
    with pytest.raises(ValueError, match="the model has changed"):
        await run(*bodies)


def in_first_reply(monkeypatch, engine, act):
    async def run(*args):
        monkeypatch.undo()
        async with aclosing(engine.run(*args)) as chunks:
            yield await anext(chunks)
            await act()
            async for chunk in chunks:
                yield chunk

    monkeypatch.setattr(engine, "run", run)


async def test_a_row_that_a_sleep_aborts_runs_again(run, engine, tmp_path, monkeypatch):
    async def nap():
        await engine.sleep(1, "abort")
        await engine.wake_up()

    in_first_reply(monkeypatch, engine, nap)
    assert await run({"max_tokens": 100}) == 0
    assert choices(tmp_path)["0"]["finish_reason"] == "length"


@pytest.mark.parametrize("mode", ["keep", "abort"])
async def test_no_row_is_stored_that_an_update_cut_into(
    run, engine, llama, retrained, tmp_path, monkeypatch, mode
):
    async def update():
        await engine.sleep(1, mode)  # so that the row cannot end while the update is checked
        await engine.update_weights(retrained, mode)
        await engine.wake_up()

    in_first_reply(monkeypatch, engine, update)
    with pytest.raises(ValueError, match="changed while the job ran"):
        await run({"max_tokens": 100})
    await engine.update_weights(llama)
    assert choices(tmp_path) == {}
