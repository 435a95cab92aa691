"""The pytest plugin of `scripts/gpu-check`: each failure is told at once, and spoils no other."""

import os
import sys

import pytest
import torch


def pytest_runtest_logreport(report):
    """A run that is cut off by a time limit never reaches pytest's own summary."""
    if report.failed and "PYTEST_XDIST_WORKER" not in os.environ:
        crash = getattr(report.longrepr, "reprcrash", None)
        where = f"{crash.path}:{crash.lineno}: {crash.message}" if crash else report.longreprtext
        print(f"\nfailure: {report.nodeid} at {where.splitlines()[0]}")
        print(report.longreprtext, flush=True)


@pytest.hookimpl(trylast=True)
def pytest_runtest_logfinish():
    """After a bad address every CUDA call of the process fails, so another takes its place."""
    if "PYTEST_XDIST_WORKER" in os.environ and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            print(error, file=sys.stderr, flush=True)
            os._exit(1)
