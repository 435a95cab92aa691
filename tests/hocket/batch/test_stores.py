"""No fault of a store or a disk costs a result, or leaves a copy behind."""

import asyncio
import errno
import ftplib
import http.server
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from hocket.batch import files, remote, storage
from hocket.batch.faults import without_secrets
from tests.support.batches import rows

NAMES = [f"r{index}" for index in range(4)]


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    folder = tmp_path / "tmp"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(files, "_FIRST_PAUSE", 0.001)
    return folder


class Store:
    """Makes the operations of `memory://` fail whenever `fails()` says so."""

    def __init__(self, job, monkeypatch):
        self.fails = lambda: False
        self.files = fsspec.filesystem("memory")
        folder = job.input.parent.name
        job.input = f"memory://{folder}/in"
        job.output = f"memory://{folder}/out"
        self.files.pipe(job.input, rows(4).encode())
        for name in "info", "ls", "_open", "cp_file", "rm_file":
            monkeypatch.setattr(MemoryFileSystem, name, self._flaky(name))

    def _flaky(self, name):
        operation = getattr(MemoryFileSystem, name)

        def flaky(*args, **kwargs):
            if self.fails():
                raise RuntimeError("503 Slow Down")  # Not every store raises an OSError.
            return operation(*args, **kwargs)

        return flaky


@pytest.fixture
def store(job, echo, monkeypatch):
    return Store(job, monkeypatch)


def names(job):
    return [result["custom_id"] for result in job.results()]


@pytest.mark.parametrize("in_a_row", [1, 3])
def test_a_fault_at_any_operation_is_waited_out(job, store, echo, temporary, in_a_row):
    assert job.run() == 0
    half = b"".join(store.files.cat(job.output).splitlines(keepends=True)[:2])
    for first in itertools.count():
        store.files.pipe(job.output, half)
        echo.answered.clear()
        calls = itertools.count(-first)
        store.fails = lambda calls=calls: 0 <= next(calls) < in_a_row
        assert job.run() == 0, job.err
        store.fails = lambda: False
        assert names(job) == NAMES and len(echo.answered) == 2
        assert not [*temporary.iterdir()]
        if next(calls) <= 0:
            break
    assert first > 8


def test_a_listing_that_hides_a_fault_costs_no_result(job, store, echo, monkeypatch):
    """fsspec's FTP store takes a folder that it cannot list for an empty one."""
    assert job.run() == 0
    info = MemoryFileSystem.info
    hidden = [job.output.removeprefix("memory:/")]

    def hiding(connection, path, **kwargs):
        if path in hidden:
            raise FileNotFoundError(hidden.pop())
        return info(connection, path, **kwargs)

    monkeypatch.setattr(MemoryFileSystem, "info", hiding)
    assert job.run() == 0 and "(4 were done" in job.out and not hidden


def test_a_broken_connection_is_replaced(job, store, echo, monkeypatch):
    broken = []

    async def hang_up():
        broken[:] = used

    def info(connection, *args, **kwargs):
        used.append(connection)
        if any(connection is each for each in broken):
            raise EOFError
        return working(connection, *args, **kwargs)

    used = []
    working = MemoryFileSystem.info
    monkeypatch.setattr(MemoryFileSystem, "info", info)
    # fsspec keeps a connection for each thread id, and the system reuses those.
    monkeypatch.setattr(fsspec.spec, "tokenize", lambda *_, **__: "one thread")
    monkeypatch.setattr(files, "PATIENCE_SECONDS", 1)
    echo.on_answer = hang_up
    assert job.run() == 0, job.err
    broken.clear()
    assert names(job) == NAMES


def test_a_move_that_is_declined_in_silence_loses_no_row(job, store, echo, monkeypatch):
    with monkeypatch.context() as patch:

        async def decline():
            patch.setattr(MemoryFileSystem, "mv", lambda *_: None)

        echo.on_answer = decline
        patch.setattr(files, "PATIENCE_SECONDS", 0.01)
        assert job.run() == 1 and "holds 0 bytes" in job.err
    assert job.run() == 0 and "(4 were done" in job.out and names(job) == NAMES


def test_a_store_that_is_away_from_the_start_is_left_alone(job, store, temporary, monkeypatch):
    assert job.run() == 0
    job.input = temporary.with_name("in.jsonl")
    monkeypatch.setattr(files, "PATIENCE_SECONDS", 0.01)
    store.fails = lambda: True
    assert job.run(rows(4)) == 1 and "cannot read the output" in job.err and "503" in job.err
    store.fails = lambda: False
    assert names(job) == NAMES and not [*temporary.iterdir()]


@pytest.mark.parametrize("interrupted", [False, True])
def test_rows_outlast_a_store_that_stays_away(
    job, store, echo, temporary, monkeypatch, interrupted
):
    async def leave():
        store.fails = lambda: True
        if interrupted and len(echo.answered) == 4:
            signal.raise_signal(signal.SIGTERM)
            await asyncio.Event().wait()

    echo.on_answer, stay = leave, echo.on_answer
    monkeypatch.setattr(files, "PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr(remote, "_INTERRUPTED_SECONDS", 0.01)
    assert job.run() == 1
    kept = Path(re.findall(r"unsaved rows in (\S+)", job.err)[-1])
    unsaved = [json.loads(line)["custom_id"] for line in kept.read_text().splitlines()]
    assert sorted(unsaved) == NAMES[: 3 if interrupted else 4]
    assert [*temporary.iterdir()] == [kept]

    store.fails = lambda: False
    echo.on_answer = stay
    assert job.run(flags=["--dtype", "float16"]) == 1 and str(kept) in job.err
    assert job.run() == 0 and f"({len(unsaved)} were done before" in job.out
    assert names(job) == NAMES and not [*temporary.iterdir()]


@contextmanager
def web_server(faults):
    """Its address. It serves four rows, after answering with each of these statuses."""
    content = rows(4).encode()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(faults.pop() if faults else 200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("status", "cause"),
    [(503, "trying again"), (401, "credentials"), (403, "forbidden"), (404, "is not a file")],
)
def test_an_input_over_http_tells_a_fault_from_a_refusal_and_shows_no_secret(
    job, echo, status, cause
):
    with web_server([status] * 4) as address:
        job.input = f"http://me:SECRET@{address}/my in[1].jsonl?Expires=1&Signature=a%2FSECRET"
        exit_status = job.run()
    assert cause in job.err and f"{address}/my in[1].jsonl" in job.err and "SECRET" not in job.err
    if status == 503:
        assert exit_status == 0 and names(job) == NAMES
    else:
        assert exit_status == 1 and "trying again" not in job.err and not job.output.exists()


def store_error(name, text, **attributes):
    return type(name, (Exception,), attributes)(text)


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (store_error("NoCredentialsError", "Unable to locate credentials"), "credentials are"),
        (store_error("SSOTokenLoadError", "Error loading SSO Token"), "credentials are"),
        (store_error("HttpError", "Anonymous caller", code=401), "credentials are"),
        (store_error("AuthenticationException", "Authentication failed."), "credentials are"),
        (ftplib.error_perm("530 Login incorrect."), "credentials are"),
        (PermissionError("Access Denied"), "forbidden"),
        (OSError("Forbidden: b/bucket/o"), "forbidden"),
        (store_error("HttpResponseError", "https://a/b?sig=SECRET", status_code=403), "forbidden"),
        (store_error("HTTPError", "403", response=SimpleNamespace(status_code=403)), "forbidden"),
    ],
    ids=["s3", "s3 sso", "gcs", "sftp", "ftp", "s3 403", "gcs 403", "azure 403", "hub 403"],
)
@pytest.mark.parametrize("role", ["input", "output"])
def test_a_refusal_ends_the_job_at_once_with_its_cause(job, echo, monkeypatch, role, error, cause):
    """The errors have the names and attributes that these stores' packages give them."""

    def refuse(*_, **__):
        raise error

    job.input.write_text(rows(4))
    setattr(job, role, "memory://bucket/rows.jsonl?token=SECRET")
    monkeypatch.setattr(MemoryFileSystem, "info", refuse)
    assert job.run() == 1
    assert f"the {role} memory://bucket/rows.jsonl" in job.err and cause in job.err
    assert "trying again" not in job.err and "SECRET" not in job.err


@pytest.mark.parametrize("scheme", ["", "file://", "memory://"])
@pytest.mark.parametrize("name", ["run/out[1]", "run[1]/out", "run/out*", "run/out?"])
def test_a_name_is_never_a_pattern(job, echo, tmp_path, scheme, name):
    job.input = f"{scheme}{tmp_path}/in[1].jsonl"
    job.output = f"{scheme}{tmp_path}/{name}.jsonl"
    files = fsspec.url_to_fs(job.input, auto_mkdir=True)[0]
    files.pipe_file(job.input, rows(4).encode())
    others = [f"{tmp_path}/{other}" for other in ("in1.jsonl", "run/out1.jsonl.partial")]
    for other in others:
        files.pipe_file(other, b"mine")
    assert job.run() == 0 and names(job) == NAMES
    assert job.run() == 0 and "(4 were done" in job.out
    assert [files.cat_file(other) for other in others] == [b"mine"] * 2
    assert not files.exists(f"{job.output}.partial")


def no_space(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_full_disk_leaves_whole_rows_and_no_draft(job, echo, monkeypatch):
    write = os.write

    def filling(descriptor, data):
        if b'"r2"' in data:
            write(descriptor, data[:10])
            no_space()
        return write(descriptor, data)

    with monkeypatch.context() as patch:
        patch.setattr(storage.os, "write", filling)
        assert job.run(rows(4)) == 1 and "No space" in job.err and str(job.output) in job.err
    assert names(job)[:2] == NAMES[:2]
    job.output.write_bytes(untidy := job.output.read_bytes() + b"\n")
    with monkeypatch.context() as patch:
        patch.setattr(storage.os, "fsync", no_space)
        assert job.run() == 1 and job.output.read_bytes() == untidy
    assert [*job.output.parent.iterdir()] == [job.output]
    assert job.run() == 0 and names(job) == NAMES


def test_a_download_that_fills_the_disk_names_the_folder(job, store, temporary, monkeypatch):
    monkeypatch.setattr(MemoryFileSystem, "get_file", no_space)
    assert job.run() == 1 and "trying again" not in job.err
    assert f"No space left on device in the temporary folder {temporary}" in job.err


@pytest.mark.exhaustive
def test_the_next_job_removes_a_killed_jobs_copies(job, echo, temporary):
    job.input.write_text(rows(4))
    job.output.parent.mkdir()
    draft = job.output.with_name(".out.jsonl.partial")
    draft.touch()
    program = (
        "import os, sys; from hocket.cli import batch, main;"
        "batch.started = lambda _: os.kill(os.getpid(), 9); main.main(sys.argv[1:])"
    )
    command = [sys.executable, "-c", program, *job.arguments(), "-o", "memory://out"]
    assert subprocess.run(command, env=os.environ | {"TMPDIR": str(temporary)}).returncode == -9
    assert [*temporary.glob("hocket-*/output")]
    assert job.run() == 0
    assert not [*temporary.glob("hocket-*")] and not draft.exists()


@pytest.mark.parametrize("password", ["p@ss/x", "a#b"])
def test_no_part_of_a_password_is_shown(password):
    assert without_secrets(f"at ftp://u:{password}@h/f?token=1 now") == "at ftp://...@h/f?... now"


@pytest.mark.parametrize("url", ["ftp://u:pa?ss@h/f", "https://h:9/f?user=a@b.com&sig=SECRET"])
def test_a_url_whose_secret_may_be_anywhere_is_left_out_whole(url):
    assert without_secrets(f"at {url} now") == f"at {url.partition('//')[0]}//... now"
