"""Agent frameworks against a real model. `scripts/test-agents` installs them."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support.checkpoints import REAL_MODEL
from tests.support.servers import serving

SCRIPT = Path(__file__).parents[1] / "scripts/try_agents.py"


@pytest.mark.skipif("AGENTS_ENV" not in os.environ, reason="run scripts/test-agents")
@pytest.mark.timeout(900)
def test_agents_make_forced_calls_and_give_structured_output(tmp_path):
    python = Path(os.environ["AGENTS_ENV"], "bin/python")
    with serving(REAL_MODEL, tmp_path / "log", "--seed", "0") as (_, url):
        assert subprocess.run([python, SCRIPT, url, REAL_MODEL]).returncode == 0
    assert "status=4" not in (tmp_path / "log").read_text()
