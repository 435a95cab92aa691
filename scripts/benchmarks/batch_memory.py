"""How a batch job's memory grows with its rows: the driver's peak, fresh and resumed."""

import argparse
import os
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.harness import launches
from benchmarks.harness.batches import write_requests
from benchmarks.harness.checkpoints import tiny_settings
from benchmarks.harness.tables import print_header, print_row


def peak_bytes(job: launches.Launch) -> int:
    peak = 0
    with subprocess.Popen(job.command, env=os.environ | job.environment) as process:
        while process.poll() is None:
            with suppress(OSError, IndexError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = 1024 * int(status.split("VmHWM:")[1].split()[0])
            time.sleep(0.05)
    if process.returncode:
        raise SystemExit("The job failed")
    return peak


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rows", type=int, default=10_000, help="and then ten times as many")


def run(arguments: argparse.Namespace) -> None:
    sizes = arguments.rows, 10 * arguments.rows
    peaks: dict[str, list[int]] = {"fresh": [], "resumed": []}
    with tempfile.TemporaryDirectory() as folder:
        requests = Path(folder, "in")
        results = Path(folder, "out")
        files = ["-i", str(requests), "-o", str(results)]
        job = launches.hocket(tiny_settings(), files, command="batch")
        for size in sizes:
            bodies = ({"prompt": [index % 1000] * 8, "max_tokens": 2} for index in range(size))
            write_requests(requests, bodies, prefix="request-")
            results.unlink(missing_ok=True)
            peaks["fresh"].append(peak_bytes(job))
            os.truncate(results, results.stat().st_size - 100 * arguments.rows)
            peaks["resumed"].append(peak_bytes(job))
    print_header(["Job"], [*(f"MB at {size:,} rows" for size in sizes), "Bytes a row"])
    for kind, (small, large) in peaks.items():
        growth = (large - small) / (sizes[1] - sizes[0])
        print_row(kind, f"{small / 1e6:.0f}", f"{large / 1e6:.0f}", f"{growth:.0f}")
