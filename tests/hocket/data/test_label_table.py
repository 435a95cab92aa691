"""scripts/label_table.py, by itself and as a Ray job."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray

import hocket.data
from hocket import SamplingParams
from tests.support.engines import running
from tests.support.processes import ray_environment
from tests.support.stages import wait_until_given_back

ROOT = Path(__file__).parents[3]
SCHEMA = {
    "type": "object",
    "properties": {
        "mood": {"enum": ["good", "bad"]},
        "stars": {"type": "integer", "minimum": 1, "maximum": 5},
        "tags": {"type": "array", "items": {"const": "x"}, "maxItems": 1},
    },
    "required": ["mood", "stars", "tags"],
    "additionalProperties": False,
}


@pytest.fixture
def script(llama, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    return [
        *(sys.executable, "scripts/label_table.py", llama, "--device", "cpu", "--dtype", "float32"),
        *("--schema", tmp_path / "schema.json", "--prompt", "Rate: {text}"),
    ]


def run(*command, environment):
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.fixture
def submit(cluster):
    """The job finds the cluster by its recorded address, and brings the code with it."""
    node = ray._private.worker._global_node
    ray._private.utils.write_ray_address(node.gcs_address, node._ray_params.temp_dir)
    names = "RAY_API_SERVER_ADDRESS", "RAY_ADDRESS"
    environment = ray_environment() | dict.fromkeys(names, f"http://{node.webui_url}")
    command = Path(sys.executable).with_name("ray"), "job", "submit", "--working-dir", ".", "--"
    yield lambda *job: run(*command, *job, environment=environment)
    ray._common.utils.reset_ray_address(node._ray_params.temp_dir)


@pytest.mark.exhaustive
async def test_a_ray_job_labels_a_table_and_a_second_adds_only_new_rows(
    submit, script, llama, tmp_path
):
    texts = ["fine", None, "awful", "new"]
    (tmp_path / "in").mkdir()
    pq.write_table(pa.table({"id": [0, 1, 2], "text": texts[:3]}), tmp_path / "in/a.parquet")
    job = *script, "-i", tmp_path / "in", "--id-column", "id"

    lost = submit(*job, "-o", "out")
    assert lost.returncode != 0 and "would be lost" in lost.stdout
    first = submit(*job, "-o", tmp_path / "out")
    assert first.returncode == 0, first.stdout
    assert "3 rows: 2 labelled, 1 with an error" in first.stdout
    pq.write_table(pa.table({"id": [3], "text": texts[3:]}), tmp_path / "in/b.parquet")
    second = submit(*job, "-o", tmp_path / "out")
    assert second.returncode == 0 and "4 rows: 3 labelled" in second.stdout, second.stdout
    wait_until_given_back()

    rows = pq.read_table(tmp_path / "out").sort_by("id").to_pylist()
    assert rows.pop(1)["error"] == "preprocess: ValueError: 'text' is empty"
    chats = [[{"role": "user", "content": f"Rate: {text}"}] for text in texts if text]
    params = SamplingParams(json_schema=SCHEMA, max_tokens=256, temperature=0)
    async with running(llama) as engine:
        expected = [json.loads(result.text) for result in await engine.complete(chats, params)]
    for row, label in zip(rows, expected, strict=True):
        assert label == {
            "mood": row["mood"],
            "stars": row["stars"],
            "tags": json.loads(row["tags"]),
        }


@pytest.mark.exhaustive
def test_without_a_cluster_it_reads_csv_on_a_private_ray(script, tmp_path):
    (tmp_path / "in.csv").write_text('text,mood,zip\n"so,\nso",mine,01234\n')
    environment = os.environ | {"RAY_ADDRESS": "local"}

    def label(output, *flags):
        files = "-i", tmp_path / "in.csv", "-o", tmp_path / output
        return run(*script, *files, *flags, environment=environment)

    assert "has a column 'mood'" in label("out").stderr.splitlines()[-1]
    done = label("out", "--prefix", "llm_")
    assert done.returncode == 0, done.stderr
    (row,) = pq.read_table(tmp_path / "out").to_pylist()
    assert (row["mood"], row["zip"]) == ("mine", "01234") and row["llm_mood"] in ("good", "bad")
    assert "is not empty" in label("out", "--prefix", "llm_").stderr
    short = label("short", "--prefix", "llm_", "--max-tokens", "2")
    assert short.returncode == 1 and "--max-tokens cut the reply short" in short.stderr
    (tmp_path / "in.csv").write_text("text,zip\none,cell,too many\n")
    assert "in.csv, line 2: commas" in label("ragged").stderr.splitlines()[-1]
    (tmp_path / "in.csv").write_text("text,id\na,7\nb,8\nc,7\n")
    assert "2 rows have the 'id' '7'" in label("ids", "--id-column", "id").stderr.splitlines()[-1]


@pytest.mark.exhaustive
def test_a_csv_column_that_looks_like_numbers_for_megabytes_stays_text(cluster, tmp_path):
    (tmp_path / "in.csv").write_text("zip\n" + "01234\n" * 500_000 + "K1A 0B1\n")
    script = runpy.run_path(str(ROOT / "scripts/label_table.py"))
    table = script["read_csv"](str(tmp_path / "in.csv")).to_pandas()
    assert table["zip"].value_counts().to_dict() == {"01234": 500_000, "K1A 0B1": 1}


def test_labels_keep_their_types_and_names_and_checkpoints_stay_in_the_store():
    script = runpy.run_path(str(ROOT / "scripts/label_table.py"))
    definitions = {"Mood": {"enum": ["good", None]}, "Loop": {"$ref": "#/$defs/Loop"}}
    for rule, kind in [
        ({"$ref": "#/$defs/Mood"}, pa.string()),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, pa.int64()),
        ({"anyOf": [{"type": "integer"}, {}]}, None),
        ({"$ref": "#/$defs/Loop"}, None),
    ]:
        assert script["column_type"](rule, definitions) == kind
    assert script["beside"]("s3://b/out/?region=x") == "s3://b/out.checkpoints?region=x"
    with pytest.raises(ValueError, match="'error', which the stage adds itself"):
        hocket.data.build_processor({"model": "m"}, postprocess_schema={"error": pa.bool_()})
