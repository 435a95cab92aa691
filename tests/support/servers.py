"""`hocket serve`, as a user starts it."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager


@contextmanager
def serving(model, log, *flags, status=0, **environment):
    """The process and its URL. What it writes after starting goes to `log`."""
    command = [sys.executable, "-m", "hocket", "serve", model, "--port", "0", *flags]
    environment = os.environ | {"RAY_ADDRESS": "local"} | environment
    with (
        log.open("w") as file,
        subprocess.Popen(command, env=environment, stderr=file, process_group=0) as process,
    ):
        try:
            while not (found := re.search(r"Serving .* at (\S+)\n", log.read_text())):
                try:
                    process.wait(0.1)
                except subprocess.TimeoutExpired:
                    continue
                raise AssertionError(log.read_text())
            yield process, found[1]
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGINT)  # Ctrl-C signals the whole group.
            try:
                process.wait(60)
            finally:
                process.kill()
    assert process.returncode == status, log.read_text()
