"""A script that removes a private Ray's processes and folder, even if Ray's owner is killed.

It reads session ids, one a line, until an empty line or its owner's end. Ray's agents, and workers
that are still starting, would look for their raylet for minutes.
"""

import os
import shutil
import signal
import sys
from contextlib import suppress


def main(folder: str) -> None:
    sessions = set()
    while line := sys.stdin.readline().strip():
        sessions.add(int(line))
    for _ in range(2):  # The raylet may start a worker during the first pass.
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(OSError):
                if os.getsid(pid) in sessions:
                    os.kill(pid, signal.SIGKILL)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
