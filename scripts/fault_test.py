"""Kills shards and schedulers of every role, one after another, under load on a private Ray.

It exits non-zero if a stream fails or differs from an undisturbed run, or if anything is left over.
"""

import argparse
import asyncio
import itertools
import os
import random
import signal
import tempfile
import time

import psutil
import ray
import uvloop

from hocket import Engine, EngineConfig, Result, SamplingParams, Stats
from hocket.actors.tasks import together
from hocket.bench.workloads import write_host_model

LAYOUTS = {
    "replicas": {"replicas": 2, "tensor_parallel_size": 2},
    "pools": {"prefill_replicas": 2, "decode_replicas": 2},
}
USERS = 6
PROMPTS = 24
TOKENS = 200


def request(index: int) -> tuple[list[int], SamplingParams]:
    prompt = random.Random(index).choices(range(1024), k=10 + 9 * index)
    return prompt, SamplingParams(max_tokens=TOKENS, seed=index, frequency_penalty=1, logprobs=0)


class Trial:
    def __init__(self, engine: Engine, seed: int, stops: int) -> None:
        self.engine = engine
        self.draw = random.Random(seed)
        self.stops = stops
        self.streams = 0
        self.longest_pause = 0.0
        self.ending = False
        self.victims: list[psutil.Process] = []

    async def user(self, expected: list[Result]) -> None:
        while not self.ending:
            index = self.draw.randrange(PROMPTS)
            chunks = []
            last = time.monotonic()
            async for chunk in self.engine.generate(*request(index)):
                chunks.append(chunk)
                now = time.monotonic()
                self.longest_pause = max(self.longest_pause, now - last)
                last = now
            got = Result.of(chunks)
            wanted = expected[index]
            same = got.token_ids == wanted.token_ids and got.text == wanted.text
            if not same or len(got.logprobs) != TOKENS:
                raise SystemExit(f"Request {index} gave {got.token_ids}, not {wanted.token_ids}")
            self.streams += 1

    async def restored(self, shards: int, without: int) -> Stats:
        async with asyncio.timeout(120):
            while True:
                stats = await self.engine.stats()
                pids = [pid for shard in stats.shards for pid in (shard.pid, shard.scheduler_pid)]
                if len(stats.shards) == shards and without not in pids:
                    return stats
                await asyncio.sleep(0.1)

    async def killer(self, kills: int, seed: int) -> None:
        draw = random.Random(seed)
        stats = await self.engine.stats()
        kinds = itertools.product(["pid", "scheduler_pid"], sorted({s.role for s in stats.shards}))
        for kind, role in itertools.islice(itertools.cycle(kinds), kills):
            await asyncio.sleep(draw.uniform(0.2, 0.6))
            pid = draw.choice([shard for shard in stats.shards if shard.role == role])[kind]
            self.victims.append(psutil.Process(pid))
            self.victims[-1].send_signal(
                signal.SIGSTOP if len(self.victims) <= self.stops else signal.SIGKILL
            )
            stats = await self.restored(len(stats.shards), pid)
        self.ending = True


async def run(model: str, layout: str, arguments: argparse.Namespace) -> None:
    settings = {"load_format": "dummy", "device": "cpu", "dtype": "float32", "micro_batching": "on"}
    config = EngineConfig(
        model, stuck_timeout=arguments.stuck_timeout, **settings, **LAYOUTS[layout]
    )
    async with Engine(config) as engine:
        expected = await engine.complete(*zip(*map(request, range(PROMPTS)), strict=True))
        trial = Trial(engine, arguments.seed, arguments.stops)
        users = [trial.user(expected) for _ in range(USERS)]
        await together(trial.killer(arguments.kills, arguments.seed), *users)
        stats = await engine.stats()
        actors = [a for a in ray._private.state.actors().values() if a["State"] != "DEAD"]
        left = {
            "KV": stats.kv_tokens_held,
            "requests": stats.running
            + stats.waiting
            + len(engine._lifecycle.running.supervisor.router),
            "actors": len(actors) - len(stats.shards) - len({s.replica for s in stats.shards}),
            "victims": len(psutil.wait_procs(trial.victims, timeout=15)[1]),
        }
    if any(left.values()):
        raise SystemExit(f"Left over: {left}")
    print(
        f"{layout}: {arguments.kills} faults, {trial.streams} streams right, {stats.migrations} "
        f"migrations, {stats.handoffs} hand-offs, longest pause {trial.longest_pause:.2f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--kills", type=int, default=15, help="in each layout")
    parser.add_argument("--stops", type=int, default=0, help="how many of them are SIGSTOP")
    parser.add_argument("--stuck-timeout", type=float, default=15)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    os.environ["RAY_ADDRESS"] = "local"
    with tempfile.TemporaryDirectory() as folder:
        for layout in arguments.layouts:
            uvloop.run(run(write_host_model(folder), layout, arguments))


if __name__ == "__main__":
    main()
