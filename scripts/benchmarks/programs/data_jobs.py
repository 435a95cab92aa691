"""The jobs that `data` times. Its arguments are KIND SETTINGS_AS_JSON ROWS OUTPUT.

Each touches the file `ready` in its output once its engine is up.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.harness.launches import as_arguments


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
    sys.exit(main(["batch", *as_arguments(settings), *files]))


JOBS: dict[str, Callable[[dict[str, Any], Path, Path], None]] = {
    "stage": stage_job,
    "hocket batch": batch_job,
}

if __name__ == "__main__":
    kind, settings, rows, output = sys.argv[1:]
    JOBS[kind](json.loads(settings), Path(rows), Path(output))
