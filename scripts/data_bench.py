"""The Ray Data stage beside `hocket batch` and Ray Data LLM, and its memory at ten times the rows.

Each job is a process with a private Ray of its own. "Running" is the time from the engine's being
ready to the last row's being written, and "whole" that of the process.
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import peers
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from turns import note, print_header, print_row, speed_ratio

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = {"max_num_seqs": 32}  # so that a short job fills its engine many times over
TINY_SETTINGS = {"load_format": "dummy"}
FILE_ROWS = 5000
PEER = "Ray Data LLM"

# From the engine's settings, the folder of rows and that of the output.
Launcher = Callable[[dict[str, Any], Path, Path], AbstractContextManager[peers.Launch]]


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
    with (folder / "rows.jsonl").open("w") as file:
        for row in rows:
            body = {"prompt": row["prompt"], **row["sampling_params"]}
            line = {"custom_id": str(row["id"]), "url": "/v1/completions", "body": body}
            print(json.dumps(line), file=file)


def stage_job(settings: dict[str, Any], rows: Path, output: Path) -> None:
    import ray.data

    import hocket.data

    ready = output / "ready"

    def preprocess(row: dict[str, Any]) -> dict[str, Any]:
        """The stage calls it only once its engine is up."""
        if row["id"] % 64 == 0 and not ready.exists():
            ready.touch()
        return row

    with hocket.data.connected():
        process = hocket.data.build_processor(settings, preprocess)
        process(ray.data.read_parquet(rows / "table")).write_parquet(str(output / "results"))


def batch_job(settings: dict[str, Any], rows: Path, output: Path) -> None:
    from hocket import Engine
    from hocket.cli.main import main

    start = Engine.__aenter__

    async def start_and_mark(engine: Engine) -> Engine:
        await start(engine)
        (output / "ready").touch()
        return engine

    Engine.__aenter__ = start_and_mark
    (output / "results").mkdir()
    files = ["-i", str(rows / "rows.jsonl"), "-o", str(output / "results" / "rows.jsonl")]
    model = settings.pop("model")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    sys.exit(main(["batch", model, *files, *flags]))


JOBS: dict[str, Callable[[dict[str, Any], Path, Path], None]] = {
    "stage": stage_job,
    "hocket batch": batch_job,
}


def our_job(
    kind: str, settings: dict[str, Any], rows: Path, output: Path
) -> AbstractContextManager[peers.Launch]:
    arguments = [__file__, "--job", kind, json.dumps(settings), str(rows), str(output)]
    return nullcontext(peers.python(arguments))


def peer_job(
    venv: Path, settings: dict[str, Any], rows: Path, output: Path
) -> AbstractContextManager[peers.Launch]:
    return peers.ray_llm(venv, settings, ["data", str(rows / "table"), str(output)])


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


def run(
    kind: str, launcher: Launcher, settings: dict[str, Any], rows: Path, watch_memory: bool = False
) -> Job:
    output = Path(tempfile.mkdtemp(dir=rows))
    environment = os.environ | {"RAY_ADDRESS": "local"}
    peaks: dict[str, int] = {}
    began = time.time()
    with (
        (output / "log").open("w") as log,
        launcher(settings, rows, output) as (command, variables),
        psutil.Popen(command, env=environment | variables, stdout=log, stderr=log) as process,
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


def compare_rates(
    launchers: dict[str, Launcher], settings: dict[str, Any], rows: Path, count: int, turns: int
) -> None:
    jobs: dict[str, list[Job]] = {kind: [] for kind in launchers}
    order = list(launchers)
    for _ in range(turns):
        for kind in order:
            jobs[kind].append(run(kind, launchers[kind], settings, rows))
        order.reverse()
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
        job = run("stage", partial(our_job, "stage"), settings, rows, watch_memory=True)
        peaks[size] = job.peak_bytes
    print_header(["Rows"], [f"Peak MB, {name}" for name in peaks[count]])
    for size, peak in peaks.items():
        print_row(size, *(f"{each / 1e6:.0f}" for each in peak.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="or tiny: one layer of random weights")
    parser.add_argument("--settings", type=json.loads, default={}, help="the engine's, as JSON")
    parser.add_argument("--rows", type=int, default=400, help="for the rates")
    parser.add_argument("--turns", type=int, default=3, help="0 leaves the rates out")
    parser.add_argument("--memory-rows", type=int, default=6000, help="0 leaves the memory out")
    peers.add_ray_llm_option(parser)
    peers.add_cache_option(parser)
    parser.add_argument("--job", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        kind, settings, rows, output = arguments.job
        JOBS[kind](json.loads(settings), Path(rows), Path(output))
        return
    launchers: dict[str, Launcher] = {kind: partial(our_job, kind) for kind in JOBS}
    if arguments.ray_llm:
        launchers[PEER] = partial(peer_job, arguments.ray_llm)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tiny = {"model": peers.host_model(arguments.cache), **TINY_SETTINGS}
        settings = tiny if arguments.model == "tiny" else {"model": arguments.model, **SETTINGS}
        if arguments.turns:
            write_rows(folder / "rates", arguments.rows, tokens_in=32, most_out=32)
            chosen = settings | arguments.settings
            compare_rates(launchers, chosen, folder / "rates", arguments.rows, arguments.turns)
        if arguments.memory_rows:
            compare_memory(tiny, folder, arguments.memory_rows)


if __name__ == "__main__":
    main()
