"""The stage in Ray Data's pipelines."""

import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray.data
from ray.data.checkpoint import CheckpointConfig
from ray.exceptions import RayError

import hocket
from tests.support.checkpoints import REAL_MODEL, edited
from tests.support.engines import greedy, running
from tests.support.stages import (
    GREEDY,
    actors,
    settings,
    wait_until,
    wait_until_given_back,
)

ROOT = Path(__file__).parents[3]
FOUR = GREEDY | {"max_tokens": 4}


def write_table(folder, count):
    table = pa.table(
        {
            "id": range(count),
            "text": [f"row {index}" for index in range(count)],
            "count": pa.array([None, (1 << 62) + 1] * (count // 2), pa.int64()),
            "at": pa.array(range(count), pa.timestamp("ns", "UTC")),
        }
    )
    pq.write_table(table, folder / "in.parquet")
    return table


async def texts_of(model, prompts):
    async with running(model) as engine:
        return [result.text for result in await engine.complete(prompts, greedy(4))]


def written(folder):
    return pq.read_table(folder).sort_by("id")


def gated(gate, first):
    """A `preprocess` that holds the rows from `first` on until the file `gate` exists."""

    def preprocess(row):
        while row["id"] >= first and not os.path.exists(gate):
            time.sleep(0.05)
        return {"prompt": row["text"], "sampling_params": FOUR}

    return preprocess


async def test_parquet_goes_through_and_the_devices_come_back(cluster, llama, tmp_path):
    table = write_table(tmp_path, 40)
    prompts = table["text"].to_pylist()

    def preprocess(row):
        if row["id"] < 8:  # a whole batch
            raise KeyError("topic")
        return {"prompt": row["text"], "sampling_params": FOUR}

    process = hocket.data.build_processor(settings(llama), preprocess, batch_size=8)
    held = process(ray.data.read_parquet(tmp_path / "in.parquet")).materialize()
    wait_until_given_back()
    held.write_parquet(str(tmp_path / "out"))
    assert len({pq.read_schema(file) for file in (tmp_path / "out").iterdir()}) == 1
    result = written(tmp_path / "out")
    assert result.select(table.column_names).equals(table)
    assert result["error"].to_pylist() == ["preprocess: KeyError: 'topic'"] * 8 + [None] * 32
    assert result["generated_text"].to_pylist()[8:] == await texts_of(llama, prompts[8:])


def test_a_clash_in_a_known_schema_is_refused_before_anything_runs(cluster):
    process = hocket.data.build_processor({"model": "m"})
    with pytest.raises(ValueError, match="has a column 'generated_text'"):
        process(ray.data.from_items([{"prompt": "a", "generated_text": "b"}]))


def test_a_model_that_cannot_load_fails_the_job_with_its_cause(cluster, tmp_path):
    process = hocket.data.build_processor(settings(str(tmp_path)))
    with pytest.raises(RayError, match=r"CheckpointError: .*config\.json"):
        process(ray.data.from_items([{"prompt": "a"}])).take_all()


@pytest.mark.exhaustive
def test_a_failed_job_gives_the_devices_back_while_its_error_is_kept(cluster, llama):
    process = hocket.data.build_processor(settings(llama), lambda _: {"prompt": "a"}, batch_size=8)
    with pytest.raises(RayError, match="ZeroDivisionError") as kept:
        process(ray.data.range(1000)).map(lambda _: 1 / 0).materialize()
    wait_until_given_back()
    assert kept.tb


@pytest.mark.exhaustive
def test_a_shard_that_cannot_load_leaves_nothing(cluster, llama, tmp_path):
    process = hocket.data.build_processor(settings(edited(llama, tmp_path, num_hidden_layers=3)))
    with pytest.raises(RayError, match=r"lacks the tensor model\.layers\.2"):
        process(ray.data.from_items([{"prompt": "a"}])).take_all()
    wait_until_given_back()


@pytest.mark.exhaustive
async def test_other_sources_and_empty_ones(cluster, llama, tmp_path):
    process = hocket.data.build_processor(settings(llama), sampling_params=greedy(4))
    (expected,) = await texts_of(llama, ["a"])
    frame = pd.DataFrame({"prompt": ["a", None], "count": pd.array([None, 3], "Int64")})
    rows = process(ray.data.from_pandas(frame)).take_all()
    assert [(row["generated_text"], row["count"]) for row in rows] == [(expected, None), (None, 3)]

    fours = [4, "4", 4.0, None, "many"]  # Ray Data cannot join these blocks.
    items = [{"prompt": "a", "sampling_params": {"max_tokens": each}} for each in fours]
    texts = [row["generated_text"] for row in process(ray.data.from_items(items)).take_all()]
    assert (texts.count(expected), texts.count(None)) == (4, 1)

    assert process(ray.data.from_items([])).take_all() == []
    process(ray.data.from_pandas(frame).filter(lambda _: False)).write_parquet(
        str(tmp_path / "out")
    )
    wait_until_given_back()


@pytest.mark.exhaustive
@pytest.mark.parametrize("victim", ["HocketStage", "Shard"])
async def test_a_killed_actor_loses_and_repeats_no_row(cluster, llama, tmp_path, victim):
    prompts = write_table(tmp_path, 64)["text"].to_pylist()
    output = tmp_path / "out"
    process = hocket.data.build_processor(
        settings(llama), gated(tmp_path / "gate", 16), batch_size=8, max_concurrent_batches=1
    )
    dataset = process(ray.data.read_parquet(tmp_path / "in.parquet"))
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(dataset.write_parquet, str(output))
        try:
            wait_until(lambda: len(list(output.glob("*.parquet"))) == 2, 120)
            (actor,) = actors(victim)
            actor.kill()
        finally:
            (tmp_path / "gate").touch()
        job.result()
    assert written(output)["generated_text"].to_pylist() == await texts_of(llama, prompts)
    wait_until_given_back()


@pytest.mark.exhaustive
@pytest.mark.parametrize("ids", [{"id_column": "id"}, {"generated_id_column": "row"}])
async def test_a_job_whose_engine_gave_up_resumes_from_its_checkpoints(
    cluster, llama, tmp_path, ids
):
    prompts = write_table(tmp_path, 64)["text"].to_pylist()
    model = edited(llama, tmp_path / "model")
    output = tmp_path / "out"
    seen = tmp_path / "seen"

    def run(preprocess):
        dataset = ray.data.read_parquet(tmp_path / "in.parquet")
        path = str(tmp_path / "checkpoints")
        dataset.context.checkpoint_config = CheckpointConfig(checkpoint_path=path, **ids)
        process = hocket.data.build_processor(
            settings(model), preprocess, batch_size=8, max_concurrent_batches=1
        )
        process(dataset).write_parquet(str(output))

    def failing(row):
        """Closes the engine of the actor that it runs in, once two batches are checkpointed."""
        from ray.data import _map_actor_context

        while row["id"] >= 16 and len(list(tmp_path.glob("checkpoints/*[0-9].parquet"))) < 2:
            time.sleep(0.05)
        if row["id"] == 16:
            (stage,) = _map_actor_context.udf_instances.values()
            stage._background.submit(stage._background.value._engine.close()).result()
        return {"prompt": row["text"], "sampling_params": FOUR}

    def noting(row):
        with seen.open("a") as file:
            print(row["id"], file=file)
        return {"prompt": row["text"], "sampling_params": FOUR}

    with pytest.raises(RayError, match="the engine is closed"):
        run(failing)
    assert written(output)["error"].to_pylist() == [None] * 16
    run(noting)
    assert sorted(map(int, seen.read_text().split())) == list(range(16, 64))
    assert written(output)["generated_text"].to_pylist() == await texts_of(llama, prompts)
    wait_until_given_back()


@pytest.mark.exhaustive
def test_a_reader_that_stops_early_gets_the_devices_back_soon(cluster, llama):
    def preprocess(row):
        endless = {"max_tokens": 500, "n": 64}
        return {"prompt": "a", "sampling_params": FOUR if row["id"] < 8 else FOUR | endless}

    process = hocket.data.build_processor(
        settings(llama), preprocess, batch_size=8, max_concurrent_batches=1
    )
    dataset = process(ray.data.range(1000, override_num_blocks=1))
    assert len(dataset.filter(lambda _: True).take(3)) == 3
    wait_until_given_back()


@pytest.mark.exhaustive
def test_a_pool_grows_and_shares_out_one_block(cluster, llama):
    def postprocess(row):
        time.sleep(0.02)
        return {"pid": os.getpid()}

    process = hocket.data.build_processor(
        settings(llama),
        lambda row: {"prompt": "a", "sampling_params": {"max_tokens": 1}},
        postprocess,
        concurrency=(1, 2),
        batch_size=8,
        max_concurrent_batches=2,
    )
    pids = set()
    for row in process(ray.data.range(5000, override_num_blocks=1)).iter_rows():
        pids.add(row["pid"])
        if len(pids) == 2:
            break
    assert len(pids) == 2
    wait_until_given_back()


@pytest.mark.exhaustive
def test_a_seed_gives_equal_rows_their_own_samples_with_any_number_of_engines(cluster, llama):
    def samples(concurrency):
        process = hocket.data.build_processor(
            settings(llama, seed=7, executor="local"),
            lambda _: {"prompt": "a", "sampling_params": {"max_tokens": 12, "ignore_eos": True}},
            concurrency=concurrency,
            batch_size=4,
            max_concurrent_batches=2,
        )
        rows = process(ray.data.range(60, override_num_blocks=6)).take_all()
        return {row["id"]: row["generated_text"] for row in rows}

    alone = samples(1)
    assert len(set(alone.values())) == 60
    assert samples(2) == alone


@pytest.mark.exhaustive
def test_with_checkpoints_a_seed_goes_by_ids(cluster, llama, tmp_path):
    def samples(name, ids):
        pq.write_table(pa.table({"id": ids, "prompt": ["a"] * len(ids)}), tmp_path / "in.parquet")
        dataset = ray.data.read_parquet(tmp_path / "in.parquet")
        dataset.context.checkpoint_config = CheckpointConfig("id", str(tmp_path / f"{name}.done"))
        process = hocket.data.build_processor(
            settings(llama, seed=7, executor="local"), sampling_params={"ignore_eos": True}
        )
        process(dataset).write_parquet(str(tmp_path / name))
        return written(tmp_path / name)["generated_text"].to_pylist()

    whole = samples("whole", range(4))
    assert len(set(whole)) == 4
    assert samples("rest", [2, 3]) == whole[2:]


@pytest.mark.exhaustive
def test_the_examples_run_on_a_private_ray_with_the_real_model(tmp_path):
    reviews = ["A wonderful film. I loved it.", "Dull, slow and far too long."]
    pq.write_table(pa.table({"id": [0, 1], "text": reviews}), tmp_path / "reviews.parquet")
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/data.md").read_text(), re.S)
    assert len(examples) == 3 and REAL_MODEL in examples[0]
    for code in examples:
        done = subprocess.run(
            [sys.executable, "-c", code],
            cwd=tmp_path,
            env=os.environ | {"RAY_ADDRESS": "local"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
    for folder in "summaries", "sentiments", "vectors":
        assert written(tmp_path / folder)["error"].to_pylist() == [None, None]
    assert set(written(tmp_path / "sentiments")["sentiment"].to_pylist()) <= {"good", "bad"}


@pytest.mark.exhaustive
@pytest.mark.parametrize("cpus", [1, 2])
def test_few_cpus_are_enough_beside_another_stage_s_actor(llama, tmp_path, cpus):
    code = f"""
import asyncio, ray.data, hocket.data
from hocket.actors.hosts.ray_cluster import Cluster

class Ask:
    def __call__(self, row):
        return row | {{"prompt": "a"}}

async def main():
    async with Cluster.connected(num_cpus={cpus}):
        with hocket.data.connected():
            rows = ray.data.range(200, override_num_blocks=20)
            if {cpus} > 1:
                rows = rows.map(Ask, compute=ray.data.ActorPoolStrategy(size=1))
            process = hocket.data.build_processor({settings(llama)!r}, Ask(), batch_size=8)
            process(rows).write_parquet({str(tmp_path)!r})

asyncio.run(main())
"""
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"RAY_ADDRESS": "local"}, check=True
    )
    assert written(tmp_path)["error"].to_pylist() == [None] * 200


@pytest.mark.exhaustive
def test_its_rows_can_be_joined_with_others(cluster, llama):
    process = hocket.data.build_processor(settings(llama), sampling_params=FOUR)
    rows = process(ray.data.from_items([{"prompt": "a"}])).union(ray.data.range(2)).take_all()
    assert len(rows) == 3


@pytest.mark.exhaustive
def test_pandas_columns_keep_their_types_in_a_batch_where_they_are_null(cluster, llama, tmp_path):
    notes = {"note": [None, None, "a", "b"], "k": pd.array([None, None, 1, 2], "Int64")}
    frame = pd.DataFrame({"id": range(4), "prompt": ["a"] * 4, **notes})
    process = hocket.data.build_processor(settings(llama), sampling_params=FOUR, batch_size=2)
    process(ray.data.from_pandas(frame)).write_parquet(str(tmp_path))
    assert len({pq.read_schema(file) for file in tmp_path.iterdir()}) == 1
    assert written(tmp_path)["k"].to_pylist() == [None, None, 1, 2]
