"""A job whose rows a running server answers."""

import http.server
import json
import threading
from urllib.parse import parse_qs, urlsplit

import pytest

from hocket import wire
from hocket.batch import server as on_a_server
from hocket.bench.server import free_port
from hocket.client import connection
from tests.support.batches import Job, row, rows
from tests.support.servers import serving


class ServerJob(Job):
    def arguments(self):
        return ["batch", self.model, "-i", str(self.input), "-o", str(self.output)]

    def codes(self):
        return [result["error"] and result["error"]["code"] for result in self.results()]

    def keep(self, count):
        kept = b"".join(self.output.read_bytes().splitlines(keepends=True)[:count])
        self.output.write_bytes(kept)
        return kept


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    async def back_off(_):
        pass

    monkeypatch.setattr(connection, "back_off", back_off)
    monkeypatch.setattr(on_a_server, "RESUME_SECONDS", 0.05)
    monkeypatch.setenv("HOCKET_API_KEY", "user")


class Handler(http.server.BaseHTTPRequestHandler):
    """Repeats prompts. The server's `fault(prompt)` may give a status, or 0 to hang up."""

    def do_GET(self):
        name = parse_qs(urlsplit(self.path).query).get("model", [None])[0]
        if name := self._admit(name, None):
            self._send(200, {"id": name, "capacity": 1, "fingerprint": self.server.models[name]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if name := self._admit(body["model"], body["prompt"]):
            if self.headers[wire.FINGERPRINT_HEADER] != self.server.models[name]:
                self._refuse(412, "other weights")
            else:
                self._send(200, {"model": name, "choices": [{"text": body["prompt"]}]})

    def _admit(self, name, prompt):
        models = self.server.models
        if (status := self.server.fault(prompt)) is not None:
            return status and self._refuse(status, "a fault")
        if name is None and len(models) > 1:
            return self._refuse(400, "model: is required")
        if name is not None and name not in models:
            return self._refuse(404, f"model: {name!r} is not served here")
        if name is not None and models[name] is None:
            return self._refuse(503, f"{name} is not loaded: it broke")
        return name or next(iter(models))

    def _refuse(self, status, message):
        self._send(status, {"error": {"message": message}})

    def _send(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def mock():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.models = {"a": "aa"}
        server.fault = lambda prompt: None
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def remote(mock, tmp_path, capsys):
    return ServerJob(f"http://127.0.0.1:{mock.server_port}", tmp_path, capsys)


def test_a_server_gives_what_the_jobs_own_engine_does(job, server, tmp_path, capsys):
    question = [{"role": "user", "content": "hi"}]
    lines = [
        row("chat", "/v1/chat/completions", messages=question, max_tokens="3", temperature=0),
        row("vector", "/v1/embeddings", input=[1.0, 2.0], model="tiny"),
        row("hot", prompt="a", temperature=-1),
        row("model", prompt="a", model="gpt-4"),
        row("route", f"{wire.PREFIX}/update_weights", source="elsewhere"),
        "broken",
    ]
    content = rows(30) + "\n".join(lines)
    assert job.run(content, ["--served-model-name", "tiny"]) == 0
    (tmp_path / "remote").mkdir()
    remote = ServerJob(f"{server.url}/v1", tmp_path / "remote", capsys)
    assert remote.run(content) == 0 and remote.out == job.out
    assert "32 succeeded, 4 refused" in remote.out
    for own, served in zip(job.results(), remote.results(), strict=True):
        assert own["custom_id"] == served["custom_id"]
        if own["error"]:
            assert own["error"] | {"message": ""} == served["error"] | {"message": ""}
        else:
            bodies = [result["response"]["body"] for result in (own, served)]
            assert bodies[0].keys() == bodies[1].keys()
            assert bodies[0].get("choices") == bodies[1].get("choices")

    kept = remote.keep(10)
    assert remote.run(flags=["--served-model-name", "tiny"]) == 0 and "(10 were done" in remote.out
    assert remote.output.read_bytes().startswith(kept) and len(remote.results()) == 36

    job.output, remote.output = remote.output, job.output
    assert job.run() == 1 and "from a server to a model of its own" in job.err
    assert remote.run() == 1 and "from a model of its own to a server" in remote.err


@pytest.mark.parametrize(
    ("url", "flags", "cause"),
    [
        ("{url}", ["--api-key", "wrong"], "--api-key"),
        ("{url}/wrong", [], "no route"),
        ("http://me:SECRET@127.0.0.1:{unused}", ["--api-key", ""], "127.0.0.1"),
        ("{url}", ["--served-model-name", "other"], "'other' is not served"),
        ("{url}", ["--replicas", "auto"], "--replicas cannot change"),
    ],
)
def test_a_mistake_shows_before_the_output_is_made(
    server, tmp_path, capsys, monkeypatch, url, flags, cause
):
    if "SECRET" in url:
        monkeypatch.delenv("HOCKET_API_KEY")
    remote = ServerJob(url.format(url=server.url, unused=free_port()), tmp_path, capsys)
    assert remote.run(rows(2), flags) == 1
    assert cause in remote.err and "SECRET" not in remote.err
    assert not remote.output.parent.exists()


def test_rows_run_on_the_models_that_they_name(remote, mock):
    mock.models = {"a": "aa", "b": "bb"}
    named = "".join(row(name, prompt=name, model=name) + "\n" for name in "abc")
    assert remote.run(named + rows(1)) == 1 and "--served-model-name" in remote.err
    assert remote.run(row("c", prompt="c", model="c")) == 1 and "'c' is not served" in remote.err
    assert not remote.output.exists()

    assert remote.run(named + rows(1), ["--served-model-name", "b"]) == 0
    replies = [result["response"] for result in remote.results()]
    assert [reply and reply["body"]["model"] for reply in replies] == ["a", "b", None, "b"]
    assert remote.codes()[2] == "model_not_found"
    assert remote.run(flags=["--served-model-name", "a"]) == 1 and "has changed" in remote.err

    remote.output.unlink()
    assert remote.run(named) == 0 and "2 succeeded" in remote.out
    mock.models = {"a": "aa", "b": "bb", "unused": "cc"}
    assert remote.run() == 0
    mock.models = {"a": "bb", "b": "aa"}
    assert remote.run() == 1 and "the model has changed" in remote.err


def test_one_output_never_has_results_of_two_weights(remote, mock):
    def update(prompt):
        if prompt == "naïve r5":
            mock.models = {"a": "bb"}

    mock.fault = update
    assert remote.run(rows(20)) == 1 and "changed while the job ran" in remote.err
    assert set(remote.codes()) == {None}
    kept = remote.output.read_bytes()
    assert remote.run() == 1 and "the model has changed" in remote.err
    assert remote.output.read_bytes() == kept
    mock.models = {"a": "aa"}
    mock.fault = lambda prompt: None
    assert remote.run() == 0 and remote.codes() == [None] * 20


@pytest.mark.parametrize("status", [0, 404, 408, 500, 502, 503])
def test_a_server_that_goes_away_leaves_rows_to_retry(remote, mock, status):
    def leave(prompt):
        if prompt == "naïve r5":
            mock.fault = lambda prompt: status
            return status
        return None

    mock.fault = leave
    assert remote.run(rows(200)) == 3 and "0 refused" in remote.out
    assert set(remote.codes()) == {None, "engine_error"} and len(remote.codes()) < 20
    mock.fault = lambda prompt: None
    assert remote.run() == 0 and remote.codes() == [None] * 200


@pytest.mark.parametrize(("status", "code"), [(504, "engine_error"), (422, "request_failed")])
def test_a_row_that_always_fails_stops_no_other(remote, mock, status, code):
    mock.fault = lambda prompt: status if prompt == "naïve r0" else None
    assert remote.run(rows(20)) == (3 if code == "engine_error" else 0)
    assert remote.codes() == [code] + [None] * 19


def test_the_ids_of_format_3_never_change():
    cards = {None: on_a_server.Card("a", 1, "aa"), "b": on_a_server.Card("b", 9, "bb")}
    identity = on_a_server.ServerIdentity(cards, "0")
    assert identity.row_id(7, {"model": "b"}) == "batch_req_3_0_4135a9ebee6aa9b5_7"
    assert identity.row_id(7, None) == "batch_req_3_0_0_7"


def test_the_rows_of_a_model_that_is_not_loaded_are_left_to_retry(remote, mock):
    mock.models = {"a": "aa", "b": None}
    assert remote.run("".join(row(i, prompt="p", model="ba"[i % 2]) + "\n" for i in range(20))) == 3
    assert sorted(remote.codes(), key=bool) == [None] * 10 + ["engine_error"] * 10
    mock.models["b"] = "bb"
    assert remote.run() == 0 and "(10 were done" in remote.out
    mock.models["b"] = None
    assert remote.run() == 1 and "cannot be checked: b is not loaded" in remote.err


def test_a_model_that_takes_too_long_to_load_stops_no_other(remote, mock, monkeypatch):
    monkeypatch.setattr(on_a_server, "_LOADING_SECONDS", 1)
    mock.models = {"a": "aa", "b": "bb"}
    loaded = threading.Event()
    get = Handler.do_GET

    def get_when_loaded(handler):
        if "model=b" not in handler.path or loaded.is_set():
            get(handler)
        loaded.wait(30 * ("model=b" in handler.path))

    monkeypatch.setattr(Handler, "do_GET", get_when_loaded)
    status = remote.run("".join(row(name, prompt="p", model=name) + "\n" for name in "ab"))
    loaded.set()
    assert (status, remote.codes()) == (3, [None, "engine_error"])
    assert remote.run() == 0 and remote.codes() == [None, None]


def test_rows_of_a_model_that_the_server_lacked_run_once_it_has_it(remote, mock):
    assert remote.run("".join(row(name, prompt="p", model=name) + "\n" for name in "ab")) == 0
    assert remote.run() == 0 and remote.codes() == [None, "model_not_found"]
    mock.models = {"a": "aa", "b": "bb"}
    assert remote.run() == 0 and remote.codes() == [None, None]


@pytest.mark.parametrize("status", [400, 401, 403, 412, 413, 422])
def test_a_row_that_a_proxy_refuses_is_left_to_retry(remote, mock, monkeypatch, status):
    mock.fault = lambda prompt: status if prompt == "naïve r0" else None
    monkeypatch.setattr(Handler, "_refuse", lambda handler, status, _: handler.send_error(status))
    assert remote.run(rows(3)) == 3 and remote.codes() == ["engine_error", None, None]
    mock.fault = lambda prompt: None
    assert remote.run() == 0 and remote.codes() == [None] * 3


@pytest.mark.parametrize("status", [400, 403, 404])
def test_a_model_whose_card_a_proxy_refuses_is_left_to_retry(remote, mock, monkeypatch, status):
    mock.models = {"a": "aa", "b": None}
    monkeypatch.setattr(Handler, "_refuse", lambda handler, *_: handler.send_error(status))
    assert remote.run("".join(row(name, prompt="p", model=name) + "\n" for name in "ab")) == 3
    assert remote.codes() == [None, "engine_error"]


@pytest.mark.exhaustive
def test_a_real_server_of_two_models_that_is_killed_and_replaced(
    llama, retrained, tmp_path, capsys
):
    names = [llama, retrained] * 200
    lines = [row(i, prompt="a", model=name, max_tokens=20) for i, name in enumerate(names)]
    flags = [
        "--models",
        json.dumps([{"model": retrained}]),
        "--device",
        "cpu",
        "--max-num-seqs",
        "2",
    ]
    with serving(llama, tmp_path / "log", *flags, status=-9) as (process, url):
        remote = ServerJob(url, tmp_path, capsys)

        def kill():
            while not (remote.output.exists() and remote.output.stat().st_size > 5000):
                if ended.wait(0.01):
                    return
            process.kill()

        ended = threading.Event()
        threading.Thread(target=kill).start()
        try:
            assert remote.run("\n".join(lines)) == 3, remote.err
        finally:
            ended.set()
    with serving(llama, tmp_path / "log", *flags) as (_, remote.model):
        assert remote.run() == 0 and "(0 were done" not in remote.out
    assert [result["response"]["body"]["model"] for result in remote.results()] == names
