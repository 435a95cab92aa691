"""One setup's servers, and its features timed through each of them."""

import argparse
import secrets
import shlex
import statistics
from collections.abc import Awaitable, Callable
from functools import partial

import numpy as np
import uvloop

from benchmarks.features.inputs import Inputs
from benchmarks.features.interfaces import through_client, through_http
from benchmarks.features.jobs import Job, Outcome, Reply
from benchmarks.features.table import CONTEXT, Feature, Setup, Size
from benchmarks.harness import launches
from benchmarks.harness.servers import Servers
from benchmarks.harness.tables import print_header, print_row, speed_ratio
from benchmarks.programs import engine_host

Through = Callable[[str, Job], Awaitable[Outcome]]

# Each with the server that it goes to.
INTERFACES: dict[str, tuple[str, Through]] = {
    "http": ("hocket serve", through_http),
    "client": ("hocket serve", through_client),
    "engine": ("Engine", partial(engine_host.through_host, "methods")),
    "batch": ("Engine", partial(engine_host.through_host, "batch")),
}
_COLUMNS = [*INTERFACES, "peer"]
_CHECKOUT = "The other checkout"
_LOGPROB_TOLERANCE = 0.2  # enough for a peer in bf16
_LEAST_COSINE = 0.99


class Timing:
    def __init__(self, setup: Setup, arguments: argparse.Namespace, servers: Servers) -> None:
        self._setup = setup
        self._arguments = arguments
        self._servers = servers
        self._inputs = Inputs(setup)

    def start(self, features: list[Feature], is_timed: bool) -> None:
        """The servers for these features."""
        if is_timed:
            for name, launch in self._launches(features).items():
                self._servers.start(name, launch)
        else:
            self._servers.start_together(self._launches(features))

    def report_loading(self, size_name: str, feature: Feature) -> None:
        """`Client` and batch jobs load nothing themselves."""
        outcomes = {}
        for column in "http", "engine", "peer":
            if server := self._servers.up.get(self._server_name(column, feature)):
                outcomes[column] = [Outcome([], server.startup_seconds)]
        self._report("loading", size_name, outcomes)

    def time(self, name: str, feature: Feature) -> None:
        """HTTP and the peer take paired turns, and then each other interface takes one."""
        columns = self._checked_columns(name, feature)
        paired = [column for column in columns if column in ("http", "peer")]
        for size_name in self._arguments.sizes:
            size = getattr(feature, size_name)
            take_turns = partial(self._take_turns, f"{name}, {size_name}", feature, size)
            outcomes = take_turns(paired, self._arguments.turns)
            for column in columns:
                if column not in paired:  # Each has its own prompts, since two share a cache.
                    outcomes |= take_turns([column], 1)
            self._report(name, f"{size.requests} x {size.tokens_in}, {size.tokens_out}", outcomes)

    def _launches(self, features: list[Feature]) -> dict[str, launches.Launch]:
        """The peer's come first, since vLLM takes longest."""
        arguments = self._arguments
        model = self._inputs.model
        settings = {"model": model, "max_model_len": CONTEXT} | self._setup.settings
        found = {}
        if arguments.checkout:
            found[_CHECKOUT] = launches.hocket(settings, checkout=arguments.checkout)
        for feature in features:
            if arguments.vllm and feature.vllm_flags is not None:
                launch = launches.vllm(arguments.vllm, model, CONTEXT, flags=feature.vllm_flags)
                found[self._server_name("peer", feature)] = launch
        ours = {"hocket serve": launches.hocket(settings), "Engine": engine_host.launch(settings)}
        for interface in arguments.interfaces:
            name, _ = INTERFACES[interface]
            found[name] = ours[name]
        return found

    def _server_name(self, column: str, feature: Feature) -> str | None:
        if column != "peer":
            return INTERFACES[column][0]
        if self._arguments.checkout:
            return _CHECKOUT
        return None if feature.vllm_flags is None else shlex.join(["vLLM", *feature.vllm_flags])

    def _checked_columns(self, name: str, feature: Feature) -> list[str]:
        """Those that run the feature, and agree with the first. This warms them up."""
        prompts = self._inputs.prompts(feature.small, secrets.randbits(32), feature.ending)
        columns = []
        expected = None
        for column in [*self._arguments.interfaces, "peer"]:
            server_name = self._server_name(column, feature)
            if server_name in self._servers.up:
                with self._servers.resumed(server_name, f"checking {name}, {column}") as server:
                    reply = uvloop.run(_try_out(feature, prompts, _through(column, server.url)))
                    expected = expected or reply
                    _check_agreement(reply, expected)
                    columns.append(column)
        return columns

    def _take_turns(
        self, title: str, feature: Feature, size: Size, columns: list[str], count: int
    ) -> dict[str, list[Outcome]]:
        """No two of `columns` share a server."""
        by_server = {self._server_name(column, feature): column for column in columns}

        async def trial(name: str, url: str, seed: int) -> Outcome:
            send = _through(by_server[name], url)
            least = Size(1, 2, _one_token(size).tokens_out)
            # A resumed server first catches up on its chores.
            await send(Job(self._inputs.prompts(least, seed + 1), feature.sampling(least)))
            prompts = self._inputs.prompts(size, seed, feature.ending)
            outcome = await send(Job(prompts, feature.sampling(size)))
            _check(feature, size, outcome.replies)
            return outcome

        turns = self._servers.take_turns(title, by_server, trial, count)
        return {by_server[name]: outcomes for name, outcomes in turns.items()}

    def _report(self, name: str, size: str, outcomes: dict[str, list[Outcome]]) -> None:
        seconds = {column: [run.seconds for run in runs] for column, runs in outcomes.items()}
        cells = [f"{statistics.median(seconds[c]):.2f}" if c in seconds else "" for c in _COLUMNS]
        whole = ""
        first_token = ""
        if "http" in outcomes and "peer" in outcomes:
            whole = speed_ratio(seconds["http"], seconds["peer"])
            ours = [run.first_token_seconds for run in outcomes["http"]]
            theirs = [run.first_token_seconds for run in outcomes["peer"]]
            if None not in ours:
                first_token = speed_ratio(ours, theirs)
        print_row(name, self._setup.name, size, *cells, whole, first_token)


def print_columns(peer: str) -> None:
    seconds = [f"{name}, s" for name in ("HTTP", "`Client`", "`Engine`", "Batch", peer)]
    ratios = [f"HTTP's speed / {peer}'s", "The same, to the first tokens"]
    print_header(["Feature", "Model", "Requests x tokens in, out"], seconds + ratios)


def _through(column: str, url: str) -> Callable[[Job], Awaitable[Outcome]]:
    _, through = INTERFACES["http" if column == "peer" else column]
    return partial(through, url)


async def _try_out(
    feature: Feature, prompts: list[list[int]], send: Callable[[Job], Awaitable[Outcome]]
) -> Reply:
    """Checks the feature's replies, and returns a plain one that all servers should agree on."""
    size = feature.small
    plain = Feature(feature.setup, size, size, {"logprobs": 1})
    replies = (await send(Job(prompts, feature.sampling(size)))).replies
    _check(feature, size, replies)
    if feature.changes_text:
        greedy = (await send(Job(prompts, plain.sampling(size)))).replies
        if [reply.text for reply in replies] == [reply.text for reply in greedy]:
            raise ValueError("its replies are the greedy ones")
    (reply,) = (await send(Job(prompts[:1], plain.sampling(_one_token(size))))).replies
    return reply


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
