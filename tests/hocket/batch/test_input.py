"""How rows are found and named, and what a job says when none of them succeeds."""

import json

import pytest

from hocket.batch import arrays
from tests.support.batches import row, rows

pytestmark = pytest.mark.usefixtures("echo")
ROWS = [json.loads(line) for line in rows(3).splitlines()]


@pytest.mark.parametrize("chunk", [1, 7, 1 << 16])
@pytest.mark.parametrize(
    "content",
    [
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2, ensure_ascii=False),
        "\ufeff\n" + json.dumps(ROWS, indent="\t").replace("\n", "\r\n") + "\r\n\r\n",
        "[" + ",\n".join(map(json.dumps, ROWS)) + ",\n]",
        "\n".join(json.dumps(item, indent=1) for item in ROWS),
        json.dumps(ROWS[:1]) + "\n" + json.dumps(ROWS[1:]),
    ],
    ids=["one line", "indented", "windows", "trailing comma", "jq", "two arrays"],
)
def test_an_array_is_read_as_its_rows(job, monkeypatch, content, chunk):
    monkeypatch.setattr(arrays, "_CHUNK_CHARS", chunk)
    assert job.run(content) == 0
    assert [found[1:] for found in job.texts()] == [(f"r{i}", f"naïve r{i}") for i in range(3)]


def test_a_bad_item_fails_alone_and_a_broken_array_names_its_line(job):
    content = json.dumps([{"custom_id": "nan", "body": float("nan")}, 125, ROWS[0]], indent=1)
    assert job.run(content) == 0
    found = [(r["custom_id"], r["error"] and r["error"]["line"]) for r in job.results()]
    assert found == [("nan", 2), (None, 6), ("r0", None)]
    kept = job.output.read_bytes()
    assert job.run(content.replace('"nan"', "nan")) == 1 and "at line 3" in job.err
    assert job.run(content[:-1]) == 1 and "before the `]`" in job.err
    assert job.output.read_bytes() == kept


def test_a_first_line_that_is_a_list_is_only_a_bad_row(job):
    assert job.run("[1, 2]\n" + rows(2)) == 0 and "2 succeeded, 1 refused" in job.out


def test_a_refused_row_keeps_its_id(job):
    lines = [
        ("emoji", row("emoji", prompt="X").replace("X", r"\ud83d")),
        ("nan", row("nan", prompt="a", temperature=float("nan"))),
        (7, row(7)),
        ("cut", row("cut")[:-9]),
        ("half \ud83d", row("X").replace("X", r"half \ud83d")),
        ("outer", '{"body": {"custom_id": "inner", "x": NaN}, "custom_id": "outer"}'),
        (None, row(float("nan"))),
        ("good", row("good")),
    ]
    assert job.run("\n".join(line for _, line in lines)) == 0 and "7 refused" in job.out
    assert [result["custom_id"] for result in job.results()] == [name for name, _ in lines]
    assert job.run() == 0 and "(8 were done" in job.out


def test_a_job_in_which_no_row_succeeds_fails_and_may_be_corrected(job):
    for _ in range(2):
        assert job.run(row("a", prompt="a", model="gpt-4")) == 1
        assert "no row succeeded; line 1: model:" in job.err
        assert [result["custom_id"] for result in job.results()] == ["a"]
    assert job.run(rows(2), ["--served-model-name", "gpt-4"]) == 0
    assert [result["error"] for result in job.results()] == [None, None]


def test_an_empty_input_fails_before_the_output_is_made(job):
    assert job.run("\n") == 1 and "has no rows" in job.err and not job.output.exists()


@pytest.mark.parametrize("first", ["{", "[INFO] exported", "[1, 2]\nno JSON"])
def test_a_bad_first_line_is_one_bad_row(job, echo, first):
    assert job.run(f"{first}\n{rows(2)}") == 0
    assert [result["custom_id"] for result in job.results() if result["response"]] == ["r0", "r1"]
