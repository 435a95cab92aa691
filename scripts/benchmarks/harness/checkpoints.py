"""The models that the benchmarks load, and those that they convert or make up.

Those are kept in ~/.cache/hocket/converted, or under $XDG_CACHE_HOME. A converted model's name
changes with its source's files.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xxhash

from benchmarks.harness.launches import CORES, GGUF_DTYPE, PROGRAMS, llama_tool
from benchmarks.harness.tables import note
from hocket.bench.workloads import write_host_model
from hocket.models.weights.checkpoint import Checkpoint, folder_stamps

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXPERT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
GGUF_PEERS = {"int8": "Q8_0", "int4": "Q4_0"}  # by Hocket's `quantization`

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hocket/converted")


def folder_of(model: str) -> Path:
    """With the weights and the tokenizer, which are downloaded if need be."""
    checkpoint = Checkpoint.open(model)
    checkpoint.download_weights()
    checkpoint.pin_settings()
    return checkpoint.path("config.json").parent.absolute()


def stored_shapes(model: str) -> dict[str, list[int]]:
    checkpoint = Checkpoint.open(model)
    shapes = {}
    for name, file in checkpoint.tensor_files().items():
        with checkpoint.open_file(file, "numpy") as opened:
            shapes[name] = opened.get_slice(name).get_shape()
    return shapes


def tiny_settings() -> dict[str, Any]:
    """The model of `host`. It is always at one path, by which vLLM finds what it has compiled."""
    folder = _CACHE / "host"
    folder.mkdir(parents=True, exist_ok=True)
    return {"model": write_host_model(str(folder)), "load_format": "dummy"}


def random_checkpoint(config: dict[str, Any]) -> str:
    """Real files, so that Hocket and vLLM have the same weights and their results can agree."""
    text = json.dumps(config)

    def write(target: Path) -> None:
        _run(sys.executable, PROGRAMS / "write_random.py", text, target)

    name = f"random-{config['model_type']}-{xxhash.xxh32_hexdigest(text.encode())}"
    return str(_cached(name, write))


def gguf(source: Path, model: str, kind: str) -> Path:
    """`kind` is `f32`, `f16`, `bf16`, or a type that `llama-quantize` takes, such as `Q4_0`."""

    def convert(target: Path) -> None:
        converter = source / "convert_hf_to_gguf.py"
        _run(sys.executable, converter, folder_of(model), "--outtype", kind, "--outfile", target)

    def quantise(target: Path) -> None:
        whole = gguf(source, model, GGUF_DTYPE)
        _run(llama_tool(source, "llama-quantize"), whole, target, kind, len(CORES))

    write = convert if kind in ("f32", "f16", "bf16") else quantise
    return _cached(f"{_cache_name(model)}-{kind}.gguf", write)


def w8a8_checkpoint(venv: Path, model: str) -> str:
    """int8 weights and activations, written by the compressed-tensors in vLLM's environment."""

    def write(target: Path) -> None:
        _run(venv / "bin/python", PROGRAMS / "write_w8a8.py", folder_of(model), target)

    return str(_cached(f"{_cache_name(model)}-w8a8", write))


def _cached(name: str, write: Callable[[Path], None]) -> Path:
    """An interrupted `write` leaves nothing under the name."""
    path = _CACHE / name
    if not path.exists():
        note(f"Writing {path}")
        _CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_CACHE) as scratch:
            unfinished = Path(scratch, name)
            write(unfinished)
            unfinished.rename(path)
    return path


def _cache_name(model: str) -> str:
    stamps = folder_stamps(str(folder_of(model)))
    return f"{Path(model).name}-{xxhash.xxh32_hexdigest(repr(stamps).encode())}"


def _run(*command: object) -> None:
    words = [str(word) for word in command]
    done = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(words)} failed:\n{done.stdout[-4000:]}")
