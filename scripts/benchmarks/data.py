"""The Ray Data stage beside `hocket batch` and Ray Data LLM, and its memory at ten times the rows.

Each job is a process with a private Ray of its own. "Running" is the time from the engine's being
ready to the last row's being written, and "whole" that of the process.
"""

import argparse
import json
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import uvloop

from benchmarks.harness import launches, options
from benchmarks.harness.batches import write_requests
from benchmarks.harness.checkpoints import tiny_settings
from benchmarks.harness.tables import note, print_header, print_row, speed_ratio
from benchmarks.harness.turns import take_turns
from benchmarks.programs import data_jobs

SETTINGS = {"max_num_seqs": 32}  # so that a short job fills its engine many times over
FILE_ROWS = 5000
PEER = "Ray Data LLM"

# From the engine's settings, the folder of rows and that of the output.
Launcher = Callable[[dict[str, Any], Path, Path], AbstractContextManager[launches.Launch]]


@dataclass(frozen=True)
class Job:
    running: float | None  # Ray Data LLM does not tell when its engine is ready.
    whole: float
    peak_bytes: dict[str, int]


def write_rows(folder: Path, count: int, tokens_in: int, most_out: int) -> None:
    """The same requests as Parquet and as OpenAI's rows. Replies differ in length."""
    draw = random.Random(count)
    rows = [
        {
            "id": index,
            "prompt": draw.choices(range(10, 1000), k=tokens_in),
            "sampling_params": {
                "max_tokens": draw.randint(1, most_out),
                "temperature": 0,
                "ignore_eos": True,
            },
        }
        for index in range(count)
    ]
    (folder / "table").mkdir(parents=True)
    for first in range(0, count, FILE_ROWS):
        table = pa.Table.from_pylist(rows[first : first + FILE_ROWS])
        pq.write_table(table, folder / "table" / f"{first}.parquet")
    bodies = ({"prompt": row["prompt"], **row["sampling_params"]} for row in rows)
    write_requests(folder / "rows.jsonl", bodies)


def our_job(
    kind: str, settings: dict[str, Any], rows: Path, output: Path
) -> AbstractContextManager[launches.Launch]:
    arguments = [kind, json.dumps(settings), str(rows), str(output)]
    return nullcontext(launches.program(data_jobs.__name__, *arguments))


def peer_job(
    venv: Path, settings: dict[str, Any], rows: Path, output: Path
) -> AbstractContextManager[launches.Launch]:
    return launches.ray_llm(venv, settings, ["data", str(rows / "table"), str(output)])


def memory_now(driver: psutil.Process) -> dict[str, int]:
    """Proportional set sizes, so that what processes share counts once."""
    sizes = {"driver": 0, "stage's actor": 0, "all processes": 0}
    with suppress(psutil.Error):
        for process in driver, *driver.children(recursive=True):
            with suppress(psutil.Error):
                size = process.memory_full_info().pss
                sizes["all processes"] += size
                if process == driver:
                    sizes["driver"] = size
                elif "MapWorker" in " ".join(process.cmdline()):
                    sizes["stage's actor"] = size
    return sizes


def run_job(
    kind: str, launcher: Launcher, settings: dict[str, Any], rows: Path, watch_memory: bool = False
) -> Job:
    output = Path(tempfile.mkdtemp(dir=rows))
    peaks: dict[str, int] = {}
    began = time.time()
    with (
        (output / "log").open("w") as log,
        launcher(settings, rows, output) as (command, variables),
        psutil.Popen(command, env=os.environ | variables, stdout=log, stderr=log) as process,
    ):
        while watch_memory and process.poll() is None:
            for name, size in memory_now(process).items():
                peaks[name] = max(peaks.get(name, 0), size)
            time.sleep(0.5)
        failed = process.wait()
    whole = time.time() - began
    if failed:
        raise SystemExit(f"The {kind} job failed:\n{(output / 'log').read_text()[-3000:]}")
    if kind == "stage":
        errors = pq.read_table(output / "results")["error"]
        assert errors.null_count == len(errors)
    if kind != "hocket batch":
        assert pq.read_table(output / "results").num_rows == pq.read_table(rows / "table").num_rows
    last = max(file.stat().st_mtime for file in (output / "results").iterdir())
    running = None if kind == PEER else last - (output / "ready").stat().st_mtime
    note(f"{kind}: {whole:.1f} s" + (f", {running:.1f} of them running" if running else ""))
    return Job(running, whole, peaks)


async def compare_rates(
    launchers: dict[str, Launcher], settings: dict[str, Any], rows: Path, count: int, turns: int
) -> None:
    async def trial(kind: str, seed: int) -> Job:
        return run_job(kind, launchers[kind], settings, rows)

    jobs = await take_turns({kind: partial(trial, kind) for kind in launchers}, turns)
    print_header(["Time", "Job"], ["Rows a second", "Stage / this"])
    for span in "running", "whole":
        seconds = {kind: [getattr(job, span) for job in each] for kind, each in jobs.items()}
        for kind, each in seconds.items():
            if None in each:
                continue
            ratio = "" if kind == "stage" else speed_ratio(seconds["stage"], each)
            print_row(span, kind, f"{count / statistics.median(each):.1f}", ratio)


def compare_memory(settings: dict[str, Any], folder: Path, count: int) -> None:
    peaks = {}
    for size in count, 10 * count:
        rows = folder / f"memory-{size}"
        write_rows(rows, size, tokens_in=8, most_out=2)
        job = run_job("stage", partial(our_job, "stage"), settings, rows, watch_memory=True)
        peaks[size] = job.peak_bytes
    print_header(["Rows"], [f"Peak MB, {name}" for name in peaks[count]])
    for size, peak in peaks.items():
        print_row(size, *(f"{each / 1e6:.0f}" for each in peak.values()))


def add_options(parser: argparse.ArgumentParser) -> None:
    options.add_engine(parser)
    parser.add_argument("--rows", type=int, default=400, help="for the rates; 0 leaves them out")
    options.add_turns(parser, 3)
    parser.add_argument("--memory-rows", type=int, default=6000, help="0 leaves the memory out")
    options.add_peers(parser, "ray-llm")


def run(arguments: argparse.Namespace) -> None:
    launchers: dict[str, Launcher] = {kind: partial(our_job, kind) for kind in data_jobs.JOBS}
    if arguments.ray_llm:
        launchers[PEER] = partial(peer_job, arguments.ray_llm)
    settings = options.engine_settings(arguments, **{} if arguments.model == "tiny" else SETTINGS)
    with tempfile.TemporaryDirectory() as folder:
        if arguments.rows:
            rows = Path(folder, "rates")
            write_rows(rows, arguments.rows, tokens_in=32, most_out=32)
            uvloop.run(compare_rates(launchers, settings, rows, arguments.rows, arguments.turns))
        if arguments.memory_rows:
            compare_memory(tiny_settings(), Path(folder), arguments.memory_rows)
