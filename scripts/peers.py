"""How to launch Hocket and each peer at its best on this CPU, and the files that the peers load.

Converted models are kept in a cache folder, under a name that changes with the model's files.
"""

import argparse
import ctypes.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from hocket.actors.hosts.ray_cluster import private_environment
from hocket.bench.workloads import write_host_model
from hocket.models.weights.checkpoint import Checkpoint, folder_stamps

ROOT = Path(__file__).resolve().parents[1]
CORES = sorted(os.sched_getaffinity(0))
HAS_BF16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()

# As in models/kernels/cpu/ops.py, which would import torch and so lower the servers' PSS.
HOCKET_KV_ITEMSIZE = 2
HOCKET_KV_TOUCHED_BYTES = 512 << 20
VLLM_DTYPE = "bfloat16" if HAS_BF16 else "float32"
VLLM_KV_GIB = 2
LLAMA_KV_ITEMSIZE = 2
GGUF_DTYPE = "bf16" if HAS_BF16 else "f16"
GGUF_PEERS = {"int8": "Q8_0", "int4": "Q4_0"}  # by Hocket's `quantization`


class Launch(NamedTuple):
    command: list[str]
    environment: dict[str, str]


def add_vllm_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--vllm", type=Path, metavar="VENV", help="as scripts/test-vllm makes")


def add_ray_llm_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ray-llm", type=Path, metavar="VENV", help="as scripts/ray_llm.py says")


def add_llama_cpp_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--llama-cpp", type=Path, metavar="DIR", help="its source, built in build/")


def add_cache_option(parser: argparse.ArgumentParser) -> None:
    default = Path.home() / ".cache/hocket/converted"
    parser.add_argument(
        "--cache", type=Path, default=default, metavar="DIR", help="keeps converted models"
    )


def python(arguments: Sequence[str], checkout: Path = ROOT) -> Launch:
    """It runs in `checkout`, since Python and Ray's workers import from the current folder."""
    command = ["env", "--chdir", str(checkout), sys.executable, *arguments]
    return Launch(command, {"PYTHONPATH": f"{checkout}:{checkout / 'scripts'}"})


def hocket(model: str, flags: Sequence[str] = (), checkout: Path = ROOT) -> Launch:
    return python(["-m", "hocket", "serve", model, *flags], checkout)


def vllm(
    venv: Path, model: str, context: int, dtype: str = VLLM_DTYPE, flags: Sequence[str] = ()
) -> Launch:
    """With no logs."""
    command = [f"{venv}/bin/python", "-m", "vllm.entrypoints.launchers.api_server.entry"]
    command += ["--model", model, "--dtype", dtype, "--max-model-len", str(context)]
    command += ["--disable-log-stats", "--disable-uvicorn-access-log", *flags]
    return Launch(command, _vllm_environment(venv))


@contextmanager
def ray_llm(venv: Path, settings: dict[str, Any], arguments: Sequence[str]) -> Iterator[Launch]:
    """`settings` are Hocket's, of those that vLLM shares. Its Ray is set up as Hocket's own is."""
    engine = {"dtype": VLLM_DTYPE, "max_model_len": 2048, "disable_log_stats": True} | settings
    script = [f"{venv}/bin/python", str(ROOT / "scripts/ray_llm.py")]
    command = [*script, engine.pop("model"), json.dumps(engine), *arguments]
    variables = {
        "RAY_DATA_USAGE_DISABLED": "1",
        # Those of Serve's switches for throughput that open no more ports.
        "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
        "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    }
    with private_environment() as private:
        yield Launch(command, private | _vllm_environment(venv) | variables)


def _vllm_environment(venv: Path) -> dict[str, str]:
    """With every core, and the allocator and OpenMP that its documentation asks for."""
    tcmalloc = ctypes.util.find_library("tcmalloc_minimal")
    if not tcmalloc:
        raise SystemExit("vLLM is at its best only with tcmalloc: install libtcmalloc-minimal4")
    preloads = [tcmalloc, *venv.glob("lib/libiomp5.so")]
    return {
        "VLLM_CPU_KVCACHE_SPACE": str(VLLM_KV_GIB),
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, CORES)),
        "LD_PRELOAD": ":".join(map(str, preloads)),
        # It must report nothing, and listen on loopback only.
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def llama_tool(source: Path, name: str) -> str:
    """Such as `llama-server` or `llama-perplexity`."""
    return str(source / "build/bin" / name)


def llama_server(
    source: Path, file: Path, slots: int, context: int, flags: Sequence[str] = ()
) -> Launch:
    """Each slot holds `context` tokens.

    Its defaults, with flash attention and f16 KV, were the fastest found: fp32 KV, one KV buffer,
    other batch sizes, pinned threads and reading the file instead of mapping it gained nothing.
    """
    threads = len(CORES)
    usual = f"--offline -t {threads} -tb {threads} --cache-ram 0 -np {slots} -c {slots * context}"
    return Launch([llama_tool(source, "llama-server"), "-m", str(file), *usual.split(), *flags], {})


def gguf(source: Path, model: str, kind: str, cache: Path) -> Path:
    """`kind` is `f32`, `f16`, `bf16`, or a type that `llama-quantize` takes, such as `Q4_0`."""

    def convert(target: Path) -> None:
        converter = source / "convert_hf_to_gguf.py"
        _run(sys.executable, converter, folder_of(model), "--outtype", kind, "--outfile", target)

    def quantise(target: Path) -> None:
        whole = gguf(source, model, GGUF_DTYPE, cache)
        _run(llama_tool(source, "llama-quantize"), whole, target, kind, len(CORES))

    write = convert if kind in ("f32", "f16", "bf16") else quantise
    return cached(cache / f"{_cache_name(model)}-{kind}.gguf", write)


def w8a8_checkpoint(venv: Path, model: str, cache: Path) -> Path:
    """int8 weights and activations, written by the compressed-tensors in vLLM's environment."""

    def write(target: Path) -> None:
        _run(venv / "bin/python", ROOT / "scripts/write_w8a8.py", folder_of(model), target)

    return cached(cache / f"{_cache_name(model)}-w8a8", write)


def host_model(cache: Path) -> str:
    """Always at one path, by which vLLM finds what it has compiled before."""
    folder = cache.absolute() / "host"
    folder.mkdir(parents=True, exist_ok=True)
    return write_host_model(str(folder))


def folder_of(model: str) -> Path:
    """With the weights and the tokenizer, which are downloaded if need be."""
    checkpoint = Checkpoint.open(model)
    checkpoint.download_weights()
    checkpoint.pin_settings()
    return checkpoint.path("config.json").parent.absolute()


def cached(path: Path, write: Callable[[Path], None]) -> Path:
    """An interrupted `write` leaves nothing under the name."""
    if not path.exists():
        print(f"Writing {path}", file=sys.stderr, flush=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            unfinished = Path(scratch, path.name)
            write(unfinished)
            unfinished.rename(path)
    return path.absolute()


def _cache_name(model: str) -> str:
    stamps = folder_stamps(str(folder_of(model)))
    return f"{Path(model).name}-{xxhash.xxh32_hexdigest(repr(stamps).encode())}"


def _run(*command: object) -> None:
    words = [str(word) for word in command]
    done = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(words)} failed:\n{done.stdout[-4000:]}")
