import signal
import subprocess
import sys
import time

import fsspec
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion

from hocket.batch import requests
from hocket.batch.storage import Storage
from hocket.runtime.execution.runner import Runner
from tests.support.batches import row, rows
from tests.support.checkpoints import edited


def test_every_row_gets_a_result_or_an_error_with_its_line(job, monkeypatch):
    monkeypatch.setattr(requests, "MAX_BODY_BYTES", 2000)
    lines = [
        row("text"),
        row(
            "chat",
            "/v1/chat/completions",
            messages=[{"role": "user", "content": "hi"}],
            max_tokens=3,
        ),
        row("vector", "/v1/embeddings", input=["a", "b"]),
        "",
        '{"custom_id": "broken',
        "[1, 2]",
        row("url", "/v1/images"),
        row("long", prompt="x" * 600),
        row("text"),
        row("stream", prompt="a", stream=True),
        row("model", prompt="a", model="gpt-4"),
        '{"url": "/v1/completions"}',
        row("huge", prompt="x" * 5000),
    ]
    content = (
        "\n".join(lines).encode()
        + b"\n"
        + row("latin").encode("latin-1")
        + b"\n"
        + row("last").encode()
    )
    assert job.run(content) == 0
    assert (
        job.out
        == "14 rows: 4 succeeded, 10 refused, 0 left to retry (0 were done before this run)\n"
    )
    assert "14/14 rows" in job.err and "a second" in job.err
    results = job.results()
    for result, kind in zip(
        results, [Completion, ChatCompletion, CreateEmbeddingResponse], strict=False
    ):
        assert result["error"] is None
        kind.model_validate(result["response"]["body"])
    causes = [
        "JSON",
        "JSON",
        "url",
        "tokens",
        "earlier row",
        "stream",
        "gpt-4",
        "custom_id",
        "at most",
        "UTF-8",
    ]
    for line, (cause, result) in enumerate(zip(causes, results[3:-1], strict=True), 5):
        assert (result["response"], result["error"]["line"]) == (None, line)
        assert cause in result["error"]["message"]
    names = [None, None, "url", "long", "text", "stream", "model", None, "huge", "latin", "last"]
    assert [result["custom_id"] for result in results[3:]] == names

    before = job.output.read_bytes()
    assert job.run() == 0 and job.output.read_bytes() == before
    assert "Loading" not in job.err


def test_a_file_as_people_save_it_gives_the_clean_files_result(job):
    job.run(clean := rows(3))
    expected = job.texts()
    for content in (
        "\ufeff" + clean.replace("\n", "\r\n\r\n"),
        "\n \n" + clean.strip(),
        clean.replace("\n", "\r"),
    ):
        job.output.unlink()
        assert job.run(content) == 0 and job.texts() == expected
    assert job.run(clean.encode("utf-16")) == 1 and "UTF-16" in job.err


def test_a_job_killed_half_way_and_in_mid_line_resumes(job):
    job.input.write_text(rows(600))
    with subprocess.Popen([sys.executable, "-m", "hocket", *job.arguments()]) as process:
        while not job.output.exists() or job.output.stat().st_size < 20_000:
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(signal.SIGKILL)
    *finished, last = job.output.read_bytes().splitlines(keepends=True)
    job.output.write_bytes(b"".join(finished) + last[:40])
    assert job.run() == 0
    assert len(finished) < 599 and f"({len(finished)} were done before" in job.out
    assert job.output.read_bytes().startswith(b"".join(finished))
    assert [result["custom_id"] for result in job.results()] == [
        f"r{index}" for index in range(600)
    ]


def failing_at(monkeypatch, number):
    """Each replica's shard raises at this step."""
    launch = Runner.launch
    monkeypatch.setattr(
        Runner, "launch", lambda r, step: launch(r, step if step.number != number else None)
    )


def test_a_job_finishes_whole_through_dying_shards(job, monkeypatch):
    job.run(rows(40))
    expected = job.texts()
    job.output.unlink()
    failing_at(monkeypatch, 20)
    assert job.run() == 0 and "Replica 0 failed" in job.err
    assert job.texts() == expected


def test_rows_that_the_engine_failed_are_retried(job, monkeypatch):
    with monkeypatch.context() as patch:
        failing_at(patch, 20)
        starts, prepare = [Runner.prepare], lambda *args: starts.pop()(*args)
        patch.setattr(Runner, "prepare", prepare)
        assert job.run(rows(40) + "broken\n") == 3
    codes = [result["error"] and result["error"]["code"] for result in job.results()]
    assert set(codes) == {None, "engine_error"} and "no replica can serve" in job.err
    assert job.run() == 0
    assert [bool(result["error"]) for result in job.results()] == [False] * 40 + [True]


def test_a_resume_refuses_what_is_not_the_same_job_and_loses_nothing(job, retrained, tmp_path):
    job.run(rows(3))
    kept = job.output.read_bytes()
    assert job.run(rows(4)) == 1 and "the input has changed" in job.err
    job.model, llama = retrained, job.model
    assert job.run(rows(3)) == 1 and "the model has changed" in job.err
    job.model = edited(llama, tmp_path / "model", "tokenizer_config.json", chat_template="{{ 1 }}")
    assert job.run() == 1 and "the model has changed" in job.err
    job.model = llama
    holder = Storage(str(job.output))
    assert job.run() == 1 and "another job" in job.err
    holder.close()
    assert job.output.read_bytes() == kept
    for content in b"my notes", rows(3).encode(), kept.replace(b"batch_req_2", b"batch_req_4"):
        job.output.write_bytes(content)
        assert job.run() == 1 and job.output.read_bytes() == content
    job.output = job.input
    assert job.run() == 1 and job.input.read_text() == rows(3)


def test_input_and_output_may_be_urls(job, tmp_path):
    memory = fsspec.filesystem("memory")
    job.input, job.output = f"memory://{tmp_path.name}/in", f"memory://{tmp_path.name}/out"
    memory.pipe(job.input, rows(5).encode())
    assert job.run() == 0
    expected = job.texts()
    memory.pipe(job.output, b"".join(memory.cat(job.output).splitlines(keepends=True)[:2]))
    assert job.run() == 0 and "(2 were done before" in job.out
    assert job.texts() == expected and len(expected) == 5


def test_numbers_may_be_written_as_tables_export_them(job):
    limits = [2, 2.0, "2", 2.5, "n/a"]
    lines = [row(repr(n), prompt="a", max_tokens=n, temperature="0.0") for n in limits]
    assert job.run("\n".join(lines)) == 0
    results = job.results()
    assert [r["response"]["body"]["usage"]["completion_tokens"] for r in results[:3]] == [2] * 3
    assert [r["error"]["param"] for r in results[3:]] == ["max_tokens"] * 2
