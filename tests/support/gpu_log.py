"""The pytest plugin of `scripts/gpu-check`: each failure is told at once, and spoils no other."""

import os
import sys
from importlib.metadata import version

import pytest
import torch


def pytest_collection_finish(session):
    """For a rehearsal: Triton 3.6's interpreter cannot read a loop's bound under NumPy 2.4."""
    if not session.config.getoption("--rehearse") or not version("triton").startswith("3.6."):
        return
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch_index_too(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch_index_too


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
