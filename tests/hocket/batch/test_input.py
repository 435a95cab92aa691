"""How rows are found and named, and what a job says when none of them succeeds."""

import json
import zipfile

import pandas as pd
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
        (7.5, row(7.5)),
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


def test_a_custom_id_may_be_a_whole_number(job):
    ids = [7, 8.0, "7", 7.0, True, None]
    assert job.run("\n".join(row(name, prompt="a") for name in ids)) == 0
    results = job.results()
    assert [repr(result["custom_id"]) for result in results[:3]] == ["7", "8", "'7'"]
    assert [bool(result["error"]) for result in results] == [False] * 3 + [True] * 3
    assert "earlier row" in results[3]["error"]["message"]


def test_rows_that_were_typed_or_pasted(job):
    spaced = row("spaced").replace("POST", " post ").replace("completions", "completions ")
    lines = ["```json", row("comma") + ",", row("comma"), spaced, row("nan", seed=float("nan"))]
    assert job.run("\n".join(lines)) == 0
    causes = ["begins '```json'", None, "earlier row", None, "NaN is not JSON"]
    for cause, result in zip(causes, job.results(), strict=True):
        assert cause in result["error"]["message"] if cause else result["error"] is None


@pytest.mark.parametrize("options", [{}, {"lines": True}, {"lines": True, "indent": 2}])
def test_records_from_pandas_are_rows(job, options):
    table = pd.DataFrame(ROWS).assign(custom_id=range(3), method=["POST", None, ""])
    table.to_json(job.input, orient="records", **options)
    assert job.run() == 0
    assert [found[1:] for found in job.texts()] == [(i, f"naïve r{i}") for i in range(3)]


def write_workbook(_, path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("[Content_Types].xml", "<Types/>")


def as_json(**options):
    return lambda table, path: table.to_json(path, **options)


STAGE = "hocket.data.build_processor (docs/data.md)"
RECORDS = 'orient="records"'
FORMS = {
    "parquet": (pd.DataFrame.to_parquet, "Parquet", STAGE),
    "feather": (pd.DataFrame.to_feather, "Arrow", STAGE),
    "pickle": (pd.DataFrame.to_pickle, "pickle", STAGE),
    "csv": (pd.DataFrame.to_csv, "CSV", STAGE),
    "tsv": (lambda table, path: table.to_csv(path, sep="\t", encoding="utf-8-sig"), "TSV", STAGE),
    "xlsx": (write_workbook, "spreadsheet", STAGE),
    "gzip": (as_json(orient="records", compression="gzip"), "gzip", STAGE),
    "bz2": (as_json(orient="records", compression="bz2"), "compressed", "unpack"),
    "xz": (as_json(orient="records", compression="xz"), "compressed", "unpack"),
    "zip": (as_json(orient="records", compression="zip"), "zip", "unpack"),
    "tar": (as_json(orient="records", compression="tar"), "tar", "unpack"),
    "indented": (as_json(indent=2), "table", RECORDS),
    **{
        orient: (as_json(orient=orient), "table", RECORDS)
        for orient in ("columns", "index", "split", "table", "values")
    },
    "login": (lambda _, path: path.write_text("<!DOCTYPE html>\n<p>Sign in"), "web page", "login"),
}


@pytest.mark.parametrize("name", FORMS)
def test_another_form_is_named_by_its_content_before_the_output_is_made(job, name):
    write, form, remedy = FORMS[name]
    write(pd.DataFrame(ROWS), job.input)
    assert job.run() == 1 and not job.output.exists()
    said = job.err.partition(str(job.input))[2]
    assert form in said and remedy in said
