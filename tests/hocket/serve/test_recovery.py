"""`hocket serve` waits out a slow Ray, and recovers or exits when a part of Ray dies."""

import asyncio
import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from hocket import Client
from tests.support.engines import greedy, stats_when, until, whole
from tests.support.processes import alive, family, named
from tests.support.servers import serving

pytestmark = pytest.mark.exhaustive

KEY = "sk-never-in-a-log"


def stop_for_a_while(name, seconds, known):
    """The next such process under this one, as soon as it appears."""
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        for process in set(family(os.getpid())) - known:
            with suppress(psutil.NoSuchProcess):
                if any(word.endswith(name) for word in process.cmdline()[:3]):
                    process.suspend()
                    time.sleep(seconds)
                    process.resume()
                    return
        time.sleep(0.1)


async def test_a_slow_start_is_waited_out_and_a_dead_raylet_ends_the_server(llama, tmp_path):
    # Ray's own limits are 15 seconds for the agent, and 30 for the node.
    known = set(family(os.getpid()))
    brake = threading.Thread(target=stop_for_a_while, args=("runtime_env/agent/main.py", 32, known))
    brake.start()
    log = tmp_path / "log"
    with serving(llama, log, "--device", "cpu", "--api-key", KEY, status=1) as (process, url):
        brake.join()
        async with Client(url, KEY) as client:
            assert len((await whole(client.generate([5], greedy(3)))).token_ids) == 3
        processes = family(process.pid)
        raylet = named(processes, "raylet")
        folder = Path(raylet.environ()["RAY_TMPDIR"])
        logs = [file for file in folder.glob("ray/session_latest/logs/**/*") if file.is_file()]
        assert logs and not [file for file in logs if KEY.encode() in file.read_bytes()]
        raylet.kill()
        process.wait(30)
    assert "hocket: Ray's raylet has died" in log.read_text()
    assert not folder.exists()
    await until(lambda: not alive(processes), 30)


async def test_it_outlives_its_controller_and_a_second_signal_ends_it(llama, tmp_path):
    log = tmp_path / "log"
    flags = "--device", "cpu", "--stuck-timeout", "600"
    with serving(llama, log, *flags, status=128 + signal.SIGINT) as (process, url):
        named(family(process.pid), "ray::ServeController").kill()
        named(family(process.pid), "ray::ServeReplica").kill()
        async with Client(url, max_retries=40) as client:
            shard = psutil.Process((await client.stats()).shards[0].pid)
            processes = family(process.pid)
            assert len((await whole(client.generate([5], greedy(3)))).token_ids) == 3
            shard.suspend()
            try:
                stuck = asyncio.create_task(whole(client.generate([5], greedy(3))))
                await stats_when(client, lambda stats: stats.running)
                os.killpg(process.pid, signal.SIGINT)
                await until(lambda: "Letting open requests finish" in log.read_text())
                await asyncio.sleep(1)
                assert process.poll() is None
                os.killpg(process.pid, signal.SIGINT)
                process.wait(30)
                stuck.cancel()
            finally:
                with suppress(psutil.NoSuchProcess):
                    shard.resume()
    await until(lambda: not alive(processes), 30)
