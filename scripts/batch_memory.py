"""How a batch job's memory grows with its rows: the driver's peak, fresh and resumed."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from hocket.bench.workloads import write_host_model

SIZES = 10_000, 100_000


def peak_bytes(command: list[str]) -> int:
    peak = 0
    with subprocess.Popen(command, env=os.environ | {"RAY_ADDRESS": "local"}) as process:
        while process.poll() is None:
            with suppress(OSError, IndexError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = 1024 * int(status.split("VmHWM:")[1].split()[0])
            time.sleep(0.05)
    if process.returncode:
        raise SystemExit("The job failed")
    return peak


def main() -> None:
    peaks = {"fresh": [], "resumed": []}
    with tempfile.TemporaryDirectory() as folder:
        model = write_host_model(folder)
        requests = Path(folder, "in")
        results = Path(folder, "out")
        job = [sys.executable, "-m", "hocket", "batch", model, "--load-format", "dummy"]
        job += ["-i", str(requests), "-o", str(results)]
        for size in SIZES:
            with requests.open("w") as file:
                for index in range(size):
                    body = {"prompt": [index % 1000] * 8, "max_tokens": 2}
                    row = {"custom_id": f"request-{index}", "url": "/v1/completions", "body": body}
                    print(json.dumps(row), file=file)
            results.unlink(missing_ok=True)
            peaks["fresh"].append(peak_bytes(job))
            os.truncate(results, results.stat().st_size - 1_000_000)
            peaks["resumed"].append(peak_bytes(job))
    for kind, (small, large) in peaks.items():
        growth = (large - small) / (SIZES[1] - SIZES[0])
        print(f"{kind}: {small / 1e6:.0f} MB, then {large / 1e6:.0f} MB: {growth:.0f} bytes a row")


if __name__ == "__main__":
    main()
