"""One setup's servers, and its features timed through each of them."""

import secrets
import shlex
import statistics
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import peers
import uvloop
from turns import Failures, print_header, print_row, resumed, speed_ratio, start_paused, take_turns

from features import engine_host
from features.inputs import Inputs
from features.interfaces import through_client, through_http
from features.jobs import Job, Outcome, Reply
from features.table import CONTEXT, Feature, Setup, Size
from hocket.bench.server import Server

Through = Callable[[str, Job], Awaitable[Outcome]]

# Each with the server that it goes to.
INTERFACES: dict[str, tuple[str, Through]] = {
    "http": ("hocket serve", through_http),
    "client": ("hocket serve", through_client),
    "engine": ("Engine", partial(engine_host.through_host, "methods")),
    "batch": ("Engine", partial(engine_host.through_host, "batch")),
}
_COLUMNS = [*INTERFACES, "vllm"]
_LOGPROB_TOLERANCE = 0.2  # enough for a peer in bf16
_LEAST_COSINE = 0.99


class Bench:
    def __init__(
        self,
        setup: Setup,
        interfaces: list[str],
        vllm: Path | None,
        cache: Path,
        failures: Failures,
    ) -> None:
        self._setup = setup
        self._interfaces = interfaces
        self._vllm = vllm
        self._failures = failures
        self._inputs = Inputs(setup, cache)
        self._servers: dict[str, Server] = {}

    def start(self, features: list[Feature], stack: ExitStack, timed: bool) -> None:
        """The servers for these features: one after another if their starts are `timed`."""
        launches = self._launches(features)

        def start_one(name: str) -> None:
            with self._failures.survived(f"starting {name} on {self._setup.name}"):
                self._servers[name] = start_paused(name, launches[name], stack)

        with ThreadPoolExecutor(1 if timed else len(peers.CORES)) as pool:
            list(pool.map(start_one, launches))

    def report_loading(self, size_name: str) -> None:
        """`Client` and batch jobs load nothing themselves."""
        started = {name: server.startup_seconds for name, server in self._servers.items()}
        by_column = {"http": "hocket serve", "engine": "Engine", "vllm": "vLLM"}
        outcomes = {
            column: [Outcome([], started[server])]
            for column, server in by_column.items()
            if server in started
        }
        self._report("loading", size_name, outcomes)

    def time(self, name: str, feature: Feature, sizes: list[str], turns: int) -> None:
        """HTTP and vLLM take paired turns, and then each other interface takes one."""
        servers = self._checked_servers(name, feature)
        paired = {column: servers.pop(column) for column in ("http", "vllm") if column in servers}
        for size_name in sizes:
            size = getattr(feature, size_name)
            title = f"{name}, {size_name}"
            trial = partial(self._trial, feature, size)
            outcomes = take_turns(title, paired, trial, turns, self._failures)
            for column, server in servers.items():  # Each has its own prompts: two share a cache.
                outcomes |= take_turns(title, {column: server}, trial, 1, self._failures)
            self._report(name, f"{size.requests} x {size.tokens_in}, {size.tokens_out}", outcomes)

    def _launches(self, features: list[Feature]) -> dict[str, peers.Launch]:
        """vLLM's come first, since they take longest."""
        model = self._inputs.model
        launches = {}
        for feature in features:
            if self._vllm and feature.vllm_flags is not None:
                launch = peers.vllm(self._vllm, model, CONTEXT, flags=feature.vllm_flags)
                launches[_vllm_name(feature)] = launch
        settings = {"max_model_len": CONTEXT} | self._setup.settings
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        hockets = {
            "hocket serve": peers.hocket(model, flags),
            "Engine": engine_host.launch({"model": model} | settings),
        }
        for interface in self._interfaces:
            name, _ = INTERFACES[interface]
            launches[name] = hockets[name]
        return launches

    def _server(self, column: str, feature: Feature) -> Server | None:
        if column != "vllm":
            name, _ = INTERFACES[column]
            return self._servers.get(name)
        return None if feature.vllm_flags is None else self._servers.get(_vllm_name(feature))

    def _checked_servers(self, name: str, feature: Feature) -> dict[str, Server]:
        """By column, those that run the feature and agree with the first. This warms them up."""
        size = feature.small
        prompts = self._inputs.prompts(size, secrets.randbits(32), feature.ending)
        plain = Feature(self._setup, size, size, {"logprobs": 1})
        servers = {}
        expected = None
        for column in [*self._interfaces, "vllm"]:
            server = self._server(column, feature)
            if server is None:
                continue
            with self._failures.survived(f"checking {name}, {column}", server), resumed(server):
                replies = self._run(column, feature, Job(prompts, feature.sampling(size))).replies
                _check(feature, size, replies)
                if feature.changes_text:
                    greedy = self._run(column, feature, Job(prompts, plain.sampling(size))).replies
                    if [reply.text for reply in replies] == [reply.text for reply in greedy]:
                        raise ValueError("its replies are the greedy ones")
                probe = Job(prompts[:1], plain.sampling(_one_token(size)))
                (reply,) = self._run(column, feature, probe).replies
                expected = expected or reply
                _check_agreement(reply, expected)
                servers[column] = server
        return servers

    def _trial(self, feature: Feature, size: Size, column: str, seed: int) -> Outcome:
        least = Size(1, 2, _one_token(size).tokens_out)
        wake_up = Job(self._inputs.prompts(least, seed + 1), feature.sampling(least))
        self._run(column, feature, wake_up)  # A resumed server first catches up on its chores.
        job = Job(self._inputs.prompts(size, seed, feature.ending), feature.sampling(size))
        outcome = self._run(column, feature, job)
        _check(feature, size, outcome.replies)
        return outcome

    def _run(self, column: str, feature: Feature, job: Job) -> Outcome:
        _, through = INTERFACES["http" if column == "vllm" else column]
        return uvloop.run(through(self._server(column, feature).url, job))

    def _report(self, name: str, size: str, outcomes: dict[str, list[Outcome]]) -> None:
        seconds = {column: [run.seconds for run in runs] for column, runs in outcomes.items()}
        cells = [f"{statistics.median(seconds[c]):.2f}" if c in seconds else "" for c in _COLUMNS]
        whole = ""
        first_token = ""
        if "http" in outcomes and "vllm" in outcomes:
            whole = speed_ratio(seconds["http"], seconds["vllm"])
            ours = [run.first_token_seconds for run in outcomes["http"]]
            theirs = [run.first_token_seconds for run in outcomes["vllm"]]
            if None not in ours:
                first_token = speed_ratio(ours, theirs)
        print_row(name, self._setup.name, size, *cells, whole, first_token)


def print_columns() -> None:
    seconds = [f"{name}, s" for name in ("HTTP", "`Client`", "`Engine`", "Batch", "vLLM")]
    ratios = ["Hocket's speed / vLLM's", "The same, to the first tokens"]
    print_header(["Feature", "Model", "Requests x tokens in, out"], seconds + ratios)


def _vllm_name(feature: Feature) -> str:
    return shlex.join(["vLLM", *feature.vllm_flags])


def _one_token(size: Size) -> Size:
    return size._replace(tokens_out=min(size.tokens_out, 1))


def _check(feature: Feature, size: Size, replies: list[Reply]) -> None:
    if len(replies) != size.requests:
        raise ValueError(f"{size.requests} requests got {len(replies)} replies")
    for reply in replies:
        if reply.tokens != size.tokens_out or (feature.check and not feature.check(reply, size)):
            raise ValueError(f"a reply is wrong: {reply}")


def _check_agreement(reply: Reply, expected: Reply) -> None:
    if expected.embedding:
        cosine = np.dot(reply.embedding, expected.embedding)
        if not cosine >= _LEAST_COSINE:
            raise ValueError(f"its embedding has a cosine of {cosine:.3f} with the first server's")
    elif not abs(reply.logprobs[0] - expected.logprobs[0]) <= _LOGPROB_TOLERANCE:
        raise ValueError(f"it gave {reply}, and the first server {expected}")
