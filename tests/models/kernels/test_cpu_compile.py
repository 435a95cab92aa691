"""The cache of compiled kernels, each time in a new process and on a copy of the kernels."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hocket.models

_RUN = """
import numpy as np
from hocket.models.kernels.cpu import probe
print(probe.activate(np.float32(0)), len(probe.activate.stats.cache_hits))
"""
_PROBE = """
from hocket.models.kernels.cpu.compile import kernel
from hocket.models.kernels.cpu.rows import exp

@kernel()
def activate(x):
    return exp(x)
"""


@pytest.fixture
def kernels(tmp_path):
    models = tmp_path / "hocket/models"
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(hocket.models.__file__).parent, models, ignore=ignored)
    (models.parent / "__init__.py").touch()
    (models / "kernels/cpu/probe.py").write_text(_PROBE)
    return models / "kernels/cpu"


def run(kernels, **environment):
    """What the kernel gives, and whether it came from the cache."""
    environment = os.environ | {"NUMBA_CACHE_DIR": ""} | environment
    command = [sys.executable, "-B", "-c", _RUN]
    value, hits = subprocess.check_output(command, cwd=kernels.parents[3], env=environment).split()
    return float(value), hits != b"0"


@pytest.mark.exhaustive
def test_a_kernel_is_compiled_again_when_damaged_or_when_another_file_changes(kernels):
    assert run(kernels) == (1, False)
    entries = list(kernels.glob("__pycache__/*.nbc"))
    for entry, size in zip(entries, [0, 100], strict=True):
        os.truncate(entry, size)
    assert run(kernels) == (1, False)
    assert run(kernels) == (1, True)
    rows = kernels / "rows.py"
    rows.write_text(rows.read_text().replace("return series *", "return 2 * series *"))
    assert run(kernels) == (2, False)
    assert not any(entry.exists() for entry in entries)


def test_kernels_run_with_nowhere_to_write(kernels):
    (kernels / "__pycache__").touch()  # Permissions would not stop root.
    assert run(kernels, HOME="/dev/null", XDG_CACHE_HOME="/dev/null") == (1, False)
