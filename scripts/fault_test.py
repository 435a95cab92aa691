"""Kills shards and schedulers under load on a private Ray, and adds the outcome to a ledger.

Tiny random models run in fp32 with adapters and drafts, while their weights are updated. Kills fall
in generation, hand-offs, updates, loads of adapters, and starts of replicas. The seed chooses each
kill's moment and victim; what exactly is under way then also depends on timing.

It exits non-zero if a stream fails or differs from an undisturbed run, if one pauses too long
beside a spare replica, or if anything is left behind.
"""

import argparse
import gc
import itertools
import os
import secrets
import signal
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

import msgspec
import torch
import uvloop
from faults import forked_workers, ledger
from faults.leftovers import MachineLeftovers, adopt_orphans
from faults.scenarios import LAYOUTS, MODELS, Scenario
from faults.trial import Recorded, Trial

from hocket.actors.hosts.ray_cluster import Cluster
from hocket.actors.hosts.ray_internals import mute_worker_logs


class Run:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._id = secrets.token_hex(4)
        scenarios = itertools.starmap(
            Scenario, itertools.product(arguments.models, arguments.layouts)
        )
        turns = [each for each in scenarios if each.exists for _ in range(each.share)]
        self._kills = Counter(itertools.islice(itertools.cycle(turns), arguments.kills))
        self.has_failed = False

    async def run(self) -> None:
        try:
            await self._run()
        except BaseException as error:  # An interrupted run has not had its last checks.
            self._record(failure=repr(error))
            raise

    async def _run(self) -> None:
        if self._arguments.workers == "forked":
            self._fork_workers()
        leftovers = MachineLeftovers()
        async with Cluster.connected():
            mute_worker_logs()  # Ray would explain each death at length.
            for scenario, kills in self._kills.items():
                await self._try(scenario, kills)
        await leftovers.check()

    def _fork_workers(self) -> None:
        configs = [
            msgspec.structs.replace(
                Scenario(model, "replicas").config(executor="local"),
                replicas=1,
            )
            for model in dict.fromkeys(each.model for each in self._kills)
        ]
        forked_workers.install(tempfile.mkdtemp(), configs)

    async def _try(self, scenario: Scenario, kills: int) -> None:
        """After a failure the next scenario still runs."""
        given = self._arguments
        trial = Trial(
            scenario, given.seed, given.stops, given.stuck_timeout, given.most_pause, self._record
        )
        try:
            await trial.run(kills)
        except Recorded:
            traceback.print_exc()

    def _record(self, **fields: Any) -> None:
        given = self._arguments
        entry = ledger.Round(run=self._id, seed=given.seed, workers=given.workers, **fields)
        ledger.append(given.ledger, entry)
        self.has_failed |= bool(entry.failure)
        print(
            f"{entry.model} {entry.layout}: {entry.counts.get('kills', 0)} kills in "
            f"{entry.seconds} s, longest pause {entry.longest_pause} s: {entry.failure or 'right'}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--kills", type=int, default=50, help="in all; with 0 only the totals are printed")
    add("--models", nargs="+", choices=MODELS, default=MODELS)
    add("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    add("--seed", type=int, default=0, help="give each run its own")
    add("--ledger", type=Path, default=Path("fault-ledger.jsonl"))
    add(
        "--workers",
        choices=["ordinary", "forked"],
        default="ordinary",
        help="forked: from a process that has imported torch and loaded the kernels, for speed",
    )
    add("--most-pause", type=float, default=3, help="seconds, while a spare replica lives")
    add("--stops", type=int, default=0, help="SIGSTOPs in place of each engine's first kills")
    add("--stuck-timeout", type=float, default=15)
    arguments = parser.parse_args()
    if arguments.kills < 0:
        parser.error("--kills must be 0 or more")
    arguments.ledger.parent.mkdir(parents=True, exist_ok=True)
    arguments.ledger.touch()
    run = Run(arguments)
    gc.freeze()  # Each round's search for leaks would walk all that has been imported.
    torch.set_num_threads(1)  # The undisturbed engine's others would only spin.
    adopt_orphans()
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        # Its name is short enough for Ray's sockets.
        with tempfile.TemporaryDirectory(prefix="faults-", dir="/tmp") as tempfile.tempdir:
            os.environ.update(TMPDIR=tempfile.tempdir, RAY_ADDRESS="local")
            if arguments.kills:
                uvloop.run(run.run())
    finally:
        print(ledger.totals(arguments.ledger))
    sys.exit(run.has_failed if arguments.kills else ledger.has_failures(arguments.ledger))


if __name__ == "__main__":
    main()
