import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = {
    "hocket": "hocket",
    **{name: f"hocket/{name}" for name in ["actors", "models", "runtime"]},
}


@pytest.mark.exhaustive
def test_the_wheel_holds_every_source_file_and_runs_outside_the_checkout(llama, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT,
        source,
        symlinks=True,
        ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "wheels"),
    )
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)  # by way of the sdist
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
        packed = {name for name in wheel.namelist() if name.endswith(".py")}
    assert packed == {
        f"{package}/{Path(folder, file).relative_to(ROOT / top)}"
        for top, package in FOLDERS.items()
        for folder, _, files in os.walk(ROOT / top)
        for file in files
        if file.endswith(".py")
    }

    shutil.rmtree(source)
    (tmp_path / "models.py").write_text("raise SystemExit('the user has a module of this name')")
    code = f"""
import sys
from hocket.cli.main import main
assert main(["generate", {llama!r}, "hi", "--executor", "local"]) == 0
ours = [module for name, module in sys.modules.items() if name.startswith("hocket")]
assert all(module.__file__.startswith({str(site)!r}) for module in ours)
"""
    environment = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)
